"""Quantization formats, the scales computed for them, and the signal-to-quantization-noise ratio."""

import math
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from orchestrator.tensors import Array

Edge: TypeAlias = tuple[str, int]  # (node name, input index)

MIN_SCALE = 2.0**-24  # the smallest positive FP16 value: a smaller scale would be zero in an FP16 engine
_MAX_SQNR_DB = 150.0  # exceeds the precision of float32, so it means that the tensors are equal


@dataclass(frozen=True)
class QuantFormat:
    """A number format in which a value is stored as `value / scale`, and amax maps to `max_level`."""

    name: str
    dtype: type[np.generic]
    max_level: int

    def compute_scale(self, amax: float | Array) -> Array:
        """Return the FP32 scale for `amax`. It is positive even for an all-zero tensor or channel."""
        scale = np.asarray(amax, np.float32) / np.float32(self.max_level)
        return np.asarray(np.maximum(scale, np.float32(MIN_SCALE)))

    def compute_weight_scales(self, weight: Array, axis: int | None) -> Array:
        """Return one scale per slice of `weight` along `axis`, or a scalar if `axis` is None."""
        reduced_axes = tuple(other_axis for other_axis in range(weight.ndim) if other_axis != axis)
        return self.compute_scale(np.abs(weight).max(axis=reduced_axes))


INT8 = QuantFormat("int8", np.int8, 127)  # TensorRT's scheme: symmetric, with a zero point of 0
UINT8 = QuantFormat("uint8", np.uint8, 255)  # for non-negative activations in ONNX Runtime
# For weights on x86 without VNNI, whose kernels add pairs of products in 16 bits and would saturate.
INT8_REDUCED_RANGE = replace(INT8, max_level=INT8.max_level // 2)
# By `weight_levels`, the integer that represents a weight format in store keys.
WEIGHT_FORMATS = {weight_format.max_level: weight_format for weight_format in (INT8, INT8_REDUCED_RANGE)}


@dataclass(frozen=True)
class QuantScale:
    """The parameters of one Q/DQ pair."""

    format: QuantFormat
    scale: Array
    axis: int | None = None  # None means per-tensor quantization


@dataclass(frozen=True)
class QuantParams:
    """The scale of every quantized node input."""

    activations: dict[Edge, QuantScale]
    weights: dict[Edge, QuantScale]


def reshape_for_broadcast(vector: Array, axis: int | None, rank: int) -> Array:
    """Reshape a per-channel `vector` so that it broadcasts along `axis` of a tensor of `rank`."""
    return vector.reshape([-1 if other_axis == axis else 1 for other_axis in range(rank)])


def compute_sqnr_db(signal_energy: float, noise_energy: float) -> float:
    """Return the signal-to-quantization-noise ratio in decibels, clamped to a finite value."""
    if noise_energy <= 0:
        return _MAX_SQNR_DB
    if signal_energy <= 0 or not math.isfinite(noise_energy):
        return -_MAX_SQNR_DB
    return max(-_MAX_SQNR_DB, min(_MAX_SQNR_DB, 10 * math.log10(signal_energy / noise_energy)))
