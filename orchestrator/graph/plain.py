"""Recognizing plain feed-forward networks, which need no inspection by running them."""

import onnx
from onnx import NodeProto, TensorProto

from orchestrator.graph.graph import STANDARD_DOMAINS, get_attribute

# With constant further inputs, these process each index of axis 0 separately, and preserve the rank.
_PER_SAMPLE_OPS = {
    "AveragePool", "BatchNormalization", "Clip", "Conv", "ConvTranspose", "Elu", "Erf", "Gelu",
    "GlobalAveragePool", "GlobalMaxPool", "HardSigmoid", "HardSwish", "Identity", "LeakyRelu", "MaxPool",
    "Relu", "Sigmoid", "Tanh",
}  # fmt: skip
_BROADCASTING_OPS = {"Add", "Div", "Mul", "Sub"}


def is_plain_network(model: onnx.ModelProto) -> bool:
    """Return whether the operators of `model` prove that it is plain. `model` need not be prepared.

    In a plain network, axis 0 of every activation is an independent batch axis, no operator is random, and
    every multiply-accumulate belongs to a quantizable layer. False only means that there is no proof.
    """
    constant_ranks = {tensor.name: len(tensor.dims) for tensor in model.graph.initializer}
    ranks = {
        value.name: len(value.type.tensor_type.shape.dim)
        for value in model.graph.input
        if value.name not in constant_ranks and value.type.tensor_type.elem_type == TensorProto.FLOAT
    }
    for node in model.graph.node:
        if node.domain not in STANDARD_DOMAINS or len(node.output) != 1:
            return False
        inputs = [name for name in node.input if name]
        if node.op_type == "Constant" and (tensor := get_attribute(node, "value")) is not None:
            constant_ranks[node.output[0]] = len(tensor.dims)
        elif node.op_type == "Identity" and inputs and inputs[0] in constant_ranks:
            constant_ranks[node.output[0]] = constant_ranks[inputs[0]]
        elif rank := _infer_per_sample_rank(node, inputs, ranks, constant_ranks):
            ranks[node.output[0]] = rank
        else:
            return False
    return True


def _infer_per_sample_rank(
    node: NodeProto, inputs: list[str], ranks: dict[str, int], constant_ranks: dict[str, int]
) -> int | None:
    """Return the rank of the node's output, or None unless the node keeps the indices of axis 0 separate."""
    activations = [name for name in inputs if name not in constant_ranks]
    activation_ranks = {ranks.get(name, 0) for name in activations}
    if len(activation_ranks) != 1 or (rank := activation_ranks.pop()) < 2:
        return None
    if node.op_type in _BROADCASTING_OPS:
        return rank if all(constant_ranks.get(name, 0) <= rank for name in inputs) else None
    if node.op_type in ("Concat", "Softmax"):
        return rank if get_attribute(node, "axis", 1) % rank else None
    if activations != inputs[:1]:
        return None
    if node.op_type == "Flatten":
        return 2 if get_attribute(node, "axis", 1) == 1 else None
    if node.op_type in ("Gemm", "MatMul"):
        has_matrix = len(inputs) > 1 and constant_ranks[inputs[1]] == 2
        return rank if has_matrix and not get_attribute(node, "transA") else None
    return rank if node.op_type in _PER_SAMPLE_OPS and not get_attribute(node, "training_mode") else None
