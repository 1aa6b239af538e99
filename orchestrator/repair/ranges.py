"""The dynamic ranges of a repaired model."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from orchestrator.graph.graph import Graph
from orchestrator.quantization.amax import compute_squared_error
from orchestrator.quantization.histogram import Histogram
from orchestrator.quantization.placement import find_qdq_insertion_points
from orchestrator.repair.state import RepairContext, RepairState

_CLIPPING_WEIGHT = 30
_HEADROOM = 1.2


@dataclass(frozen=True)
class RangeSelectionPass:
    """Sets the dynamic range of every tensor that the state's plan quantizes.

    `mse_ranges` override the clip-weighted ranges. They were measured without smoothing, so they do not
    apply to smoothed tensors.
    """

    mse_ranges: Mapping[str, float] = field(default_factory=dict)

    def apply(self, state: RepairState, context: RepairContext) -> RepairState:
        tensors = find_qdq_insertion_points(Graph(state.model), state.plan).tensors
        equalized_tensors = state.folded_tensors | state.smoothed_tensors
        ranges = {
            name: compute_clip_weighted_amax(histogram, is_equalized=name in equalized_tensors)
            for name, histogram in context.get_histograms(state, tensors).items()
        }
        overrides = {
            name: amax
            for name, amax in self.mse_ranges.items()
            if name in ranges and name not in state.smoothed_tensors
        }
        return (
            replace(state, dynamic_ranges=ranges | overrides)
            .record_change("Chose clip-weighted ranges for {}.", len(ranges) - len(overrides), "tensor")
            .record_change(
                "Chose mse ranges for {}, by their effect on the outputs.", len(overrides), "tensor"
            )
        )


def compute_clip_weighted_amax(histogram: Histogram, *, is_equalized: bool) -> float:
    """Return the amax with the least squared error, where clipping errors have a weight of 30.

    Rounding errors cancel in the next layer's sums, but clipping errors share a sign and affect the largest
    values. An equalized tensor gets headroom instead: all of its channels reach the observed amax, so new
    samples will exceed it.
    """
    if is_equalized or not histogram.amax:
        return _HEADROOM * histogram.amax
    thresholds = histogram.amax * np.geomspace(0.02, 1, 100)
    magnitudes = histogram.compute_cdf()[0][::2]
    clipping_errors = np.square(np.maximum(magnitudes - thresholds[:, None], 0)) @ histogram.counts
    errors = compute_squared_error(histogram, thresholds) + (_CLIPPING_WEIGHT - 1) * clipping_errors
    return float(thresholds[np.argmin(errors)])
