"""Parsing of overrides and sweep files into axes: for each key, the list of values to sweep."""

import itertools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, RangeSweep
from hydra.errors import HydraException
from msgspec import inspect as types

from orchestrator.config.numbers import check_separators, find_single_number, has_separators
from orchestrator.config.secrets import redact_argument
from orchestrator.config.serialization import format_override_value
from orchestrator.config.settings import (
    PREPROCESS_KEY,
    SETTING_TYPES,
    STRING_LIST_KEYS,
    flatten_settings,
    has_type,
    is_sweep_setting,
    to_canonical_key,
)
from orchestrator.errors import ConfigError
from orchestrator.limits import MAX_YAML_BYTES, MAX_YAML_DEPTH

MAX_TRIALS = 100_000
TRIAL_LIMIT_MESSAGE = f"The sweep has more than {MAX_TRIALS:,} trials, which is the limit."
Axes = dict[str, list[Any]]
OptionLister = Callable[[str], list[str]]  # a config group's name -> the options that glob() filters

_PER_CHANNEL_KEYS = (f"{PREPROCESS_KEY}.mean", f"{PREPROCESS_KEY}.std")
# Brackets, quotes, escapes, sweep functions, or an interpolation with several arguments.
_HYDRA_SYNTAX = re.compile(
    r"""^[\[{]|(^|,)\s*['"]|\\[ ,=]|^(choice|glob|interval|range|shuffle|sort|str|tag)\(|\$\{[^}]*,"""
)
_INTEGERS = re.compile(r"\d{1,18}(?:,\d{1,18})*", re.ASCII)
_QUOTED_TEXT = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""")


def to_arguments(overrides: Sequence[str] | Mapping[str, Any]) -> list[str]:
    """Return `overrides` as command-line arguments. A mapping has the syntax of a sweep file."""
    if isinstance(overrides, Mapping):
        return [
            f"{key}={_format_axis(key, value)}"
            for key, value in flatten_settings(_to_builtins("overrides", overrides)).items()
        ]
    if isinstance(overrides, str) or not all(isinstance(argument, str) for argument in overrides):
        raise ConfigError("overrides: expected a list of 'key=value' strings, or a mapping.")
    return list(overrides)


def _to_builtins(key: str, value: Any, depth: int = 0) -> Any:
    """Convert paths, tuples, ranges, NumPy values and OmegaConf containers to JSON types."""
    _check_depth(key, depth)
    if isinstance(value, Mapping):
        return {str(name): _to_builtins(str(name), item, depth + 1) for name, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Sequence):
        return [_to_builtins(key, item, depth + 1) for item in itertools.islice(value, MAX_TRIALS + 1)]
    raise ConfigError(f"{key}: expected a string, number, path, list or mapping, got {type(value).__name__}.")


def _check_depth(key: str, depth: int) -> None:
    if depth > MAX_YAML_DEPTH:
        raise ConfigError(f"{key[:100]}: the nesting exceeds {MAX_YAML_DEPTH} levels, which is the limit.")


def _check_size(key: str, text: str) -> None:
    """Raise ConfigError if `text` exceeds the limits of a YAML file. Hydra's parser recurses on brackets."""
    if len(text) > MAX_YAML_BYTES:
        raise ConfigError(
            f"{key}: the value has more than {MAX_YAML_BYTES:,} characters, which is the limit."
        )
    brackets = re.findall(r"[][(){}]", _QUOTED_TEXT.sub("", text))
    _check_depth(key, max(itertools.accumulate(1 if item in "[({" else -1 for item in brackets), default=0))


def _format_axis(name: str, value: Any) -> str:
    key = to_canonical_key(name.lstrip("+"))
    if _is_expression(key, value):
        return str(value)
    axis = _to_axis(key, value)
    is_string = has_type(key, types.StrType) and not has_type(key, types.IntType)
    if is_string and any(isinstance(item, int | float) for item in axis):
        raise ConfigError(f"{key}: expected a string, got {value!r}.")  # 10.10 would become "10.1"
    text = ",".join(format_override_value(item, is_template=True) for item in axis)
    # Any setting can read a variable, so its values are checked as that setting's.
    is_ambiguous = find_single_number(key, text) is not None if key in SETTING_TYPES else has_separators(text)
    return f"choice({text})" if len(axis) > 1 and is_ambiguous else text


