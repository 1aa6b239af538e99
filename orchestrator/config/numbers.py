"""Detection of a number that was typed with a decimal comma or a thousands separator.

A comma also separates the values of a sweep. Where both readings are plausible, neither is chosen.
"""

import math
import re
from itertools import pairwise
from typing import NamedTuple

from msgspec import inspect as types

from orchestrator.config.settings import SETTING_TYPES, get_union_members
from orchestrator.errors import ConfigError
from orchestrator.limits import MAX_SAMPLES

_NUMBER_LIST = re.compile(r"-?\d[\d.]*(?:\s*,\s*-?\d[\d.]*)+")
_COMMA_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")
_POINT_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:\.\d{3})+(?:,\d+)?")
_IDENTIFIER_KEYS = ("calib.seed",)  # not quantities, so nobody groups their digits
_SAMPLE_COUNT_KEYS = ("calib.size", "model.eval_size")
_MIN_SWEPT_SAMPLE_COUNT = 8
_MAX_SWEPT_RATIO = 10


class NumberText(NamedTuple):
    """The value of the variable `key` as it was typed. `in_brackets` is as for `check_separators`."""

    key: str
    text: str
    location: str
    in_brackets: bool = False


def has_separators(text: str) -> bool:
    """Return whether `text` could be ambiguous as the value of any numeric setting."""
    return bool(_NUMBER_LIST.fullmatch(text.strip()) or _POINT_THOUSANDS.fullmatch(text.strip()))


def check_separators(key: str, text: str, *, in_brackets: bool = False) -> None:
    """Raise ConfigError if `text`, the value of the setting `key`, may be one number with separators.

    `in_brackets` means that `text` is the content of a YAML list.
    """
    if (number := find_single_number(key, text, in_brackets=in_brackets)) is None:
        return
    written = f"[{text}]" if in_brackets else text
    if "," not in text:
        raise ConfigError(f"{key}={written} is ambiguous: write {number}, with no thousands separator.")
    values = re.sub(r"\s*,\s*", ", ", text)
    sweep = f"[{values}]" if in_brackets else f"choice({values.replace(' ', '')})"
    single = (
        f"For one value, write {number}" if number else "Write decimals with a point, thousands with none"
    )
    raise ConfigError(
        f"{key}={written} is ambiguous: a comma separates the values of a sweep. {single}. "
        f"To sweep {values}, write {sweep}."
    )


def find_single_number(key: str, text: str, *, in_brackets: bool = False) -> str | None:
    """Return the one number that `text` may stand for, "" if several may have separators, or else None."""
    members = get_union_members(SETTING_TYPES[key]) if key in SETTING_TYPES else ()
    number_type = next((item for item in members if isinstance(item, types.IntType | types.FloatType)), None)
    if number_type is None or (in_brackets and any(isinstance(item, types.ListType) for item in members)):
        return None
    is_integer, text = isinstance(number_type, types.IntType), text.strip()
    if is_integer and "," not in text and _POINT_THOUSANDS.fullmatch(text):  # 1.000 would be read as 1
        return text.replace(".", "")
    if not _NUMBER_LIST.fullmatch(text):
        return None
    if len(groups := re.split(r",\s+", text)) > 1:  # in "0,5, 1,5", only the spaced comma separates values
        is_ambiguous = any("," in group and find_single_number(key, group) is not None for group in groups)
        return "" if is_ambiguous else None
    parts = [part.strip() for part in text.split(",")]
    maximum = number_type.le or number_type.lt or math.inf
    if _COMMA_THOUSANDS.fullmatch(text) and float(number := text.replace(",", "")) <= maximum:
        if not is_integer or not _is_plausible_sweep(key, parts):
            return number
    elif not is_integer and _POINT_THOUSANDS.fullmatch(text):
        number = text.replace(".", "").replace(",", ".")
        return number if float(number) <= maximum else None
    if not is_integer and "." not in text:
        return _find_decimal_number(parts, in_brackets)
    return "" if not _has_leading_zero(parts[0]) and any(map(_has_leading_zero, parts)) else None


def _has_leading_zero(text: str) -> bool:
    return bool(re.match(r"0\d", text))


def _is_power_of_two(value: int) -> bool:
    return value.bit_count() == 1


def _is_plausible_sweep(key: str, parts: list[str]) -> bool:
    """Return whether the groups of an integer such as 128,512 are more likely the values of a sweep."""
    if any(_has_leading_zero(part) or "." in part for part in parts):
        return False
    values, number = [int(part) for part in parts], int("".join(parts))
    if key in _IDENTIFIER_KEYS or number > MAX_SAMPLES:
        return True
    if _is_power_of_two(number) or (key in _SAMPLE_COUNT_KEYS and values[0] < _MIN_SWEPT_SAMPLE_COUNT):
        return False
    return all(map(_is_power_of_two, values)) or max(values) <= _MAX_SWEPT_RATIO * min(values)


def _find_decimal_number(parts: list[str], in_brackets: bool) -> str | None:
    values = [int(part) for part in parts]
    if len(parts) == 2:
        # Brackets announce several values, so [1,2] is two. [0,5], [1,5] and [99,9] remain ambiguous.
        is_list = in_brackets and 0 < values[0] < values[1] != 5 and not _has_leading_zero(parts[1])
        return None if is_list or values[1] < 0 else ".".join(parts)
    is_monotonic = len({(a < b) - (a > b) for a, b in pairwise(values)}) == 1
    return None if is_monotonic and not any(map(_has_leading_zero, parts)) else ""  # such as 0,5,1
