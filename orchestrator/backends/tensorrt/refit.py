"""Replacing the Q/DQ scales of a built engine, which takes a fraction of a second."""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx
import tensorrt as trt

from orchestrator.backends.tensorrt.library import CAPABILITIES, LOGGER
from orchestrator.graph.graph import Graph
from orchestrator.graph.masks import clamp_attention_masks
from orchestrator.quantization.fp16 import convert_to_fp16
from orchestrator.quantization.qdq import list_activation_scale_names

# Wider integers are shapes and indices, which are never combined with a scale.
_REFITTED_DTYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.INT8)


def refit_serialized_engine(
    serialized_engine: bytes, model: onnx.ModelProto, fp32_nodes: Collection[str], *, strongly_typed: bool
) -> bytes:
    """Return the engine with the scales of `model`.

    It must have been built as refittable, from a model that differs from `model` only in activation scales.
    """
    graph = Graph(convert_to_fp16(model, fp32_nodes) if strongly_typed else clamp_attention_masks(model))
    LOGGER.errors.clear()
    runtime = trt.Runtime(LOGGER)
    engine = runtime.deserialize_cuda_engine(serialized_engine)
    if engine is None:
        raise LOGGER.create_error("could not load the engine to refit")
    try:
        _refit_all_weights(trt.Refitter(engine, LOGGER), graph)
        return bytes(engine.serialize())
    finally:
        del engine  # must be destroyed before its runtime


def _refit_all_weights(refitter: Any, graph: Graph) -> None:
    """Set weights and biases too: they are stored scaled, yet 8.5 does not report them as missing."""
    arrays = []  # trt.Weights does not copy, so these must stay alive until refit_cuda_engine

    def create_weights(name: str) -> Any:
        values = graph.get_array(name)
        needs_float = values.dtype == np.int8 and CAPABILITIES.float_zero_points
        arrays.append(np.ascontiguousarray(values, np.float32 if needs_float else None))
        return trt.Weights(arrays[-1])

    weight_names = refitter.get_all_weights()
    initializer_names = [
        name
        for name in weight_names
        if name in graph.initializers and graph.get_dtype(name) in _REFITTED_DTYPES
    ]
    accepted = {name: refitter.set_named_weights(name, create_weights(name)) for name in initializer_names}
    if None in weight_names:  # 8.5 identifies a quantized convolution's bias only by its layer
        bias_names = {node.name: node.input[2] for node in graph.nodes if node.input[2:]}
        for layer_name, role in zip(*refitter.get_all(), strict=True):
            if role == trt.WeightsRole.BIAS and bias_names.get(layer_name) in graph.initializers:
                bias = bias_names[layer_name]
                accepted[layer_name] = refitter.set_weights(layer_name, role, create_weights(bias))
    required_names = [*accepted, *list_activation_scale_names(graph)]
    if rejected_names := [name for name in required_names if not accepted.get(name)]:
        raise LOGGER.create_error(f"cannot refit '{rejected_names[0]}'")
    if not refitter.refit_cuda_engine():
        raise LOGGER.create_error("could not refit the engine")
