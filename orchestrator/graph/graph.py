"""An indexed, editable view of an ONNX graph, and accessors for ONNX protobuf messages."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from orchestrator.graph.traversal import find_reachable
from orchestrator.tensors import Array

# These operators only move or select values, so their output can reuse the input's dynamic range.
RANGE_PRESERVING_OPS = {"Flatten", "Identity", "MaxPool", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
STANDARD_DOMAINS = ("", "ai.onnx")
_OPS_WITHOUT_SUBGRAPHS = {"Add", "Conv", "DequantizeLinear", "MatMul", "Mul", "QuantizeLinear", "Relu"}


def get_attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    values = (helper.get_attribute_value(attribute) for attribute in node.attribute if attribute.name == name)
    return next(values, default)


def get_subgraphs(node: NodeProto) -> list[onnx.GraphProto]:
    if node.op_type in _OPS_WITHOUT_SUBGRAPHS:  # reading attributes would dominate the indexing of a graph
        return []
    return [
        subgraph
        for attribute in node.attribute
        for subgraph in ([attribute.g] if attribute.HasField("g") else attribute.graphs)
    ]


def iterate_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Yield `nodes` and, recursively, the nodes of their If, Loop and Scan subgraphs."""
    for node in nodes:
        yield node
        for subgraph in get_subgraphs(node):
            yield from iterate_nodes(subgraph.node)


def get_input_names(node: NodeProto) -> list[str]:
    """Return the tensors that `node` consumes, including the implicit inputs of its subgraphs."""
    names = [name for name in node.input[:] if name]  # slicing is faster than iterating
    for subgraph in get_subgraphs(node):
        names += [name for inner_node in subgraph.node for name in get_input_names(inner_node)]
        names += [output.name for output in subgraph.output]
    return names


def is_standard_op(node: NodeProto) -> bool:
    return node.domain in STANDARD_DOMAINS and bool(onnx.defs.has(node.op_type))


def list_custom_ops(model: onnx.ModelProto) -> list[str]:
    """Return the operator types that are defined neither by ONNX nor by a local function of `model`."""
    op_types = {node.op_type for node in iterate_nodes(model.graph.node) if not is_standard_op(node)}
    return sorted(op_types - {function.name for function in model.functions})


def get_opset(model: onnx.ModelProto) -> int:
    return next((int(entry.version) for entry in model.opset_import if entry.domain in STANDARD_DOMAINS), 0)


def get_value_shape(value: onnx.ValueInfoProto) -> tuple[int | str, ...]:
    """Return the shape of `value`. A dynamic dimension is its symbolic name, or "?" if it has none."""
    return tuple(
        dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?"
        for dim in value.type.tensor_type.shape.dim
    )


