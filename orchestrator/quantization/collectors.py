"""Accumulating activations into histograms and per-channel amax values: the hot loop of calibration."""

import mmap
import threading
from contextlib import suppress
from math import prod

import numba
import numpy as np

from orchestrator.quantization.histogram import (
    BIN_COUNT,
    BIN_SHIFT,
    FIRST_NON_FINITE_BIN,
    Histogram,
    narrow_counts,
)
from orchestrator.tensors import Array

_ZERO_BIN_COUNT = 8
_BLOCK_SIZE = 512  # elements; a block is still in the L1 cache when it is read again
_MAGNITUDE_MASK = 0x7FFFFFFF
_INFINITY_BITS = FIRST_NON_FINITE_BIN << BIN_SHIFT
_MIN_NONZERO_BITS = _ZERO_BIN_COUNT << BIN_SHIFT
_LOW_BITS = 16
_NO_CHANNELS = np.zeros(0, np.float32)


@numba.njit(inline="always")
def _update_counts(bits: Array, indices: Array, counts: Array, carries: Array, weight: int) -> bool:
    """Return whether `carries` changed. Of the two loops, only the first can be vectorized."""
    for i in range(bits.size):
        # Many tensors are half zeros. Spreading zeros over several bins removes the dependency between
        # consecutive increments. Those bins belong to denormals, which are counted as zero anyway.
        bin_index = np.uint32(np.uint32(bits[i]) >> np.uint32(BIN_SHIFT))
        indices[i] = max(bin_index, np.uint32(i & (_ZERO_BIN_COUNT - 1)))
    has_carry = False
    for i in range(bits.size):
        count = np.int64(counts[indices[i]]) + weight
        counts[indices[i]] = count  # truncates
        if count >> _LOW_BITS:
            carries[indices[i]] += count >> _LOW_BITS
            has_carry = True
    return has_carry


@numba.njit(inline="always")
def _update_extrema(bits: Array, extrema: Array) -> None:
    """Update the finite minimum, maximum and smallest nonzero magnitude, as order-preserving int32 keys."""
    minimum, maximum, min_nonzero = extrema
    for i in range(bits.size):
        magnitude = np.int32(bits[i] & _MAGNITUDE_MASK)
        key = np.int32(-magnitude) if bits[i] < 0 else magnitude
        minimum = min(minimum, key if magnitude < _INFINITY_BITS else np.int32(_MAGNITUDE_MASK))
        maximum = max(maximum, key if magnitude < _INFINITY_BITS else np.int32(-_MAGNITUDE_MASK))
        min_nonzero = min(
            min_nonzero, magnitude if magnitude >= _MIN_NONZERO_BITS else np.int32(_INFINITY_BITS)
        )
    extrema[0], extrema[1], extrema[2] = minimum, maximum, min_nonzero


@numba.njit(nogil=True, cache=True)
def _update_histogram(bits: Array, counts: Array, carries: Array, extrema: Array, weight: int) -> bool:
    indices, has_carry = np.empty(_BLOCK_SIZE, np.uint32), False
    for start in range(0, bits.size, _BLOCK_SIZE):
        _update_extrema(bits[start : start + _BLOCK_SIZE], extrema)
        has_carry |= _update_counts(bits[start : start + _BLOCK_SIZE], indices, counts, carries, weight)
    return has_carry


@numba.njit(inline="always")
def _to_magnitude_bits(bits: int, after_relu: bool) -> np.int32:
    magnitude = np.int32(bits & _MAGNITUDE_MASK)
    return np.int32(0) if after_relu & (bits < 0) & (magnitude <= _INFINITY_BITS) else magnitude


@numba.njit(nogil=True, cache=True)
def _compute_channel_amax_bits(bits: Array, after_relu: bool) -> Array:
    """Reduce `bits`, shaped [outer, channel, inner], to the bits of each channel's largest magnitude."""
    amax_bits = np.zeros(bits.shape[1], np.int32)
    for outer in range(len(bits)):
        planes = bits[outer]
        if planes.shape[1] == 1:  # only the innermost loop is vectorized, so make it the channel loop
            vector = planes.reshape(-1)
            for channel in range(len(amax_bits)):
                amax_bits[channel] = max(amax_bits[channel], _to_magnitude_bits(vector[channel], after_relu))
            continue
        for channel in range(len(amax_bits)):
            plane, largest = planes[channel], amax_bits[channel]
            for i in range(plane.size):
                largest = max(largest, _to_magnitude_bits(plane[i], after_relu))
            amax_bits[channel] = largest
    return amax_bits


