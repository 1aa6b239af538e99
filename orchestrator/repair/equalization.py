"""Channel equalization: dividing an activation's channels, and multiplying the weights that consume them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from orchestrator.graph.graph import Graph, copy_model
from orchestrator.graph.layers import find_layers
from orchestrator.quantization.formats import Edge
from orchestrator.repair.inference import TensorShapes
from orchestrator.repair.linear import (
    LinearLayer,
    ScaleGroup,
    find_scale_groups,
    replace_initializer,
    select_linear_layers,
)
from orchestrator.repair.state import ActivationStatistics, RepairContext, RepairState
from orchestrator.tensors import Array

# Relative to the median channel. A channel that is small on the calibration samples may be larger on others,
# and would be clipped if it were scaled up fully.
_MIN_RELATIVE_AMAX = 1 / 16
_RESIDUAL_WEIGHT_NOISE = 0.3  # the fraction of weight rounding noise that remains after error feedback
# (activation exponent, weight exponent). The first pair is no scaling.
_EXPONENTS = [(0.0, 0.0)] + [
    (alpha, (1 - alpha) * beta) for alpha in (0.25, 0.5, 0.625, 0.75, 0.875, 1) for beta in (0, 0.5, 1)
]
_MAX_NOISE_RATIO = 0.6  # to the noise without scaling; the headroom of the range would cancel a smaller gain


class FoldedEqualizationPass:
    """Equalizes every tensor whose scales fold into initializers, which costs nothing at run time.

    Nagel et al., "Data-Free Quantization", 2019, but from measured amax values and across residual Adds.
    It uses the statistics of the original model, so it must be the first pass.
    """

    def apply(self, state: RepairState, context: RepairContext) -> RepairState:
        graph = state.copy_graph()
        groups = find_scale_groups(graph, _find_linear_layers(graph), context.workload.shapes)
        # All scales are computed from the original weights, before any is applied.
        group_scales = [_compute_group_scales(group, context.statistics) for group in groups]
        folded_tensors: set[str] = set()
        for group, scales in zip(groups, group_scales, strict=True):
            if scales is None:
                continue
            for node, input_index, trailing_axis_count in group.initializers:
                divisor = scales.reshape(-1, *[1] * trailing_axis_count)
                replace_initializer(
                    graph, node, input_index, graph.get_array(node.input[input_index]) / divisor
                )
            for layer in group.consumers:
                layer.scale_input_channels(scales)
            folded_tensors.update(group.channel_axes)
        model = copy_model(graph.replace_nodes(graph.nodes))  # the copy frees the replaced weights
        return replace(state, model=model, folded_tensors=frozenset(folded_tensors)).record_change(
            "Equalized the channels of {}, folded into the weights.",
            len(folded_tensors.intersection(context.statistics)),
            "tensor",
        )


@dataclass(frozen=True)
class SmoothingNode:
    """Channel scales that cannot be folded, and so need a Div node."""

    scales: Array  # shaped to broadcast
    layer_names: list[str]  # the layers whose weights are multiplied by the scales
    edges: list[Edge]  # the node inputs that consume the Div's output
    element_count: int  # the number of values that it divides in one batch


@dataclass(frozen=True)
class SmoothingPass:
    """Inserts `smoothing_nodes`, as Div: TensorRT 8.5 fails on a constant Mul before QuantizeLinear."""

    smoothing_nodes: Sequence[SmoothingNode]

    def apply(self, state: RepairState, context: RepairContext) -> RepairState:
        if not self.smoothing_nodes:
            return state
        graph = state.copy_graph()
        nodes, div_by_consumer, smoothed_tensors = {node.name: node for node in graph.nodes}, {}, set()
        for smoothing in self.smoothing_nodes:
            first_consumer, input_index = smoothing.edges[0]
            operand = nodes[first_consumer].input[input_index]
            scales_name = graph.add_initializer(f"{operand}_channel_scales", smoothing.scales)
            div = graph.make_node("Div", [operand, scales_name], f"{operand}_equalized")
            div_by_consumer[first_consumer] = div
            for node_name, input_index in smoothing.edges:
                nodes[node_name].input[input_index] = div.output[0]
            for layer_name in smoothing.layer_names:
                LinearLayer(graph, nodes[layer_name]).scale_input_channels(smoothing.scales)
                smoothed_tensors.add(nodes[layer_name].input[0])
        pairs = ((div_by_consumer.get(node.name), node) for node in graph.nodes)
        model = graph.replace_nodes(node for pair in pairs for node in pair if node is not None)
        return replace(
            state, model=model, smoothed_tensors=state.smoothed_tensors | smoothed_tensors
        ).record_change("Equalized the channels of {} with a Div node.", len(self.smoothing_nodes), "tensor")


def find_channel_axes(graph: Graph, shapes: TensorShapes) -> dict[str, int]:
    """Return the channel axis of each tensor whose per-channel amax equalization can use."""
    layers = _find_linear_layers(graph)
    channel_axes = {layer.node.input[0]: layer.input_channel_axis for layer in layers}
    for group in find_scale_groups(graph, layers, shapes):
        channel_axes |= group.channel_axes
    return channel_axes


def find_smoothing_nodes(state: RepairState, context: RepairContext) -> list[SmoothingNode]:
    """Return the Div nodes that would reduce the noise of quantized layer inputs that are not folded."""
    graph, shapes = Graph(state.model), context.workload.shapes
    consumers: dict[tuple[str, int], list[LinearLayer]] = {}
    for layer in _find_linear_layers(graph):
        if (tensor := layer.node.input[0]) in context.statistics and tensor not in state.folded_tensors:
            consumers.setdefault((tensor, layer.input_channel_axis % len(shapes[tensor])), []).append(layer)
    smoothing_nodes = []
    for (tensor, axis), layers in consumers.items():
        scales = _compute_group_scales(ScaleGroup({tensor: axis}, layers), context.statistics)
        if scales is None:
            continue
        layer_names = [layer.node.name for layer in layers]
        edges, operand = [(name, 0) for name in layer_names], tensor
        if len(layers) == len(graph.consumers[tensor]) and (
            gate := _find_gate_edge(graph, shapes, tensor, axis)
        ):
            edges, operand = [gate], graph.producers[tensor].input[gate[1]]
        scales = scales.reshape(-1, *[1] * (len(shapes[tensor]) - axis - 1))
        smoothing_nodes.append(SmoothingNode(scales, layer_names, edges, prod(shapes[operand])))
    return smoothing_nodes


def _find_linear_layers(graph: Graph) -> list[LinearLayer]:
    return select_linear_layers(graph, find_layers(graph))


def _find_gate_edge(graph: Graph, shapes: TensorShapes, tensor: str, axis: int) -> Edge | None:
    """Return the broadcast operand of the Mul that produces `tensor`, as in squeeze-and-excite.

    Dividing that operand has the same effect as dividing `tensor`, and costs far less.
    """
    producer, output_shape = graph.producers.get(tensor), shapes[tensor]
    if producer is None or producer.op_type != "Mul" or tensor in graph.outputs:
        return None
    for input_index, name in enumerate(producer.input):
        shape = shapes.get(name, ())
        if (
            len(shape) == len(output_shape)
            and shape[axis] == output_shape[axis]
            and prod(shape) < prod(output_shape)
        ):
            return producer.name, input_index
    return None


@dataclass(frozen=True)
class _ChannelStatistics:
    """A quantized activation, and the weights of one of its consumers."""

    amax: Array  # per channel
    first_half_amax: Array  # the same, over the first half of the samples
    mean_square: float
    weights: Array  # [group, input channel, kernel position, output channel]


def _compute_group_scales(group: ScaleGroup, statistics: Mapping[str, ActivationStatistics]) -> Array | None:
    """Return the divisor of each channel of `group`, or None if scaling gains too little."""
    entries = []
    for tensor in group.channel_axes:
        if tensor not in statistics or not (histogram := statistics[tensor].histogram).amax:
            continue
        magnitudes = histogram.compute_cdf()[0][::2]
        mean_square = float(np.average(magnitudes**2, weights=histogram.counts))
        amax, first_half_amax = histogram.per_channel_amax, statistics[tensor].first_half_amax
        if not np.isfinite(amax).all() or not first_half_amax.any():
            continue
        consumer_weights = [layer.get_weights() for layer in group.consumers if layer.node.input[0] == tensor]
        # A quantized skip connection has no weights, which is the same as weights of 1.
        for weights in consumer_weights or [np.ones((len(amax), 1, 1, 1), np.float32)]:
            if prod(weights.shape[:2]) == len(amax) and weights.any():
                entries.append(_ChannelStatistics(amax, first_half_amax, mean_square, weights))
    return _compute_smoothing_scales(entries) if entries else None


def _compute_smoothing_scales(entries: Sequence[_ChannelStatistics]) -> Array | None:
    """Xiao et al., "SmoothQuant", 2023, with both exponents chosen for the least predicted rounding noise."""
    weight_amax = _normalize_amax([np.abs(entry.weights).max(axis=(2, 3)).ravel() for entry in entries])
    amax = _normalize_amax([entry.amax / entry.amax.max() for entry in entries])
    first_half_amax = _normalize_amax([entry.first_half_amax / entry.amax.max() for entry in entries])
    # To avoid overfitting, compute scales from half of the samples and estimate their noise on all.
    candidates = [first_half_amax**alpha / weight_amax**beta for alpha, beta in _EXPONENTS]
    noise = np.sum([_predict_rounding_noise(entry, candidates) for entry in entries], axis=0)
    alpha, beta = _EXPONENTS[noise.argmin()]
    is_effective = noise.min() < _MAX_NOISE_RATIO * noise[0]
    return (amax**alpha / weight_amax**beta).astype(np.float32) if is_effective else None


def _normalize_amax(vectors: Sequence[Array]) -> Array:
    """Return the elementwise maximum of `vectors`, relative to its median and bounded below."""
    amax = np.max(vectors, axis=0)
    return np.asarray(np.maximum(amax.astype(np.float64) / np.median(amax[amax > 0]), _MIN_RELATIVE_AMAX))


def _predict_rounding_noise(entry: _ChannelStatistics, candidates: Sequence[Array]) -> Array:
    """Return, for each of the candidate scales, the ratio of noise to signal energy in the layer's output."""
    group_count, channel_count, kernel_size, _ = entry.weights.shape
    amax = entry.amax.astype(np.float64).reshape(group_count, channel_count)
    channel_power = amax**2 * entry.mean_square / np.mean(amax**2)
    channel_gain = np.square(entry.weights, dtype=np.float64).sum(axis=(2, 3))
    weight_amax = np.abs(entry.weights).max(axis=2)
    noise = []
    for candidate in candidates:
        scales = candidate.reshape(group_count, channel_count)
        activation_noise = (amax / scales).max() ** 2 * (channel_gain * scales**2).sum()
        output_amax = (weight_amax * scales[..., None].astype(np.float32)).max(axis=1).astype(np.float64)
        weight_noise = kernel_size * (output_amax**2).sum(axis=1) @ (channel_power / scales**2).sum(axis=1)
        noise.append(activation_noise + _RESIDUAL_WEIGHT_NOISE * weight_noise)
    return np.asarray(np.array(noise) / max((channel_gain * channel_power).sum(), np.finfo(np.float32).tiny))