def copy_model(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a deep copy. Unlike `model`, it does not retain the memory of deleted initializers."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def _find_ancestors(producers: Mapping[str, NodeProto], tensors: Iterable[str]) -> set[str]:
    return find_reachable(tensors, lambda name: get_input_names(producers[name]) if name in producers else ())


def _index_producers(nodes: Iterable[NodeProto]) -> dict[str, NodeProto]:
    return {name: node for node in nodes for name in node.output[:] if name}


class Graph:
    """The main graph of `model`, indexed by tensor name.

    A rewrite edits or creates nodes and ends with `replace_nodes`, which writes them to the model and
    rebuilds the index. Until that call, `producers` and `consumers` describe the graph before the rewrite.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self._build_index()

    def _build_index(self) -> None:
        graph = self.model.graph
        self.nodes: list[NodeProto] = list(graph.node)
        self.initializers = {tensor.name: tensor for tensor in graph.initializer}
        self.inputs = [value.name for value in graph.input]
        self.outputs = [value.name for value in graph.output]
        self.producers = _index_producers(self.nodes)
        self.consumers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(get_input_names(node)):
                self.consumers[name].append(node)
        self._value_infos = {value.name: value for value in [*graph.value_info, *graph.input, *graph.output]}
        self._collision_counts: Counter[str] = Counter()
        self._used_names = {*self.initializers, *self.inputs}
        for node in iterate_nodes(self.nodes):
            self._used_names.update((node.name, *node.output[:]))

    def get_array(self, name: str) -> Array:
        """Return the value of the initializer `name`."""
        return numpy_helper.to_array(self.initializers[name])

    def get_dtype(self, name: str) -> int:
        """Return the ONNX element type of tensor `name`, or UNDEFINED if shape inference found none."""
        if name in self.initializers:
            return int(self.initializers[name].data_type)
        return int(self._value_infos[name].type.tensor_type.elem_type) if name in self._value_infos else 0

    def get_shape(self, name: str) -> tuple[int | str, ...]:
        if name in self.initializers:
            return tuple(self.initializers[name].dims)
        return get_value_shape(self._value_infos[name]) if name in self._value_infos else ()

    def is_float_or_unknown(self, name: str) -> bool:
        return self.get_dtype(name) in (onnx.TensorProto.FLOAT, onnx.TensorProto.UNDEFINED)

    def list_activations(self) -> list[str]:
        """Return the inputs and node outputs whose type is FP32 or unknown, in topological order."""
        return [name for name in [*self.inputs, *self.producers] if self.is_float_or_unknown(name)]

    def get_sole_consumer(self, name: str) -> NodeProto | None:
        """Return the only consumer of tensor `name`. A graph output has no sole consumer."""
        consumers = self.consumers[name]
        return consumers[0] if len(consumers) == 1 and name not in self.outputs else None

    def find_ancestors(self, tensors: Iterable[str]) -> set[str]:
        """Return `tensors` and every tensor that they depend on."""
        return _find_ancestors(self.producers, tensors)

    def make_unique_name(self, base_name: str) -> str:
        """Reserve and return `base_name`, with a numeric suffix if a tensor or node already has that name."""
        name = base_name
        while name in self._used_names:
            # The counter keeps this linear when a thousand layers share one weight.
            self._collision_counts[base_name] += 1
            name = f"{base_name}_{self._collision_counts[base_name]}"
        self._used_names.add(name)
        return name

    def add_initializer(self, base_name: str, values: Array | np.generic) -> str:
        """Add `values` as an initializer and return its unique name."""
        name = self.make_unique_name(base_name)
        self.model.graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
        self.initializers[name] = self.model.graph.initializer[-1]
        return name

    def set_initializer(self, name: str, values: Array | np.generic) -> None:
        """Overwrite the initializer `name`, for all of its consumers."""
        self.initializers[name].CopyFrom(numpy_helper.from_array(np.asarray(values), name))

    def make_node(self, op_type: str, inputs: list[str], output: str, **attributes: Any) -> NodeProto:
        """Create a node with unique node and output names based on `output`, to pass to `replace_nodes`."""
        output = self.make_unique_name(output)
        node_name = self.make_unique_name(f"{output}/{op_type}")
        return helper.make_node(op_type, inputs, [output], node_name, **attributes)

    def replace_nodes(self, nodes: Iterable[NodeProto]) -> onnx.ModelProto:
        """Replace the model's nodes with copies of `nodes`, rebuild the index, and return the model.

        `nodes` must be in topological order. Nodes and initializers that no output depends on are removed.
        """
        nodes = list(nodes)
        live_tensors = _find_ancestors(_index_producers(nodes), self.outputs)
        # Copy first: `nodes` may be elements of the repeated field that is cleared below.
        live_nodes = [
            NodeProto.FromString(node.SerializeToString())
            for node in nodes
            if not live_tensors.isdisjoint(node.output)
        ]
        graph = self.model.graph
        del graph.node[:]
        graph.node.extend(live_nodes)
        for field in (graph.initializer, graph.value_info):
            for index in reversed(range(len(field))):
                if field[index].name not in live_tensors:
                    del field[index]
        self._build_index()
        return self.model
