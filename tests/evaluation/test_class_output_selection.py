"""Models whose outputs are not one vector of class scores. One sweep evaluates all of them."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.helper import make_node
from PIL import Image

from orchestrator.config.compose import compose_sweep
from orchestrator.errors import ConfigError
from tests.models import make_model

GENERATOR = np.random.default_rng(0)
INPUTS = GENERATOR.normal(0, 1, (200, 8)).astype(np.float32)
# INT8 preserves the first feature and rounds the others to zero.
OUTLIER_INPUTS = INPUTS * np.array([1000, *[1] * 7], np.float32)
WEIGHTS = GENERATOR.normal(0, 1, (8, 4))


def make_linear_model(**weights_by_output):
    nodes = [make_node("MatMul", ["x", f"w_{name}"], [name]) for name in weights_by_output]
    outputs = {name: ["n", weights.shape[1]] for name, weights in weights_by_output.items()}
    initializers = {f"w_{name}": weights for name, weights in weights_by_output.items()}
    return make_model(nodes, {"x": ["n", 8]}, outputs, initializers)


@pytest.fixture(scope="module")
def trials(shared_cli):
    directory = shared_cli.directory
    outlier_column, small_columns = np.eye(8)[:, :1], np.eye(8)[:, 1:3]
    positive_inputs = np.column_stack([np.abs(OUTLIER_INPUTS[:, 0]) + 500, OUTLIER_INPUTS[:, 1:]])
    logits = INPUTS @ WEIGHTS
    cases = {
        "regression": (
            make_linear_model(y=np.hstack([outlier_column / 100, 4 * small_columns[:, :1]])),
            {"x": positive_inputs + 2500 * outlier_column.T},
        ),
        "two_heads": (
            make_linear_model(logits=np.hstack([-outlier_column, outlier_column]), box=small_columns),
            {"x": OUTLIER_INPUTS, "labels": OUTLIER_INPUTS[:, 0] > 0},
        ),
        "embedding_first": (
            make_linear_model(embedding=GENERATOR.normal(0, 1, (8, 6)), logits=WEIGHTS),
            {"x": INPUTS, "labels": logits.argmax(1)},
        ),
        "binary": (make_linear_model(y=WEIGHTS[:, :1]), {"x": INPUTS, "labels": logits[:, 0] > 0}),
        "targets": (make_linear_model(y=WEIGHTS), {"x": INPUTS, "labels": logits}),
        "extra_array": (make_linear_model(y=WEIGHTS), {"x": INPUTS, "ids": logits.argmax(1)}),
        "misnamed": (make_linear_model(y=WEIGHTS), {"x": INPUTS, "label": logits.argmax(1)}),
    }
    models = []
    for name, (model, arrays) in cases.items():
        onnx.save(model, directory / f"{name}.onnx")
        np.savez(directory / f"{name}.npz", **arrays)
        models.append(
            {"name": name, "path": f"{name}.onnx", "calib_data": f"{name}.npz", "eval_data": f"{name}.npz"}
        )
    models.append(models[-2] | {"name": "targets_unused", "task": "outputs"})

    nodes = [make_node("Cast", ["x"], ["f"], to=TensorProto.FLOAT), make_node("Conv", ["f", "w"], ["y"])]
    inputs = {"x": (TensorProto.UINT8, ["n", 3, 4, 4])}
    uint8_model = make_model(nodes, inputs, {"y": ["n", 2, 4, 4]}, {"w": np.ones((2, 3, 1, 1))})
    onnx.save(uint8_model, directory / "uint8.onnx")
    (directory / "images").mkdir()
    for i in range(32):
        Image.new("RGB", (4, 4), (5 * i, 99, 200)).save(directory / f"images/{i}.png")
    for name, divisor in (("uint8_scaled", 255), ("uint8", 1)):
        models.append(
            {"name": name, "path": "uint8.onnx", "calib_data": "images", "eval_data": "images"}
            | {"preprocess": {"divisor": divisor}}
        )

    (directory / "conf/sweep").mkdir(parents=True)
    (directory / "conf/sweep/all.yaml").write_text(json.dumps({"model": models}))
    result = shared_cli.run_command(
        "-cd", "conf", "+sweep=all", "backend=simulate", "repair=never", "max_drop=3", expected_status=1
    )
    return {trial["params"]["model"]: trial for trial in result.trials}


def test_regression_output_with_constant_argmax_is_compared_by_value(trials):
    assert trials["regression"]["within_budget"] is False
    assert any("compared by value" in note for note in trials["regression"]["notes"])


def test_trial_is_over_budget_when_only_second_output_disagrees(trials):
    trial = trials["two_heads"]
    assert trial["metrics"]["drop"] <= 3
    assert not trial["within_budget"]
    assert any("Beside the class scores" in note for note in trial["notes"])


@pytest.mark.parametrize("name", ["embedding_first", "binary"])
def test_output_that_predicts_labels_is_selected(trials, name):
    assert trials[name]["metrics"]["top1_float"] == 100
    assert trials[name]["within_budget"]


def test_non_class_labels_are_an_error_only_when_used(trials):
    assert "model.labels=false" in trials["targets"]["error"]
    assert trials["targets_unused"]["within_budget"]


def test_unused_array_is_reported_and_is_an_error_when_named_like_labels(trials):
    assert any("['ids'] are not used" in note for note in trials["extra_array"]["notes"])
    assert "'label' is not an input. Save labels under 'labels'" in trials["misnamed"]["error"]


def test_integer_input_accepts_only_unscaled_pixels(trials):
    assert "divisor=1" in trials["uint8_scaled"]["error"]
    assert trials["uint8"]["within_budget"]


def test_sweep_over_calibration_data_requires_evaluation_data():
    with pytest.raises(ConfigError, match=r"Add model\.eval_data"):
        compose_sweep(["model.path=net.onnx", "model.calib_data=a.npz,b.npz"], multirun=True)
