"""Loading and saving ONNX files, with external data for large models."""

from itertools import chain
from math import prod
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from orchestrator.errors import ModelError
from orchestrator.graph.graph import get_subgraphs, iterate_nodes
from orchestrator.limits import check_file_size
from orchestrator.storage.store import link_file

_MAX_INLINE_BYTES = 1 << 30  # half of protobuf's 2 GiB limit; larger models use external data
_MIN_EXTERNAL_BYTES = 1024  # axes and shapes stay inline, because shape inference must read them
_MAX_IR_VERSION = 10  # onnx writes newer IR versions than contemporary runtimes can read


def load_model(path: Path, *, load_external_data: bool = True) -> onnx.ModelProto:
    check_file_size(path, ModelError)
    try:
        model = onnx.load(path, format="protobuf", load_external_data=load_external_data)
    except (DecodeError, ValueError, onnx.checker.ValidationError) as error:
        hint = " Copy the model's directory with cp -rL." if " link" in str(error) else ""
        if isinstance(error, DecodeError) and path.suffix.lower() != ".onnx":
            hint = ". Export it to ONNX, or see docs/models.md for the formats that are converted."
        raise ModelError(f"{path} cannot be read as an ONNX model: {error}{hint}") from None
    if not model.graph.node:
        raise ModelError(f"{path} is not an ONNX model: it has no graph.")
    return model


def list_external_data_files(model: onnx.ModelProto) -> list[str]:
    """Return paths relative to the model file. `model` must be loaded with `load_external_data=False`."""
    nodes = list(iterate_nodes(chain(model.graph.node, *(function.node for function in model.functions))))
    graphs = [model.graph, *(subgraph for node in nodes for subgraph in get_subgraphs(node))]
    tensors = [tensor for graph in graphs for tensor in graph.initializer]
    tensors += [attribute.t for node in nodes for attribute in node.attribute]
    external_tensors = filter(external_data_helper.uses_external_data, tensors)
    return sorted({external_data_helper.ExternalDataInfo(tensor).location for tensor in external_tensors})


def save_model(model: onnx.ModelProto, path: Path) -> Path:
    """Write `model` and return `path`. Above 1 GiB, the weights move out of `model` into `<path>.data`."""
    model.ir_version = max(7, min(model.ir_version, _MAX_IR_VERSION))
    data_path = path.with_name(f"{path.name}.data")
    tensor_sizes = [(tensor, _count_bytes(tensor)) for tensor in model.graph.initializer]
    if sum(size for _, size in tensor_sizes) > _MAX_INLINE_BYTES:
        # save_as_external_data would fail if the working directory had a file with the same name.
        for tensor, size in tensor_sizes:
            if size >= _MIN_EXTERNAL_BYTES and tensor.HasField("raw_data"):
                external_data_helper.set_external_data(tensor, data_path.name)
    onnx.save(model, path, format="protobuf")
    if data_path.exists():
        data_path.chmod(path.stat().st_mode)  # ONNX creates it readable by its owner only
    return path


def _count_bytes(tensor: onnx.TensorProto) -> int:
    return prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def link_model(path: Path, directory: Path) -> Path:
    """Link the files that `save_model` wrote for `path` into `directory`, and return the new model path."""
    for source_path in path.parent.glob(f"{path.name}*"):
        link_file(source_path, directory / source_path.name)
    return directory / path.name
