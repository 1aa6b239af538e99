import numpy as np
from onnx.helper import make_node

from orchestrator.graph.graph import Graph
from orchestrator.quantization.prepare import prepare_model
from tests.graph.cases import CASES
from tests.models import make_model
from tests.quantization.helpers import calibrate_minmax, create_qdq_model, find_points, prepare_case


def find_non_layer_edges(case, keep_float=()):
    points = find_points(prepare_case(case), keep_float)
    layer_names = {layer.node.name for layer in points.layers}
    return {edge: tensor for edge, tensor in points.edges.items() if edge[0] not in layer_names}


def test_residual_add_quantizes_skip_connection_but_not_branch():
    edges = find_points(prepare_case("classifier")).edges
    assert edges[("add", 1)] == "r1"
    assert ("add", 0) not in edges
    assert edges[("pool", 0)] == "r2"


def test_squeeze_excite_is_quantized_only_between_int8_convolutions():
    expected = {("squeeze", 0): "d_silu", ("apply_gate", 0): "d_silu", ("apply_gate", 1): "gate"}
    assert find_non_layer_edges("squeeze_excite") == expected
    assert not find_non_layer_edges("squeeze_excite", ["depthwise_conv"])
    assert not find_non_layer_edges("squeeze_excite", ["project_conv"])
    assert not find_non_layer_edges("squeeze_excite", ["apply_*"])
    model, _, ranges = calibrate_minmax(CASES["squeeze_excite"])
    assert "GlobalAveragePool" in [node.op_type for node in create_qdq_model(model, ranges).graph.node]


def test_add_after_silu_quantizes_both_inputs_and_concat_quantizes_none():
    assert find_non_layer_edges("bottleneck") == {("add", 0): "a_silu", ("add", 1): "b_silu"}
    assert not find_non_layer_edges("bottleneck", ["branch"])


def test_mask_added_to_convolution_output_is_not_a_skip_connection():
    nodes = [
        make_node("Conv", ["x", "w"], ["scores"]),
        make_node("Mul", ["hidden", "masked"], ["penalty"]),
        make_node("Add", ["scores", "penalty"], ["biased"]),
        make_node("Softmax", ["biased"], ["y"]),
    ]
    shape, weights = ["n", 2, 4], {"w": np.ones((2, 2, 1)), "masked": -1e9}
    model = make_model(nodes, {"x": shape, "hidden": shape}, {"y": shape}, weights)
    assert find_points(Graph(prepare_model(model))).tensors == ["x"]


def test_tensors_inside_silu_or_on_mask_path_are_not_quantized():
    assert not {"d", "s"} & set(find_points(prepare_case("mobile_block")).tensors)
    quantized = find_points(prepare_case("attention")).tensors
    assert not {"ids", "mask", "penalty", "bias", "biased", "scores"} & set(quantized)
    assert {"q", "kt", "weights", "v"} <= set(quantized)
    assert find_points(prepare_case("attention"), ["attention"]).tensors == ["normed", "active"]
