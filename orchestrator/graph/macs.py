"""Counting the multiply-accumulates (MACs) of a node from the shapes of one of its executions."""

from collections.abc import Sequence
from math import prod

from onnx import NodeProto

from orchestrator.graph.graph import get_attribute

Shape = Sequence[int]

RECURRENT_OPS = {"GRU", "LSTM", "RNN"}
_ATTENTION_OPS = {"Attention", "GroupQueryAttention", "MultiHeadAttention"}
_FILTER_OPS = {"Conv", "DeformConv", "FusedConv"}
_MATRIX_OPS = {"FusedGemm", "FusedMatMul", "Gemm", "MatMul"}
# Including the fused operators of ONNX Runtime's domain com.microsoft.
MAC_OPS = RECURRENT_OPS | _ATTENTION_OPS | _FILTER_OPS | _MATRIX_OPS | {"ConvTranspose", "Einsum"}


def count_node_macs(node: NodeProto, input_shapes: Sequence[Shape], output_shape: Shape) -> int:
    """Return the MACs of `node`, which is one of MAC_OPS.

    `input_shapes` has the shapes of the inputs that are present, and `output_shape` that of the first output.
    """
    if node.op_type in _MATRIX_OPS:
        is_transposed = get_attribute(node, "transA") and len(input_shapes[0]) > 1
        return prod(output_shape) * input_shapes[0][-2 if is_transposed else -1]
    if node.op_type in _FILTER_OPS:  # one filter for each output element
        return prod(output_shape) * prod(input_shapes[1][1:])
    if node.op_type == "ConvTranspose":  # one filter for each input element
        return prod(input_shapes[0]) * prod(input_shapes[1][1:])
    if node.op_type in RECURRENT_OPS:  # all input and recurrence weights, at each step of each sequence
        return prod(input_shapes[0][:2]) * (prod(input_shapes[1]) + prod(input_shapes[2]))
    if node.op_type == "Einsum":
        return _count_einsum_macs(get_attribute(node, "equation").decode(), input_shapes)
    return _count_attention_macs(node, input_shapes, output_shape)


def _count_einsum_macs(equation: str, input_shapes: Sequence[Shape]) -> int:
    """Count for contraction from left to right. A product that sums over no index has no MACs."""
    input_part, arrow, output_term = equation.replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    terms = []
    for term, shape in zip(input_part.split(","), input_shapes, strict=True):
        head, _, tail = term.partition("...")
        broadcast_labels = [str(index) for index in reversed(range(len(shape) - len(head) - len(tail)))]
        terms.append({*head, *broadcast_labels, *tail})
        for label, size in zip([*head, *broadcast_labels, *tail], shape, strict=True):
            sizes[label] = max(size, sizes.get(label, 0))
    output_labels = {
        label
        for label in sizes
        if label.isdigit() or (label in output_term if arrow else input_part.count(label) == 1)
    }
    mac_count, labels = 0, terms[0]
    for index, term_labels in enumerate(terms[1:], 2):
        product_labels = labels | term_labels
        labels = product_labels & output_labels.union(*terms[index:])
        if labels != product_labels:
            mac_count += prod(sizes[label] for label in product_labels)
    return mac_count


def _count_attention_macs(node: NodeProto, input_shapes: Sequence[Shape], output_shape: Shape) -> int:
    """Count the products of queries with keys and of scores with values. Cached keys are not counted."""
    query_shape = input_shapes[0]
    if node.domain == "com.microsoft" and node.op_type == "Attention":  # it includes the QKV projection
        return prod(query_shape) * input_shapes[1][1] + 2 * prod(output_shape) * query_shape[1]
    if len(node.input) < 2 or not node.input[1]:  # queries, keys and values are packed in one input
        return 2 * prod(output_shape) * query_shape[1]
    key_shape = input_shapes[1]
    return (prod(query_shape) + prod(output_shape)) * key_shape[2 if len(key_shape) == 4 else 1]
