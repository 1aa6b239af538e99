import numpy as np
import pytest

from orchestrator.evaluation.factory import EvaluationConfig
from orchestrator.evaluation.intervals import compute_loss_interval
from orchestrator.evaluation.metrics import get_fidelity
from tests.evaluation.samples import evaluate_arrays

GENERATOR = np.random.default_rng(0)
LOGITS, NOISE = GENERATOR.normal(size=(2, 64, 10))


def create_mean_metric(compute_score):
    class MeanMetric:
        def __init__(self):
            self.scores = []

        def update(self, outputs, reference, label, mask):
            self.scores.append(compute_score(outputs["y"][0], label, mask))
            outputs["y"] *= 0  # must not reach another instance

        def compute(self):
            return sum(self.scores) / len(self.scores)

    return MeanMetric


def evaluate_metric(directory, compute_score, outputs, float_outputs, labels=None, mask=None):
    config = EvaluationConfig(metric_factory=create_mean_metric(compute_score))
    return evaluate_arrays(directory, config, outputs, float_outputs, labels, mask)[1].metrics


@pytest.mark.parametrize("shape", [(64, 10), (64, 2, 5)], ids=["classes", "values"])
@pytest.mark.parametrize(
    "labels", [None, list(map(str, LOGITS.argmax(axis=1)))], ids=["unlabelled", "labelled"]
)
def test_agreement_is_the_same_with_and_without_metric(tmp_path, shape, labels):
    arrays = (LOGITS + 0.1 * NOISE).reshape(shape), LOGITS.reshape(shape), labels
    with_metric, without_metric = (
        evaluate_metric(tmp_path, lambda *_: 1, *arrays),
        evaluate_arrays(tmp_path, EvaluationConfig(), *arrays)[1].metrics,
    )
    assert 0 < with_metric["agreement"] == without_metric["agreement"] < 100
    assert "top1" not in with_metric


def test_metric_takes_array_labels_and_has_the_paired_interval_of_its_scores(tmp_path):
    outputs, float_outputs = LOGITS[:10] + 0.3 * NOISE[:10], LOGITS[:10] + 0.1 * NOISE[:10]
    metrics = evaluate_metric(
        tmp_path, lambda y, label, _: -np.abs(y - label).sum(), outputs, float_outputs, LOGITS[:10]
    )
    drops = 0.2 * np.abs(NOISE[:10]).sum(axis=1)
    expected = [drops.mean(), *compute_loss_interval(drops, 10)]
    assert [metrics[name] for name in ("drop", "drop_low", "drop_high")] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("sample_count", [1, 5, 32])
@pytest.mark.parametrize("scale", [100, 1], ids=["percentage", "fraction"])
def test_counting_metric_without_errors_has_a_wide_interval(tmp_path, sample_count, scale):
    logits, labels = LOGITS[:sample_count], ["some text"] * sample_count
    metrics = evaluate_metric(
        tmp_path, lambda y, label, _: scale * (label == "some text"), logits, logits, labels
    )
    assert (metrics["custom"], metrics["drop"]) == (scale, 0)
    assert metrics["drop_high"] > 0.05 * scale
    assert sample_count == 1 or metrics["drop_high"] < scale


def test_metric_ranks_runs_against_their_sqnr(tmp_path):
    better, worse = (
        evaluate_metric(tmp_path, lambda y, label, _: -abs(y[0] - label[0]), LOGITS + error, LOGITS, LOGITS)
        for error in (np.arange(10) > 0, 0.1)
    )
    assert better["sqnr_db"] < worse["sqnr_db"]
    assert get_fidelity(better) > get_fidelity(worse)


def test_metric_with_a_mask_parameter_receives_the_token_mask(tmp_path):
    logits, mask = LOGITS.reshape(64, 5, 2), np.tile(np.arange(5) < 3, (64, 1))
    assert (
        evaluate_metric(tmp_path, lambda y, _, mask: len(y[mask[0]]), logits, logits, mask=mask)["custom"]
        == 3
    )
