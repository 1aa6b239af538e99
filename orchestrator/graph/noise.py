"""Replacing random operators by fixed noise, so that two models can be compared sample by sample.

A `seed` attribute is not enough: the generator's state advances with every run, in the order of the threads.
"""

from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from orchestrator.graph.graph import Graph, copy_model, get_attribute, get_subgraphs, iterate_nodes
from orchestrator.storage.hashing import hash_bytes
from orchestrator.tensors import Array

# A key of metadata_props. It tells a runner that loads a file, without parsing it, to call `fix_noise`.
RANDOM_MODEL_KEY = "orchestrator.has_random_operators"
FIXABLE_RANDOM_OPS = {"Bernoulli", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
RANDOM_OPS = FIXABLE_RANDOM_OPS | {"Multinomial"}
_NOISE_PERIOD = 65521  # elements; a prime, so that the repetition aligns with no axis


def find_random_nodes(model: onnx.ModelProto) -> list[NodeProto]:
    """Return the nodes that draw random numbers, including those in subgraphs and local functions."""
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}

    def is_active_dropout(node: NodeProto) -> bool:
        training_mode = initializers.get(node.input[2]) if len(node.input) > 2 else None
        is_inline = training_mode is not None and training_mode.data_location != onnx.TensorProto.EXTERNAL
        return training_mode is not None and is_inline and bool(numpy_helper.to_array(training_mode).any())

    return [
        node
        for node in iterate_nodes(nodes)
        if node.op_type in RANDOM_OPS or (node.op_type == "Dropout" and is_active_dropout(node))
    ]


def has_fixable_noise(model: onnx.ModelProto) -> bool:
    return any(node.op_type in FIXABLE_RANDOM_OPS for node in iterate_nodes(model.graph.node))


def fix_noise(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy of `model` in which each of FIXABLE_RANDOM_OPS gives the same values in every run.

    The values depend only on the node's name and the output's shape, which quantization preserves.
    """
    graph = Graph(copy_model(model))

    def replace_random_nodes(graph_proto: onnx.GraphProto) -> None:
        nodes = []
        for node in graph_proto.node:
            for subgraph in get_subgraphs(node):
                replace_random_nodes(subgraph)
            nodes += _make_noise_nodes(graph, node) if node.op_type in FIXABLE_RANDOM_OPS else [node]
        # Copy first: `nodes` has elements of the repeated field that is cleared below.
        nodes = [NodeProto.FromString(node.SerializeToString()) for node in nodes]
        del graph_proto.node[:]
        graph_proto.node.extend(nodes)

    replace_random_nodes(graph.model.graph)
    return graph.model


def _make_noise_nodes(graph: Graph, node: NodeProto) -> list[NodeProto]:
    """Return nodes that fill the output of `node` by cycling through a table of its distribution."""
    nodes: list[NodeProto] = []

    def add_node(op_type: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(graph.make_node(op_type, list(inputs), f"{node.output[0]}_noise", **attributes))
        return str(nodes[-1].output[0])

    def add_constant(values: Array) -> str:
        return add_node("Constant", value=numpy_helper.from_array(values))

    if node.input:
        shape, size = add_node("Shape", node.input[0]), add_node("Size", node.input[0])
    else:
        dims = np.array(get_attribute(node, "shape"), np.int64)
        shape, size = add_constant(dims), add_constant(np.array(dims.prod()))
    zero, one, period = (add_constant(np.array(value, np.int64)) for value in (0, 1, _NOISE_PERIOD))
    indices = add_node("Mod", add_node("Range", zero, size, one), period)
    noise = add_node("Reshape", add_node("Gather", add_constant(_sample_noise(node)), indices), shape)
    input_dtype = graph.get_dtype(node.input[0]) if node.input else 0
    if node.op_type == "Bernoulli":
        noise = add_node("Less", noise, add_node("Cast", node.input[0], to=onnx.TensorProto.FLOAT))
    dtype = get_attribute(node, "dtype") or input_dtype or onnx.TensorProto.FLOAT
    return [*nodes, helper.make_node("Cast", [noise], node.output, node.name, to=dtype)]


def _sample_noise(node: NodeProto) -> Array:
    generator = np.random.default_rng(int(hash_bytes((node.name or node.output[0]).encode()), 16))
    if node.op_type.startswith("RandomNormal"):
        mean, scale = get_attribute(node, "mean", 0.0), get_attribute(node, "scale", 1.0)
        return np.asarray(mean + scale * generator.standard_normal(_NOISE_PERIOD), np.float32)
    low, high = get_attribute(node, "low", 0.0), get_attribute(node, "high", 1.0)
    return np.asarray(low + (high - low) * generator.random(_NOISE_PERIOD, np.float32), np.float32)
