"""Attention masks: large negative constants whose only purpose is to make a Softmax output zero."""

import numpy as np
import onnx
from onnx import TensorProto

from orchestrator.graph.graph import Graph
from orchestrator.graph.traversal import find_reachable

MASK_VALUE = -1e4  # as in the original BERT: it zeroes a softmax, and a sum of several still fits in FP16
_PASS_THROUGH_OPS = {
    "Add", "Cast", "Expand", "Identity", "Mul", "Reshape", "Slice", "Transpose", "Unsqueeze", "Where",
}  # fmt: skip
_TERMINAL_OPS = {"Shape", "Softmax"}


def find_attention_masks(graph: Graph) -> dict[str, set[str]]:
    """Map each mask initializer to the tensors between it and the Softmax."""
    masks = {}
    for name in graph.initializers:
        if graph.get_dtype(name) == TensorProto.FLOAT and (tensors := _find_masked_tensors(graph, name)):
            values = graph.get_array(name)
            if values.min(initial=0) <= np.finfo(np.float16).min and values.max() <= -MASK_VALUE:
                masks[name] = tensors
    return masks


def _find_masked_tensors(graph: Graph, initializer: str) -> set[str] | None:
    """Return the tensors derived from `initializer`, or None if its value reaches anything but a Softmax."""

    def is_confined(tensor: str) -> bool:
        op_types = {node.op_type for node in graph.consumers[tensor]}
        return tensor not in graph.outputs and op_types - _TERMINAL_OPS <= _PASS_THROUGH_OPS

    def list_successors(tensor: str) -> list[str]:
        consumers = graph.consumers[tensor] if is_confined(tensor) else []
        return [node.output[0] for node in consumers if node.op_type in _PASS_THROUGH_OPS]

    tensors = find_reachable([initializer], list_successors)
    return tensors - {initializer} if all(map(is_confined, tensors)) else None


def clamp_attention_masks(model: onnx.ModelProto) -> onnx.ModelProto:
    """Clamp masks to fit FP16, in place. Keeping them in FP32 can corrupt an INT8 engine on TensorRT 8.5."""
    graph = Graph(model)
    for name in find_attention_masks(graph):
        graph.set_initializer(name, np.maximum(graph.get_array(name), np.float32(MASK_VALUE)))
    return model
