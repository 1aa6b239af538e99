"""Quantizable layers (convolutions and matrix multiplications), and the post-processing after them."""

from collections.abc import Iterable
from dataclasses import dataclass

from onnx import NodeProto

from orchestrator.errors import ModelError
from orchestrator.graph.graph import Graph, get_attribute, get_input_names
from orchestrator.graph.macs import Shape, count_node_macs
from orchestrator.tensors import TensorDict

CONVOLUTION_OPS = {"Conv", "ConvTranspose"}
LAYER_OPS = CONVOLUTION_OPS | {"Gemm", "MatMul"}
SELECTION_OPS = {"NonMaxSuppression", "NonZero", "TopK"}


@dataclass(frozen=True)
class Layer:
    node: NodeProto
    activation_indices: tuple[int, ...]  # indices into node.input
    weight_index: int | None  # None for attention, which multiplies two activations
    channel_axis: int | None  # the weight's output-channel axis; None means per-tensor quantization


def find_layers(graph: Graph) -> list[Layer]:
    """Return all quantizable layers in topological order. Raise ModelError if there are none."""
    layers = [layer for node in graph.nodes if (layer := _to_layer(graph, node))]
    if not layers:
        raise ModelError("the model has nothing to quantize: no FP32 Conv, ConvTranspose, Gemm or MatMul.")
    return layers


def _to_layer(graph: Graph, node: NodeProto) -> Layer | None:
    if node.op_type not in LAYER_OPS or not all(map(graph.is_float_or_unknown, node.input[:2])):
        return None
    is_left_constant, is_right_constant = (name in graph.initializers for name in node.input[:2])
    if not is_left_constant and not is_right_constant:
        return None if node.op_type in CONVOLUTION_OPS else Layer(node, (0, 1), None, None)
    if is_left_constant:
        return None if is_right_constant or node.op_type in CONVOLUTION_OPS else Layer(node, (1,), 0, None)
    rank = len(graph.get_shape(node.input[1]))
    axes = {"Conv": 0, "ConvTranspose": 1, "Gemm": 0 if get_attribute(node, "transB") else 1, "MatMul": 1}
    return Layer(node, (0,), 1, None if node.op_type == "MatMul" and rank != 2 else axes[node.op_type])


def get_input_channel_axes(layers: Iterable[Layer]) -> dict[str, int]:
    """Map each activation that one of `layers` multiplies by weights to its channel axis."""
    return {
        layer.node.input[0]: 1 if layer.node.op_type in CONVOLUTION_OPS else -1
        for layer in layers
        if layer.weight_index == 1 and not get_attribute(layer.node, "transA")
    }


def get_output_channel_axes(layers: Iterable[Layer]) -> dict[str, int]:
    """Map the output of each Conv in `layers` to its channel axis."""
    return {layer.node.output[0]: 1 for layer in layers if layer.node.op_type == "Conv"}


def count_macs(graph: Graph, tensors: TensorDict) -> dict[str, int]:
    """Return the multiply-accumulate count of each layer, by node name.

    `tensors` holds the inputs and activations of one run, because shape inference often leaves dimensions
    unknown. It may omit the inputs of Conv nodes.
    """

    def get_shape(name: str) -> Shape:
        if name in graph.initializers:
            return tuple(graph.initializers[name].dims)
        return tensors[name].shape if name in tensors else ()

    return {
        node.name: count_node_macs(node, list(map(get_shape, node.input[:2])), get_shape(node.output[0]))
        for node in (layer.node for layer in find_layers(graph))
    }


def find_upstream_tensors(graph: Graph, nodes: Iterable[NodeProto]) -> set[str]:
    """Return every tensor that one of `nodes` depends on."""
    return graph.find_ancestors(name for node in nodes for name in get_input_names(node))


def find_comparable_outputs(graph: Graph) -> list[str]:
    """Return the tensors on which a quantized model can be compared elementwise with the float model.

    These are the graph outputs, except those selected by score, whose rows any noise can reorder. The
    outputs of the last layers before the selection replace them.
    """
    scored: set[str] = set()
    selected: set[str] = set()
    for node in graph.nodes:
        inputs = get_input_names(node)
        if selected.intersection(inputs) or (node.op_type in SELECTION_OPS and scored.intersection(inputs)):
            selected.update(node.output)
        elif node.op_type in LAYER_OPS or (node.op_type != "Shape" and scored.intersection(inputs)):
            scored.update(node.output)
    if not selected.intersection(graph.outputs):
        return graph.outputs
    layer_nodes = [node for node in graph.nodes if node.op_type in LAYER_OPS and node.output[0] in scored]
    upstream = find_upstream_tensors(graph, layer_nodes)
    last_outputs = [node.output[0] for node in layer_nodes if node.output[0] not in upstream]
    return list(dict.fromkeys([*(name for name in graph.outputs if name not in selected), *last_outputs]))


def find_concatenated_tail(graph: Graph) -> set[str]:
    """Return the tensors after the last layers if that part has a float Concat, as of boxes with scores."""
    upstream = find_upstream_tensors(graph, (node for node in graph.nodes if node.op_type in LAYER_OPS))
    tail = [
        node for node in graph.nodes if node.op_type not in LAYER_OPS and upstream.isdisjoint(node.output)
    ]
    has_concat = any(node.op_type == "Concat" and graph.is_float_or_unknown(node.output[0]) for node in tail)
    return {name for node in tail for name in node.output} if has_concat else set()
