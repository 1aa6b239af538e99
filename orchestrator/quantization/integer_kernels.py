"""Quantizing a model for ONNX Runtime's integer kernels.

Unlike TensorRT, they need a Q/DQ pair on a layer's output too, unsigned activations, weights that are stored
as integers, and no batch normalization between a convolution and its activation function.
"""

from collections.abc import Callable, Collection, Mapping

import numpy as np
import onnx
from onnx import NodeProto

from orchestrator.graph.graph import RANGE_PRESERVING_OPS, Graph, get_attribute
from orchestrator.graph.layers import Layer, find_upstream_tensors
from orchestrator.quantization.formats import INT8, UINT8, QuantFormat, reshape_for_broadcast
from orchestrator.quantization.plan import PrecisionPlan
from orchestrator.tensors import Array

# Running these on integers between two integer layers saves two conversions.
_INTERMEDIATE_OPS = {"Add", "AveragePool", "Concat", "GlobalAveragePool"} | RANGE_PRESERVING_OPS
_CHANNEL_HEADROOM = 1.2  # samples that calibration did not see often exceed a single channel's amax
_MIN_CHANNEL_FRACTION = 1e-3  # of the largest per-channel amax
_SIGNED_ZERO_POINT = INT8.max_level + 1  # stores INT8 levels in a uint8 tensor


def quantize_for_onnxruntime(
    model: onnx.ModelProto,
    ranges: Mapping[str, float],
    plan: PrecisionPlan,
    weight_format: QuantFormat,
    per_channel_amax: Mapping[str, Array] | None = None,
) -> onnx.ModelProto:
    """Quantize a prepared `model` in place.

    With `per_channel_amax`, a convolution that feeds float operators gets one output range per channel.
    """
    graph = Graph(model)
    if per_channel_amax:
        ranges = {**ranges, **equalize_conv_outputs(graph, plan, per_channel_amax)}
    fold_batch_norms(graph)
    prevent_pool_fusion(graph)
    layers = {layer.node.name: layer for layer in plan.select_layers(graph)}
    integer_nodes, integer_tensors = _find_integer_nodes(graph, layers)
    parameters = _compute_activation_parameters(graph, ranges, integer_nodes)

    # ONNX Runtime would share equal constants and give each consumer its own DequantizeLinear, but each of
    # those rewrites takes it a second on a graph of thousands of nodes.
    shared_names: dict[tuple[str, tuple[int, ...], bytes], str] = {}

    def share_constant(base_name: str, values: Array) -> str:
        if (key := (values.dtype.char, values.shape, values.tobytes())) not in shared_names:
            shared_names[key] = graph.add_initializer(base_name, values)
        return shared_names[key]

    nodes: list[NodeProto] = []
    quantized: dict[str, list[str]] = {}  # the inputs of a DequantizeLinear that restores the tensor
    for node in graph.nodes:
        layer = layers.get(node.name)
        if layer is not None and layer.weight_index == 1:
            input_scale, _ = parameters[node.input[0]]
            nodes += _quantize_weights(graph, layer, input_scale, weight_format, share_constant)
        for index, tensor in enumerate(node.input):
            if tensor in parameters and (tensor in integer_tensors or node.name in integer_nodes):
                if tensor not in quantized:
                    operands = list(map(share_constant, (f"{tensor}_scale", "zero"), parameters[tensor]))
                    nodes.append(graph.make_node("QuantizeLinear", [tensor, *operands], f"{tensor}_q"))
                    quantized[tensor] = [nodes[-1].output[0], *operands]
                nodes.append(graph.make_node("DequantizeLinear", quantized[tensor], f"{tensor}_dq"))
                node.input[index] = nodes[-1].output[0]
        nodes.append(node)
    return graph.replace_nodes(nodes)


def _compute_activation_parameters(
    graph: Graph, ranges: Mapping[str, float], integer_nodes: Collection[str]
) -> dict[str, tuple[Array, Array]]:
    """Return the scale and the uint8 zero point of each activation that has a range."""
    non_negative = _find_non_negative_tensors(graph)
    parameters: dict[str, tuple[Array, Array]] = {}
    for tensor in graph.list_activations():
        producer = graph.producers.get(tensor)
        if (
            producer is not None
            and producer.op_type in RANGE_PRESERVING_OPS
            and producer.name in integer_nodes
        ):
            if producer.input[0] in parameters:
                parameters[tensor] = parameters[producer.input[0]]
        elif tensor in ranges:
            # A zero point of 0 also lets ONNX Runtime fuse a ReLU into the preceding layer.
            quant_format, zero_point = (UINT8, 0) if tensor in non_negative else (INT8, _SIGNED_ZERO_POINT)
            parameters[tensor] = quant_format.compute_scale(ranges[tensor]), np.array(zero_point, np.uint8)
    return parameters


