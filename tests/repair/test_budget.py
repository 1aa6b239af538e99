import numpy as np
import pytest

from orchestrator.evaluation.classification import OutputSemantics
from orchestrator.evaluation.reference import ReferenceResult
from orchestrator.repair.budget import ErrorBudget, QuantizationError, measure_error
from tests.repair.networks import sample_normal


def test_disagreement_estimated_on_small_sample_predicts_flip_rate_of_large_sample() -> None:
    logits = sample_normal(20000, 10)
    noisy_logits = logits + 0.05 * sample_normal(10, 20000).T
    flip_percent = 100 * (noisy_logits.argmax(axis=1) != logits.argmax(axis=1)).mean()
    error = measure_error(
        [[sample] for sample in noisy_logits[:400]], [[sample] for sample in logits[:400]], 0
    )
    assert error.estimate_disagreement() == pytest.approx(flip_percent, rel=0.3)
    noise_factor = ErrorBudget.from_agreement(95).find_noise_factor(error, error.estimate_disagreement() / 2)
    assert noise_factor == pytest.approx(0.25, rel=0.4)


def test_disagreement_reflects_large_errors_when_all_margins_are_large() -> None:
    error = measure_error([[np.array([3.0, -3.0])]] * 50, [[np.array([4.0, -4.0])]] * 50, 0)
    assert error.estimate_disagreement() > 5


def test_zero_scores_disagree_next_to_large_box_output() -> None:
    boxes, scores = 640 * sample_normal(4), sample_normal(3)
    error = measure_error([[boxes, 0 * scores]], [[boxes, scores]], None)
    assert error.estimate_disagreement() == 100
    assert error.sqnr_db < 4


def test_zero_scores_disagree_when_concatenated_with_boxes() -> None:
    output = np.concatenate([np.full((1, 4, 9), 300.0), np.full((1, 3, 9), 0.5)], axis=1)
    assert measure_error([[output * (output > 1)]], [[output]], None).estimate_disagreement() == 100


@pytest.mark.parametrize("logits_output_index", [0, None])
def test_nan_output_has_more_noise_than_any_finite_output(logits_output_index: int | None) -> None:
    references = [[sample_normal(5)]]
    nan_error = measure_error([[np.full(5, np.nan)]], references, logits_output_index)
    assert nan_error.noise > measure_error([[-10 * sample_normal(5)]], references, logits_output_index).noise
    assert nan_error.estimate_disagreement() > 50
    assert measure_error(references, references, logits_output_index).estimate_disagreement() == 0


@pytest.mark.parametrize(
    ("semantics", "metrics", "output_count", "expected"),
    [
        (OutputSemantics(), {"cosine": 100}, 1, ErrorBudget(0.5, 1, "cosine")),
        (OutputSemantics(), {"map": 40}, 1, ErrorBudget(2.5, 5)),
        (OutputSemantics(0, [0, 1]), {}, 1, ErrorBudget(2.5, 5)),
        (OutputSemantics(0, [0, 1]), {}, 2, ErrorBudget(1, 2)),
        (OutputSemantics(0), {}, 1, ErrorBudget(1, 2)),
        (OutputSemantics(), {"entity_f1": 90}, 1, ErrorBudget(2.5, 5)),
        (OutputSemantics(), {"cer": 3}, 1, ErrorBudget(1, 2)),
        (OutputSemantics(), {"custom": 3}, 1, ErrorBudget(0.5, 1, "custom", fallback=ErrorBudget(1, 2))),
    ],
    ids=[
        "embedding",
        "detection",
        "labeled_classifier",
        "classifier_with_second_output",
        "unlabeled",
        "tokens",
        "ctc",
        "custom",
    ],
)
def test_budget_uses_only_limits_that_apply_to_reference(semantics, metrics, output_count, expected) -> None:
    reference = ReferenceResult(semantics, [], metrics)
    assert ErrorBudget.from_reference(reference, output_count, max_drop=1, min_agreement=98) == expected


@pytest.mark.parametrize("metric", ["psnr", "relative_error"])
def test_noise_at_regression_budget_causes_max_drop(metric: str) -> None:
    target, float_error, noise = np.random.default_rng(0).normal(size=(3, 100_000))
    output = target + 0.05 * float_error
    reference = ReferenceResult(OutputSemantics(), [], {metric: 26, "relative_error": 5})
    budget = ErrorBudget.from_reference(reference, 1, max_drop=1, min_agreement=95)
    noisy_output = output + np.sqrt(budget.max_loss / 100) * noise
    error = 100 * np.linalg.norm(noisy_output - target) / np.linalg.norm(target)
    assert (20 * np.log10(error / 5) if metric == "psnr" else error - 5) == pytest.approx(1, abs=0.05)
    loss = budget.estimate_loss(measure_error([[noisy_output]], [[output]], None))
    assert loss == pytest.approx(budget.max_loss, rel=0.03)


def test_disagreement_follows_min_sqnr_db() -> None:
    error = measure_error([[1.03 * sample_normal(9)]], [[sample_normal(9)]], None)  # 30.5 dB
    losses = [ErrorBudget(1, 2, min_sqnr_db=threshold).estimate_loss(error) for threshold in (20, 30, 31)]
    assert losses == [0, 0, 100]


def test_task_loss_outranks_noise_until_it_meets_the_target() -> None:
    def sort_key(noise: float, disagreement: float) -> tuple[float, float]:
        return ErrorBudget(2.5, 5).compute_sort_key(
            QuantizationError(noise, np.ones((1, 1)), None, disagreement)
        )

    assert sort_key(0.2, 4) < sort_key(0.1, 20)
    assert sort_key(0.1, 2) < sort_key(0.2, 0)
