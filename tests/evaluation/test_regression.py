import io

import numpy as np
import pytest
from PIL import Image

from orchestrator.config.schema import PreprocessConfig, RegressionConfig
from orchestrator.errors import DataError
from orchestrator.evaluation.evaluator import GroundTruth
from orchestrator.evaluation.factory import EvaluationConfig
from orchestrator.evaluation.metrics import find_primary_metric
from orchestrator.evaluation.padding import PaddingMasker
from orchestrator.evaluation.regression import RegressionEvaluator
from orchestrator.tensors import ModelSignature
from tests.evaluation.samples import evaluate_arrays, evaluate_sample

TARGETS = np.random.default_rng(0).uniform(0.2, 0.8, (12, 3, 8, 8))


def evaluate_regression(directory, outputs, float_outputs, targets, **settings):
    config = EvaluationConfig("regression", regression=RegressionConfig(**settings))
    return evaluate_arrays(directory, config, outputs, float_outputs, targets)[1].metrics


@pytest.mark.parametrize("peak", [1, 255])
def test_image_shaped_output_is_scored_by_psnr_in_decibels(tmp_path, peak):
    metrics = evaluate_regression(tmp_path, peak * (TARGETS + 0.1), peak * (TARGETS + 0.01), peak * TARGETS)
    assert find_primary_metric(metrics) == "psnr"
    names = ("psnr", "psnr_float", "drop", "drop_low", "drop_high")
    assert [metrics[name] for name in names] == pytest.approx([20, 40, 20, 20, 20], abs=1e-3)


@pytest.mark.parametrize(
    ("targets", "settings"),
    [(TARGETS[:, 0, 0], {}), (TARGETS[:, 0, 0, :1], {}), (TARGETS, {"metric": "relative_error"})],
    ids=["vector", "scalar", "image"],
)
def test_higher_relative_error_is_a_positive_drop(tmp_path, targets, settings):
    metrics = evaluate_regression(tmp_path, 1.05 * targets, 1.02 * targets, targets.squeeze(), **settings)
    assert find_primary_metric(metrics) == "relative_error"
    assert [metrics["relative_error"], metrics["drop"]] == pytest.approx([5, 3], abs=1e-3)


def test_missing_targets_are_not_scored_and_nan_outputs_fail_with_finite_metrics(tmp_path):
    targets = np.where(TARGETS > 0.5, np.nan, TARGETS)
    assert evaluate_regression(tmp_path, TARGETS + 0.01, TARGETS, targets)["psnr"] == pytest.approx(
        40, abs=1e-3
    )
    for metric in ("psnr", "relative_error"):
        metrics = evaluate_regression(tmp_path, targets, TARGETS + 0.01, TARGETS, metric=metric)
        assert metrics["drop"] > 100
        assert np.isfinite(list(metrics.values())).all()


@pytest.mark.parametrize(
    ("preprocess", "output_range", "black", "white"),
    [
        (PreprocessConfig(divisor=255), None, 0, 1),
        (PreprocessConfig(divisor=255, mean=0.5, std=0.5), None, -1, 1),
        (PreprocessConfig(divisor=255, mean=0.5, std=0.5), [0, 255], 0, 255),
    ],
)
def test_image_target_is_scaled_to_the_outputs_range_to_which_the_output_is_clipped(
    preprocess, output_range, black, white
):
    pixels = np.uint8([[[0, 100, 255]] * 8] * 8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    outputs = {
        "y": black + (white - black) * (pixels.transpose(2, 0, 1)[None] + np.c_[[-9, 3, 9]][..., None]) / 255
    }
    masker = PaddingMasker(ModelSignature([], [], 1))
    evaluator = RegressionEvaluator(RegressionConfig(output_range=output_range), ["y"], masker, preprocess)
    ground_truth = GroundTruth(label_array=np.frombuffer(file.getvalue(), np.uint8))
    psnr = evaluate_sample(evaluator, outputs, outputs, ground_truth).metrics["psnr"]
    assert psnr == pytest.approx(10 * np.log10(255**2 / 3), abs=1e-3)


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        (255 * TARGETS, "worse than that of a constant"),
        (TARGETS.transpose(0, 2, 3, 1), r"the shape \[8, 8, 3\]"),
        (["cat"] * 12, "expected numbers, arrays or images"),
    ],
)
def test_targets_that_do_not_fit_the_model_raise(tmp_path, targets, message):
    with pytest.raises(DataError, match=message):
        evaluate_regression(tmp_path, TARGETS, TARGETS, targets)
