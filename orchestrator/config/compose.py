"""Composition of a validated SweepConfig from YAML files and overrides.

Hydra composes each distinct choice of config group options once, and each trial's values are merged over the
result. That costs a millisecond per trial, where composing each trial would cost a hundred.
"""

import itertools
import math
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from hydra.errors import HydraException
from hydra.types import RunMode
from msgspec import inspect as types
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from orchestrator.config.groups import (
    CUSTOM_MODEL,
    DEMO_MODEL,
    HYDRA_PLUGIN_MESSAGE,
    ComposedConfig,
    ConfigGroups,
)
from orchestrator.config.interpolation import Interpolator, find_referenced_names
from orchestrator.config.model_source import is_hub_name, parse_model_source
from orchestrator.config.number_references import NumberReferenceChecker
from orchestrator.config.overrides import (
    MAX_TRIALS,
    TRIAL_LIMIT_MESSAGE,
    Axes,
    parse_override,
    parse_sweep_file,
    to_arguments,
)
from orchestrator.config.schema import (
    DEFAULT_OUTPUT_DIR,
    SWEEP_SETTINGS,
    PreprocessConfig,
    SweepConfig,
    TrialConfig,
)
from orchestrator.config.secrets import (
    Leaf,
    check_masked_arguments,
    find_secrets,
    iterate_leaves,
    protect_secrets,
)
from orchestrator.config.settings import (
    EXTRA_INPUTS_KEY,
    MISSING,
    PREPROCESS_KEY,
    SETTING_TYPES,
    flatten_settings,
    has_type,
    is_sweep_setting,
    parse_sweep,
    parse_trial,
    to_canonical_key,
)
from orchestrator.config.validation import validate_sweep
from orchestrator.errors import ConfigError
from orchestrator.redaction import Secrets, redact_text, use_secrets

_PATH_KEYS = {
    "model.calib_data", "model.eval_data", "model.classes", "model.annotations", "model.plugins",
    "model.convert.weights", "calib.cache", "output_dir",
}  # fmt: skip
_INHERITABLE_FIELDS = [
    field.name for field in fields(PreprocessConfig) if field.name not in ("size", "inputs")
]


def compose_sweep(
    overrides: Sequence[str] | Mapping[str, Any],
    *,
    multirun: bool = True,
    config_dir: Path | None = None,
    config_name: str = "config",
) -> SweepConfig:
    """Compose and validate a sweep. `api.load_config` documents the parameters."""
    with _open_composer(overrides, ConfigGroups(config_dir), config_name) as composer:
        config = composer.compose_config(multirun)
        validate_sweep(config)
    return config


def salvage_sweep_settings(
    overrides: Sequence[str] | Mapping[str, Any], config_dir: Path | None, config_name: str
) -> SweepConfig | None:
    """Return the sweep-wide settings of a sweep that `compose_sweep` rejects, so that it can be recorded.

    Returns None if even its `output_dir` is unknown.
    """
    with suppress(ConfigError):
        groups = ConfigGroups(config_dir if config_dir and config_dir.is_dir() else None, salvage=True)
        with _open_composer(overrides, groups, config_name) as composer:
            return composer.salvage_settings()
    return None


@contextmanager
def _open_composer(
    overrides: Sequence[str] | Mapping[str, Any], groups: ConfigGroups, config_name: str
) -> Iterator["_Composer"]:
    """Convert the errors of the block to a ConfigError with no secret in its message."""
    interpolator = Interpolator()
    composer = _Composer(groups, interpolator, config_name, to_arguments(overrides))
    try:
        with interpolator.install_resolvers():
            yield composer
    except RecursionError:
        raise ConfigError(
            "A defaults list or an interpolation includes itself, or nests too deeply."
        ) from None
    except (
        ConfigError,
        HydraException,
        OmegaConfBaseException,
        yaml.YAMLError,
        ValueError,
        OSError,
    ) as error:
        with use_secrets(composer.find_secrets()):
            raise ConfigError(redact_text(_describe_error(error))) from None


