"""The converter for TensorFlow's frozen graphs and SavedModels, through tf2onnx."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf
import tf2onnx
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from orchestrator.config.schema import ConversionConfig
from orchestrator.config.settings import suggest_name
from orchestrator.errors import ModelError
from orchestrator.graph.files import save_model
from orchestrator.graph.graph import list_custom_ops
from orchestrator.graph.traversal import find_reachable
from orchestrator.importing.converters import OPSET, ConversionRequest, ConversionResult

_NON_OUTPUT_OPS = {"Assert", "Const", "NoOp", "Placeholder", "PlaceholderWithDefault"}
_VARIABLE_OPS = {"Variable", "VariableV2", "VarHandleOp"}
_INPUT_PATTERN = re.compile(r"([^\[\]]+?)(?::0)?(?:\[(-?\d+(?:,-?\d+)*)\])?")


class _LoadedGraph(NamedTuple):
    graph_def: Any
    input_tensors: dict[str, str]  # TensorFlow's tensor name for each ONNX input name
    output_tensors: dict[str, str]


def convert_tensorflow_model(request: ConversionRequest, temp_directory: Path) -> ConversionResult:
    path = request.path
    assert path is not None
    input_shapes = dict(map(_parse_input, request.options.inputs))
    load_graph = _load_saved_model if path.is_dir() else _load_frozen_graph
    graph_def, input_tensors, output_tensors = load_graph(path, request.options, list(input_shapes))
    op_types = {node.op for node in graph_def.node}
    if "TRTEngineOp" in op_types:
        raise ModelError(f"{path} was converted by TF-TRT. Give the model from before that conversion.")
    if op_types & _VARIABLE_OPS and not path.is_dir():
        raise ModelError(
            f"{path} has variables, whose values are not in it. Freeze it, or give a SavedModel."
        )
    nodes_by_tensor = {f"{node.name}:0": node for node in graph_def.node}
    for name, tensor in input_tensors.items():
        if tensor in nodes_by_tensor:
            _set_input_shape(nodes_by_tensor[tensor], name, input_shapes.get(name))
    _decompose_crop_and_resize(graph_def)
    model, _ = tf2onnx.convert.from_graph_def(
        graph_def,
        input_names=list(input_tensors.values()),
        output_names=list(output_tensors.values()),
        shape_override={
            input_tensors[name]: shape
            for name, shape in input_shapes.items()
            if shape and input_tensors[name] not in nodes_by_tensor
        },
        tensors_to_rename={tensor: name for name, tensor in (input_tensors | output_tensors).items()},
        opset=OPSET,
    )
    if unsupported_ops := list_custom_ops(model):
        raise ModelError(
            f"tf2onnx cannot convert the operators {unsupported_ops}. "
            "Exclude them from the graph with model.convert.inputs and model.convert.outputs."
        )
    save_model(model, request.output_path)
    return ConversionResult()


def _parse_input(text: str) -> tuple[str, list[int | None] | None]:
    """Parse NAME or NAME[-1,224,224,3] into the name and the shape, with None for a dynamic axis."""
    if not (match := _INPUT_PATTERN.fullmatch(text.replace(" ", ""))):
        raise ModelError(f"model.convert.inputs: expected NAME or NAME[-1,224,224,3], got {text}.")
    name, sizes = match.groups()
    return name, [None if size[0] == "-" else int(size) for size in sizes.split(",")] if sizes else None


def _set_input_shape(node: Any, name: str, shape: list[int | None] | None) -> None:
    """Turn `node` into a placeholder of `shape`. tf2onnx's override can only refine an existing shape."""
    if shape is not None:
        dtype = next(node.attr[key].type for key in ("dtype", "DstT", "out_type", "T") if key in node.attr)
        node.CopyFrom(tf.compat.v1.NodeDef(name=node.name, op="Placeholder"))
        node.attr["dtype"].type = dtype
        node.attr["shape"].shape.CopyFrom(tf.TensorShape(shape).as_proto())
    elif node.op == "Placeholder" and not ("shape" in node.attr and node.attr["shape"].shape.dim):
        raise ModelError(
            f"the shape of input '{name}' is unknown, or has no batch axis. Give it, with -1 for the batch: "
            f"model.convert.inputs=\"'{name}[-1,224,224,3]'\"."
        )


def _check_names(setting: str, requested_names: list[str], available_names: list[str]) -> None:
    for name in requested_names:
        if name not in available_names:
            listing = f" It has {available_names}." if len(available_names) < 20 else ""
            hint = suggest_name(name, available_names) or listing
            raise ModelError(f"model.convert.{setting}: the model has no '{name}'.{hint}")


def _to_node_name(tensor_name: str) -> str:
    return tensor_name.lstrip("^").partition(":")[0]


def _map_tensor_names(names: list[str]) -> dict[str, str]:
    return {name.removesuffix(":0"): name if ":" in name else f"{name}:0" for name in names}


