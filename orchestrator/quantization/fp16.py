"""Converting a graph to FP16, for TensorRT's strongly typed builds."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx
from onnx import NodeProto, TensorProto

from orchestrator.graph.graph import Graph, get_input_names, get_opset, get_subgraphs, is_standard_op
from orchestrator.graph.masks import MASK_VALUE, clamp_attention_masks, find_attention_masks
from orchestrator.graph.passes import convert_opset, infer_shapes
from orchestrator.quantization.formats import MIN_SCALE

FP16_SCALES_OPSET = 19  # the first opset in which Q/DQ scales can be FP16
MAX_FP16_AMAX = float(np.finfo(np.float16).max) / 2  # leaves headroom for inputs that calibration did not see
_QDQ_OPS = ("QuantizeLinear", "DequantizeLinear")
# The sums, indices or thresholds of these operators need more than FP16's 11 bits of precision.
_FP32_ONLY_OPS = {"CumSum", "GridSample", "NonMaxSuppression", "Range", "RoiAlign"}


def find_fp32_nodes(graph: Graph, amax_by_tensor: Mapping[str, float]) -> list[str]:
    """Return the nodes whose initializers, or activations in `amax_by_tensor`, overflow or underflow FP16.

    Attention masks are treated as already clamped by `clamp_attention_masks`.
    """
    amax = dict(amax_by_tensor)
    for name in filter(graph.is_float_or_unknown, graph.initializers):
        amax[name] = float(np.abs(graph.get_array(name)).max(initial=0))
    masks = find_attention_masks(graph)
    amax |= dict.fromkeys(masks, -MASK_VALUE)
    masked_tensors = {name for tensors in masks.values() for name in tensors}
    for node in (node for node in graph.nodes if node.output[0] in masked_tensors):
        amax[node.output[0]] = max(amax.get(name, 0) for name in node.input)
    fp32_nodes = set()
    for node in graph.nodes:
        # LayerNormalization squares its input, which an older TensorRT does in a separate operator.
        limit = MAX_FP16_AMAX**0.5 if node.op_type == "LayerNormalization" else MAX_FP16_AMAX
        if any(amax.get(name, 0) > limit for name in [*node.input, *node.output]):
            fp32_nodes.add(node.name)
        # An epsilon that underflows to zero no longer guards the following logarithm or division.
        if any(name in graph.initializers and 0 < amax.get(name, 0) < MIN_SCALE for name in node.input):
            fp32_nodes.add(node.name)
            fp32_nodes.update(consumer.name for consumer in graph.consumers[node.output[0]])
    return [node.name for node in graph.nodes if node.name in fp32_nodes]


def convert_to_fp16(model: onnx.ModelProto, fp32_nodes: Collection[str]) -> onnx.ModelProto:
    """Return `model` in FP16, except for `fp32_nodes` and the graph's inputs and outputs.

    `model` may be modified.
    """
    if get_opset(model) < FP16_SCALES_OPSET and any(node.op_type in _QDQ_OPS for node in model.graph.node):
        model = convert_opset(model, FP16_SCALES_OPSET)
    graph = Graph(infer_shapes(clamp_attention_masks(model)))
    fp16_nodes = _select_fp16_nodes(graph, fp32_nodes)
    nodes: list[NodeProto] = []
    # Original tensor name -> element type -> name, for the versions of the tensor that exist so far.
    versions: dict[str, dict[int, str]] = {}

    def cast_tensor(name: str, dtype: int) -> str:
        names = versions.setdefault(name, {TensorProto.FLOAT: name})
        if dtype not in names and name in graph.initializers:
            names[dtype] = graph.add_initializer(f"{name}_fp16", graph.get_array(name).astype(np.float16))
        elif dtype not in names:
            nodes.append(graph.make_node("Cast", list(names.values()), f"{name}_fp16", to=dtype))
            if dtype == TensorProto.FLOAT:
                nodes[-1].output[0] = name  # graph outputs and If or Loop subgraphs use the original name
            names[dtype] = nodes[-1].output[0]
        return names[dtype]

    for node in graph.nodes:
        fp16_indices = fp16_nodes.get(node.name, ())
        if get_subgraphs(node):
            for name in [name for name in get_input_names(node) if name in versions]:
                cast_tensor(name, TensorProto.FLOAT)
        for index, name in enumerate(node.input):
            if index in fp16_indices:
                node.input[index] = cast_tensor(name, TensorProto.FLOAT16)
            elif name in versions and node.op_type == "Shape":  # any element type will do
                node.input[index] = next(iter(versions[name].values()))
            elif name in versions:
                node.input[index] = cast_tensor(name, TensorProto.FLOAT)
        for index, name in enumerate(node.output):
            if fp16_indices and _is_fp32(graph, name):
                node.output[index] = graph.make_unique_name(f"{name}_fp16")
                versions[name] = {TensorProto.FLOAT16: node.output[index]}
        nodes.append(node)
    for name in graph.outputs:
        cast_tensor(name, TensorProto.FLOAT)
    return graph.replace_nodes(nodes)


def _is_fp32(graph: Graph, name: str) -> bool:
    return graph.get_dtype(name) == TensorProto.FLOAT


def _select_fp16_nodes(graph: Graph, fp32_nodes: Collection[str]) -> dict[str, list[int]]:
    """Map each node that can compute in FP16 to the indices of the inputs that change type."""
    shape_tensors: set[str] = set()
    for node in graph.nodes:
        activations = [name for name in node.input if name and name not in graph.initializers]
        if node.op_type == "Shape" or (activations and shape_tensors.issuperset(activations)):
            shape_tensors.update(node.output)
    fp16_nodes = {
        node.name: indices
        for node in graph.nodes
        if node.name not in fp32_nodes
        and node.output[0] not in shape_tensors
        and (indices := _list_fp16_input_indices(graph, node))
    }
    # A Cast between a layer and its Q/DQ pairs would prevent their fusion, so they all keep one type.
    pairs = [
        (node.name, consumer.name)
        for node in graph.nodes
        if node.op_type in _QDQ_OPS
        for consumer in graph.consumers[node.output[0]]
    ]
    while mixed_pairs := [pair for pair in pairs if (pair[0] in fp16_nodes) != (pair[1] in fp16_nodes)]:
        for name in {name for pair in mixed_pairs for name in pair}:
            fp16_nodes.pop(name, None)
    return fp16_nodes


def _list_fp16_input_indices(graph: Graph, node: NodeProto) -> list[int]:
    """Return the inputs of `node` to convert to FP16, or an empty list if the node must stay in FP32."""
    if not is_standard_op(node) or get_subgraphs(node) or node.op_type in _FP32_ONLY_OPS:
        return []
    if any(name and not graph.get_dtype(name) for name in [*node.input, *node.output]):
        return []  # types are unknown downstream of a plugin
    float_indices = [index for index, name in enumerate(node.input) if _is_fp32(graph, name)]
    if node.op_type in _QDQ_OPS:
        return float_indices
    schema = onnx.defs.get_schema(node.op_type, get_opset(graph.model))
    # The last formal parameter may be variadic.
    formal_inputs = {index: schema.inputs[min(index, len(schema.inputs) - 1)] for index in float_indices}
    indices = [index for index, formal in formal_inputs.items() if "tensor(float16)" in formal.types]
    input_types = {formal_inputs[index].type_str for index in indices}
    output_types = {
        schema.outputs[min(index, len(schema.outputs) - 1)].type_str
        for index, name in enumerate(node.output)
        if _is_fp32(graph, name)
    }
    # FP16 gains nothing for a node without a float output, such as Shape, ArgMax or a comparison.
    return indices if output_types and output_types <= input_types else []
