"""Data errors that appear only when a model reads the data. One sweep runs them all, one per model."""

import json

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from orchestrator.quantization.cache import read_cache
from orchestrator.runners.onnxruntime import OnnxRuntimeRunner
from tests.models import make_classifier, make_images, make_model


def make_channel_classifier(fixed_batch=None):
    """Predicts class i + 1 if channel i is the brightest. Class 0 is background, and 4 is overexposure."""
    return make_model(
        [
            make_node("Reshape", ["x", "shape"], ["rows"]),
            make_node("ReduceMean", ["rows"], ["means"], axes=[2], keepdims=0),
            make_node("Gemm", ["means", "w", "b"], ["y"]),
        ],
        {"x": ["batch", 3, 8, 8]},
        {"y": ["batch", 5]},
        {
            "shape": [fixed_batch or -1, 3, 64],
            "w": np.hstack([np.zeros((3, 1)), np.eye(3), np.ones((3, 1))]),
            "b": [0.0, 0, 0, 0, -5],
        },
    )


@pytest.fixture(scope="module")
def trials(shared_cli):
    directory = shared_cli.directory
    classes = np.arange(30) % 3
    x = (0.5 * np.eye(3)[classes, :, None, None] + 0.05 * np.abs(make_images(30))).astype(np.float32)
    assert (
        OnnxRuntimeRunner.from_model(make_channel_classifier()).run({"x": x})["y"].argmax(axis=1)
        == classes + 1
    ).all()
    outlier, nan = x[:4].copy(), x[:4].copy()
    outlier[3, 0, 0, 0], nan[2, 0, 0, 0] = 127, np.nan
    arrays = {
        "calib": {"x": x[:20]},
        "eval": {"x": x[15:], "labels": classes[15:] + 1},
        "five": {"x": x[:5], "labels": [1, 2, 3, 1, 0]},
        "shifted": {"x": x, "labels": classes},
        "raw": {"x": 255 * x, "labels": classes + 1},
        "zeros": {"x": 0 * x},
        "zero": {"x": 0 * x[:1]},
        "repeated": {"x": x[[0] * 9]},
        "outlier": {"x": outlier},
        "nan": {"x": nan},
    }
    for name, data in arrays.items():
        np.savez(directory / f"{name}.npz", **data)
    for name, model in {
        "net": make_channel_classifier(),
        "fixed": make_channel_classifier(4),
        "static": make_classifier(batch=1),
    }.items():
        onnx.save(model, directory / f"{name}.onnx")
    (directory / "empty").mkdir()
    cases = {
        "valid": {},
        "fixed": {"path": "fixed.onnx", "calib_data": "five.npz", "eval_data": "five.npz"},
        "static": {"path": "static.onnx", "calib_data": "outlier.npz", "labels": False},
        "empty": {"calib_data": "empty"},
        **{name: {"calib_data": f"{name}.npz"} for name in ("zeros", "zero", "repeated", "nan")},
        **{name: {"eval_data": f"{name}.npz"} for name in ("shifted", "raw")},
    }
    valid_model = {"path": "net.onnx", "calib_data": "calib.npz", "eval_data": "eval.npz"}
    (directory / "conf/model").mkdir(parents=True)
    for name, case in cases.items():
        (directory / f"conf/model/{name}.yaml").write_text(json.dumps(valid_model | case))
    (directory / "conf/model/large.yaml").write_text(
        "# @package _global_\n"
        + json.dumps({"model": valid_model | {"eval_data": None}, "calib": {"size": 16}})
    )
    result = shared_cli.run_command(
        *[
            "-m",
            "--config-dir=conf",
            "model=glob(*)",
            "backend=simulate",
            "repair=never",
            "calib.batch_size=4",
        ],
        expected_status=1,
    )
    assert "Traceback" not in result.output
    return {
        trial["params"]["model"]: trial | {"sweep_directory": result.sweep_directory}
        for trial in result.trials
    }


@pytest.mark.parametrize(
    ("model", "phrases"),
    [
        ("empty", ["model.calib_data", "holds 0 images, and at least 1"]),
        ("large", ["calib.size=16", "only 15 samples left after 5 are held out"]),
        ("zeros", ["dummy data"]),
        ("zero", ["every value is 0", "dummy data"]),
        ("repeated", ["one sample repeated", "dummy data"]),
        ("nan", ["sample 2 of", "nan.npz has a NaN"]),
        ("shifted", ["data error, not a quantization error", "adding 1 to each gives 100.0%"]),
        ("raw", ["data error, not a quantization error", "may expect 0 to 1"]),
    ],
)
def test_trial_fails_with_cause_when_its_data_is_invalid(trials, model, phrases):
    assert trials[model]["status"] == "failed"
    for phrase in phrases:
        assert phrase in trials[model]["error"]


def test_valid_model_succeeds_when_others_fail(trials):
    assert trials["valid"]["metrics"]["top1"] == 100


def test_trial_notes_overlap_of_calibration_and_evaluation_samples(trials):
    assert "5 of the 20 calibration samples are evaluation samples too" in " ".join(trials["valid"]["notes"])


def test_each_of_five_samples_counts_once_at_fixed_batch_of_four(trials):
    trial = trials["fixed"]
    assert (trial["params"]["batch_size"], trial["params"]["calib.size"]) == (4, 5)
    assert (trial["metrics"]["eval_samples"], trial["metrics"]["top1"]) == (5, 80)
    diagnoses = json.loads((trial["sweep_directory"] / trial["artifacts"]["tensors"]).read_text())
    assert {tensor["name"]: sum(tensor["sketch"]) for tensor in diagnoses}["means"] == 5 * 3


def test_calibration_uses_every_sample_at_static_batch_of_one(trials):
    trial = trials["static"]
    assert read_cache(trial["sweep_directory"] / trial["artifacts"]["cache"]).ranges["x"] == 127
