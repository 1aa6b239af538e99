"""Per-tensor quantization error and anomalies, computed from histograms."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from orchestrator.graph.graph import Graph
from orchestrator.quantization.formats import INT8, compute_sqnr_db
from orchestrator.quantization.histogram import Histogram

Anomaly = Literal["dead", "constant", "non-finite"]

_REPORTED_BIN_COUNT = 64
_MAX_LISTED_TENSORS = 3
# The notes are stored and hashed into the key of the rank stage, so rewording them invalidates entries.
_ANOMALY_DESCRIPTIONS = {"dead": "zero", "constant": "one value", "non-finite": "NaN or infinite in places"}


@dataclass(frozen=True)
class TensorDiagnosis:
    """One record of tensors.json. The field names are that file's keys."""

    name: str
    node: str  # the producer; empty for a model input
    quantized: bool
    range: float  # the calibrated amax
    amax: float  # the largest observed magnitude
    clipped_percent: float
    sqnr_db: float
    channel_spread: float | None  # the largest per-channel amax divided by the median
    fault: Anomaly | None
    sketch: list[int]  # histogram counts in equal-width bins from zero to amax


def diagnose_tensors(
    graph: Graph,
    histograms: Mapping[str, Histogram],
    ranges: Mapping[str, float],
    quantized_tensors: Iterable[str],
) -> list[TensorDiagnosis]:
    """Return a diagnosis of each tensor that is in both `ranges` and `histograms`."""
    quantized_names = set(quantized_tensors)
    return [
        _diagnose_tensor(graph, name, name in quantized_names, histograms[name], amax)
        for name, amax in ranges.items()
        if name in histograms
    ]


def _detect_anomaly(histogram: Histogram) -> Anomaly | None:
    if histogram.non_finite_count:
        return "non-finite"
    if histogram.minimum == histogram.maximum:
        return "constant" if histogram.amax else "dead"
    return None


def _diagnose_tensor(
    graph: Graph, name: str, is_quantized: bool, histogram: Histogram, amax: float
) -> TensorDiagnosis:
    node_name = graph.producers[name].name if name in graph.producers else ""
    anomaly = _detect_anomaly(histogram)
    if not histogram.amax:
        sqnr_db = compute_sqnr_db(0, 0)
        return TensorDiagnosis(name, node_name, is_quantized, amax, 0.0, 0.0, sqnr_db, None, anomaly, [])
    channel_amax = histogram.per_channel_amax
    channel_amax = channel_amax[np.isfinite(channel_amax) & (channel_amax > 0)]
    return TensorDiagnosis(
        name=name,
        node=node_name,
        quantized=is_quantized,
        range=amax,
        amax=histogram.amax,
        clipped_percent=100 * histogram.compute_fraction_above(amax),
        sqnr_db=_estimate_sqnr_db(histogram, amax),
        channel_spread=float(channel_amax.max() / np.median(channel_amax)) if channel_amax.size else None,
        fault=anomaly,
        sketch=histogram.to_linear_bins(_REPORTED_BIN_COUNT).astype(int).tolist(),
    )


def _estimate_sqnr_db(histogram: Histogram, amax: float) -> float:
    """For one range this is several times as fast as `compute_squared_error`, which suits hundreds."""
    counts, levels = histogram.dense_counts.astype(np.float64), histogram.compute_dense_centers()
    levels *= 1 / float(INT8.compute_scale(amax))
    errors = levels - np.rint(np.minimum(levels, INT8.max_level))
    signal, noise = (float(np.einsum("i,i,i", values, values, counts)) for values in (levels, errors))
    return compute_sqnr_db(signal, noise)


def describe_anomalies(diagnoses: Sequence[TensorDiagnosis]) -> list[str]:
    """Return one note for each kind of anomaly among the quantized tensors."""
    notes = []
    for anomaly, description in _ANOMALY_DESCRIPTIONS.items():
        labels = [
            f"'{diagnosis.name}' ({f'node {diagnosis.node}' if diagnosis.node else 'an input'})"
            for diagnosis in diagnoses
            if diagnosis.fault == anomaly and diagnosis.quantized
        ]
        if labels:
            listed, omitted = labels[:_MAX_LISTED_TENSORS], labels[_MAX_LISTED_TENSORS:]
            suffix = f" and {len(omitted)} more" if omitted else ""
            notes.append(f"Over the calibration samples, {description}: {', '.join(listed)}{suffix}.")
    return notes
