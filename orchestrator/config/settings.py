"""Conversion between config objects and settings, which are flat mappings with the users' dotted keys."""

import difflib
import json
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import is_dataclass, replace
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import inspect as types

from orchestrator.config.schema import (
    DERIVED_INPUTS,
    PLUGIN_SETTINGS,
    SWEEP_SETTINGS,
    ModelConfig,
    SweepConfig,
    TrialConfig,
)
from orchestrator.config.secrets import to_public_value
from orchestrator.errors import ConfigError
from orchestrator.redaction import get_secrets

_Config = TypeVar("_Config", TrialConfig, SweepConfig)

MISSING = "???"  # OmegaConf's marker of a mandatory value
PREPROCESS_KEY = "model.preprocess"
EXTRA_INPUTS_KEY = "model.preprocess.inputs"
# For these, a single string stands for a list of one.
STRING_LIST_KEYS = (
    "model.keep_float", "model.plugins", "model.outputs", "model.text.columns", "model.tags",
    "model.convert.inputs", "model.convert.outputs", "tensorrt.tactic_sources",
)  # fmt: skip
_COLUMN_KEYS = ("model.text.columns", "model.table.label_column")  # a heading, or a 1-based number
_PADDED_NUMBER = re.compile(r"[-+]?0\d+(\.\d*)?")
_INHERITED_FIELDS_KEY = "model.inherited_preprocess_fields"
_PLUGIN_KEYS = tuple(f"model.{name}" for name in PLUGIN_SETTINGS)
_FREE_FORM_PREFIXES = tuple(f"{group}." for group in (EXTRA_INPUTS_KEY, *_PLUGIN_KEYS))  # any key is valid
_EXTRA_INPUT_FORMAT = f"a number, a list of numbers, a .npy file, or one of {', '.join(DERIVED_INPUTS)}"
_SHAPES_FORMAT = "model.shapes takes {INPUT: {min: [...], opt: [...], max: [...]}}, with sizes of 1 or more."
_TYPE_DESCRIPTIONS = {
    "int": "an integer", "float": "a number", "str": "a string", "bool": "true or false",
    "array": "a list", "object": "a group of settings", "null": "null",
}  # fmt: skip


def get_union_members(value_type: types.Type) -> tuple[types.Type, ...]:
    return value_type.types if isinstance(value_type, types.UnionType) else (value_type,)


def _collect_setting_types(group_type: types.Type, prefix: str = "") -> dict[str, types.Type]:
    setting_types = {}
    for member in get_union_members(group_type):
        if isinstance(member, types.DataclassType):
            for field in member.fields:
                setting_types[prefix + field.name] = field.type
                setting_types |= _collect_setting_types(field.type, f"{prefix}{field.name}.")
    return setting_types


SETTING_TYPES = {
    key: value_type
    for config_type in types.multi_type_info([TrialConfig, SweepConfig])
    for key, value_type in _collect_setting_types(config_type).items()
    if key not in ("trials", "secrets", _INHERITED_FIELDS_KEY)
}


def to_canonical_key(key: str) -> str:
    """Expand `preprocess`, which is short for `model.preprocess`."""
    return f"model.{key}" if key.partition(".")[0] == "preprocess" else key


def is_sweep_setting(key: str) -> bool:
    return key.partition(".")[0] in SWEEP_SETTINGS


@cache
def has_type(key: str, value_type: type[types.Type]) -> bool:
    """Return whether the setting `key` accepts a value of `value_type`."""
    if key.startswith(_FREE_FORM_PREFIXES):
        return value_type is types.ListType
    members = get_union_members(SETTING_TYPES[key]) if key in SETTING_TYPES else ()
    return any(isinstance(member, value_type) for member in members)


