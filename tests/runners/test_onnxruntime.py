import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper
from onnx.helper import make_node

from orchestrator.errors import ModelError
from orchestrator.runners.onnxruntime import OnnxRuntimeRunner, create_float_runner
from tests.models import make_model


def test_runner_copies_large_initializers_and_leaves_model_unchanged(monkeypatch):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        net (float[20000] x, bool c) => (float[20000] y) {
            sum = Add(x, outer)
            y = If(c) <
                then_branch = yes () => (float[20000] a) { both = Add(outer, inner) a = Add(sum, both) },
                else_branch = no () => (float[20000] b) { b = Identity(sum) }
            >
        }""")
    for value, name in enumerate(["outer", "inner", "unused"], 1):
        model.graph.initializer.append(numpy_helper.from_array(np.full(20000, value, np.float32), name))
    serialized, external_arrays, to_array = model.SerializeToString(), [], numpy_helper.to_array

    def record_array(tensor):
        external_arrays.append(to_array(tensor).copy())
        return external_arrays[-1]

    monkeypatch.setattr(numpy_helper, "to_array", record_array)
    runner = OnnxRuntimeRunner.from_model(model, ["sum"])
    (outer,) = external_arrays
    outer[:] = np.nan
    outputs = runner.run({"x": np.zeros(20000, np.float32), "c": np.array(True)})
    assert (set(outputs["sum"]), set(outputs["y"])) == ({1}, {4})
    assert model.SerializeToString() == serialized


def test_run_error_mentions_tokenizer_when_id_is_out_of_bounds():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        net (int64[1] ids) => (float[1] y) <float[2] table = {1, 2}> { y = Gather(table, ids) }""")
    with pytest.raises(ModelError, match="tokenizer"):
        OnnxRuntimeRunner.from_model(model).run({"ids": np.array([2])})


def test_create_float_runner_names_custom_operators():
    model = make_model([make_node("Plugin", ["x"], ["y"], domain="trt")], {"x": [1]}, {"y": [1]})
    with pytest.raises(ModelError, match=r"custom operators \['Plugin'\].*backend=tensorrt"):
        create_float_runner(model)
