import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node

from orchestrator.errors import ModelError
from orchestrator.graph.graph import Graph, copy_model, get_opset
from orchestrator.graph.layers import find_layers
from orchestrator.quantization.fp16 import convert_to_fp16
from orchestrator.quantization.prepare import prepare_model
from tests.graph.cases import CASES, generate_inputs, sample_normal
from tests.models import make_classifier, make_model
from tests.quantization.helpers import calibrate_minmax, create_qdq_model, run_model


@pytest.mark.parametrize("case", CASES)
def test_prepared_model_has_same_outputs_and_unique_node_names(case):
    prepared, inputs = prepare_model(copy_model(CASES[case])), generate_inputs(CASES[case])
    names = [node.name for node in prepared.graph.node]
    assert all(names)
    assert len(set(names)) == len(names)
    np.testing.assert_array_equal(run_model(prepared, inputs), run_model(CASES[case], inputs))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_prepare_model_preserves_outputs_of_opset_9_upsample(mode):
    nodes = [make_node("Conv", ["x", "w"], ["c"]), make_node("Upsample", ["c", "scales"], ["y"], mode=mode)]
    weights = {"w": sample_normal(0, 1, (2, 2, 1, 1)), "scales": [1.0, 1.0, 3.0, 3.0]}
    model = make_model(nodes, {"x": ["n", 2, 4, 4]}, {"y": ["n", 2, 12, 12]}, weights, opset=9)
    prepared, inputs = prepare_model(copy_model(model)), generate_inputs(model)
    assert get_opset(prepared) == 13
    np.testing.assert_allclose(run_model(prepared, inputs), run_model(model, inputs), atol=1e-5)


def test_prepare_model_raises_when_opset_cannot_be_converted():
    nodes = [make_node("BatchNormalization", ["x", *"vvvv"], ["y"], spatial=0)]
    model = make_model(nodes, {"x": [1, 2, 2]}, {"y": [1, 2, 2]}, {"v": np.ones((2, 2))}, opset=7)
    with pytest.raises(ModelError, match=r"opset 7 cannot be converted to 13.*Export it again"):
        prepare_model(model)


def test_rewrites_preserve_implicit_inputs_of_if_subgraphs():
    def make_branch(op_type, *input_names):
        output = helper.make_tensor_value_info(op_type, TensorProto.FLOAT, ["n", 4])
        return helper.make_graph([make_node(op_type, input_names, [op_type])], op_type, [], [output])

    branches = {"then_branch": make_branch("MatMul", "h", "w"), "else_branch": make_branch("Neg", "h")}
    nodes = [
        make_node("MatMul", ["x", "w"], ["h"], "outer"),
        make_node("ReduceMax", ["x"], ["maximum"], keepdims=0),
        make_node("Greater", ["maximum", "threshold"], ["condition"]),
        make_node("If", ["condition"], ["y"], **branches),
    ]
    weights = {"w": sample_normal(0, 1, (4, 4)), "threshold": -100.0}
    model, inputs, ranges = calibrate_minmax(make_model(nodes, {"x": ["n", 4]}, {"y": ["n", 4]}, weights))
    assert [layer.node.name for layer in find_layers(Graph(model))] == ["outer"]
    expected = run_model(model, inputs)
    for rewritten in (create_qdq_model(model, ranges), convert_to_fp16(create_qdq_model(model, ranges), [])):
        np.testing.assert_allclose(run_model(rewritten, inputs), expected, atol=0.3)


def test_prepare_model_rejects_quantized_and_fp16_models():
    model, _, ranges = calibrate_minmax(make_classifier())
    with pytest.raises(ModelError, match="already quantized"):
        prepare_model(create_qdq_model(model, ranges))
    with pytest.raises(ModelError, match="16-bit"):
        prepare_model(convert_to_fp16(model, []))