def flatten_settings(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Convert nested dictionaries to one with dotted keys."""
    settings: dict[str, Any] = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict):
            settings |= flatten_settings(value, f"{key}.")
        else:
            settings[key] = value
    return settings


def nest_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Invert `flatten_settings`. The name of a model input stays one key, even if it contains dots."""
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        *groups, name = key.split(".")
        if groups[:2] == ["model", "shapes"] and len(groups) > 2:
            groups[2:] = [".".join(groups[2:])]
        if key.startswith(f"{EXTRA_INPUTS_KEY}."):
            groups, name = EXTRA_INPUTS_KEY.split("."), key.removeprefix(f"{EXTRA_INPUTS_KEY}.")
        node = tree
        for group in groups:
            if not isinstance(node.get(group), dict):
                node[group] = {}
            node = node[group]
        node[name] = value
    return tree


def to_settings(config: TrialConfig | SweepConfig, *, as_templates: bool = False) -> dict[str, Any]:
    """Return the settings of a trial, or the sweep-wide settings of a sweep, with no secret in them.

    With `as_templates`, text is escaped so that only the secrets' interpolations resolve.
    """
    secrets = get_secrets()
    if isinstance(config, SweepConfig):
        config, secrets = replace(config, trials=[], secrets={}), secrets | config.secrets
    settings = flatten_settings(msgspec.json.decode(msgspec.json.encode(config)))
    settings.pop("trials", None)
    for name in settings.pop(_INHERITED_FIELDS_KEY, ()):
        settings.pop(f"{PREPROCESS_KEY}.{name}", None)
    return {
        key: to_public_value(key, value, secrets, as_template=as_templates) if value else value
        for key, value in settings.items()
    }


def get_default_settings(model: ModelConfig) -> dict[str, Any]:
    """Return the default of every setting. Of the optional groups, only those in `model` are expanded."""
    defaults = to_settings(TrialConfig(model)) | to_settings(SweepConfig())
    if model.detection is not None:
        defaults.setdefault("model.detection.label_format", None)  # UNSET
    return defaults


def suggest_name(word: str, candidates: Iterable[str]) -> str:
    """Return " Did you mean X?" for the candidate closest to `word`, or "" if none is close."""
    matches = difflib.get_close_matches(word.lower(), list(candidates), n=1, cutoff=0.6)
    return f" Did you mean {matches[0]}?" if matches else ""


def parse_trial(settings: Mapping[str, Any]) -> TrialConfig:
    """Validate the keys and types of the per-trial `settings`. None selects a setting's default."""
    values = _read_values({key: value for key, value in settings.items() if not is_sweep_setting(key)})
    if isinstance(name := values.get("model"), str):
        raise ConfigError(f"A root config file selects a model file with 'defaults: [{{model: {name}}}]'.")
    if values.get("model.path", MISSING) == MISSING:
        raise ConfigError("model.path is not set. Add model.path=FILE.onnx.")
    return _convert_values(values, TrialConfig)


def parse_sweep(settings: Mapping[str, Any]) -> SweepConfig:
    """Like `parse_trial`, for the sweep-wide `settings`. The result has no trials."""
    values = _read_values({key: value for key, value in settings.items() if is_sweep_setting(key)})
    return _convert_values(values, SweepConfig)


def _read_values(settings: Mapping[str, Any]) -> dict[str, Any]:
    for key in settings:
        _check_key(key)
    return {key: _coerce_value(key, value) for key, value in settings.items() if value is not None}


def _convert_values(values: Mapping[str, Any], config_type: type[_Config]) -> _Config:
    for key, value in values.items():
        _check_value(key, value)
    try:
        config: _Config = _fill_defaults(msgspec.convert(nest_settings(values), config_type, strict=False))
    except msgspec.ValidationError as error:
        raise ConfigError(_explain_validation_error(str(error), values)) from None
    return config


def _check_key(key: str) -> None:
    if key.startswith("model.shapes."):
        if key.count(".") < 3 or not key.endswith((".min", ".opt", ".max")):
            raise ConfigError(f"{key} is not a setting. {_SHAPES_FORMAT}")
    elif key not in SETTING_TYPES and not key.startswith(_FREE_FORM_PREFIXES):
        name = key.lower().rpartition(".")[2]
        matches = [
            candidate if "." in candidate or "." not in key else f"{candidate} (at the top level)"
            for candidate in sorted(SETTING_TYPES, key=len)
            if candidate.rpartition(".")[2] == name
        ]
        hint = f" Did you mean {' or '.join(matches)}?" if matches else suggest_name(key, SETTING_TYPES)
        raise ConfigError(f"{key} is not a setting.{hint or ' --help lists them.'}")


def _check_value(key: str, value: Any) -> None:
    """Reject the invalid values that msgspec accepts or explains poorly."""
    if value == MISSING:
        raise ConfigError(f"{key} is not set. Add {key}=VALUE.")
    items = value if isinstance(value, list) else [value]
    if has_type(key, types.DataclassType):
        example = next(candidate for candidate in SETTING_TYPES if candidate.startswith(f"{key}."))
        raise ConfigError(f"{key}={_format_value(value)}: {key} is a group of settings, such as {example}.")
    if key in _PLUGIN_KEYS:
        raise ConfigError(f"{key}={_format_value(value)}: write {key}._target_=MODULE.NAME.")
    if key == EXTRA_INPUTS_KEY:
        raise ConfigError(
            f"{key}={_format_value(value)}: write {key}.NAME=VALUE, with {_EXTRA_INPUT_FORMAT}."
        )
    if key.startswith(f"{EXTRA_INPUTS_KEY}."):
        is_numeric = all(type(item) in (int, float) and math.isfinite(item) for item in items)
        if not (is_numeric or value in DERIVED_INPUTS or str(value).endswith(".npy")):
            raise ConfigError(f"{key}={_format_value(value)}: expected {_EXTRA_INPUT_FORMAT}.")
    if has_type(key, types.FloatType):
        for item in items:
            with suppress(TypeError, ValueError):  # not a number, which msgspec reports
                if not math.isfinite(float(item)):
                    raise ConfigError(f"{key}={_format_value(value)}: expected a finite number.")


def _coerce_value(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_parse_padded_number(key, item) for item in value]
    value = _parse_padded_number(key, value)
    return _coerce_string(key, value) if isinstance(value, str) else value


def _parse_padded_number(key: str, value: Any) -> Any:
    """Read 016 as 16 where a number is expected. A name or a plug-in's argument keeps its zeros."""
    if isinstance(value, str) and _PADDED_NUMBER.fullmatch(value) and _accepts_numbers(key):
        return float(value) if "." in value else int(value)
    return value


def _accepts_numbers(key: str) -> bool:
    if key.startswith(("model.shapes.", f"{EXTRA_INPUTS_KEY}.")):
        return True
    members = get_union_members(SETTING_TYPES[key]) if key in SETTING_TYPES else ()
    item_types = [member.item_type if isinstance(member, types.ListType) else member for member in members]
    return any(isinstance(item_type, types.IntType | types.FloatType) for item_type in item_types)


def _coerce_string(key: str, text: str) -> Any:
    if key in _COLUMN_KEYS and text.isdecimal():
        return [int(text)] if key in STRING_LIST_KEYS else int(text)
    if key in STRING_LIST_KEYS:
        return [text]
    if key.startswith(_FREE_FORM_PREFIXES):  # these have no declared type, so overrides leave them as strings
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(text, type=bool | int | float)
    return text


def _fill_defaults(value: Any) -> Any:
    """Set defaults on the instances: msgspec.convert leaves them on the class, which its encoder ignores."""
    if not is_dataclass(value) or isinstance(value, type):
        return value
    return replace(value, **{name: _fill_defaults(child) for name, child in vars(value).items()})


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_format_value, value))}]"
    return json.dumps(value) if isinstance(value, bool) else str(value)


