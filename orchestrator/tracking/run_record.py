"""The contents of an MLflow run, within the limits that MLflow sets on keys and values."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from orchestrator.storage.hashing import compute_digest

_Value = TypeVar("_Value")

MAX_NAME_LENGTH = 250  # of a run, and of a key
_MAX_VALUE_BYTES = 5000
_INVALID_KEY_CHARACTERS = re.compile(r"[^\w./ :-]")
# MLflow also uses a key as a relative path, which must be in normal form.
_INVALID_KEY_SEGMENTS = re.compile(r"^\.\.|(?:^|(?<=/))\.{0,2}(?=/|$)")


@dataclass(frozen=True)
class RunRecord:
    """One MLflow run, apart from its artifacts. `timestamp_ms` is the epoch time of its metrics."""

    name: str
    params: dict[str, str]
    metrics: dict[str, float]
    tags: dict[str, str]
    timestamp_ms: int


@cache
def to_valid_key(key: str) -> str:
    """Replace what MLflow rejects in `key` by underscores, as in `inputs.im_0_` for `inputs.im[0]`."""
    key = _INVALID_KEY_SEGMENTS.sub("_", _INVALID_KEY_CHARACTERS.sub("_", key))
    return key if len(key) <= MAX_NAME_LENGTH else f"{key[: MAX_NAME_LENGTH - 1]}_"


def to_valid_keys(values: Mapping[str, _Value]) -> dict[str, _Value]:
    """Apply `to_valid_key`. A changed key that equals another one gains a digest of the original."""
    converted: dict[str, _Value] = {}
    for key, value in values.items():
        if (valid_key := to_valid_key(key)) != key and (valid_key in values or valid_key in converted):
            valid_key = f"{valid_key[: MAX_NAME_LENGTH - 9]}-{compute_digest(key)[:8]}"
        converted[valid_key] = value
    return converted


def to_valid_strings(values: Mapping[str, Any]) -> dict[str, str]:
    """Return `values` as params or tags: other values than strings as JSON, and without the empty ones."""
    return to_valid_keys(
        {
            key: _truncate_value(value if isinstance(value, str) else json.dumps(value))
            for key, value in values.items()
            if value not in (None, "", [], {})
        }
    )


def _truncate_value(text: str) -> str:
    return text.encode(errors="replace")[:_MAX_VALUE_BYTES].decode(errors="ignore")