def parse_sweep_file(tree: Mapping[str, Any], list_options: OptionLister) -> Axes:
    """Return the axes of a sweep file. A list is swept, unless the setting itself is a list."""
    settings = {to_canonical_key(name.lstrip("+")): value for name, value in flatten_settings(tree).items()}
    return {
        key: _parse_values(key, value, list_options) if _is_expression(key, value) else _to_axis(key, value)
        for key, value in settings.items()
    }


def _is_list_setting(key: str) -> bool:
    return has_type(key, types.ListType) or key.startswith("model.shapes.")


def _is_expression(key: str, value: Any) -> bool:
    """Return whether `value` is in the override grammar, such as "1,32" or "range(3)"."""
    return isinstance(value, str) and not _is_list_setting(key) and not has_type(key, types.StrType)


def _to_axis(key: str, value: Any) -> list[Any]:
    if not isinstance(value, list):
        return [value]
    if _is_list_setting(key) and not any(isinstance(item, list) for item in value):
        return [value]
    if not value:
        raise ConfigError(f"The sweep lists no values for {key}.")
    return value


def parse_override(argument: str, list_options: OptionLister) -> tuple[str, list[Any]]:
    """Return the key of `argument`, without Hydra's + or ++, and its values. `~key` has the value None."""
    name, separator, text = argument.lstrip("+").partition("=")
    if name.startswith("~"):
        return to_canonical_key(name[1:]), [None]
    if not name or not separator:
        raise ConfigError(f"'{argument}' is not key=value. Put no spaces around = or after commas.")
    key = to_canonical_key(name)
    _check_depth(key, key.count("."))
    return key, _parse_values(key, text, list_options)


def _parse_values(key: str, text: str, list_options: OptionLister) -> list[Any]:
    is_string = has_type(key, types.StrType) or key in STRING_LIST_KEYS
    may_be_group = key in ("model", PREPROCESS_KEY) or key not in SETTING_TYPES
    # Plain strings bypass Hydra's grammar, which reads 1.10 as a number and rejects many valid paths.
    if is_string and text != "null" and os.path.lexists(os.path.expanduser(text)):  # noqa: PTH111
        return [text]
    _check_size(key, text)
    if not (key in _PER_CHANNEL_KEYS and text.count(",") == 2):  # which has its own message
        check_separators(key, text)
    if (is_string or may_be_group) and not _HYDRA_SYNTAX.search(text):
        parts = [text] if is_sweep_setting(key) else [part.strip() for part in text.split(",")]
        return [None if part == "null" else part for part in parts]
    try:
        values = _expand_text(key, text, list_options)
    except HydraException as error:
        reason = str(error).removeprefix(f"Error parsing override 'key={text}'").strip().splitlines()[0]
        if (public_argument := redact_argument(f"{key}={text}")) != f"{key}={text}":
            reason = "check its quotes and brackets."  # the parser's reason quotes a part of the secret
        elif text.endswith(","):
            reason = "put no space after a comma."
        elif "[" in text[1:]:
            reason += ". Within a list, a string with brackets needs its own quotes."
        raise ConfigError(f"cannot read {public_argument}: {reason}") from None
    except ValueError:  # a range with a step of zero
        values = []
    if not values:
        raise ConfigError(f"{key}={text} has no values to sweep. List them, or use range(START,STOP).")
    if key in _PER_CHANNEL_KEYS and len(values) == 3 and not any(isinstance(value, list) for value in values):
        raise ConfigError(
            f"{key}={text} would be three trials. For one value per channel, write '{key}=[{text}]'. "
            "To sweep them, put each in its own brackets."
        )
    return values


def _expand_text(key: str, text: str, list_options: OptionLister) -> list[Any]:
    if key in SETTING_TYPES and _INTEGERS.fullmatch(text):  # Hydra's parser takes 0.1 ms for each value
        return [int(part) for part in text.split(",")]
    # A placeholder key, because the grammar also rejects input names such as input:0.
    override = OverridesParser.create().parse_overrides([f"key={text}"])[0]
    value = override.value()
    if not override.is_sweep_override():
        return [value]
    if isinstance(value, Glob):
        return value.filter(list_options(key))
    if not override.is_discrete_sweep():
        return []
    # shuffle() would create the whole range.
    if isinstance(value, RangeSweep) and list(itertools.islice(value.range(), MAX_TRIALS, MAX_TRIALS + 1)):
        raise ConfigError(TRIAL_LIMIT_MESSAGE)
    elements = override.sweep_iterator()
    return [Override._convert_value(element) for element in elements]  # unquotes strings, as value() does