def _explain_validation_error(message: str, values: Mapping[str, Any]) -> str:
    """Rewrite msgspec's `message` in terms of the user's key and value."""
    reason, _, location = message.partition(" - at `$.")
    key = re.split(r"[\[`]", location)[0]
    if key == "model.shapes":
        return _SHAPES_FORMAT
    value = values[key]
    if isinstance(value, list) and not has_type(key, types.ListType):
        items = _format_value(value)[1:-1]
        return f"{key} takes one value. To sweep it, write -m {key}={items}, or list it in a sweep file."
    if index := re.search(r"\[(\d+)\]", location):
        value = value[int(index[1])]
    if choices := _list_choices(SETTING_TYPES[key]):
        hint = " YAML reads on, off, yes and no as true or false." if isinstance(value, bool) else ""
        hint = hint or suggest_name(str(value), choices)
        return f"{key}={_format_value(value)} is not one of {', '.join(choices)}.{hint}"
    if (has_type(key, types.StrType) or key in STRING_LIST_KEYS) and isinstance(value, bool | int | float):
        return f"{key} must be a string, but was read as {_format_value(value)}. Put it in quotes."
    if key == "calib.cache_version":
        return f"{key}={value}: expected a TensorRT version, such as 8.6.1 or 10.3.0."
    if value == "":
        return f"{key} has an empty value. For the default, write {key}=null."
    reason = re.sub(
        r"`([\w |]+)`",
        lambda match: " or ".join(_TYPE_DESCRIPTIONS.get(name, name) for name in match[1].split(" | ")),
        reason,
    )
    return f"{key}={_format_value(values[key])}: {reason[0].lower()}{reason[1:]}."


def _list_choices(value_type: types.Type) -> list[str]:
    if isinstance(value_type, types.ListType):
        return _list_choices(value_type.item_type)
    literals = [member for member in get_union_members(value_type) if isinstance(member, types.LiteralType)]
    return [str(choice) for literal in literals for choice in literal.values]
