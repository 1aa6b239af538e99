"""Composition of the config groups' YAML files by Hydra.

The loader is private, so GlobalHydra and HydraConfig, which a calling Hydra application owns, are not used.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.errors import ConfigCompositionException
from hydra.plugins.config_source import ConfigLoadError
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from orchestrator.config.files import ConfigFileSource, NumberCallback, check_suffixes, read_config_text
from orchestrator.config.model_source import is_hub_name
from orchestrator.config.numbers import NumberText
from orchestrator.config.settings import flatten_settings, suggest_name
from orchestrator.errors import ConfigError

PACKAGE_DIRECTORY = Path(__file__).parents[1]
# conf/ is inside the package when it is installed, and next to it in a checkout.
BUILT_IN_DIRECTORY = (
    PACKAGE_DIRECTORY if (PACKAGE_DIRECTORY / "conf").is_dir() else PACKAGE_DIRECTORY.parent
) / "conf"
HYDRA_PLUGIN_MESSAGE = (
    "Hydra's launchers and sweepers do not apply: the orchestrator plans the whole sweep and runs each trial "
    "in its own process. Use executor= to choose where, and jobs= to set the concurrency."
)
CUSTOM_MODEL = "custom"  # the option of the model group that sets no defaults
DEMO_MODEL = "digits"


@dataclass(frozen=True)
class ComposedConfig:
    """Hydra's result for one choice of options. Interpolations are unresolved."""

    tree: dict[str, Any]  # without the `hydra` key
    hydra: dict[str, Any]
    hydra_node: DictConfig  # `hydra`, attached to the full config

    @cached_property
    def settings(self) -> dict[str, Any]:
        return flatten_settings(self.tree)

    def get_choice(self, group: str) -> str | None:
        option: str | None = self.hydra["runtime"]["choices"].get(group)
        return option


class _Repository(ConfigRepository):
    def __init__(self, search_path: ConfigSearchPath, salvage: bool, on_number: NumberCallback) -> None:
        self._salvage, self._on_number = salvage, on_number
        super().__init__(search_path)

    def initialize_sources(self, config_search_path: ConfigSearchPath) -> None:
        """Read every directory with our reader, including those that `hydra.searchpath` adds."""
        super().initialize_sources(config_search_path)
        self.sources = [
            ConfigFileSource(source.provider, source.path, self._salvage, self._on_number)
            if source.scheme() == "file"
            else source
            for source in self.sources
        ]

    def get_schema_source(self) -> NoReturn:
        """Stop Hydra 1.3 from validating our files against the caller's ConfigStore nodes of equal name."""
        raise ConfigLoadError


