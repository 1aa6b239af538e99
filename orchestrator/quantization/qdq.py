"""Building the explicitly quantized (Q/DQ) model that TensorRT compiles."""

from collections.abc import Mapping

import numpy as np
import onnx

from orchestrator.graph.graph import Graph, get_attribute
from orchestrator.graph.layers import CONVOLUTION_OPS
from orchestrator.quantization.formats import QuantFormat, QuantParams, QuantScale
from orchestrator.quantization.placement import QdqInsertionPoints
from orchestrator.tensors import Array


def compute_quant_params(
    graph: Graph, points: QdqInsertionPoints, ranges: Mapping[str, float]
) -> QuantParams:
    """Compute activation scales from `ranges`, and weight scales from the current weights of `graph`."""
    params = QuantParams({}, {})
    for (node_name, input_index), tensor in points.edges.items():
        if quant_format := points.plan.get_format(node_name):
            scale = quant_format.compute_scale(ranges[tensor])
            params.activations[node_name, input_index] = QuantScale(quant_format, scale)
    for layer in points.layers:
        node, axis = layer.node, layer.channel_axis
        if layer.weight_index is not None and (quant_format := points.plan.get_format(node.name)):
            scale = quant_format.compute_weight_scales(graph.get_array(node.input[layer.weight_index]), axis)
            params.weights[node.name, layer.weight_index] = QuantScale(quant_format, scale, axis)
    return params


def make_qdq_pair(
    graph: Graph, tensor: str, scale: Array, zero_point: Array, axis: int | None = None
) -> list[onnx.NodeProto]:
    """Create QuantizeLinear and DequantizeLinear nodes for `tensor`, and add their initializers."""
    parameters = [
        graph.add_initializer(f"{tensor}_scale", scale),
        graph.add_initializer(f"{tensor}_zero", zero_point),
    ]
    quantize = graph.make_node("QuantizeLinear", [tensor, *parameters], f"{tensor}_q", axis=axis)
    dequantize = graph.make_node(
        "DequantizeLinear", [quantize.output[0], *parameters], f"{tensor}_dq", axis=axis
    )
    return [quantize, dequantize]


def insert_qdq(graph: Graph, params: QuantParams) -> onnx.ModelProto:
    """Insert a Q/DQ pair at each edge of `params`, in place. Weights and biases are still stored in FP32."""
    quant_scales = params.activations | params.weights
    dequantized: dict[tuple[str, QuantFormat], str] = {}
    nodes = []
    for node in graph.nodes:
        is_quantized_convolution = node.op_type in CONVOLUTION_OPS and (node.name, 1) in params.weights
        if is_quantized_convolution and not get_attribute(node, "kernel_shape"):
            # The attribute is optional, but TensorRT 8 cannot infer it from weights behind a Q/DQ pair.
            kernel_shape = graph.get_shape(node.input[1])[2:]
            node.attribute.append(onnx.helper.make_attribute("kernel_shape", kernel_shape))
        if node.op_type == "ReduceMean" and (node.name, 0) in params.activations:
            node.op_type = "GlobalAveragePool"  # equivalent, but TensorRT runs only this form in INT8
            del node.attribute[:], node.input[1:]
        for input_index, tensor in enumerate(node.input):
            edge = (node.name, input_index)
            if (quant_scale := quant_scales.get(edge)) is None:
                continue
            # Consumers of an activation share one Q/DQ pair. TensorRT 8 rejects that for a weight.
            if edge in params.weights or (tensor, quant_scale.format) not in dequantized:
                zero_point = np.zeros_like(quant_scale.scale, quant_scale.format.dtype)
                nodes += make_qdq_pair(graph, tensor, quant_scale.scale, zero_point, quant_scale.axis)
                dequantized[tensor, quant_scale.format] = nodes[-1].output[0]
            node.input[input_index] = dequantized[tensor, quant_scale.format]
        nodes.append(node)
    return graph.replace_nodes(nodes)


def list_activation_scale_names(graph: Graph) -> list[str]:
    """Return the initializers of a Q/DQ graph that hold activation scales."""
    nodes = (node for node in graph.nodes if node.op_type == "QuantizeLinear")
    return list(dict.fromkeys(node.input[1] for node in nodes if node.input[0] not in graph.initializers))


def is_equal_except_activation_scales(model: onnx.ModelProto, other_model: onnx.ModelProto) -> bool:
    graph, other_graph = Graph(model), Graph(other_model)
    weight_names = set(graph.initializers) - set(list_activation_scale_names(graph))
    return graph.nodes == other_graph.nodes and all(
        graph.initializers[name] == other_graph.initializers.get(name) for name in weight_names
    )


def perturb_activation_scales(model: onnx.ModelProto) -> onnx.ModelProto:
    """Multiply each activation scale by a random factor from 2 to 4, in place.

    Equal scales get the same factor, because TensorRT's fusions depend on their equality.
    """
    graph = Graph(model)
    scales = {name: float(graph.get_array(name)) for name in list_activation_scale_names(graph)}
    unique_scales = sorted(set(scales.values()))
    factors = dict(
        zip(unique_scales, np.random.default_rng(0).uniform(2, 4, len(unique_scales)), strict=True)
    )
    for name, scale in scales.items():
        graph.set_initializer(name, np.float32(scale * factors[scale]))
    return model
