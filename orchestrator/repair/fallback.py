"""Choosing the repairs that cost latency: a Div before a layer, or a fallback of the layer to float.

The choice assumes that the noise of the layers is additive.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np
from onnx import NodeProto

from orchestrator.graph.graph import Graph, get_attribute
from orchestrator.quantization.amax import compute_amax_mse
from orchestrator.repair.equalization import SmoothingNode, SmoothingPass, find_smoothing_nodes
from orchestrator.repair.inference import Workload
from orchestrator.repair.ranges import RangeSelectionPass
from orchestrator.repair.sensitivity import SensitivityCase, isolate_layers_and_gates, measure_sensitivity
from orchestrator.repair.state import RepairContext, RepairState, apply_passes

# Latency costs are rough GPU estimates, in units of reading and writing one element.
_KERNEL_LAUNCH_COST = 10_000  # per sample
_MAC_COST = 1 / 500
_DEPTHWISE_COST_FACTOR = 0.25  # a depthwise layer gains little from INT8

_MAX_MSE_RANGE_RATIO = 0.8  # to the clip-weighted range; a closer mse range is not measured
# A few samples rarely show the harm of clipping, so an mse range must reduce the noise to this fraction.
_MAX_MSE_NOISE_RATIO = 0.8

_QUANTIZED, _SMOOTHED, _FLOAT = range(3)  # a layer's options


@dataclass(frozen=True)
class LayerOptions:
    """The noise and the latency cost of each option for one layer or gate. In float, its noise is 0."""

    name: str
    noise: float
    smoothed_noise: float
    smoothing_cost: float
    float_cost: float
    mac_percent: float


@dataclass(frozen=True)
class SensitivityReport:
    options: list[LayerOptions]  # measured with `mse_ranges`
    smoothing_nodes: list[SmoothingNode]
    mse_ranges: dict[str, float]  # those that give less output noise than the clip-weighted ranges
    noise_factor_without_mse: float  # the total noise without `mse_ranges`, relative to that with them


@dataclass(frozen=True)
class FallbackPlan:
    smoothed_layers: frozenset[str] = frozenset()
    float_nodes: frozenset[str] = frozenset()
    noise_factor: float = 1.0  # the fraction of the noise that is predicted to remain


@dataclass(frozen=True)
class FloatFallbackPass:
    """Keeps the layers and squeeze-and-excite gates `node_names` in float."""

    node_names: frozenset[str]

    def apply(self, state: RepairState, context: RepairContext) -> RepairState:
        graph = Graph(state.model)
        node_names = [node.name for node in graph.nodes if node.name in self.node_names]  # topological order
        return replace(state, plan=state.plan.exclude_nodes(graph, node_names))

    def record_changes(self, state: RepairState, workload: Workload) -> RepairState:
        """Add this pass to `state.changes`. Separate from `apply`, since the notes list the fallback last."""
        layer_names = self.node_names.intersection(workload.mac_counts)
        template = (
            f"Left {{}} in float, with {workload.compute_mac_percent(layer_names):.1f}% of the multiply-adds."
        )
        state = state.record_change(template, len(layer_names), "layer")
        gate_count = len(self.node_names) - len(layer_names)
        return state.record_change("Left {} of squeeze-and-excite in float.", gate_count, "gate")


def select_fallback_plan(
    layers: Sequence[LayerOptions], noise_factor: float, max_float_percent: float
) -> FallbackPlan:
    """Return the cheapest plan that reduces the noise to `noise_factor`, or else to nearly the minimum.

    At most `max_float_percent` of the MACs fall back to float, and never every layer. Both limits become
    penalties, under which the layers are independent.
    Everett, "Generalized Lagrange Multiplier Method", 1963.
    """
    noise = np.array([[layer.noise, layer.smoothed_noise, 0] for layer in layers], float)
    if not noise.any():
        return FallbackPlan()
    noise /= noise[:, _QUANTIZED].sum() or 1
    cost = np.array([[0, layer.smoothing_cost, layer.float_cost] for layer in layers], float)
    cost /= cost.sum() or 1
    float_percent = np.array([[0, 0, layer.mac_percent] for layer in layers], float)
    indices = np.arange(len(layers))
    layers_with_macs = float_percent[:, _FLOAT] > 0 if float_percent.any() else indices  # excludes gates

    solutions = []  # (total cost, remaining noise, each layer's option)
    for cost_penalty in [np.finfo(np.float32).max, *np.geomspace(1e4, 1e-7, 220)]:
        for float_penalty in [0, *np.geomspace(1e-9, 1e4, 260)]:
            choices = (noise + cost_penalty * cost + float_penalty * float_percent).argmin(axis=1)
            is_within_limit = float_percent[indices, choices].sum() <= max_float_percent
            if is_within_limit and (choices[layers_with_macs] != _FLOAT).any():
                solutions.append((cost[indices, choices].sum(), noise[indices, choices].sum(), choices))
                break
    # Removing the last few percent of the noise would change every layer.
    min_noise = min(remaining_noise for _, remaining_noise, _ in solutions)
    max_noise = noise_factor if min_noise <= noise_factor else 1.1 * min_noise
    _, remaining_noise, choices = min(
        (solution for solution in solutions if solution[1] <= max_noise), key=lambda solution: solution[:2]
    )
    smoothed_layers, float_nodes = (
        frozenset(layer.name for layer, choice in zip(layers, choices, strict=True) if choice == option)
        for option in (_SMOOTHED, _FLOAT)
    )
    return FallbackPlan(smoothed_layers, float_nodes, float(remaining_noise))


def measure_options(state: RepairState, context: RepairContext) -> SensitivityReport:
    """Measure each layer of `state`, whose weights are not rounded yet, with and without each option."""
    graph, workload, batch_size = Graph(state.model), context.workload, context.fit_loader.batch_size
    noise_without_mse, noise, mse_ranges = _measure_mse_ranges(state, context)
    smoothing_nodes = find_smoothing_nodes(state, context)
    smoothed_noise = noise | _measure_smoothing(state, context, smoothing_nodes, mse_ranges)
    # The layers behind one Div share its cost.
    smoothing_costs = {
        name: (_KERNEL_LAUNCH_COST * batch_size + smoothing.element_count) / len(smoothing.layer_names)
        for smoothing in smoothing_nodes
        for name in smoothing.layer_names
    }
    options = [
        LayerOptions(
            name=node.name,
            noise=noise[node.name],
            smoothed_noise=smoothed_noise[node.name],
            smoothing_cost=smoothing_costs.get(node.name, 0),
            float_cost=_estimate_float_cost(graph, node, workload, batch_size),
            mac_percent=workload.compute_mac_percent([node.name]),
        )
        for node in graph.nodes
        if node.name in noise
    ]
    noise_factor = noise_without_mse / sum(noise.values()) if any(noise.values()) else 1.0
    return SensitivityReport(options, smoothing_nodes, mse_ranges, noise_factor)


def _estimate_float_cost(graph: Graph, node: NodeProto, workload: Workload, batch_size: int) -> float:
    """A float layer moves twice the bytes, and may need a reformat kernel on either side."""
    element_count = sum(prod(workload.shapes.get(name, (0,))) for name in [*node.input, *node.output])
    cost = (
        _KERNEL_LAUNCH_COST * batch_size + element_count + _MAC_COST * workload.mac_counts.get(node.name, 0)
    )
    is_depthwise = get_attribute(node, "group", 1) > 1 and graph.get_shape(node.input[1])[1] == 1
    return cost * _DEPTHWISE_COST_FACTOR if is_depthwise else cost


def _measure_mse_ranges(
    state: RepairState, context: RepairContext
) -> tuple[float, dict[str, float], dict[str, float]]:
    """Return the total noise without mse ranges, each node's noise with the better ones, and those ranges."""
    graph = Graph(state.model)
    points_by_node = isolate_layers_and_gates(graph, state.plan)
    ranges = RangeSelectionPass().apply(state, context).dynamic_ranges
    mse_ranges = {
        name: amax
        for name, histogram in context.get_histograms(state, ranges).items()
        if ranges[name] and (amax := compute_amax_mse(histogram)) < _MAX_MSE_RANGE_RATIO * ranges[name]
    }
    pairs = [
        (node_name, tensor)
        for node_name, points in points_by_node.items()
        for tensor in points.tensors
        if tensor in mse_ranges
    ]
    cases = [SensitivityCase(points, ranges) for points in points_by_node.values()]
    cases += [
        SensitivityCase(points_by_node[node_name], ranges | {tensor: mse_ranges[tensor]})
        for node_name, tensor in pairs
    ]
    measurements = _measure_activation_noise(graph, cases, context)
    base_noise = dict(zip(points_by_node, measurements, strict=False))
    mse_noise = dict(zip(pairs, measurements[len(points_by_node) :], strict=True))

    gains: dict[str, float] = defaultdict(float)
    for (node_name, tensor), pair_noise in mse_noise.items():
        gains[tensor] += _MAX_MSE_NOISE_RATIO * base_noise[node_name] - pair_noise
    noise = dict(base_noise)
    for (node_name, tensor), pair_noise in mse_noise.items():
        if gains[tensor] > 0 and base_noise[node_name]:
            noise[node_name] *= pair_noise / base_noise[node_name]
    return (
        sum(base_noise.values()),
        noise,
        {name: mse_ranges[name] for name, gain in gains.items() if gain > 0},
    )


