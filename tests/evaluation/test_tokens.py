import numpy as np
import pytest

from orchestrator.errors import DataError
from orchestrator.evaluation.factory import EvaluationConfig
from orchestrator.evaluation.metrics import find_agreement_metric, find_primary_metric
from tests.evaluation.samples import evaluate_arrays

seqeval_metrics = pytest.importorskip("seqeval.metrics")

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
GENERATOR = np.random.default_rng(0)
CLASSES = GENERATOR.choice(5, (40, 20), p=[0.96, 0.01, 0.01, 0.01, 0.01])
MASK = np.arange(20) < GENERATOR.integers(10, 20, (40, 1))


def corrupt_classes(classes, fraction):
    generator = np.random.default_rng(round(100 * fraction))
    return np.where(
        generator.random(classes.shape) < fraction, generator.integers(0, 5, classes.shape), classes
    )


def evaluate_classes(directory, classes, float_classes, labels=None, tags=TAGS):
    config = EvaluationConfig("token_classification", class_names=tags)
    return evaluate_arrays(directory, config, np.eye(5)[classes], np.eye(5)[float_classes], labels, MASK)[
        1
    ].metrics


def test_entity_f1_is_seqevals_over_labelled_unpadded_tokens(tmp_path):
    float_classes = corrupt_classes(CLASSES, 0.01)
    classes = corrupt_classes(float_classes, 0.05)
    labels = np.where(np.arange(20) % 4 == 0, -100, CLASSES)
    metrics = evaluate_classes(tmp_path, classes, float_classes, labels)
    expected, actual, float_actual = (
        [
            np.take(TAGS, row[is_scored]).tolist()
            for row, is_scored in zip(values, MASK & (labels >= 0), strict=True)
        ]
        for values in (CLASSES, classes, float_classes)
    )
    f1, float_f1 = (100 * seqeval_metrics.f1_score(expected, tags) for tags in (actual, float_actual))
    assert [
        metrics[name] for name in ("entity_f1", "entity_f1_float", "drop", "token_accuracy")
    ] == pytest.approx([f1, float_f1, float_f1 - f1, 100 * seqeval_metrics.accuracy_score(expected, actual)])
    assert 0 < metrics["drop_low"] < metrics["drop"] < metrics["drop_high"]


def test_engine_that_tags_nothing_disagrees_although_most_tokens_match(tmp_path):
    metrics = evaluate_classes(tmp_path, 0 * CLASSES, CLASSES)
    assert metrics["token_agreement"] > 95
    assert metrics[find_agreement_metric(metrics)] == metrics["fidelity"] == 0


@pytest.mark.parametrize("tags", [None, ["NOUN", "VERB", "ADJ", "ADV", "X"]])
def test_tokens_decide_without_iob_tags(tmp_path, tags):
    classes = corrupt_classes(CLASSES, 0.05)
    metrics = evaluate_classes(tmp_path, classes, CLASSES, CLASSES, tags)
    assert (find_primary_metric(metrics), find_agreement_metric(metrics)) == (
        "token_accuracy",
        "token_agreement",
    )
    assert metrics["drop"] == pytest.approx(100 * (classes != CLASSES)[MASK].mean())


@pytest.mark.parametrize(
    ("labels", "tags", "message"),
    [
        (CLASSES[:, :7], TAGS, "classifies 20 tokens"),
        ((CLASSES + 1) % 5, TAGS, "entity F1 is only"),
        (0 * CLASSES - 100, TAGS, "every token's label"),
        (["PER"] * 40, TAGS, "one tag for each token"),
        (None, TAGS[:3], "names 3 tags, but 'y' has 5"),
    ],
)
def test_labels_that_do_not_fit_the_model_raise(tmp_path, labels, tags, message):
    with pytest.raises(DataError, match=message):
        evaluate_classes(tmp_path, CLASSES, CLASSES, labels, tags)
