"""Reading of one config file, in place of Hydra's reader, which has no limits and follows YAML 1.1."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigLoadError, ConfigResult
from omegaconf import OmegaConf

from orchestrator.config.numbers import NumberText, check_separators, find_single_number, has_separators
from orchestrator.config.settings import SETTING_TYPES, to_canonical_key
from orchestrator.config.yaml_files import check_yaml_limits, translate_yaml_errors
from orchestrator.errors import ConfigError
from orchestrator.limits import MAX_YAML_BYTES

# Receives each text with separators whose key is not a setting.
NumberCallback = Callable[[NumberText], None]

MAX_CONFIG_NODES = 20_000  # below MAX_YAML_NODES, because Hydra copies each value many times
MAX_FILE_INTERPOLATIONS = 5_000
MAX_DEFAULTS_READS = 1_000  # of included files, in one composition
_TAG_PREFIX = "tag:yaml.org,2002:"
_UNREAD_SUFFIXES = (".yml", ".YAML", ".YML")
_NO_BREAK_INDENT = re.compile(r"(?m)^ *(- +)?([\w.+]+:|-)?\xa0")
_HEADER_LENGTH = 512  # Hydra looks this far for `# @package`
# YAML 1.1 reads 016 as 14 and 1:30 as 90. They stay strings, which a numeric setting reads as decimal.
_NON_DECIMAL_NUMBER = re.compile(r"[-+]?(0[\d_]+|[\d_]+(:\d+)+(\.[\d_]*)?)")
_EXPONENT_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+")  # YAML 1.1 lacks 1e-3


class _ConfigLoader(yaml.SafeLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag: str = super().resolve(kind, value, implicit)
        if kind is yaml.ScalarNode and implicit[0]:
            if tag == f"{_TAG_PREFIX}timestamp" or _NON_DECIMAL_NUMBER.fullmatch(value):
                return f"{_TAG_PREFIX}str"
            if _EXPONENT_NUMBER.fullmatch(value):
                return f"{_TAG_PREFIX}float"
        return tag


def _construct_path(loader: yaml.SafeLoader, node: Any) -> str:
    return str(Path(*loader.construct_sequence(node)))


for _name in ("Path", "PosixPath"):  # as OmegaConf.save writes paths
    _ConfigLoader.add_constructor(f"{_TAG_PREFIX}python/object/apply:pathlib.{_name}", _construct_path)


class _CountedHeader(dict[str, str | None]):
    """Hydra loads a file once, but reads its header whenever a defaults list includes it."""

    def __init__(self, header: dict[str, str | None], counter: Iterator[int]) -> None:
        super().__init__(header)
        self._counter = counter

    def __getitem__(self, key: str) -> str | None:
        if next(self._counter, None) is None:
            raise ConfigError(
                f"The defaults lists exceed the limit of {MAX_DEFAULTS_READS:,} reads of a file."
            )
        return super().__getitem__(key)


class ConfigFileSource(FileConfigSource):
    """A directory of config files. With `salvage`, an invalid file yields only its `output_dir` line."""

    def __init__(self, provider: str, path: str, salvage: bool, on_number: NumberCallback) -> None:
        super().__init__(provider, path)
        self._salvage, self._on_number = salvage, on_number
        self._read_counter = iter(range(MAX_DEFAULTS_READS))  # Hydra copies a source for each composition

    def is_config(self, config_path: str) -> bool:
        path = Path(self.path, self._normalize_file_name(config_path))
        if not (path.is_file() or self._salvage):  # a built-in file of that name must not replace the user's
            check_suffixes(path.with_suffix(suffix) for suffix in _UNREAD_SUFFIXES)
        return path.is_file()

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        if not path.exists():
            raise ConfigLoadError(f"Config not found : {path}")
        text = ""
        try:
            tree = parse_config_text(text := read_config_text(path), path, self._on_number)
        except ConfigError:
            if not self._salvage:
                raise
            tree = {}
            with suppress(ConfigError):
                tree = parse_config_text(
                    "".join(re.findall(r"(?m)^output_dir:.*\n?", text)), path, self._on_number
                )
        return ConfigResult(
            config=OmegaConf.create(tree),
            path=f"{self.scheme()}://{self.path}",
            provider=self.provider,
            header=_CountedHeader(self._get_header_dict(text[:_HEADER_LENGTH]), self._read_counter),
        )


def check_suffixes(paths: Iterable[Path]) -> None:
    """Raise ConfigError if one of `paths` is a YAML file that Hydra would ignore because of its suffix."""
    for path in paths:
        if path.suffix in _UNREAD_SUFFIXES and path.is_file() and not path.with_suffix(".yaml").exists():
            raise ConfigError(f"Hydra reads only .yaml files: rename {path} to {path.stem}.yaml.")


def read_config_text(path: Path) -> str:
    """Decode a file in one of YAML's encodings: UTF-8, UTF-16 or UTF-32."""
    with path.open("rb") as file:
        content = file.read(MAX_YAML_BYTES + 1)
    if len(content) > MAX_YAML_BYTES:
        raise ConfigError(f"{path} has more than {MAX_YAML_BYTES:,} bytes, the limit for a YAML file.")
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from None