def _quantize_weights(
    graph: Graph,
    layer: Layer,
    input_scale: Array,
    weight_format: QuantFormat,
    share_constant: Callable[[str, Array], str],
) -> list[NodeProto]:
    """Store the weight and bias of `layer` as integers, and return their DequantizeLinear nodes."""
    node, axis = layer.node, layer.channel_axis
    weight = graph.get_array(node.input[1])
    weight_scale = weight_format.compute_weight_scales(weight, axis)
    bias = None
    if (
        node.op_type != "ConvTranspose"
        and len(node.input) > 2
        and node.input[2] in graph.initializers
        and graph.get_shape(node.input[2]) == weight_scale.shape
    ):
        bias = graph.get_array(node.input[2])
        # The bias is added to a 32-bit accumulator. Where weights are tiny, raise their scale until it fits.
        weight_scale = np.maximum(weight_scale, np.abs(bias) / input_scale / 2**30).astype(np.float32)

    def store_integers(index: int, levels: Array, scale: Array, scale_axis: int | None) -> NodeProto:
        name = node.input[index]
        inputs = [
            graph.add_initializer(f"{name}_q", levels),
            share_constant(f"{name}_scale", scale),
            share_constant("zero", np.zeros_like(scale, levels.dtype)),
        ]
        dequantize = graph.make_node("DequantizeLinear", inputs, f"{name}_dq", axis=scale_axis)
        node.input[index] = dequantize.output[0]
        return dequantize

    weight_levels = np.rint(weight / reshape_for_broadcast(weight_scale, axis, weight.ndim))
    nodes = [store_integers(1, weight_levels.astype(weight_format.dtype), weight_scale, axis)]
    if bias is not None:
        bias_scale = weight_scale * input_scale
        nodes.append(store_integers(2, np.rint(bias / bias_scale).astype(np.int32), bias_scale, 0))
    return nodes


def _get_data_inputs(node: NodeProto) -> list[str]:
    """Return the inputs of `node`, without the shape or axes input of a range-preserving operator."""
    return list(node.input[:1] if node.op_type in RANGE_PRESERVING_OPS else node.input)


def _find_integer_nodes(graph: Graph, layers: Mapping[str, Layer]) -> tuple[set[str], set[str]]:
    """Return the nodes that ONNX Runtime will run on integers, and the tensors they write as integers."""
    integer_nodes: set[str] = set()
    integer_tensors: set[str] = set()
    upstream = find_upstream_tensors(graph, (layer.node for layer in layers.values()))
    for node in graph.nodes:
        is_between_layers = (
            node.op_type in _INTERMEDIATE_OPS
            and integer_tensors.issuperset(_get_data_inputs(node))
            and not _is_ceil_mode_pool(node)
            and node.output[0] in upstream
        )
        if node.name not in layers and not is_between_layers:
            continue
        integer_nodes.add(node.name)
        output, consumer = node.output[0], graph.get_sole_consumer(node.output[0])
        if (
            consumer is not None
            and consumer.op_type in ("Relu", "Clip")
            and node.op_type not in RANGE_PRESERVING_OPS
        ):
            output = consumer.output[0]
        # Gemm and MatMul have kernels with float outputs, which keeps logits and attention scores exact.
        if node.op_type not in ("Gemm", "MatMul") and output not in graph.outputs:
            integer_tensors.add(output)
    return integer_nodes, integer_tensors


def _find_non_negative_tensors(graph: Graph) -> set[str]:
    """Return the tensors that are non-negative for every model input."""
    tensors: set[str] = set()
    for node in graph.nodes:
        clip_minimum = node.input[1] if node.op_type == "Clip" and len(node.input) > 1 else ""
        if (
            node.op_type in ("HardSigmoid", "Relu", "Sigmoid", "Softmax")
            or (clip_minimum in graph.initializers and graph.get_array(clip_minimum) >= 0)
            or (node.op_type in _INTERMEDIATE_OPS and tensors.issuperset(_get_data_inputs(node)))
        ):
            tensors.add(node.output[0])
    return tensors