class ConfigGroups:
    """The YAML files in `config_dir` and the built-in ones. Each choice of options is composed once."""

    def __init__(self, config_dir: Path | None, *, salvage: bool = False) -> None:
        """`salvage` is as for ConfigFileSource."""
        if config_dir is not None and not config_dir.is_dir():
            raise ConfigError(f"--config-dir: there is no directory {config_dir}.")
        self._user_directories = [] if config_dir is None else [config_dir]
        self._directories = [*self._user_directories, BUILT_IN_DIRECTORY]
        self._composed: dict[tuple[str | None, ...], ComposedConfig] = {}
        self._options: dict[str, list[str]] = {}
        # By root file: the groups that its defaults list lacks. Hydra needs a + before exactly those.
        self._appended_groups: dict[str | None, set[str]] = {}
        self.number_texts: dict[NumberText, None] = {}  # an ordered set, from the files composed so far

        if type(version.getbase()) is object:  # Hydra 1.3 with no application, which would default to 1.1
            version.setbase("1.3")
        # Unlike with Hydra's own --config-dir, a user's file shadows a built-in one of the same name.
        search_path = create_config_search_path(f"file://{self._directories[0].absolute()}")
        search_path.append("built-in", f"file://{BUILT_IN_DIRECTORY}", SearchPathQuery("main"))
        self._loader = ConfigLoaderImpl(search_path)
        # A lambda, because Hydra deep-copies the repository, and with it the object of a bound method.
        self._loader.repository = _Repository(
            search_path, salvage, lambda text: self.number_texts.setdefault(text)
        )

    def list_options(self, group: str) -> list[str]:
        if group not in self._options:
            self._options[group] = _list_file_stems(self._directories, group)
        return self._options[group]

    def list_glob_options(self, key: str) -> list[str]:
        """Return the options that glob() filters: the user's files if there are any, else the built-in."""
        group = key.removeprefix("model.")
        check_suffixes(file for directory in self._user_directories for file in (directory / group).glob("*"))
        # The other built-in models are only examples.
        built_in_options = [DEMO_MODEL] if group == "model" else self.list_options(group)
        options = _list_file_stems(self._user_directories, group) or built_in_options
        return [option for option in options if option != CUSTOM_MODEL]

    def has_option(self, group: str, option: Any, suffix: str = ".yaml") -> bool:
        name = str(option).removesuffix(suffix) + suffix
        return not name.startswith("/") and any((path / group / name).is_file() for path in self._directories)

    def is_user_option(self, group: str, option: str) -> bool:
        return any((path / group / f"{option}.yaml").is_file() for path in self._user_directories)

    def read_all_files(self) -> str:
        """Return the concatenated root files and group files of the first directory."""
        files = [file for pattern in ("*.yaml", "*/*.yaml") for file in self._directories[0].glob(pattern)]
        texts = []
        for file in filter(Path.is_file, files):
            with suppress(ConfigError):  # reported if the file is composed
                texts.append(read_config_text(file))
        return "\n".join(texts)

    def compose_files(self, config_name: str | None, choices: Mapping[str, Any]) -> ComposedConfig:
        """Compose the root file `config_name` with `choices`, which maps groups to options."""
        key = (config_name, *(f"{group}={option}" for group, option in choices.items()))
        if key not in self._composed:
            for group, option in choices.items():
                self._check_option(group, option)
            config = self._load_configuration(config_name, choices)
            tree: Any = OmegaConf.to_container(config)
            hydra = tree.pop("hydra")
            composed = ComposedConfig(tree, hydra, config.hydra)
            if {composed.get_choice(f"hydra/{kind}") for kind in ("launcher", "sweeper")} - {None, "basic"}:
                raise ConfigError(HYDRA_PLUGIN_MESSAGE)
            self._composed[key] = composed
        return self._composed[key]

    def _load_configuration(self, config_name: str | None, choices: Mapping[str, Any]) -> DictConfig:
        appended_groups = self._appended_groups.setdefault(config_name, set())
        overrides = [
            f'{"+" * (group in appended_groups)}{group}="{str(option).removesuffix(".yaml")}"'
            for group, option in choices.items()
        ]
        try:
            return self._loader.load_configuration(config_name, overrides, RunMode.RUN, from_shell=False)
        except ConfigCompositionException as error:
            if re.search("Could not find 'hydra/(launcher|sweeper)/", str(error)):
                raise ConfigError(HYDRA_PLUGIN_MESSAGE) from None
            missing_groups = {group for group in choices if f"Could not override '{group}'" in str(error)}
            if missing_groups <= appended_groups:
                raise
        appended_groups |= missing_groups
        return self._load_configuration(config_name, choices)

    def _check_option(self, group: str, option: Any) -> None:
        if self.has_option(group, option):
            return
        name, options = str(option), self.list_options(group)
        hint = suggest_name(name, options)
        if is_hub_name(name) or name.endswith((".onnx", ".pb", ".prototxt")):
            hint = f" For {'a name' if is_hub_name(name) else 'a file'}, write model.path={name}."
        elif self.has_option(group, name, ".yml"):
            hint = f" Hydra reads only .yaml files: rename {name.removesuffix('.yml')}.yml."
        elif not hint:
            hint = f" Put your own in DIR/{group}/NAME.yaml, with --config-dir DIR."
        raise ConfigError(f"{group}={name} is not one of {', '.join(options)}.{hint}")


def _list_file_stems(directories: list[Path], group: str) -> list[str]:
    return sorted({file.stem for directory in directories for file in (directory / group).glob("*.yaml")})
