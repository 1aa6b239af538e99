import numpy as np
import pytest

from orchestrator.evaluation.evaluator import run_evaluation
from orchestrator.evaluation.factory import EvaluationConfig
from orchestrator.evaluation.intervals import compare_predictions
from orchestrator.evaluation.outputs import OutputEvaluator, find_output_splits, subsample_values
from tests.evaluation.samples import evaluate_arrays, evaluate_batches


def evaluate_output(output, reference, splits=()):
    return run_evaluation(OutputEvaluator(splits), [([output], [reference])]).metrics


def test_zero_scores_disagree_next_to_large_box_output():
    boxes, scores = np.full((4, 8), 600), np.full((4, 8), 0.5)
    metrics = evaluate_batches(OutputEvaluator(), [boxes, 0 * scores], [boxes, scores])
    assert (metrics["agreement"], metrics["sqnr_db"]) == (0, 0)


@pytest.mark.parametrize("rearrange", [np.asarray, np.flip, lambda output: output.transpose(0, 2, 1)])
def test_zero_scores_disagree_when_concatenated_with_boxes(rearrange):
    generator = np.random.default_rng(0)
    reference = np.concatenate([640 * generator.random((1, 4, 50)), generator.random((1, 3, 50))], axis=1)
    zero_scores = reference * (np.arange(7) < 4)[:, None]
    splits = find_output_splits([[rearrange(reference)]], None)
    assert evaluate_output(zero_scores, reference)["agreement"] == 100
    metrics = evaluate_output(rearrange(zero_scores), rearrange(reference), splits)
    assert (metrics["agreement"], metrics["sqnr_db"]) == (0, 0)
    assert evaluate_output(rearrange(1.01 * reference), rearrange(reference), splits)["agreement"] == 100


def test_outputs_of_one_magnitude_have_no_split():
    values = np.random.default_rng(0).normal(size=(1, 30, 16))
    padded = values * (np.arange(30) < 5)[:, None]
    samples = [[values, padded, values[0, :length], np.array([900, 1])] for length in (0, 3, 7)]
    assert find_output_splits(samples, None) == []


def test_class_output_is_never_split():
    samples = [[np.array([[900.0, 1.0]])] * 2]
    assert [split.output for split in find_output_splits(samples, 0)] == [1]


def test_subsample_of_large_output_covers_every_axis_evenly():
    for axis, indices in enumerate(np.indices((80, 100, 60))):
        counts = np.bincount(subsample_values(indices), minlength=indices.shape[axis])
        assert 2**15 < counts.sum() <= 2**16
        assert counts.min() > 0.99 * counts.max()


def test_infinite_mask_values_are_ignored():
    outputs = [[[1, -np.inf]]]
    assert evaluate_batches(OutputEvaluator(), outputs, outputs)["agreement"] == 100


def test_output_with_different_shape_disagrees():
    assert evaluate_output(np.ones((2, 4)), np.ones((3, 4)))["agreement"] == 0


def test_near_zero_output_is_compared_with_mean_energy():
    pairs = [([np.array([[value + 0.01]])], [np.array([[value]])]) for value in (-1.0, 0.001, 1.0)]
    assert run_evaluation(OutputEvaluator(), pairs).metrics["agreement"] == 100


def add_noise(values, sqnr_db):
    return values + 10 ** (-sqnr_db / 20) * np.random.default_rng(round(sqnr_db)).normal(size=values.shape)


def test_two_models_above_the_threshold_are_told_apart(tmp_path):
    images = np.random.default_rng(0).normal(size=(8, 3, 16, 16))
    better, worse = (
        evaluate_arrays(tmp_path, EvaluationConfig(), add_noise(images, sqnr_db), images)[1]
        for sqnr_db in (40, 28.9)
    )
    assert better.metrics["agreement"] == worse.metrics["agreement"] == 100
    low, high = compare_predictions(worse.arrays, better.arrays)
    assert 10 < low < 11.1 < high < 12


@pytest.mark.parametrize(("min_sqnr_db", "expected"), [(20, 100), (35, 0)])
def test_min_sqnr_db_sets_the_threshold_of_agreement(tmp_path, min_sqnr_db, expected):
    images = np.random.default_rng(0).normal(size=(8, 3, 16, 16))
    _, result = evaluate_arrays(
        tmp_path, EvaluationConfig(min_sqnr_db=min_sqnr_db), add_noise(images, 28.9), images
    )
    assert result.metrics["agreement"] == expected