def fold_batch_norms(graph: Graph) -> None:
    """Fold each BatchNormalization into the preceding Conv, in place."""
    folded_names = set()
    for conv in graph.nodes:
        norm = graph.get_sole_consumer(conv.output[0]) if conv.op_type == "Conv" else None
        if norm is None or norm.op_type != "BatchNormalization":
            continue
        if not all(name in graph.initializers for name in [*conv.input[1:], *norm.input[1:]]):
            continue
        gamma, beta, mean, variance = map(graph.get_array, norm.input[1:])
        gain = gamma / np.sqrt(variance + np.float32(get_attribute(norm, "epsilon", 1e-5)))
        weight = graph.get_array(conv.input[1])
        bias = graph.get_array(conv.input[2]) if len(conv.input) > 2 else 0
        conv.input[1:] = [
            graph.add_initializer(
                f"{conv.name}_weight", weight * reshape_for_broadcast(gain, 0, weight.ndim)
            ),
            graph.add_initializer(f"{conv.name}_bias", (bias - mean) * gain + beta),
        ]
        conv.output[0] = norm.output[0]
        folded_names.add(norm.name)
    if folded_names:
        graph.replace_nodes(node for node in graph.nodes if node.name not in folded_names)


def _is_ceil_mode_pool(node: NodeProto) -> bool:
    """Return whether `node` is an AveragePool that counts padding and whose window can cross the edge."""
    attributes = ("ceil_mode", "count_include_pad")
    return node.op_type == "AveragePool" and all(get_attribute(node, name) for name in attributes)


def prevent_pool_fusion(graph: Graph) -> None:
    """Append a one-operand Sum, a no-op, to each ceil-mode AveragePool, so that the pool stays in float.

    The integer AveragePool kernel divides a window that crosses the edge by the wrong element count.
    """
    nodes = []
    for node in graph.nodes:
        nodes.append(node)
        if _is_ceil_mode_pool(node):
            output, node.output[0] = node.output[0], graph.make_unique_name(f"{node.output[0]}_float")
            sum_name = graph.make_unique_name(f"{node.name}/Sum")
            nodes.append(onnx.helper.make_node("Sum", node.output, [output], sum_name))
    if len(nodes) > len(graph.nodes):
        graph.replace_nodes(nodes)


def equalize_conv_outputs(
    graph: Graph, plan: PrecisionPlan, per_channel_amax: Mapping[str, Array]
) -> dict[str, float]:
    """Normalize each output channel of a Conv that feeds float operators, and undo that with a float Mul.

    An integer kernel must round its output before a SiLU or HardSwish, which TensorRT's kernels do not.
    If channels that differ a hundredfold share one range, that rounding alone destroys accuracy.
    Edit `graph` in place and return the dynamic ranges of the new tensors.
    """
    layers = {layer.node.name: layer for layer in plan.select_layers(graph)}
    integer_nodes, integer_tensors = _find_integer_nodes(graph, layers)
    nodes, ranges = [], {}
    for node in graph.nodes:
        nodes.append(node)
        output = node.output[0]
        if (
            node.op_type != "Conv"
            or output not in integer_tensors
            or not np.any(per_channel_amax.get(output, 0))
        ):
            continue
        if any(
            consumer.name in integer_nodes or consumer.op_type == "BatchNormalization"
            for consumer in graph.consumers[output]
        ):
            continue
        if not all(name in graph.initializers for name in node.input[1:]):
            continue
        gain = np.maximum(per_channel_amax[output], _MIN_CHANNEL_FRACTION * per_channel_amax[output].max())
        for index, name in enumerate(node.input[1:], 1):
            values = graph.get_array(name)
            normalized = values / reshape_for_broadcast(gain, 0, values.ndim)
            node.input[index] = graph.add_initializer(f"{name}_level", normalized)
        node.output[0] = graph.make_unique_name(f"{output}_level")
        rank = len(graph.get_shape(node.input[1]))
        gain_name = graph.add_initializer(f"{output}_gain", reshape_for_broadcast(gain, 1, rank))
        nodes.append(graph.make_node("Mul", [node.output[0], gain_name], output))
        nodes[-1].output[0] = output
        ranges[node.output[0]] = _CHANNEL_HEADROOM
    graph.replace_nodes(nodes)
    return ranges
