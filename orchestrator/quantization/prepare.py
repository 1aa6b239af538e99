"""Validating a user's ONNX model and converting it to the canonical form that quantization assumes.

Activations keep their names, so a calibration cache also matches the user's original file.
"""

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from orchestrator.errors import ModelError
from orchestrator.graph.graph import Graph, get_opset, get_subgraphs, is_standard_op, iterate_nodes
from orchestrator.graph.noise import RANDOM_MODEL_KEY, RANDOM_OPS, has_fixable_noise
from orchestrator.graph.passes import assign_node_names, convert_opset, create_opset_error, infer_shapes
from orchestrator.graph.signature import add_batch_axis, to_tensor_spec
from orchestrator.runners.onnxruntime import OnnxRuntimeRunner

QDQ_OPSET = 13  # the first opset with per-channel QuantizeLinear
_QUANTIZED_OPS = {
    "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul",
    "ConvInteger", "MatMulInteger",
}  # fmt: skip
_LEGACY_RESIZE_ATTRIBUTES = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


def prepare_model(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return an equivalent model at opset 13 or later, with node names, folded constants and inferred shapes.

    `model` may be modified.
    """
    if model.functions:
        from onnx import inliner

        model = inliner.inline_local_functions(model)
    _check_is_fp32(model)
    initializer_names = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in initializer_names]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 7)
    assign_node_names(model)
    if get_opset(model) < QDQ_OPSET:
        model = _upgrade_opset(model)
    model = infer_shapes(add_batch_axis(_fold_constants(model)))
    if has_fixable_noise(model) and all(entry.key != RANDOM_MODEL_KEY for entry in model.metadata_props):
        model.metadata_props.add(key=RANDOM_MODEL_KEY, value="true")
    return model


def _check_is_fp32(model: onnx.ModelProto) -> None:
    for node in iterate_nodes(model.graph.node):
        if node.op_type in _QUANTIZED_OPS:
            raise ModelError(
                f"the model is already quantized (it has a {node.op_type} node). Use the FP32 model."
            )
    half_types = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
    if any(tensor.data_type in half_types for tensor in model.graph.initializer):
        raise ModelError("the model has 16-bit weights. Export it in FP32: FP16 is applied when building.")


def _upgrade_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    upgraded = convert_opset(model, QDQ_OPSET)
    if get_opset(model) < 11:
        # The converter gives a former Upsample the newer defaults of Resize, which shift the image.
        for node in iterate_nodes(upgraded.graph.node):
            if node.op_type == "Resize":
                attributes = [old for old in node.attribute if old.name not in _LEGACY_RESIZE_ATTRIBUTES]
                attributes += [helper.make_attribute(*item) for item in _LEGACY_RESIZE_ATTRIBUTES.items()]
                del node.attribute[:]
                node.attribute.extend(attributes)
    _check_outputs_match(model, upgraded)
    return upgraded


def _check_outputs_match(model: onnx.ModelProto, upgraded: onnx.ModelProto) -> None:
    """Raise ModelError if the two models disagree on a random input."""
    generator = np.random.default_rng(0)
    inputs = {
        spec.name: generator.random(
            [size if isinstance(size, int) else 64 if axis else 1 for axis, size in enumerate(spec.shape)]
        ).astype(spec.dtype)
        for spec in map(to_tensor_spec, model.graph.input)
    }
    try:
        expected_outputs = OnnxRuntimeRunner.from_model(model).run(inputs)
    except ModelError:
        return  # there is no reference if the model has a custom operator or rejects the guessed shape
    for name, actual in OnnxRuntimeRunner.from_model(upgraded).run(inputs).items():
        expected = expected_outputs[name]
        if actual.shape != expected.shape or not np.allclose(actual, expected, 1e-3, 1e-4, equal_nan=True):
            raise create_opset_error(model, QDQ_OPSET, f"output '{name}' changes")


def _is_foldable(graph: Graph, node: NodeProto) -> bool:
    return (
        is_standard_op(node)
        and not get_subgraphs(node)
        and node.op_type not in RANDOM_OPS
        and "Sequence" not in node.op_type
        and set(node.output).isdisjoint(graph.outputs)
    )


def _fold_constants(model: onnx.ModelProto) -> onnx.ModelProto:
    """Replace input-independent nodes with initializers, so that every weight is an initializer."""
    graph = Graph(model)
    constants, folded_nodes, remaining_nodes = {"", *graph.initializers}, [], []
    for node in graph.nodes:
        if _is_foldable(graph, node) and constants.issuperset(node.input):
            constants.update(node.output)
            folded_nodes.append(node)
        else:
            remaining_nodes.append(node)
    folded_names = {node.name for node in folded_nodes}
    outputs = [
        onnx.ValueInfoProto(name=name)
        for node in folded_nodes
        for name in node.output
        if any(consumer.name not in folded_names for consumer in graph.consumers[name])
    ]
    if outputs:
        input_names = dict.fromkeys(name for node in folded_nodes for name in node.input)
        initializers = [graph.initializers[name] for name in input_names if name in graph.initializers]
        subgraph = helper.make_graph(folded_nodes, "constants", [], outputs, initializers)
        runner = OnnxRuntimeRunner.from_model(helper.make_model(subgraph, opset_imports=model.opset_import))
        model.graph.initializer.extend(
            numpy_helper.from_array(values, name) for name, values in runner.run({}).items()
        )
    return graph.replace_nodes(remaining_nodes)
