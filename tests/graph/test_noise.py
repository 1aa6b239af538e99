import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node

from orchestrator.graph.files import save_model
from orchestrator.quantization.prepare import prepare_model
from orchestrator.runners.onnxruntime import OnnxRuntimeRunner
from tests.graph.sequence_models import make_noisy_model, sample_normal
from tests.models import make_model

INPUTS = {"x": sample_normal(64, 32, 8)}


@pytest.mark.parametrize(
    ("op_type", "attributes", "expected_mean", "expected_std"),
    [
        ("RandomNormalLike", {"mean": 1.0, "scale": 2.0}, 1, 2),
        ("RandomNormal", {"shape": [64, 32, 8]}, 0, 1),
        ("RandomUniformLike", {"low": -1.0, "high": 5.0}, 2, 3**0.5),
        ("RandomUniform", {"shape": [64, 32, 8], "seed": 1.0}, 0.5, 12**-0.5),
        ("Bernoulli", {}, 0.5, 0.5),
    ],
)
def test_fixed_noise_repeats_across_runs_and_runners_with_the_operators_distribution(
    tmp_path, op_type, attributes, expected_mean, expected_std
):
    model = prepare_model(make_noisy_model(op_type, **attributes))
    outputs = OnnxRuntimeRunner.from_model(model, ["noise"]).run(INPUTS)
    assert outputs["noise"].mean() == pytest.approx(expected_mean, abs=0.05)
    assert outputs["noise"].std() == pytest.approx(expected_std, rel=0.03)
    file_runner = OnnxRuntimeRunner(save_model(model, tmp_path / "model.onnx"))
    for _ in range(2):
        np.testing.assert_allclose(file_runner.run(INPUTS)["y"], outputs["y"], atol=1e-5)


def test_runner_without_fixed_noise_draws_new_values():
    runner = OnnxRuntimeRunner.from_model(prepare_model(make_noisy_model()), fixed_noise=False)
    assert not np.allclose(runner.run(INPUTS)["y"], runner.run(INPUTS)["y"])


def test_noise_inside_a_subgraph_is_fixed():
    def make_branch(op_type):
        output = helper.make_tensor_value_info(op_type, TensorProto.FLOAT, None)
        return helper.make_graph([make_node(op_type, ["x"], [op_type])], op_type, [], [output])

    branches = {"then_branch": make_branch("RandomNormalLike"), "else_branch": make_branch("Relu")}
    model = make_model([make_node("If", ["on"], ["y"], **branches)], {"x": None}, {"y": None}, {"on": True})
    runner = OnnxRuntimeRunner.from_model(model)
    np.testing.assert_array_equal(runner.run(INPUTS)["y"], runner.run(INPUTS)["y"])
