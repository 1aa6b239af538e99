"""Mergeable histograms that need no range in advance.

A value's bin index is the leading bits of its float32 representation: the exponent and ten bits of mantissa.
Every bin is therefore at most 0.1% wide at any magnitude, and counts can be added in any order.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import msgspec
import numpy as np

from orchestrator.tensors import Array

BIN_SHIFT = 13  # the number of mantissa bits that are dropped
BIN_COUNT = 1 << (31 - BIN_SHIFT)
FIRST_NON_FINITE_BIN = 0x7F800000 >> BIN_SHIFT
_MESSAGEPACK_MAP_32 = b"\xdf"


@dataclass(frozen=True)
class Histogram:
    """The distribution of the finite magnitudes of one tensor."""

    zero_count: int
    first_bin: int
    # The counts from `first_bin` on, in the narrowest unsigned type: a model can have thousands of tensors.
    dense_counts: Array
    minimum: float  # signed and finite, as is the maximum
    maximum: float
    non_finite_count: int
    per_channel_amax: Array  # empty unless a channel axis was given for the tensor

    @property
    def amax(self) -> float:
        return max(-self.minimum, self.maximum)

    @property
    def bins(self) -> Array:
        """The indices of the non-empty bins, ascending. Bin 0 counts the zeros."""
        return self.list_non_empty_bins()[0]

    @property
    def counts(self) -> Array:
        """The count in each of `bins`."""
        return self.list_non_empty_bins()[1]

    def list_non_empty_bins(self) -> tuple[Array, Array]:
        """Return `bins` and `counts`."""
        offsets, start = np.flatnonzero(self.dense_counts != 0), int(self.zero_count > 0)
        bins, counts = np.empty(start + len(offsets), np.int32), np.empty(start + len(offsets), np.int64)
        bins[:start], counts[:start] = 0, self.zero_count
        bins[start:], counts[start:] = offsets + self.first_bin, self.dense_counts.take(offsets)
        return bins, counts

    def compute_edges(self, bins: Array) -> Array:
        """Return the lower edge of each of `bins`, at most `amax`."""
        return np.asarray(np.minimum((bins << BIN_SHIFT).view(np.float32), self.amax, dtype=np.float64))

    def compute_cdf(self) -> tuple[Array, Array]:
        """Return both edges of each bin and the count below each edge, for linear interpolation."""
        bins, counts = self.list_non_empty_bins()
        running_totals = np.cumsum(counts)
        edges, counts_below = np.empty(2 * len(bins)), np.empty(2 * len(bins), np.int64)
        edges[::2], edges[1::2] = self.compute_edges(bins), self.compute_edges(bins + 1)
        counts_below[::2], counts_below[1::2] = running_totals - counts, running_totals
        return edges, counts_below

    def compute_dense_centers(self) -> Array:
        """Return the midpoint of each bin of `dense_counts`."""
        end_bin = self.first_bin + len(self.dense_counts)
        centers = _build_center_table()[self.first_bin : end_bin].copy()
        if len(centers):  # only the last bin can extend past amax
            centers[-1] = self.compute_edges(np.array([end_bin - 1, end_bin], np.int32)).sum() / 2
        return centers

    def count_below(self, magnitudes: Array) -> Array:
        """Interpolate the CDF at positive float64 `magnitudes`, without building all of it."""
        if not len(self.dense_counts):
            return np.full(len(magnitudes), float(self.zero_count))
        rounded = magnitudes.astype(np.float32)
        bins = (rounded.view(np.int32) - (rounded > magnitudes)) >> BIN_SHIFT
        offsets = np.minimum(np.maximum(bins - self.first_bin, 0), len(self.dense_counts) - 1)
        lower, upper = (self.compute_edges(offsets + (self.first_bin + side)) for side in (0, 1))
        counts = self.dense_counts[offsets].astype(np.int64)
        totals = self.zero_count + np.cumsum(self.dense_counts, dtype=np.int64)[offsets]
        slopes = counts / np.where(upper > lower, upper - lower, 1)
        interpolated = slopes * np.maximum(magnitudes - lower, 0) + (totals - counts)
        return np.where(magnitudes >= upper, totals, interpolated)

    def to_linear_bins(self, bin_count: int) -> Array:
        """Return whole-number counts in `bin_count` equal-width bins from zero to `amax`."""
        edges = np.arange(bin_count + 1) * (self.amax / bin_count)
        edges[-1] = self.amax
        counts_below = np.rint(self.count_below(edges))
        counts_below[0] = 0
        return np.asarray(counts_below[1:] - counts_below[:-1])

    def compute_fraction_above(self, threshold: float) -> float:
        if threshold >= self.amax:
            return 0.0
        count_below, total_count = self.count_below(np.array([threshold, self.amax], np.float64))
        return float(1 - count_below / total_count)


@cache
def _build_center_table() -> Array:
    bits = (np.arange(FIRST_NON_FINITE_BIN, dtype=np.int32) << BIN_SHIFT) | (1 << (BIN_SHIFT - 1))
    return bits.view(np.float32).astype(np.float64)


def narrow_counts(counts: Array) -> Array:
    """Return a copy of the non-negative `counts` in the narrowest unsigned type that holds them."""
    return counts.astype(np.min_scalar_type(int(counts.max(initial=0))))


def get_amax_by_tensor(histograms: Mapping[str, Histogram]) -> dict[str, float]:
    return {name: histogram.amax for name, histogram in histograms.items()}


class _StoredHistogram(msgspec.Struct):
    """Arrays are little-endian memory views, so that neither saving nor loading copies them."""

    zero_count: int
    first_bin: int
    count_bytes: int
    dense_counts: memoryview
    minimum: float
    maximum: float
    non_finite_count: int
    per_channel_amax: memoryview


# Store format 1: int32 bins, int64 counts, minimum, maximum, non-finite count, per-channel amax.
_SparseHistogram = tuple[memoryview, memoryview, float, float, int, memoryview]


def save_histograms(histograms: Mapping[str, Histogram], path: Path) -> None:
    stored = {
        name: _StoredHistogram(
            histogram.zero_count,
            histogram.first_bin,
            histogram.dense_counts.itemsize,
            np.ascontiguousarray(histogram.dense_counts, f"<u{histogram.dense_counts.itemsize}").data,
            histogram.minimum,
            histogram.maximum,
            histogram.non_finite_count,
            np.ascontiguousarray(histogram.per_channel_amax, "<f4").data,
        )
        for name, histogram in histograms.items()
    }
    with path.open("wb") as file:  # one record at a time, to hold no second copy of them all
        file.write(_MESSAGEPACK_MAP_32 + len(stored).to_bytes(4, "big"))
        for name, record in stored.items():
            file.write(msgspec.msgpack.encode(name) + msgspec.msgpack.encode(record))


def load_histograms(path: Path) -> dict[str, Histogram]:
    records = msgspec.msgpack.decode(path.read_bytes(), type=dict[str, _StoredHistogram | _SparseHistogram])
    return {
        name: _decode_sparse_histogram(record)
        if isinstance(record, tuple)
        else Histogram(
            record.zero_count,
            record.first_bin,
            np.frombuffer(record.dense_counts, f"<u{record.count_bytes}"),
            record.minimum,
            record.maximum,
            record.non_finite_count,
            np.frombuffer(record.per_channel_amax, "<f4"),
        )
        for name, record in records.items()
    }


def _decode_sparse_histogram(record: _SparseHistogram) -> Histogram:
    bins, counts = np.frombuffer(record[0], "<i4"), narrow_counts(np.frombuffer(record[1], "<i8"))
    zero_count, counts, bins = int(counts[bins == 0].sum()), counts[bins > 0], bins[bins > 0]
    first_bin = int(bins[0]) if len(bins) else 0
    dense_counts = np.zeros(bins.max(initial=-1) + 1 - first_bin, counts.dtype)
    dense_counts[bins - first_bin] = counts
    return Histogram(
        zero_count, first_bin, dense_counts, *record[2:5], np.frombuffer(record[5], "<f4").copy()
    )
