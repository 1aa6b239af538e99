"""Tensor types that datasets, graphs and backends have in common."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
TensorDict: TypeAlias = dict[str, Array]  # arrays by tensor name, batch axis first


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str
    shape: tuple[int | str, ...]  # a string is the name of a dynamic dimension


@dataclass(frozen=True)
class ModelSignature:
    """A model's inputs and outputs. `fixed_batch` is None if the batch dimension is dynamic."""

    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    fixed_batch: int | None


def format_shape(shape: tuple[int | str, ...]) -> str:
    return f"[{', '.join(map(str, shape))}]"
