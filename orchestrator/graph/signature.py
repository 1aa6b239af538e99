"""A model's inputs, outputs and batch axis."""

import numpy as np
import onnx
from onnx import helper

from orchestrator.errors import ModelError
from orchestrator.graph.graph import Graph, get_value_shape, iterate_nodes
from orchestrator.graph.passes import strip_initializers
from orchestrator.tensors import ModelSignature, TensorSpec


def read_signature(model: onnx.ModelProto) -> ModelSignature:
    """Return the signature of `model`. Raise ModelError unless axis 0 of every input is the batch axis."""
    inputs, outputs = (list(map(to_tensor_spec, field)) for field in (model.graph.input, model.graph.output))
    if scalar := next((spec for spec in inputs if not spec.shape), None):
        raise ModelError(f"input '{scalar.name}' has no batch axis. Every input needs one, as its first.")
    batch_sizes = {spec.shape[0] for spec in inputs if isinstance(spec.shape[0], int)}
    if len(batch_sizes) > 1:
        sizes = ", ".join(f"'{spec.name}' {spec.shape[0]}" for spec in inputs)
        raise ModelError(f"the first axis of every input must be the batch, but they differ: {sizes}.")
    fixed_batch = batch_sizes.pop() if batch_sizes else _find_reshape_batch_size(model)
    return ModelSignature(inputs, outputs, fixed_batch)


def to_tensor_spec(value: onnx.ValueInfoProto) -> TensorSpec:
    if not value.type.HasField("tensor_type"):
        raise ModelError(f"'{value.name}' is a sequence or a map. TensorRT inputs and outputs are tensors.")
    dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
    return TensorSpec(value.name, dtype.name, get_value_shape(value))


def _find_reshape_batch_size(model: onnx.ModelProto) -> int | None:
    """Return the batch size that the exporter hard-coded in a Reshape despite a dynamic input batch axis."""
    graph = Graph(model)
    shape_inputs = [node.input[1] for node in graph.nodes if node.op_type == "Reshape"]
    constant_sizes = {
        int(size) for name in shape_inputs if name in graph.initializers for size in graph.get_array(name)[:1]
    }
    if not constant_sizes:
        return None
    stripped = strip_initializers(model)
    for output in stripped.graph.output:
        output.type.tensor_type.ClearField("shape")  # the declared shape may claim a dynamic batch
    output_shapes = map(get_value_shape, onnx.shape_inference.infer_shapes(stripped).graph.output)
    batch_dim = graph.get_shape(graph.inputs[0])[0]
    leading_dims = {shape[0] if shape and batch_dim not in shape else None for shape in output_shapes}
    return next((size for size in constant_sizes if leading_dims == {size}), None)


def add_batch_axis(model: onnx.ModelProto) -> onnx.ModelProto:
    """Change a [3, height, width] input to a batch of one, in place. Other models are returned unchanged.

    torchvision and Detectron2 export their detectors with such an input.
    """
    if len(model.graph.input) != 1 or len(dims := model.graph.input[0].type.tensor_type.shape.dim) != 3:
        return model
    graph = Graph(model)
    if not _has_unbatched_image_input(graph):
        return model
    (input_name,) = graph.inputs
    axes = graph.add_initializer("batch_axis", np.array([0]))
    squeeze = graph.make_node("Squeeze", [input_name, axes], input_name)
    for node in iterate_nodes(graph.nodes):
        node.input[:] = [squeeze.output[0] if name == input_name else name for name in node.input]
    dims[0].dim_value = 3
    dims.insert(0, onnx.TensorShapeProto.Dimension(dim_value=1))
    return graph.replace_nodes([squeeze, *graph.nodes])


def _has_unbatched_image_input(graph: Graph) -> bool:
    """Distinguish one RGB image from a batch of sequences or of grayscale images, which also have rank 3."""
    input_shape = graph.get_shape(graph.inputs[0])
    stem_shape = next((graph.get_shape(node.input[1]) for node in graph.nodes if node.op_type == "Conv"), ())
    has_nms = any(node.op_type == "NonMaxSuppression" for node in iterate_nodes(graph.nodes))
    is_fully_dynamic = all(isinstance(dim, str) for dim in input_shape)
    has_rgb_stem = len(stem_shape) == 4 and stem_shape[1] == 3
    return has_rgb_stem and (input_shape[0] == 3 or (is_fully_dynamic and has_nms))
