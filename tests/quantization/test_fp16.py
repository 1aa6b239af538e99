import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.helper import make_node
from onnx.reference import ReferenceEvaluator

from orchestrator.graph.decomposition import decompose_unsupported_ops, list_decomposed_nodes
from orchestrator.graph.graph import Graph, copy_model
from orchestrator.graph.masks import clamp_attention_masks
from orchestrator.graph.passes import infer_shapes
from orchestrator.quantization.fp16 import convert_to_fp16, find_fp32_nodes
from tests.graph.cases import CASES, compute_relative_error, make_attention
from tests.models import make_model
from tests.quantization.helpers import calibrate_minmax, create_qdq_model, run_model


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_fp16_model_is_valid_accurate_and_has_only_fp16_layers(case, is_quantized):
    model, inputs, ranges = calibrate_minmax(CASES[case])
    source = create_qdq_model(model, ranges) if is_quantized else model
    fp16_model = convert_to_fp16(copy_model(source), find_fp32_nodes(Graph(model), ranges))
    onnx.checker.check_model(fp16_model, full_check=True)
    graph = Graph(infer_shapes(fp16_model))
    layers = [node for node in graph.nodes if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul")]
    assert {graph.get_dtype(layer.output[0]) for layer in layers} == {TensorProto.FLOAT16}
    if is_quantized:
        assert {graph.producers[layer.input[0]].op_type for layer in layers} == {"DequantizeLinear"}
    assert graph.get_dtype("y") == TensorProto.FLOAT
    error = compute_relative_error(run_model(fp16_model, inputs), run_model(model, inputs))
    assert error < (0.06 if is_quantized else 0.01)


def test_nodes_that_would_overflow_stay_in_fp32():
    model, _, ranges = calibrate_minmax(CASES["overflow"])
    graph = Graph(infer_shapes(convert_to_fp16(copy_model(model), find_fp32_nodes(Graph(model), ranges))))
    dtypes = {graph.get_dtype(node.output[0]) for node in graph.nodes if node.name in ("square", "root")}
    assert dtypes == {TensorProto.FLOAT}


@pytest.mark.parametrize("mask_value", [-3.4e38, -1e9, -65504.0])
def test_clamped_mask_fits_fp16_and_preserves_outputs(mask_value):
    model, inputs, ranges = calibrate_minmax(make_attention(mask_value))
    assert find_fp32_nodes(Graph(model), ranges) == []
    clamped = clamp_attention_masks(copy_model(model))
    assert Graph(clamped).get_array("masked") == -1e4
    np.testing.assert_array_equal(run_model(clamped, inputs), run_model(model, inputs))
    assert "softmax" in find_fp32_nodes(Graph(model), ranges | {"scores": 1e5})


def test_large_constant_stays_unclamped_in_fp32_when_it_reaches_a_graph_output():
    model = make_attention(-1e9)
    model.graph.output.append(
        onnx.helper.make_tensor_value_info("biased", TensorProto.FLOAT, ["batch", 8, 8])
    )
    model, _, ranges = calibrate_minmax(model)
    assert Graph(clamp_attention_masks(copy_model(model))).get_array("masked") == -1e9
    assert {"penalize", "add_mask", "softmax"} <= set(find_fp32_nodes(Graph(model), ranges))


LAYER_NORM_NODES = [make_node("LayerNormalization", ["h", "ones"], ["y"])]
GUARDED_LOG_NODES = [
    make_node("Relu", ["h"], ["r"]),
    make_node("Add", ["r", "epsilon"], ["s"]),
    make_node("Log", ["s"], ["y"]),
]


@pytest.mark.parametrize(("tail", "gain"), [(LAYER_NORM_NODES, 300), (GUARDED_LOG_NODES, 1)])
def test_squares_and_epsilons_stay_accurate_in_true_fp16_arithmetic(tail, gain):
    weights = {"w": gain * np.eye(8), "ones": np.ones(8), "epsilon": 1e-10}
    nodes = [make_node("MatMul", ["x", "w"], ["h"]), *tail]
    model = make_model(nodes, {"x": ["n", 8]}, {"y": ["n", 8]}, weights, opset=17)
    model, inputs, ranges = calibrate_minmax(model)
    decomposed = decompose_unsupported_ops(copy_model(model), lambda _: False, axes_as_inputs=False)
    fp32_nodes = list_decomposed_nodes(decomposed, find_fp32_nodes(Graph(model), ranges))
    (actual,) = ReferenceEvaluator(convert_to_fp16(decomposed, fp32_nodes)).run(None, inputs)
    assert compute_relative_error(actual, run_model(model, inputs)) < 0.01
