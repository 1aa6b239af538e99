import numpy as np
import pytest

from orchestrator.evaluation.embedding import EmbeddingEvaluator
from orchestrator.evaluation.evaluator import GroundTruth
from tests.evaluation.samples import evaluate_sample


def compute_cosine(embedding, reference, token_mask=None):
    outputs, reference_outputs = ({"y": np.array([values], float)} for values in (embedding, reference))
    evaluator, ground_truth = EmbeddingEvaluator(reference_outputs), GroundTruth(token_mask=token_mask)
    return evaluate_sample(evaluator, outputs, reference_outputs, ground_truth).metrics["cosine"]


@pytest.mark.parametrize(
    ("embedding", "expected"), [([6, 8], 60), ([0, 0], 0), ([np.nan, 1], 0), ([5, 0], 100)]
)
def test_cosine_depends_only_on_direction(embedding, expected):
    assert compute_cosine(embedding, [1, 0]) == pytest.approx(expected)


def test_token_pooling_excludes_padding():
    tokens, reference_tokens = [[1, 0], [0, 1], [9, -9]], [[0, 1], [1, 0], [0, 0]]
    assert compute_cosine(tokens, reference_tokens, np.array([[1, 1, 0]])) == 100