def _to_bits(values: Array) -> Array:
    return np.ascontiguousarray(values).reshape(-1).view(np.int32)


def _decode_key(key: int) -> float:
    return (-1 if key < 0 else 1) * float(np.int32(abs(key)).view(np.float32))


def _allocate_signed_bins(dtype: type[np.integer]) -> Array:
    """Return zeros in anonymous pages, which use no memory until written. A tensor touches few of them."""
    pages = mmap.mmap(-1, 2 * BIN_COUNT * np.dtype(dtype).itemsize, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # the kernel was built without transparent huge pages
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, dtype)


class HistogramCollector:
    """The thread-safe running histogram of one tensor, with separate bins for each sign."""

    def __init__(self) -> None:
        # A count is its low 16 bits plus a carry, so a small tensor touches a quarter of the pages of int64.
        self._counts, self._carries = _allocate_signed_bins(np.uint16), _allocate_signed_bins(np.int32)
        self._has_carry = False
        self._extrema = np.array([_MAGNITUDE_MASK, -_MAGNITUDE_MASK, _INFINITY_BITS], np.int32)
        self._lock = threading.Lock()

    def add_values(self, values: Array, weight: int = 1) -> None:
        """Count each float32 element of `values` `weight` times. A negative `weight` subtracts counts."""
        with self._lock:
            bits = _to_bits(values)
            self._has_carry |= _update_histogram(bits, self._counts, self._carries, self._extrema, weight)

    def to_histogram(self, unit_weight: int = 1, *, after_relu: bool = False) -> Histogram:
        """Return the counts divided by `unit_weight`. With `after_relu`, negative values count as zero."""
        minimum, maximum, min_nonzero = self._extrema.tolist()
        first_bin, last_bin = min_nonzero >> BIN_SHIFT, max(0, -minimum, maximum) >> BIN_SHIFT
        positive, negative = self._read_counts(first_bin, last_bin + 1)
        zero_count = int(self._read_counts(0, _ZERO_BIN_COUNT).sum())
        non_finite_counts = self._read_counts(FIRST_NON_FINITE_BIN, BIN_COUNT)
        non_finite_count = int(non_finite_counts.sum())
        if after_relu:
            negative_infinity_count = int(non_finite_counts[1, 0])
            zero_count += int(negative.sum()) + negative_infinity_count
            non_finite_count -= negative_infinity_count
            minimum, maximum = 0 if negative_infinity_count else max(minimum, 0), max(maximum, 0)
        counts = positive if after_relu else positive + negative
        counts = narrow_counts(counts if unit_weight == 1 else counts // unit_weight)
        zero_count //= unit_weight
        # Trimmed, so that equal distributions have equal fields.
        is_occupied = counts != 0
        if is_occupied.any():
            start, end = int(is_occupied.argmax()), len(counts) - int(is_occupied[::-1].argmax())
            first_bin, counts = first_bin + start, counts[start:end]
        else:
            first_bin, counts = 0, counts[:0].copy()
        extrema = (_decode_key(minimum), _decode_key(maximum)) if zero_count or len(counts) else (0.0, 0.0)
        return Histogram(
            zero_count, first_bin, counts, *extrema, non_finite_count // unit_weight, _NO_CHANNELS
        )

    def _read_counts(self, start_bin: int, end_bin: int) -> Array:
        """Return the counts of those bins, shaped [sign, bin]."""
        counts = self._counts.reshape(2, BIN_COUNT)[:, start_bin:end_bin]
        if not self._has_carry:
            return counts.astype(np.int32)
        carries = self._carries.reshape(2, BIN_COUNT)[:, start_bin:end_bin]
        return np.asarray((carries.astype(np.int64) << _LOW_BITS) + counts)


class ChannelAmaxCollector:
    """The thread-safe running amax of each channel of one tensor."""

    def __init__(self, channel_axis: int) -> None:
        self.per_channel_amax: Array = _NO_CHANNELS
        self._channel_axis = channel_axis
        self._lock = threading.Lock()

    def add_values(self, values: Array, *, after_relu: bool = False) -> None:
        """Include the float32 `values`. With `after_relu`, negative values count as zero."""
        if not values.size:
            return
        axis = self._channel_axis % values.ndim
        bits = _to_bits(values).reshape(prod(values.shape[:axis]), values.shape[axis], -1)
        amax = _compute_channel_amax_bits(bits, after_relu).view(np.float32)
        with self._lock:
            previous = self.per_channel_amax
            self.per_channel_amax = np.fmax(previous, amax) if previous.shape == amax.shape else amax
