"""Resolution of ${...} interpolations by OmegaConf, without a lasting change to its global resolvers."""

import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from omegaconf import AnyNode, DictConfig, OmegaConf
from omegaconf.basecontainer import BaseContainer
from omegaconf.nodes import InterpolationResultNode
from omegaconf.resolvers import oc

from orchestrator.config.groups import PACKAGE_DIRECTORY
from orchestrator.config.schema import ModelConfig
from orchestrator.config.settings import flatten_settings, get_default_settings, nest_settings
from orchestrator.errors import ConfigError

# For one trial. Each level of `a: ${b}${b}` doubles the work, and OmegaConf has no limit of its own.
MAX_INTERPOLATION_READS = 100_000
MAX_INTERPOLATION_CHARACTERS = 1 << 24

_INTERPOLATION_WEIGHT = 5  # the reads that a value with an interpolation counts as, since it is parsed
_DEFAULTS = get_default_settings(ModelConfig(""))
_VERSION_LENGTHS = {"major": 1, "minor": 2, "micro": 3}
_RESOLVER_LOCK = threading.RLock()


class _LimitExceeded(BaseException):
    """Not an Exception, which OmegaConf would catch at every level, and describe by reading more values."""


class _ReadCounter:
    """Counts the reads of the values of OmegaConf trees, whichever resolver or interpolation makes them."""

    def __init__(self) -> None:
        self.read_count = self.character_count = 0

        def read_value(node: AnyNode) -> Any:
            return self.count_read(node._val)

        def dereference_node(node: AnyNode, *arguments: Any, **options: Any) -> Any:
            # OmegaConf 2.4 caches results, so later references read the result and not its sources.
            result = AnyNode._maybe_dereference_node(node, *arguments, **options)
            if type(result) is InterpolationResultNode:
                result.__class__ = result_class
            return result

        result_class = type("CountedResultNode", (InterpolationResultNode,), {"_value": read_value})
        methods = {"_value": read_value, "_maybe_dereference_node": dereference_node}
        self._node_class = type("CountedNode", (AnyNode,), methods)

    def count_read(self, value: Any) -> Any:
        self.read_count += _INTERPOLATION_WEIGHT if isinstance(value, str) and "${" in value else 1
        self.character_count += len(value) if isinstance(value, str) else 0
        if self.read_count > MAX_INTERPOLATION_READS or self.character_count > MAX_INTERPOLATION_CHARACTERS:
            raise _LimitExceeded
        return value

    def attach_to_tree(self, node: Any) -> None:
        if type(node) is AnyNode:
            node.__class__ = self._node_class
        elif isinstance(children := vars(node).get("_content"), dict | list):
            for child in children.values() if isinstance(children, dict) else children:
                self.attach_to_tree(child)


class Interpolator:
    """Resolves the settings of one sweep's trials. Use it inside `install_resolvers()`.

    Attributes:
        environment: The results of ${oc.env:}, by variable name.
    """

    def __init__(self) -> None:
        self.environment: dict[str, str] = {}
        self._counter = _ReadCounter()
        self._start_time = datetime.now()  # ${now:} is the same instant in all trials
        self._hydra_node = OmegaConf.create()
        self._previous_tree = OmegaConf.create()  # holds the cache of resolvers that have use_cache=True
        self._results: dict[tuple[int, str], dict[str, Any]] = {}

    @contextmanager
    def install_resolvers(self) -> Iterator[None]:
        """Provide ${demo:} and Hydra's resolvers to this thread. Only one thread is inside at a time.

        Hydra's own setup replaces the caller's resolvers, and its ${hydra:} reads the global HydraConfig.
        """
        resolvers: dict[str, Callable[..., Any]] = {
            "demo": lambda name: str(PACKAGE_DIRECTORY / "demo" / name),
            "now": self._start_time.strftime,
            "hydra": self._read_hydra_value,
            "oc.env": self._read_environment_variable,
            "python_version": _format_python_version,
        }
        with _RESOLVER_LOCK:
            # OmegaConf has no public way to read a resolver, which restoring it requires.
            registry = BaseContainer._resolvers
            previous = {name: registry[name] for name in resolvers if name in registry}
            for name, resolver in resolvers.items():
                registry[name] = _bind_to_thread(resolver, previous.get(name))
            try:
                yield
            finally:
                for name in resolvers.keys() - previous.keys():
                    del registry[name]
                registry.update(previous)

    def _read_hydra_value(self, path: str) -> Any:
        self._counter.attach_to_tree(self._hydra_node._get_root())
        return OmegaConf.select(self._hydra_node, path)

    def _read_environment_variable(self, name: str, *default: Any) -> str | None:
        if (value := oc.env(name, *default)) is not None:
            self.environment[name] = self._counter.count_read(value)
        return value

    def resolve_settings(self, settings: dict[str, Any], hydra_node: DictConfig) -> dict[str, Any]:
        """Return `settings` with interpolations resolved. ${hydra:KEY} reads `hydra_node`."""
        if "${" not in repr(settings):
            return settings
        # OmegaConf is slow, so it receives only the settings involved, and each distinct set of them once.
        involved = _select_involved_settings(_DEFAULTS | settings)
        if (cache_key := (id(hydra_node), repr(involved))) not in self._results:
            self._hydra_node = hydra_node
            tree = OmegaConf.create(nest_settings(involved))
            OmegaConf.copy_cache(self._previous_tree, tree)
            self._counter.read_count = self._counter.character_count = 0
            self._counter.attach_to_tree(tree)
            try:
                resolved: Any = OmegaConf.to_container(tree, resolve=True)
            except _LimitExceeded:
                raise ConfigError(
                    f"The interpolations of one trial exceed the limit of {MAX_INTERPOLATION_READS:,} "
                    f"reads or {MAX_INTERPOLATION_CHARACTERS:,} characters."
                ) from None
            self._previous_tree, self._results[cache_key] = tree, flatten_settings(resolved)
        return {key: self._results[cache_key].get(key, value) for key, value in settings.items()}


def _format_python_version(level: str = "minor") -> str:
    return ".".join(map(str, sys.version_info[: _VERSION_LENGTHS[level]]))


def _bind_to_thread(resolver: Callable[..., Any], fallback: Callable[..., Any] | None) -> Callable[..., Any]:
    """Return a registry entry that calls `resolver` on this thread, and `fallback` on the caller's others."""
    thread_id = threading.get_ident()

    def dispatch_call(root: Any, parent: Any, node: Any, arguments: tuple[Any, ...], text: Any) -> Any:
        if fallback is not None and threading.get_ident() != thread_id:
            return fallback(root, parent, node, arguments, text)
        return resolver(*arguments)

    return dispatch_call


def _select_involved_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that contain an interpolation, and those that one of them can reference."""
    interpolations = {key: text for key, value in settings.items() if "${" in (text := str(value))}
    if any(re.search(r"\$\{[^}]*\$\{", text) for text in interpolations.values()):
        return dict(settings)  # a nested interpolation can reference any key
    words = set(re.findall(r"[\w-]+", " ".join(interpolations.values())))
    return {
        key: value
        for key, value in settings.items()
        if key in interpolations or words.intersection(re.findall(r"[\w-]+", key))
    }


def find_referenced_names(source: str) -> set[str]:
    """Return the top-level keys that the interpolations in the YAML or override text `source` reference."""
    return set(re.findall(r"\$\{\s*(?:oc\.select:\s*)?\.*([\w-]+)", source))
