"""ONNX's shape inference and version converter, applied to models of any size."""

from collections.abc import Callable
from math import prod

import onnx
from onnx import helper, version_converter

from orchestrator.errors import ModelError
from orchestrator.graph.graph import Graph, get_opset

_MAX_RETAINED_ELEMENTS = 1024


def infer_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy of `model` with inferred types and shapes."""
    return _apply_pass(model, lambda stripped: onnx.shape_inference.infer_shapes(stripped, data_prop=True))


def convert_opset(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """Return a copy of `model` at `opset`, with unique node names."""
    try:
        converted = _apply_pass(model, lambda stripped: version_converter.convert_version(stripped, opset))
    except (RuntimeError, version_converter.ConvertError) as error:
        raise create_opset_error(model, opset, str(error)) from None
    converted.ir_version = max(model.ir_version, helper.find_min_ir_version_for(converted.opset_import, True))
    assign_node_names(converted)
    return converted


def create_opset_error(model: onnx.ModelProto, opset: int, cause: str) -> ModelError:
    return ModelError(
        f"the model's opset {get_opset(model)} cannot be converted to {opset}, which Q/DQ needs: {cause}. "
        "Export it again with a newer opset."
    )


def assign_node_names(model: onnx.ModelProto) -> None:
    """Rename, in place, every node whose name is empty or a duplicate."""
    graph, seen_names = Graph(model), {""}
    for index, node in enumerate(graph.nodes):
        if node.name in seen_names:
            node.name = graph.make_unique_name(f"{node.op_type}_{index}")
        seen_names.add(node.name)


def strip_initializers(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy whose large initializers are inputs: ONNX's C++ passes are slow and limited to 2 GiB."""
    graph = model.graph
    new_inputs = [
        helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in graph.initializer
        if prod(tensor.dims) > _MAX_RETAINED_ELEMENTS
    ]
    retained = [tensor for tensor in graph.initializer if prod(tensor.dims) <= _MAX_RETAINED_ELEMENTS]
    stripped = helper.make_graph(
        graph.node, graph.name or "model", [*graph.input, *new_inputs], graph.output, retained
    )
    return helper.make_model(stripped, opset_imports=model.opset_import, ir_version=model.ir_version)


def _apply_pass(
    model: onnx.ModelProto, onnx_pass: Callable[[onnx.ModelProto], onnx.ModelProto]
) -> onnx.ModelProto:
    """Run `onnx_pass` on a stripped copy of `model`, then restore the large initializers in the result."""
    result = onnx_pass(strip_initializers(model))
    stripped_names = {value.name for value in result.graph.input[len(model.graph.input) :]}
    del result.graph.input[len(model.graph.input) :]
    result.graph.initializer.extend(
        tensor for tensor in model.graph.initializer if tensor.name in stripped_names
    )
    result.metadata_props.extend(model.metadata_props)
    return result