def parse_config_text(text: str, path: Path, on_number: NumberCallback) -> dict[Any, Any] | list[Any]:
    """Return the content of the config file at `path`. Raises ConfigError, which names the line."""
    if match := _NO_BREAK_INDENT.search(text):
        line = text.count("\n", 0, match.end()) + 1
        raise ConfigError(f"{path}, line {line}: replace the no-break space (U+00A0) with a space.")
    if text.count("${") > MAX_FILE_INTERPOLATIONS:
        raise ConfigError(
            f"{path} has more than {MAX_FILE_INTERPOLATIONS:,} interpolations, which is the limit."
        )
    with translate_yaml_errors(path):
        check_yaml_limits(text, path, MAX_CONFIG_NODES)
        # A trailing `---` starts an empty document.
        documents = [node for node in yaml.compose_all(text, _ConfigLoader) if node.value != ""]
        if len(documents) > 1:
            line = documents[1].start_mark.line + 1
            raise ConfigError(f"{path}, line {line}: expected one YAML document. Remove the --- above.")
        for node in documents:
            _check_node(node, "", {}, path, on_number)
        tree = _ConfigLoader("").construct_document(documents[0]) if documents else None
    if isinstance(tree, dict | list):
        return tree
    if tree is not None:
        hint = f" {tree} is not a setting." if re.fullmatch(r"[\w.]+=[\d,.]*", str(tree)) else ""
        raise ConfigError(f"{path}: expected 'setting: value' lines, got one {type(tree).__name__}.{hint}")
    return {}


def _check_node(
    node: yaml.Node, key: str, lines_by_key: dict[str, int], path: Path, on_number: NumberCallback
) -> None:
    """Reject what YAML would silently misread: a key that is set twice, and separators in numbers."""
    if isinstance(node, yaml.MappingNode):
        names: dict[str, int] = {}
        for name_node, value_node in node.value:
            name, line = str(name_node.value), name_node.start_mark.line + 1
            if name_node.tag == f"{_TAG_PREFIX}merge":
                continue
            if node.flow_style and name.isdecimal() and value_node.value == "":
                raise ConfigError(
                    f"{path}, line {line}: the comma before {name} ends a value. Write decimals with a "
                    "point, and thousands with no separator."
                )
            child_key = f"{key}.{name}" if key else name
            # A nested key can also repeat a dotted one.
            is_leaf = not isinstance(value_node, yaml.MappingNode)
            if first_line := names.get(name) or (is_leaf and lines_by_key.get(child_key)):
                raise ConfigError(
                    f"{path}, line {line}: duplicate key {child_key}, set on line {first_line}."
                )
            names[name] = line
            if is_leaf:
                lines_by_key[child_key] = line
            _check_node(value_node, child_key, lines_by_key, path, on_number)
    elif isinstance(node, yaml.SequenceNode):
        if node.flow_style and all(isinstance(item, yaml.ScalarNode) for item in node.value):
            _check_number(key, _join_items(node), node, path, on_number)
        for item in node.value:
            if not isinstance(item, yaml.SequenceNode):  # only a setting that is a list has nested lists
                _check_node(item, key, {}, path, on_number)
    else:
        _check_number(key, node.value, node, path, on_number)


def _join_items(node: yaml.SequenceNode) -> str:
    """Return a flow list's content, with a space after each comma that the file follows with one."""
    text, end_index = "", None
    for item in node.value:
        separator = "" if end_index is None else "," if item.start_mark.index == end_index + 1 else ", "
        text, end_index = f"{text}{separator}{item.value}", item.end_mark.index
    return text


def _check_number(key: str, text: str, node: yaml.Node, path: Path, on_number: NumberCallback) -> None:
    if not has_separators(text):
        return
    key = to_canonical_key(re.sub(r"^(sweep\.|hydra\.sweeper\.params\.)?\+*", "", key))
    location = f"{path}, line {node.start_mark.line + 1}"
    in_brackets, keys = isinstance(node, yaml.SequenceNode), _list_matching_settings(key)
    if key not in SETTING_TYPES:
        on_number(NumberText(key, text, location, in_brackets))
    if keys and all(find_single_number(key, text, in_brackets=in_brackets) is not None for key in keys):
        try:
            check_separators(keys[0], text, in_brackets=in_brackets)
        except ConfigError as error:
            raise ConfigError(f"{location}: {error}") from None


@lru_cache(maxsize=1024)
def _list_matching_settings(key: str) -> list[str]:
    """Return the settings that `key` can be. A file does not state which group it is composed into."""
    return [key] if key in SETTING_TYPES else [name for name in SETTING_TYPES if name.endswith(f".{key}")]
