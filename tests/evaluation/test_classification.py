import math

import numpy as np
import pytest

from orchestrator.evaluation.classification import (
    ClassificationEvaluator,
    OutputSemantics,
    is_near_chance,
    is_score_vector,
)
from tests.evaluation.samples import evaluate_batches


def evaluate_scores(scores, reference, labels):
    return evaluate_batches(ClassificationEvaluator(OutputSemantics(0, labels)), [scores], [reference])


def test_metrics_match_direct_computation():
    generator = np.random.default_rng(0)
    reference, labels = generator.normal(size=(200, 10)), generator.integers(10, size=200)
    reference[np.arange(200), labels] += 1.5
    scores = reference + generator.normal(0, 0.5, reference.shape)

    def compute_top_k(batch, k):
        ranks = [(sample > sample[label]).sum() for sample, label in zip(batch, labels, strict=True)]
        return 100 * np.mean(np.array(ranks) < k)

    metrics = evaluate_scores(scores, reference, labels.tolist())
    expected = {
        "top1": compute_top_k(scores, 1),
        "top5": compute_top_k(scores, 5),
        "top1_float": compute_top_k(reference, 1),
        "top5_float": compute_top_k(reference, 5),
        "drop": compute_top_k(reference, 1) - compute_top_k(scores, 1),
        "agreement": 100 * np.mean(scores.argmax(1) == reference.argmax(1)),
        "sqnr_db": 10 * math.log10(np.square(reference).sum() / np.square(scores - reference).sum()),
        "eval_samples": 200,
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert metrics["drop_low"] < metrics["drop"] < metrics["drop_high"]


def test_drop_is_exactly_one_when_one_of_100_samples_flips():
    reference = np.tile([1.0, 0.0], (100, 1))
    assert evaluate_scores(np.vstack([reference[1:], [0, 1]]), reference, [0] * 100)["drop"] == 1


def test_nan_scores_predict_no_class():
    metrics = evaluate_scores([[np.nan, 0]], [[1, 0]], [0])
    assert (metrics["top1"], metrics["top5"], metrics["agreement"]) == (0, 0, 0)
    assert -math.inf < metrics["sqnr_db"] < 0


def test_is_score_vector_accepts_only_float_vectors():
    outputs = [np.zeros((1, 5), int), np.zeros((1, 4, 4)), np.zeros((1, 5, 1, 1)), np.zeros((1, 1))]
    assert [is_score_vector(output) for output in outputs] == [False, False, True, True]


def test_is_near_chance_depends_on_class_count():
    assert is_near_chance(0.52, 2)
    assert not is_near_chance(0.52, 10)
