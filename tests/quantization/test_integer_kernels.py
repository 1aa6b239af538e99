import numpy as np
import pytest
from onnx.helper import make_node

from orchestrator.backends.onnxruntime import OnnxRuntimeBackend, detect_weight_levels
from orchestrator.backends.protocol import BackendConfig, EngineBuildRequest
from orchestrator.graph.files import save_model
from orchestrator.graph.graph import Graph, copy_model
from orchestrator.quantization.formats import INT8_REDUCED_RANGE
from orchestrator.quantization.fp16 import convert_to_fp16, find_fp32_nodes
from orchestrator.quantization.integer_kernels import quantize_for_onnxruntime
from orchestrator.quantization.plan import PrecisionPlan
from orchestrator.runners.onnxruntime import OnnxRuntimeRunner
from tests.graph.cases import CASES, compute_relative_error, make_attention, make_imbalanced_weights
from tests.models import make_model
from tests.quantization.helpers import calibrate_minmax, create_qdq_model, run_model


def build_integer_engine(model, ranges, directory):
    backend = OnnxRuntimeBackend(BackendConfig("onnxruntime", "", weight_levels=detect_weight_levels()))
    request = EngineBuildRequest(save_model(copy_model(model), directory / "model.onnx"), {}, ranges=ranges)
    return backend.load_engine(directory / backend.build_engine(request, directory).name)


@pytest.mark.parametrize("case", CASES)
def test_integer_model_is_close_to_float(case, tmp_path):
    model, inputs, ranges = calibrate_minmax(CASES[case])
    actual = build_integer_engine(model, ranges, tmp_path).run(inputs)["y"]
    assert compute_relative_error(actual, run_model(model, inputs)) < 0.08


def test_residual_network_runs_only_integer_kernels(tmp_path):
    model, inputs, ranges = calibrate_minmax(CASES["classifier"])
    layers = build_integer_engine(model, ranges, tmp_path).inspect_layers(inputs)
    assert {layer.precision for layer in layers if not layer.is_reformat} == {"int8"}
    assert [layer.kind for layer in layers].count("QLinearConv") == 2


@pytest.mark.parametrize("mask_value", [-3.4e38, -np.inf, -1e4])
def test_masked_tokens_do_not_affect_outputs_in_int8_or_fp16(mask_value, tmp_path):
    model, inputs, ranges = calibrate_minmax(make_attention(mask_value, use_where=True))
    qdq_model = create_qdq_model(model, ranges)
    fp16_model = convert_to_fp16(copy_model(qdq_model), find_fp32_nodes(Graph(model), ranges))
    altered_inputs = inputs | {"ids": np.where(inputs["mask"], inputs["ids"], 0)}
    is_visible = inputs["mask"] == 1
    runners = map(OnnxRuntimeRunner.from_model, (qdq_model, fp16_model))
    for runner in (*runners, build_integer_engine(model, ranges, tmp_path)):
        actual = runner.run(inputs)["y"]
        assert compute_relative_error(actual, run_model(model, inputs)) < 0.08
        np.testing.assert_array_equal(runner.run(altered_inputs)["y"][is_visible], actual[is_visible])


def test_concatenation_of_boxes_and_scores_stays_in_float(tmp_path):
    nodes = [
        make_node("Conv", ["x", "large"], ["boxes"]),
        make_node("Conv", ["x", "small"], ["scores"]),
        make_node("Concat", ["boxes", "scores"], ["concatenated"], axis=1),
        make_node("Transpose", ["concatenated"], ["y"], perm=[0, 2, 3, 1]),
    ]
    weights = {"large": 200 * np.eye(4)[..., None, None], "small": 0.3 * np.eye(4)[..., None, None]}
    model = make_model(nodes, {"x": ["n", 4, 3, 3]}, {"y": ["n", 3, 3, 8]}, weights)
    model, inputs, ranges = calibrate_minmax(model)
    qdq_runner = OnnxRuntimeRunner.from_model(create_qdq_model(model, ranges))
    for runner in (qdq_runner, build_integer_engine(model, ranges, tmp_path)):
        assert (
            compute_relative_error(runner.run(inputs)["y"][..., 4:], run_model(model, inputs)[..., 4:]) < 0.03
        )


def test_per_channel_amax_restores_accuracy_when_output_channels_are_imbalanced(tmp_path):
    nodes = [make_node("Conv", ["x", "w", "b"], ["c"]), make_node("HardSwish", ["c"], ["y"])]
    weights = {"w": make_imbalanced_weights(8, 8, 1, 1, axis=0), "b": np.geomspace(0.01, 1, 8)}
    model = make_model(nodes, {"x": ["n", 8, 4, 4]}, {"y": ["n", 8, 4, 4]}, weights, 14)
    model, inputs, ranges = calibrate_minmax(model)
    expected = OnnxRuntimeRunner.from_model(model, ["c"]).run(inputs)

    def compute_max_channel_error(per_channel_amax):
        integer_model = quantize_for_onnxruntime(
            copy_model(model), ranges, PrecisionPlan(), INT8_REDUCED_RANGE, per_channel_amax
        )
        runner = OnnxRuntimeRunner(save_model(integer_model, tmp_path / "net.onnx"), integer_kernels=True)
        return compute_relative_error(runner.run(inputs)["y"], expected["y"], (0, 2, 3)).max()

    assert compute_max_channel_error(None) > 0.3
    assert compute_max_channel_error({"c": np.abs(expected["c"]).max(axis=(0, 2, 3))}) < 0.03