def _load_frozen_graph(path: Path, options: ConversionConfig, input_names: list[str]) -> _LoadedGraph:
    try:
        graph_def = tf.compat.v1.GraphDef.FromString(path.read_bytes())
    except DecodeError as error:
        raise ModelError(f"{path} cannot be read as a frozen graph: {error}") from None
    nodes = {node.name: node for node in graph_def.node}
    input_nodes = [_to_node_name(name) for name in input_names]
    _check_names("inputs", input_nodes, list(nodes))
    _check_names("outputs", [_to_node_name(name) for name in options.outputs], list(nodes))
    consumed_nodes = {
        _to_node_name(name) for node in graph_def.node for name in node.input if not name.startswith("^")
    }
    output_names = options.outputs or [
        name for name, node in nodes.items() if name not in consumed_nodes and node.op not in _NON_OUTPUT_OPS
    ]
    required_nodes = find_reachable(
        [*input_nodes, *map(_to_node_name, output_names)],
        lambda name: () if name in input_nodes else map(_to_node_name, nodes[name].input),
    )
    placeholders = [
        name for name, node in nodes.items() if name in required_nodes and node.op == "Placeholder"
    ]
    for node in graph_def.node:
        if node.op == "PlaceholderWithDefault" and node.name not in input_names:  # such as is_training
            node.op, node.attr["T"].type = "Identity", node.attr["dtype"].type
            del node.attr["dtype"], node.attr["shape"]
    return _LoadedGraph(
        graph_def, _map_tensor_names([*placeholders, *input_names]), _map_tensor_names(output_names)
    )


def _load_saved_model(path: Path, options: ConversionConfig, input_names: list[str]) -> _LoadedGraph:
    try:
        meta_graphs = SavedModel.FromString((path / "saved_model.pb").read_bytes()).meta_graphs
        signatures = sorted(
            {name for graph in meta_graphs for name in graph.signature_def if name[:1] != "_"}
        )
        signature = options.signature or (signatures[0] if len(signatures) == 1 else "serving_default")
        _check_names("signature", [signature], signatures)
        graph_def, inputs, outputs, signature_names = tf2onnx.tf_loader.from_saved_model(
            str(path), None, None, signatures=[signature], return_tensors_to_rename=True
        )
    except (DecodeError, ValueError, OSError, tf.errors.OpError) as error:
        raise ModelError(f"{path} cannot be read as a SavedModel: {error}") from None
    input_tensors, output_tensors = (
        {signature_names.get(tensor, tensor.removesuffix(":0")): tensor for tensor in tensors}
        for tensors in (inputs, outputs)
    )
    _check_names("inputs", input_names, list(input_tensors))
    _check_names("outputs", options.outputs, list(output_tensors))
    selected_outputs = {name: output_tensors[name] for name in options.outputs or output_tensors}
    return _LoadedGraph(graph_def, input_tensors, selected_outputs)


def _decompose_crop_and_resize(graph_def: Any) -> None:
    """Replace bilinear CropAndResize nodes, the RoI pooling of R-CNNs, with gathers.

    tf2onnx would emit a Loop around a mode of Resize that TensorRT cannot parse.
    """
    nodes = []
    for node in graph_def.node:
        is_float_crop = node.op == "CropAndResize" and node.attr["T"].type == tf.float32.as_datatype_enum
        nodes += _create_crop_nodes(node) if is_float_crop and node.attr["method"].s != b"nearest" else [node]
    if len(nodes) != len(graph_def.node):
        copy = tf.compat.v1.GraphDef(node=nodes)
        del graph_def.node[:]
        graph_def.node.extend(copy.node)


def _create_crop_nodes(crop_node: Any) -> list[Any]:
    input_specs = [(tf.float32, [None] * 4), (tf.float32, [None, 4]), (tf.int32, [None]), (tf.int32, [2])]
    with tf.Graph().as_default() as subgraph:
        with subgraph.name_scope(f"{crop_node.name}/expanded"):
            placeholders = [tf.compat.v1.placeholder(*spec) for spec in input_specs]
            crops = _crop_and_resize(*placeholders, fill_value=crop_node.attr["extrapolation_value"].f)
        tf.identity(crops, crop_node.name)
    replacements = {tensor.op.name: name for tensor, name in zip(placeholders, crop_node.input, strict=False)}
    nodes = [node for node in subgraph.as_graph_def().node if node.name not in replacements]
    for node in nodes:
        node.input[:] = [replacements.get(name, name) for name in node.input]
    return nodes


def _crop_and_resize(*inputs: Any, fill_value: float) -> Any:
    """Compute `tf.image.crop_and_resize` from its four `inputs`, with elementary operators."""
    images, boxes, box_indices, crop_size = inputs
    shape = tf.shape(images)

    def compute_taps(axis: int) -> tuple[list[tuple[Any, Any]], Any]:
        """Return each sampling point's two (pixel index, weight) pairs, and a mask of points in the image."""
        point_count, last_index = tf.cast(crop_size[axis], tf.float32), shape[1 + axis] - 1
        steps = tf.where(point_count > 1, tf.range(point_count) / tf.maximum(point_count - 1, 1), 0.5)
        fraction = boxes[:, axis, None] * (1 - steps) + boxes[:, axis + 2, None] * steps
        clipped = tf.clip_by_value(fraction, 0.0, 1.0)
        position = clipped * tf.cast(last_index, tf.float32)
        lower_index, upper_weight = tf.cast(tf.floor(position), tf.int32), position - tf.floor(position)
        mask = tf.cast(tf.equal(clipped, fraction), tf.float32)
        lower_tap = (lower_index, (1 - upper_weight) * mask)
        return [lower_tap, (tf.minimum(lower_index + 1, last_index), upper_weight * mask)], mask

    (row_taps, row_mask), (column_taps, column_mask) = compute_taps(0), compute_taps(1)
    pixels = tf.reshape(images, [-1, shape[3]])
    crops = sum(
        tf.gather(pixels, ((box_indices[:, None] * shape[1] + row) * shape[2])[:, :, None] + column[:, None])
        * (row_weight[:, :, None] * column_weight[:, None])[..., None]
        for row, row_weight in row_taps
        for column, column_weight in column_taps
    )
    mask = row_mask[:, :, None] * column_mask[:, None]
    return crops + fill_value * (1 - mask[..., None]) if fill_value else crops
