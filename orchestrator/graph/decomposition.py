"""Decomposing operators that an older TensorRT parser does not support into operators that it does."""

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper

from orchestrator.errors import ModelError
from orchestrator.graph.graph import STANDARD_DOMAINS, Graph, get_attribute, get_opset, is_standard_op

_LEGACY_OPSET = 17  # the last opset in which the Reduce operators take their axes as an attribute


class _NodeEmitter:
    """Accumulates the nodes that replace `source_node`."""

    def __init__(self, graph: Graph, source_node: NodeProto) -> None:
        self.graph, self.source_node = graph, source_node
        self.nodes: list[NodeProto] = []

    def __call__(self, op_type: str, *inputs: str | float, **attributes: Any) -> str:
        """Append a node and return its output name. Numbers in `inputs` become FP32 initializers."""
        name = f"{self.source_node.name}/{op_type}{len(self.nodes)}"
        input_names = [
            value if isinstance(value, str) else self.graph.add_initializer(f"{name}_c", np.float32(value))
            for value in inputs
        ]
        self.nodes.append(self.graph.make_node(op_type, input_names, name, **attributes))
        return str(self.nodes[-1].output[0])


def _decompose_layer_norm(emit: _NodeEmitter, x: str, scale: str, bias: str = "") -> None:
    graph, node = emit.graph, emit.source_node
    axis = get_attribute(node, "axis", -1)
    axes = list(range(axis, 0 if axis < 0 else len(graph.get_shape(x))))

    def emit_mean(tensor: str) -> str:
        if get_opset(graph.model) <= _LEGACY_OPSET:
            return emit("ReduceMean", tensor, axes=axes)
        return emit("ReduceMean", tensor, graph.add_initializer(f"{node.name}/axes", np.array(axes)))

    centered = emit("Sub", x, emit_mean(x))
    variance = emit_mean(emit("Pow", centered, 2.0))
    deviation = emit("Sqrt", emit("Add", variance, get_attribute(node, "epsilon", 1e-5)))
    scaled = emit("Mul", emit("Div", centered, deviation), scale)
    if bias:
        emit("Add", scaled, bias)


def _decompose_gelu(emit: _NodeEmitter, x: str) -> None:
    if get_attribute(emit.source_node, "approximate", b"none") == b"tanh":
        cubic = emit("Add", x, emit("Mul", emit("Pow", x, 3.0), 0.044715))
        gate = emit("Tanh", emit("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        gate = emit("Erf", emit("Div", x, math.sqrt(2)))
    emit("Mul", emit("Mul", x, emit("Add", gate, 1.0)), 0.5)


_DECOMPOSITIONS: dict[str, Callable[..., object]] = {
    "LayerNormalization": _decompose_layer_norm,
    "Gelu": _decompose_gelu,
    "HardSwish": lambda emit, x: emit("Mul", x, emit("HardSigmoid", x, alpha=1 / 6, beta=0.5)),
    "Mish": lambda emit, x: emit("Mul", x, emit("Tanh", emit("Softplus", x))),
}


def decompose_unsupported_ops(
    model: onnx.ModelProto, is_supported: Callable[[str], bool], *, axes_as_inputs: bool
) -> onnx.ModelProto:
    """Decompose, in place, the operator types that `is_supported` rejects into nodes named `<node>/...`.

    `axes_as_inputs` is false for a parser that predates opset 18. The model is then downgraded to opset 17.
    """
    graph, nodes = Graph(model), []
    for node in graph.nodes:
        if node.op_type in _DECOMPOSITIONS and not is_supported(node.op_type):
            emitter = _NodeEmitter(graph, node)
            _DECOMPOSITIONS[node.op_type](emitter, *node.input)
            emitter.nodes[-1].output[0] = node.output[0]
            nodes += emitter.nodes
        else:
            nodes.append(node)
    if get_opset(model) > _LEGACY_OPSET and not axes_as_inputs:
        for node in filter(is_standard_op, nodes):
            _downgrade_node(graph, node)
        opset_entry = next(entry for entry in model.opset_import if entry.domain in STANDARD_DOMAINS)
        opset_entry.version = _LEGACY_OPSET
    return graph.replace_nodes(nodes)


def _downgrade_node(graph: Graph, node: NodeProto) -> None:
    """Rewrite `node` for opset 17. An old parser silently ignores an axes input and reduces every axis."""
    if not onnx.defs.has(node.op_type, _LEGACY_OPSET):
        return  # the parser reports the unknown operator
    legacy_schema = onnx.defs.get_schema(node.op_type, _LEGACY_OPSET)
    schema = onnx.defs.get_schema(node.op_type, get_opset(graph.model))
    for attribute in list(node.attribute):
        if attribute.name in legacy_schema.attributes:
            continue
        default, value = (
            schema.attributes[attribute.name].default_value,
            helper.get_attribute_value(attribute),
        )
        is_default = default.type and value == helper.get_attribute_value(default)
        if not is_default and attribute.name != "num_outputs":  # a legacy Split divides evenly by default
            raise ModelError(f"{node.name} sets '{attribute.name}', new since opset 17. Export at opset 17.")
        node.attribute.remove(attribute)
    if any(node.input[legacy_schema.max_input :]):
        if not node.op_type.startswith("Reduce") or node.input[1] not in graph.initializers:
            raise ModelError(f"{node.name} has an input that this TensorRT would ignore. Export at opset 17.")
        node.attribute.append(helper.make_attribute("axes", graph.get_array(node.input[1]).ravel().tolist()))
    del node.input[legacy_schema.max_input :]


def list_decomposed_nodes(model: onnx.ModelProto, names: Collection[str]) -> list[str]:
    """Return the nodes of the decomposed `model` that implement the original nodes in `names`."""
    prefixes = tuple(f"{name}/" for name in names)
    return [node.name for node in model.graph.node if node.name in names or node.name.startswith(prefixes)]
