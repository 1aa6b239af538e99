"""Unusual graphs through the command line. One sweep runs them all."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node

from orchestrator.quantization.cache import read_cache
from orchestrator.sweep.inputs import InputHasher
from tests.graph.cases import sample_normal
from tests.harness import assert_fully_logged
from tests.models import make_model

TENSOR_NAMES = ["input:0", "onnx::Conv_1", "a b", "<i>../up</i>"]
SHAPE = ["n", 8, 4, 4]


def make_irregular_model():
    """Unusual names, unnamed nodes, a deconvolution that outputs only zeros, and a layer inside a Loop."""
    first, second, third, fourth = TENSOR_NAMES
    flag = helper.make_tensor_value_info("go", TensorProto.BOOL, [])
    count = helper.make_tensor_value_info("i", TensorProto.INT64, [])
    state, next_state = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, SHAPE) for name in ("s", "next")
    )
    inner = [make_node("Conv", [second, "w"], ["step"]), make_node("Add", ["s", "step"], ["next"])]
    body = helper.make_graph(inner, "body", [count, flag, state], [flag, next_state])
    nodes = [
        make_node("Conv", [first, "w"], [second]),
        make_node("ConvTranspose", [second, "zeros"], [third]),
        make_node("Conv", [third, "w", "b"], [fourth]),
        make_node("Conv", [fourth, "w"], ["start"], "<b>layer</b>"),
        make_node("Loop", ["twice", "yes", "start"], ["y"], "repeat", body=body),
    ]
    weights = {"w": sample_normal(0, 0.3, (8, 8, 1, 1)), "zeros": np.zeros((8, 8, 1, 1)), "b": np.ones(8)}
    return make_model(nodes, {first: SHAPE}, {"y": SHAPE}, weights | {"twice": 2, "yes": True})


def make_concatenated_model():
    """Boxes and scores in one output. The boxes' input range quantizes the scores' channels to zero."""
    nodes = [
        make_node("Mul", ["x", "gains"], ["uneven"]),
        make_node("Conv", ["uneven", "to_boxes"], ["boxes"]),
        make_node("Conv", ["uneven", "to_scores"], ["scores"]),
        make_node("Concat", ["boxes", "scores"], ["y"], axis=1),
    ]
    identity = np.eye(8)[..., None, None]
    weights = {
        "gains": np.repeat([300, 0.3], 4)[:, None, None],
        "to_boxes": identity[:4],
        "to_scores": identity[4:],
    }
    return make_model(nodes, {"x": SHAPE}, {"y": SHAPE}, weights)


def make_plugin_model():
    nodes = [make_node("Conv", ["x", "w"], ["c"]), make_node("EfficientNMS_TRT", ["c"], ["y"], domain="trt")]
    return make_model(nodes, {"x": SHAPE}, {"y": SHAPE}, {"w": np.ones((8, 8, 1, 1))})


@pytest.fixture(scope="module")
def sweep(shared_cli):
    directory = shared_cli.directory
    models = {
        "irregular": make_irregular_model(),
        "concatenated": make_concatenated_model(),
        "plugin": make_plugin_model(),
    }
    np.save(directory / "data.npy", np.random.default_rng(0).normal(size=(128, 8, 4, 4)))
    for name, model in models.items():
        external_data = {"save_as_external_data": True, "location": f"{name}.bin", "size_threshold": 200}
        onnx.save(model, directory / f"{name}.onnx", **external_data)
    paths = f"model.path={','.join(f'{name}.onnx' for name in models)}"
    overrides = ["model.calib_data=data.npy", "backend=simulate", "repair=never", "rank_layers=true"]
    result = shared_cli.run_command("-m", paths, *overrides, expected_status=1)
    assert "Traceback" not in result.output
    return result, dict(zip(models, result.trials, strict=True))


def test_unusual_names_are_escaped_in_cache_report_and_mlflow(sweep):
    result, trials = sweep
    artifacts = {
        role: result.sweep_directory / path for role, path in trials["irregular"]["artifacts"].items()
    }
    assert set(TENSOR_NAMES) <= set(read_cache(artifacts["cache"]).scales)
    assert set(TENSOR_NAMES) <= {tensor["name"] for tensor in json.loads(artifacts["tensors"].read_text())}
    report = (result.sweep_directory / "report.html").read_text()
    assert "&lt;i&gt;../up" in report
    assert "<i>../up" not in report
    assert "<b>layer" not in report
    assert_fully_logged(result.output_dir, result.results)


def test_all_zero_deconvolution_gets_positive_scale_and_a_note(sweep):
    result, trials = sweep
    assert trials["irregular"]["within_budget"]
    assert "zero: 'a b' (node ConvTranspose_1)" in " ".join(trials["irregular"]["notes"])
    assert (
        np.float16(
            read_cache(result.sweep_directory / trials["irregular"]["artifacts"]["cache"]).scales["a b"]
        )
        > 0
    )


def test_loop_body_stays_in_float_with_a_note(sweep):
    result, trials = sweep
    assert "The layers inside Loop node repeat stay in float." in trials["irregular"]["notes"]
    loop = onnx.load(result.sweep_directory / trials["irregular"]["artifacts"]["qdq"]).graph.node[-1]
    assert loop.attribute[0].g.node == make_irregular_model().graph.node[-1].attribute[0].g.node


def test_agreement_is_zero_when_scores_collapse_beside_accurate_boxes(sweep):
    trial = sweep[1]["concatenated"]
    assert (trial["metrics"]["agreement"], trial["within_budget"]) == (0, False)
    assert "'y' is compared in two parts" in " ".join(trial["notes"])


def test_custom_operator_is_reported_before_its_trial_starts(sweep):
    result, trials = sweep
    assert "EfficientNMS_TRT" in trials["plugin"]["error"]
    assert "model.plugins=" in trials["plugin"]["error"]
    assert len(list(result.sweep_directory.glob("logs/*-trial-*"))) == 2


def test_model_digest_changes_with_external_data_file(sweep, shared_cli):
    path = shared_cli.directory / "plugin.onnx"
    before = InputHasher().hash_model(str(path))
    path.with_suffix(".bin").write_bytes(path.with_suffix(".bin").read_bytes()[::-1])
    assert InputHasher().hash_model(str(path)) != before
