"""The RepairPass protocol, the state that passes transform, and the context that they share."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import onnx

from orchestrator.data.loader import BatchLoader
from orchestrator.graph.graph import Graph, copy_model
from orchestrator.quantization.histogram import Histogram
from orchestrator.quantization.placement import find_qdq_insertion_points
from orchestrator.quantization.plan import PrecisionPlan
from orchestrator.quantization.qdq import compute_quant_params, insert_qdq
from orchestrator.quantization.statistics import collect_histograms
from orchestrator.repair.inference import Workload
from orchestrator.runners.onnxruntime import OnnxRuntimeRunner
from orchestrator.tensors import Array


@dataclass(frozen=True)
class RepairState:
    """A float model and how to quantize it. Passes return a new state and never modify `model` in place.

    Attributes:
        dynamic_ranges: The amax of each quantized tensor.
        folded_tensors: The tensors whose channels were rescaled through weights.
        smoothed_tensors: The layer inputs whose channels are rescaled by a Div node.
        bias_corrections: What was added to each layer's bias, in topological order.
        changes: One sentence for each kind of change, for the trial's notes.
    """

    model: onnx.ModelProto
    plan: PrecisionPlan = field(default_factory=PrecisionPlan)
    dynamic_ranges: dict[str, float] = field(default_factory=dict)
    folded_tensors: frozenset[str] = frozenset()
    smoothed_tensors: frozenset[str] = frozenset()
    bias_corrections: Mapping[str, Array] = field(default_factory=dict)
    changes: tuple[str, ...] = ()

    def copy_graph(self) -> Graph:
        """Return a copy of the model that may be edited."""
        return Graph(copy_model(self.model))

    def build_qdq_model(self) -> onnx.ModelProto:
        graph = self.copy_graph()
        points = find_qdq_insertion_points(graph, self.plan)
        return insert_qdq(graph, compute_quant_params(graph, points, self.dynamic_ranges))

    def record_change(self, template: str, count: int, noun: str) -> "RepairState":
        """Append `template` to `changes`, with "{}" replaced by "`count` `noun`s", unless `count` is 0."""
        if not count:
            return self
        return replace(self, changes=(*self.changes, template.format(f"{count} {noun}{'s' * (count > 1)}")))


@dataclass(frozen=True)
class ActivationStatistics:
    histogram: Histogram
    first_half_amax: Array  # per channel, over the first half of the same samples


@dataclass(frozen=True)
class RepairContext:
    """The inputs that all passes of one repair share.

    Attributes:
        statistics: Of the original model's quantized tensors, over `fit_loader`.
        fit_loader: The samples that scales, ranges and weights are fitted to.
        sensitivity_loader: The samples that the effect of a change is measured on.
    """

    workload: Workload
    statistics: Mapping[str, ActivationStatistics]
    fit_loader: BatchLoader
    sensitivity_loader: BatchLoader
    logits_output_index: int | None
    _histogram_cache: dict[tuple[str, bool, bool], Histogram] = field(default_factory=dict, init=False)

    def get_histograms(self, state: RepairState, tensors: Iterable[str]) -> dict[str, Histogram]:
        """Return the histograms of `tensors` over `fit_loader`. The weights must not be rounded yet.

        Equalization preserves the model's function, so each scaling of a tensor is collected only once.
        """
        histograms = self._histogram_cache
        if not histograms:
            histograms |= {(name, False, False): entry.histogram for name, entry in self.statistics.items()}
        # The name alone is not a key: a tensor keeps it when it is folded, or when its gate is smoothed.
        keys = {
            name: (name, name in state.folded_tensors, name in state.smoothed_tensors) for name in tensors
        }
        if missing_names := [name for name, key in keys.items() if key not in histograms]:
            (collected,) = collect_tensor_histograms(state.model, missing_names, self.fit_loader)
            histograms |= {keys[name]: collected[name] for name in missing_names}
        return {name: histograms[key] for name, key in keys.items()}


class RepairPass(Protocol):
    def apply(self, state: RepairState, context: RepairContext) -> RepairState:
        """Return the transformed state. `state` stays valid, so that other candidates can start from it."""


def apply_passes(passes: Iterable[RepairPass], state: RepairState, context: RepairContext) -> RepairState:
    for repair_pass in passes:
        state = repair_pass.apply(state, context)
    return state


def collect_tensor_histograms(
    model: onnx.ModelProto,
    tensors: Iterable[str],
    loader: BatchLoader,
    channel_axes: Mapping[str, int] | None = None,
    prefix_sizes: Sequence[int] = (),
) -> list[dict[str, Histogram]]:
    """Return the histograms of `tensors` over each of `prefix_sizes` samples, then over all samples."""
    sizes = [*prefix_sizes, len(loader.sample_indices)]
    runner = OnnxRuntimeRunner.from_model(model, tensors, fixed_noise=False)
    histograms_by_size = dict(collect_histograms(runner, loader, sizes, channel_axes=channel_axes))
    return [histograms_by_size[size] for size in sizes]
