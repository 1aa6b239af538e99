"""Opens the model and the samples that a caller passes to `calibrate_model` or `quantize_model`."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx

from orchestrator.config.model_source import parse_model_source
from orchestrator.config.schema import DERIVED_INPUTS, PreprocessConfig
from orchestrator.data.dataset import IndexedDataset, MemoryDataset, open_dataset
from orchestrator.data.index import build_index
from orchestrator.errors import DataError, ModelError
from orchestrator.graph.files import load_model
from orchestrator.graph.graph import copy_model
from orchestrator.graph.signature import read_signature
from orchestrator.quantization.prepare import prepare_model
from orchestrator.tensors import Array


def load_prepared_model(model: str | os.PathLike[str] | onnx.ModelProto) -> onnx.ModelProto:
    if isinstance(model, onnx.ModelProto):
        return prepare_model(copy_model(model))
    if not isinstance(model, str | os.PathLike):
        raise ModelError(f"model: expected a path or an onnx.ModelProto, got {type(model).__name__}.")
    if parse_model_source(os.fspath(model)).kind != "onnx":
        raise ModelError(
            f"{model} is not an ONNX file. Use the model.onnx that a sweep converted it to, "
            "which is in its baseline's directory."
        )
    if not (path := Path(model).expanduser()).is_file():
        raise ModelError(f"There is no model {path}.")
    return prepare_model(load_model(path))


@contextmanager
def open_calibration_data(
    data: str | os.PathLike[str] | Array | Mapping[str, Array],
    model: onnx.ModelProto,
    preprocess: PreprocessConfig | None,
) -> Iterator[IndexedDataset]:
    input_specs = read_signature(model).inputs
    if not isinstance(data, str | os.PathLike):
        yield MemoryDataset("data", data, input_specs)
        return
    source = Path(data).expanduser().absolute()
    constant_files = {
        name: Path(value)
        for name, value in (preprocess.inputs if preprocess else {}).items()
        if isinstance(value, str) and value not in DERIVED_INPUTS
    }
    with TemporaryDirectory() as index_directory:
        try:
            index = build_index(source, Path(index_directory))
            yield open_dataset(
                "data", source, index, Path(index_directory), input_specs, preprocess, constant_files
            )
        except OSError as error:
            raise DataError(f"data: {error.filename}: {error.strerror}.") from None