def _describe_error(error: BaseException) -> str:
    if not str(error) and error.__cause__:  # Hydra's wrapper of an OmegaConf error
        return _describe_error(error.__cause__)
    message = re.split("Config search path|full_key", str(error))[0].strip()
    if isinstance(error, GrammarParseError):
        return f"{error.full_key}: invalid interpolation: {message}"
    return message


class _Composer:
    def __init__(
        self, groups: ConfigGroups, interpolator: Interpolator, config_name: str, arguments: list[str]
    ) -> None:
        self._groups, self._interpolator = groups, interpolator
        self._config_name, self._arguments = config_name, arguments
        self._current_settings: dict[str, Any] = {}  # resolved, of the trial that is being composed
        self._variable_leaves: set[Leaf] = set()
        self._number_checker = NumberReferenceChecker(
            arguments, groups.number_texts, interpolator.environment
        )

    def compose_config(self, multirun: bool) -> SweepConfig:
        # The trial count is checked before any trial is composed.
        combinations, has_sweep_file = self._expand_sweep(multirun)
        trials, sweeps = zip(*map(self._compose_trial, combinations), strict=True)
        sweep: SweepConfig = sweeps[0]
        for key in SWEEP_SETTINGS:
            if any(getattr(other, key) != getattr(sweep, key) for other in sweeps):
                raise ConfigError(f"{key} applies to the whole sweep, so it cannot differ between trials.")
        if has_sweep_file and sweep.gates.enabled is None:  # a sweep in a file is one that recurs
            sweep = replace(sweep, gates=replace(sweep.gates, enabled=True))
        config = replace(sweep, trials=list(trials))
        return protect_secrets(config, self._interpolator.environment, self._variable_leaves)

    def find_secrets(self) -> Secrets:
        """Return the secrets that composition has read so far."""
        leaves = iterate_leaves(self._current_settings)
        return find_secrets(leaves, self._interpolator.environment, self._variable_leaves)

    def salvage_settings(self) -> SweepConfig | None:
        """Compose the sweep-wide settings from the arguments and files that are valid."""
        overrides = {}
        for argument in self._arguments:
            with suppress(ConfigError):
                key, (value, *_) = parse_override(argument, self._groups.list_glob_options)
                if not self._is_group_choice(key, value) or self._groups.has_option(key, value):
                    overrides[key] = value
        try:
            composed = self._compose_files(overrides)
        except HydraException:  # a defaults list names a missing file
            if "output_dir" not in overrides:
                return None
            composed = self._groups.compose_files(None, {})
        file_settings = (
            flatten_settings(sweep) if isinstance(sweep := composed.tree.get("sweep"), dict) else {}
        )
        merged = composed.settings | file_settings | overrides
        settings = {"gates.enabled": "sweep" in overrides or bool(file_settings)}
        variables = {
            key: value for key, value in merged.items() if key.partition(".")[0] in self._user_variables
        }
        for key in filter(is_sweep_setting, merged):
            try:
                value = self._interpolator.resolve_settings(
                    variables | {key: merged[key]}, composed.hydra_node
                )[key]
                parse_sweep({key: value})
                settings[key] = value
            except (ConfigError, OmegaConfBaseException):
                if key == "output_dir":
                    return None
        config = parse_sweep(_add_output_directory(settings))
        leaves = iterate_leaves(variables)
        return protect_secrets(config, self._interpolator.environment, leaves)

    def _expand_sweep(self, multirun: bool) -> tuple[list[dict[str, Any]], bool]:
        """Return each trial's overrides, and whether a sweep file contributed to them."""
        axes = dict(parse_override(argument, self._groups.list_glob_options) for argument in self._arguments)
        multirun = multirun or axes.get("hydra.mode") == ["MULTIRUN"]
        for key in [key for key in axes if key.startswith(("hydra.", "hydra/"))]:
            if key[len("hydra.") :].startswith(("launcher", "sweeper")):
                raise ConfigError(HYDRA_PLUGIN_MESSAGE)
            del axes[key]  # the rest configure Hydra's directories and logs, which are not written
        swept_keys = [key for key, values in axes.items() if len(values) > 1]
        first_values = {key: values[0] for key, values in axes.items()}
        if (
            swept_keys
            and not multirun
            and self._compose_files(first_values).hydra["mode"] != RunMode.MULTIRUN
        ):
            raise ConfigError(f"{swept_keys[0]} has several values. Add -m to sweep them.")

        combinations: list[dict[str, Any]] = []
        has_sweep_file = False
        group_axes = {key: axes[key] for key in swept_keys if self._is_group_choice(key, first_values[key])}
        for choices in _combine_axes(group_axes):  # each choice of files can define its own sweep
            file_axes = self._read_file_axes(self._compose_files(first_values | choices))
            has_sweep_file = has_sweep_file or bool(file_axes)
            if "model" in axes and "model.path" in file_axes:
                file_axes = _remove_group(file_axes, "model")  # they describe the model that was overridden
            chosen_axes = {group: [option] for group, option in choices.items()}
            combinations += _combine_axes(file_axes | axes | chosen_axes, len(combinations))
        return combinations, has_sweep_file

    def _is_group_choice(self, key: str, value: Any) -> bool:
        if value is None or isinstance(value, Mapping) or "." in key:
            return False
        if key in SETTING_TYPES and not has_type(key, types.DataclassType):
            return self._groups.has_option(key, value)  # a directory named like a setting, such as backend/
        return bool(self._groups.list_options(key))

    def _compose_files(self, overrides: Mapping[str, Any]) -> ComposedConfig:
        choices = {key: value for key, value in overrides.items() if self._is_group_choice(key, value)}
        if not isinstance(overrides.get("model"), Mapping):
            composed = self._groups.compose_files(self._config_name, choices)
            path = overrides.get("model.path", composed.settings.get("model.path"))
            if (
                "model" in choices
                or str(path).startswith("${demo:")
                or composed.get_choice("model") != DEMO_MODEL
                or self._groups.is_user_option("model", DEMO_MODEL)
            ):
                return composed
        # A model that is defined inline must not inherit the demo's datasets.
        return self._groups.compose_files(self._config_name, choices | {"model": CUSTOM_MODEL})

    def _read_file_axes(self, composed: ComposedConfig) -> Axes:
        """Return the axes under `sweep` and `hydra.sweeper.params`."""
        sweep = composed.tree.get("sweep") or {}
        if not isinstance(sweep, dict):
            raise ConfigError("A sweep file contains 'setting: [values]' lines. Select one with +sweep=NAME.")
        if composed.get_choice("sweep") and composed.tree.get("sweep") == {}:
            raise ConfigError(f"The sweep file {composed.get_choice('sweep')}.yaml is empty.")
        list_options = self._groups.list_glob_options
        params = flatten_settings(composed.hydra["sweeper"].get("params") or {})
        sweeper_axes = dict(parse_override(f"{key}={text}", list_options) for key, text in params.items())
        return parse_sweep_file(sweep, list_options) | sweeper_axes

    def _compose_trial(self, overrides: dict[str, Any]) -> tuple[TrialConfig, SweepConfig]:
        composed = self._compose_files(overrides)
        settings, has_preset = self._merge_settings(composed, overrides)
        try:
            self._current_settings = self._interpolator.resolve_settings(settings, composed.hydra_node)
        except OmegaConfBaseException:
            self._number_checker.check_settings(
                settings, {}
            )  # oc.decode fails on 0,5 with a parser's message
            raise
        self._number_checker.check_settings(settings, self._current_settings)
        settings = {}
        for key, value in self._current_settings.items():
            if key in SETTING_TYPES or key.partition(".")[0] not in self._user_variables:
                settings[key] = _to_absolute_path(key, value)
            else:
                self._variable_leaves.update(iterate_leaves(value, key))
        check_masked_arguments(settings, self._interpolator.environment)
        settings = _add_output_directory(settings)
        trial = parse_trial(settings)
        if parse_model_source(trial.model.path).is_pytorch and not has_preset:
            unset = tuple(
                name for name in _INHERITABLE_FIELDS if settings.get(f"{PREPROCESS_KEY}.{name}") is None
            )
            trial = replace(trial, model=replace(trial.model, inherited_preprocess_fields=unset))
        return trial, parse_sweep(settings)

    def _merge_settings(
        self, composed: ComposedConfig, overrides: dict[str, Any]
    ) -> tuple[dict[str, Any], bool]:
        """Merge `overrides` over `composed`. Also return whether the result uses a preprocessing preset.

        OmegaConf.merge does not fit: keys can be dotted, null resets a group, and a preset replaces one.
        """
        tree, model_name = dict(composed.tree), composed.get_choice("model")
        has_root_preset = bool(composed.get_choice("preprocess"))
        values = {key: value for key, value in overrides.items() if not self._is_group_choice(key, value)}
        layers = [
            {"model.name": None if model_name == CUSTOM_MODEL else model_name},
            {"model": tree.pop("model", {})},
            ({PREPROCESS_KEY: None} if has_root_preset else {}) | tree,
            {"model": values.pop("model", {})},
            values,
        ]
        merged: dict[str, Any] = {}
        has_preset = False
        for layer in layers:
            settings = {to_canonical_key(key): value for key, value in flatten_settings(layer).items()}
            # The preset applies first, so that the layer's other values modify it.
            for key, value in sorted(settings.items(), key=lambda item: item[0] != PREPROCESS_KEY):
                if key == PREPROCESS_KEY:
                    has_preset = value is not None or has_root_preset
                if key == PREPROCESS_KEY and value is not None:
                    merged = _remove_group(merged, key) | self._load_preset(value)
                elif value is None:
                    merged = _remove_group(merged, key) | {key: None}
                else:
                    merged[key] = value
        return {key: value for key, value in merged.items() if key.partition(".")[0] != "sweep"}, has_preset

    def _load_preset(self, name: Any) -> dict[str, Any]:
        settings = self._groups.compose_files(None, {"preprocess": name}).settings
        return {to_canonical_key(key): value for key, value in settings.items()}

    @cached_property
    def _user_variables(self) -> set[str]:
        """Top-level keys that are not settings, but that an interpolation references, such as data_root."""
        source = self._groups.read_all_files() + " ".join(self._arguments)
        return find_referenced_names(source) - SETTING_TYPES.keys()


