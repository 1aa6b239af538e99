import numpy as np
import onnx
import pytest

from orchestrator.graph.graph import Graph
from orchestrator.quantization.formats import INT8_REDUCED_RANGE
from orchestrator.quantization.placement import find_qdq_insertion_points
from orchestrator.quantization.plan import PrecisionPlan
from orchestrator.quantization.qdq import compute_quant_params, insert_qdq
from tests.graph.cases import CASES, SINGLE_LAYERS, compute_relative_error
from tests.quantization.helpers import calibrate_minmax, create_qdq_model, run_model


@pytest.mark.parametrize("case", CASES)
def test_qdq_model_is_valid_accurate_and_symmetric_int8(case):
    model, inputs, ranges = calibrate_minmax(CASES[case])
    qdq_model = create_qdq_model(model, ranges)
    onnx.checker.check_model(qdq_model, full_check=True)
    assert 0 < compute_relative_error(run_model(qdq_model, inputs), run_model(CASES[case], inputs)) < 0.06
    graph = Graph(qdq_model)
    for node in (node for node in graph.nodes if node.op_type == "QuantizeLinear"):
        scale, zero_point = graph.get_array(node.input[1]), graph.get_array(node.input[2])
        assert (scale.astype(np.float16) > 0).all()
        assert zero_point.dtype == np.int8
        assert not zero_point.any()
        assert scale.ndim == (node.input[0] in graph.initializers)


@pytest.mark.parametrize("case", SINGLE_LAYERS)
def test_weights_are_quantized_per_output_channel(case):
    model, inputs, ranges = calibrate_minmax(CASES[case])
    expected, actual = run_model(model, inputs), run_model(create_qdq_model(model, ranges), inputs)
    reduced_axes = tuple(axis for axis in range(expected.ndim) if axis != (2 if case == "matmul" else 1))
    assert compute_relative_error(actual, expected, reduced_axes).max() < 0.03


def test_shared_activation_gets_one_qdq_pair_per_format():
    model, _, ranges = calibrate_minmax(CASES["classifier"])
    graph = Graph(model)
    weight_amax = np.abs(graph.get_array("w2")).max(axis=(1, 2, 3))
    points = find_qdq_insertion_points(graph, PrecisionPlan(layer_formats={"conv2": INT8_REDUCED_RANGE}))
    insert_qdq(graph, compute_quant_params(graph, points, ranges))
    activation_scales = [graph.get_array(node.input[1]) for node in graph.consumers["r1"]]
    np.testing.assert_allclose(activation_scales, [ranges["r1"] / 63, ranges["r1"] / 127], rtol=1e-6)
    np.testing.assert_allclose(graph.get_array("w2_scale"), weight_amax / 63, rtol=1e-6)