def _measure_smoothing(
    state: RepairState,
    context: RepairContext,
    smoothing_nodes: Sequence[SmoothingNode],
    mse_ranges: Mapping[str, float],
) -> dict[str, float]:
    """Return the noise of each quantized layer behind one of `smoothing_nodes`, with all of them inserted."""
    if not smoothing_nodes:
        return {}
    state = apply_passes([SmoothingPass(smoothing_nodes), RangeSelectionPass(mse_ranges)], state, context)
    graph, layer_names = Graph(state.model), {name for node in smoothing_nodes for name in node.layer_names}
    cases = {
        name: SensitivityCase(points, state.dynamic_ranges)
        for name, points in isolate_layers_and_gates(graph, state.plan).items()
        if name in layer_names
    }
    return dict(zip(cases, _measure_activation_noise(graph, list(cases.values()), context), strict=True))


def _measure_activation_noise(
    graph: Graph, cases: Sequence[SensitivityCase], context: RepairContext
) -> list[float]:
    """Measure `cases` with float weights: error feedback removes most of the weight noise anyway."""
    cases = [replace(case, points=replace(case.points, layers=[])) for case in cases]
    errors = measure_sensitivity(
        graph, cases, context.sensitivity_loader, context.workload, context.logits_output_index
    )
    return [error.noise for error in errors]
