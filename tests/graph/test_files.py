import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node

from orchestrator.errors import ModelError
from orchestrator.graph import files
from orchestrator.graph.files import link_model, list_external_data_files, load_model, save_model
from orchestrator.runners.onnxruntime import OnnxRuntimeRunner
from tests.graph.cases import generate_inputs
from tests.models import make_classifier, make_images, make_model
from tests.quantization.helpers import run_model


@pytest.fixture
def model_path(tmp_path, monkeypatch):
    """A model with external data in the working directory, as PyTorch exports it."""
    monkeypatch.chdir(tmp_path)
    onnx.save(make_classifier(width=32), "model.onnx", save_as_external_data=True, location="model.onnx.data")
    return tmp_path / "model.onnx"


def read_external_data_files(path):
    return list_external_data_files(load_model(path, load_external_data=False))


def test_save_model_writes_external_data_when_working_directory_has_same_filename(model_path, monkeypatch):
    monkeypatch.setattr(files, "_MAX_INLINE_BYTES", 0)
    Path("store").mkdir()
    copy_path = save_model(load_model(model_path), Path("store/model.onnx"))
    assert read_external_data_files(copy_path) == ["model.onnx.data"]
    assert Path("store/model.onnx.data").stat().st_mode == copy_path.stat().st_mode
    inputs = {"x": make_images(2)}
    expected = OnnxRuntimeRunner(model_path).run(inputs)["y"]
    np.testing.assert_array_equal(OnnxRuntimeRunner(copy_path).run(inputs)["y"], expected)


def test_load_model_names_path_when_external_data_is_truncated(model_path):
    os.truncate("model.onnx.data", 100)
    with pytest.raises(ModelError, match=r"model\.onnx cannot be read"):
        load_model(model_path)


@pytest.mark.parametrize("content", [b"", b"not a model", onnx.ModelProto().SerializeToString()])
def test_load_model_names_path_when_file_is_not_a_model(tmp_path, content):
    (tmp_path / "net.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=r"net\.onnx"):
        load_model(tmp_path / "net.onnx")


def test_list_external_data_files_includes_subgraph_initializers(tmp_path):
    weight = numpy_helper.from_array(np.ones(1000, np.float32), "w")
    output = helper.make_tensor_value_info("out", TensorProto.FLOAT, [1000])
    subgraph = helper.make_graph([make_node("Neg", ["w"], ["out"])], "body", [], [output], [weight])
    if_node = make_node("If", ["x"], ["y"], then_branch=subgraph, else_branch=subgraph)
    model = make_model([if_node], {"x": (TensorProto.BOOL, [1])}, {"y": [1000]})
    onnx.save(model, tmp_path / "a.onnx", save_as_external_data=True, location="inner.bin")
    assert read_external_data_files(tmp_path / "a.onnx") == ["inner.bin"]


def test_link_model_includes_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_MAX_INLINE_BYTES", 0)
    path = save_model(make_classifier(width=32), tmp_path / "net.onnx")
    assert read_external_data_files(path) == ["net.onnx.data"]
    (tmp_path / "target").mkdir()
    linked_path, inputs = link_model(path, tmp_path / "target"), generate_inputs(make_classifier())
    expected = run_model(make_classifier(width=32), inputs)
    np.testing.assert_array_equal(OnnxRuntimeRunner(linked_path).run(inputs)["y"], expected)
    np.testing.assert_array_equal(run_model(load_model(linked_path), inputs), expected)
