"""Calibration algorithms: each computes a tensor's amax, the magnitude that maps to the largest level."""

from collections.abc import Mapping
from functools import cache

import numpy as np

from orchestrator.config.schema import CalibrationConfig
from orchestrator.graph.graph import RANGE_PRESERVING_OPS, Graph
from orchestrator.quantization.formats import INT8
from orchestrator.quantization.histogram import Histogram
from orchestrator.tensors import Array

_LEVEL_COUNT = INT8.max_level + 1  # magnitudes, including zero
_ENTROPY_BIN_COUNT = 2048
_CANDIDATE_BIN_COUNTS = np.arange(_LEVEL_COUNT, _ENTROPY_BIN_COUNT + 1)  # bins below each threshold


@cache
def _build_level_table() -> tuple[Array, Array, Array]:
    """Return the start and end bin of every possible level, and the level indices of each candidate."""
    edges = -(-_CANDIDATE_BIN_COUNTS[:, None] * np.arange(_LEVEL_COUNT + 1) // _LEVEL_COUNT)
    max_width = _ENTROPY_BIN_COUNT // _LEVEL_COUNT
    extra_widths, starts = np.divmod(np.arange(max_width * _ENTROPY_BIN_COUNT), _ENTROPY_BIN_COUNT)
    ends = np.minimum(starts + extra_widths + 1, _ENTROPY_BIN_COUNT)
    return starts, ends, (np.diff(edges) - 1) * _ENTROPY_BIN_COUNT + edges[:, :-1]


def _compute_prefix_sums(values: Array) -> Array:
    sums = np.zeros(len(values) + 1, np.result_type(values, np.int64))
    np.cumsum(values, out=sums[1:])
    return sums


def _compute_x_log_x(x: Array) -> Array:
    return np.asarray(x * np.log(np.maximum(x, 1)))


def compute_amax_entropy(histogram: Histogram) -> float:
    """Return the threshold with the lowest KL divergence, as TensorRT's EntropyCalibrator2 does.

    Migacz, "8-bit Inference with TensorRT", GTC 2017. P is the bins below the threshold, with the clipped
    tail added to the last. Q is those bins without the tail, merged into levels and spread over the
    non-empty bins. Prefix sums give KL(P, Q) for every candidate at once.
    """
    counts = histogram.to_linear_bins(_ENTROPY_BIN_COUNT)
    counts[0] = counts[1]  # the spike at zero carries no information about where to clip
    total = counts.sum()
    candidates, (starts, ends, levels) = _CANDIDATE_BIN_COUNTS, _build_level_table()
    count_sums, non_empty_sums = _compute_prefix_sums(counts), _compute_prefix_sums(counts > 0)
    level_counts = count_sums[ends] - count_sums[starts]
    non_empty_bins = non_empty_sums[ends] - non_empty_sums[starts]
    unclipped, last_bin = count_sums[candidates], counts[candidates - 1]
    tail = total - unclipped

    log_q = np.log(np.maximum(level_counts, 1) / np.maximum(non_empty_bins, 1))
    p_log_q = (level_counts * log_q)[levels].sum(axis=1) + tail * log_q[levels[:, -1]]
    p_log_p = _compute_prefix_sums(_compute_x_log_x(counts))[candidates - 1] + _compute_x_log_x(
        last_bin + tail
    )
    divergence = (p_log_p - p_log_q) / total + np.log(np.maximum(unclipped, 1) / total)
    divergence[(last_bin == 0) & (tail > 0)] = np.inf  # P has mass where Q has none
    best_bin_count = candidates[np.flatnonzero(divergence <= divergence.min() + 1e-12)[-1]]
    return float((best_bin_count + 0.5) * histogram.amax / _ENTROPY_BIN_COUNT)


def compute_amax_percentile(histogram: Histogram, percentile: float) -> float:
    """Return the magnitude below which `percentile` percent of the values lie."""
    magnitudes, counts_below = histogram.compute_cdf()
    threshold = float(np.interp(counts_below[-1] * percentile / 100, counts_below, magnitudes))
    # If nearly all values are zero, the percentile would clip every nonzero value to zero.
    return threshold if threshold > np.finfo(np.float32).tiny else histogram.amax


def compute_squared_error(histogram: Histogram, thresholds: Array) -> Array:
    """Return, for each of `thresholds`, the summed squared error of rounding and clipping to INT8."""
    bins, bin_counts = histogram.list_non_empty_bins()
    centers = (histogram.compute_edges(bins) + histogram.compute_edges(bins + 1)) / 2
    moments = (bin_counts, bin_counts * centers, bin_counts * centers**2)
    moment_sums = map(_compute_prefix_sums, moments)
    # All values between two boundaries round to one level, so three moments give that level's error.
    scales = np.asarray(thresholds, np.float64)[:, None] / INT8.max_level
    levels = np.arange(_LEVEL_COUNT) * scales
    boundaries = np.searchsorted(centers, levels - scales / 2)
    boundaries = np.concatenate([boundaries, np.full((len(boundaries), 1), len(centers))], axis=1)
    counts, sums, square_sums = (np.diff(prefix_sums[boundaries]) for prefix_sums in moment_sums)
    errors = square_sums - 2 * levels * sums + levels**2 * counts
    return np.asarray(np.maximum(errors.sum(axis=1), 0))


def compute_amax_mse(histogram: Histogram) -> float:
    """Return the threshold with the lowest squared error, among 200 from 1% to 100% of `histogram.amax`."""
    thresholds = histogram.amax * np.geomspace(0.01, 1, 200)
    return float(thresholds[np.argmin(compute_squared_error(histogram, thresholds))])


def compute_amax(histogram: Histogram, config: CalibrationConfig) -> float:
    """Apply the algorithm `config.algo` to `histogram`."""
    if histogram.amax == 0 or config.algo == "minmax":
        return histogram.amax
    if config.algo == "percentile":
        return compute_amax_percentile(histogram, config.percentile)
    return {"entropy2": compute_amax_entropy, "mse": compute_amax_mse}[config.algo](histogram)


def compute_dynamic_ranges(
    graph: Graph, histograms: Mapping[str, Histogram], config: CalibrationConfig
) -> dict[str, float]:
    """Return the amax of each activation in `histograms`, in topological order."""
    ranges: dict[str, float] = {}
    for name in graph.list_activations():
        if name in histograms:
            producer = graph.producers.get(name)
            if (
                producer is not None
                and producer.op_type in RANGE_PRESERVING_OPS
                and producer.input[0] in ranges
            ):
                ranges[name] = ranges[producer.input[0]]
            else:
                ranges[name] = compute_amax(histograms[name], config)
    return ranges