def _combine_axes(axes: Axes, previous_count: int = 0) -> Iterator[dict[str, Any]]:
    if previous_count + math.prod(map(len, axes.values())) > MAX_TRIALS:
        raise ConfigError(TRIAL_LIMIT_MESSAGE)
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))


def _add_output_directory(settings: dict[str, Any]) -> dict[str, Any]:
    directory = DEFAULT_OUTPUT_DIR if settings.get("output_dir") is None else settings["output_dir"]
    return settings | {"output_dir": _to_absolute_path("output_dir", directory)}


def _remove_group(settings: Mapping[str, Any], group: str) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not key.startswith(f"{group}.")}


def _is_path(key: str, text: str) -> bool:
    if key == "model.path":
        return not is_hub_name(text)
    if key == "model.text.tokenizer":
        return text.endswith(".json") or os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111
    return key in _PATH_KEYS or (key.startswith(f"{EXTRA_INPUTS_KEY}.") and text.endswith(".npy"))


def _to_absolute_path(key: str, value: Any) -> Any:
    """Return `value` as an absolute path if the setting `key` is a path, or else unchanged."""
    if key == "model.plugins" and isinstance(value, list):
        return [_to_absolute_path(key, item) for item in value]
    if isinstance(value, str) and value not in ("", MISSING) and _is_path(key, value):
        if re.match(r"[A-Za-z][\w+.-]+://", value):  # Path would drop a slash, and so hide it from redaction
            raise ConfigError(
                f"'{key}={value}' is a URI, but a local path is expected."
            )  # the caller redacts
        # Path.expanduser raises for an unknown user.
        path = str(Path(os.path.expanduser(value)).absolute())  # noqa: PTH111
        if path.isascii():
            return path
        # macOS writes accents as separate characters, and Linux compares names byte by byte.
        spellings = [path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path)]
        return next(filter(os.path.lexists, spellings), path)
    return value
