import numpy as np
import pytest
from scipy import stats

from orchestrator.evaluation.evaluator import summarize_agreement, summarize_drop
from orchestrator.evaluation.intervals import (
    compare_predictions,
    compute_jackknife_values,
    compute_mean_interval,
    compute_paired_interval,
    compute_proportion_interval,
    compute_ratio_values,
    get_agreement_interval,
)


def test_paired_interval_covers_true_drop_in_95_percent_of_simulations():
    outcomes = np.random.default_rng(0).choice(3, (2000, 300), p=[0.03, 0.01, 0.96])
    intervals = [compute_paired_interval(samples != 1, samples != 0) for samples in outcomes]
    assert 0.93 < np.mean([low <= 2 <= high for low, high in intervals]) < 0.98


@pytest.mark.parametrize(("count", "total"), [(0, 5), (5, 5), (26, 32)])
def test_proportion_interval_is_wilsons(count, total):
    expected = 100 * np.array(stats.binomtest(count, total).proportion_ci(method="wilson"))
    assert compute_proportion_interval(100 * count / total, total) == pytest.approx(expected, abs=0.01)


def test_mean_interval_is_students():
    values = np.array([1.0, 4, 2, 8])
    assert compute_mean_interval(values) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())


@pytest.mark.parametrize("sample_count", [5, 32, 128])
@pytest.mark.parametrize("error_rate", [0.003, 0.03])
def test_agreement_interval_covers_rate_of_errors_that_cluster_in_samples(sample_count, error_rate):
    generator, covered = np.random.default_rng(0), []
    for _ in range(400):
        lengths = generator.integers(5, 40, sample_count)
        error_counts = generator.binomial(lengths, error_rate * generator.exponential(size=sample_count))
        losses = compute_ratio_values(error_counts, lengths)
        metrics = summarize_agreement("a", losses, sample_count, lengths.sum()).metrics
        covered.append(metrics["a_low"] <= 100 * (1 - error_rate) <= metrics["a_high"])
    assert np.mean(covered) > 0.92


def test_jackknife_interval_covers_a_loss_that_is_not_a_mean():
    generator, covered = np.random.default_rng(0), []
    for values in generator.normal(size=(400, 100)):
        low, high = compute_mean_interval(compute_jackknife_values(lambda i, v=values: v[i].std(ddof=1), 100))
        covered.append(low <= 1 <= high)
    assert 0.92 < np.mean(covered) < 0.98


@pytest.mark.parametrize("unit_count", [None, 10, 10_000])
@pytest.mark.parametrize("sample_count", [1, 2, 5])
def test_upper_end_without_errors_is_wilsons_for_any_unit_count(sample_count, unit_count):
    metrics = summarize_drop(np.zeros(sample_count), sample_count, unit_count).metrics
    assert metrics["drop_high"] == pytest.approx(compute_proportion_interval(0, sample_count)[1])


def test_format_1_metrics_and_predictions_have_intervals():
    assert get_agreement_interval({"agreement": 100, "eval_samples": 5}) == pytest.approx(
        (56.55, 100), abs=0.01
    )
    low, high = compare_predictions({"hits": np.arange(100) < 70}, {"hits": np.arange(100) < 90})
    assert 0 < low < 20 < high
    assert compare_predictions({"hits": np.zeros(0, bool)}, {"hits": np.zeros(0, bool)}) is None
