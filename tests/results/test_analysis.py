import itertools

import numpy as np
import pytest

from orchestrator.results.schema import SweepResults
from tests.results.factories import attach_artifact, conclude_sweep, make_counted_trial, make_results

SAMPLE_COUNT = 768


@pytest.fixture
def analyze_trials(tmp_path):
    def get_findings(lost_indices, **arrays_by_algorithm):
        """`lost_indices` maps (algorithm, size, seed) to the samples that the trial gets wrong."""
        trials = []
        for number, ((algo, size, seed), indices) in enumerate(lost_indices.items(), 1):
            fields = {"params": {"calib.size": size, "calib.seed": seed}, "algo": algo}
            fields["name"] = f"net {algo} size={size} seed={seed}"
            gained_count = None if arrays_by_algorithm else 0
            trials.append(
                make_counted_trial(f"{number:03}", SAMPLE_COUNT, len(indices), gained_count, **fields)
            )
            arrays = arrays_by_algorithm.get(algo) or {"hits": ~np.isin(np.arange(SAMPLE_COUNT), indices)}
            np.savez(attach_artifact(tmp_path, trials[-1], "predictions", "predictions.npz", ""), **arrays)
        conclude_sweep(make_results(*trials), tmp_path)
        return next(iter(SweepResults.load(tmp_path).findings), None)

    return get_findings


def test_single_trial_has_no_findings(analyze_trials):
    assert analyze_trials({("minmax", 128, 0): []}) is None


def test_seeds_are_summarized_and_the_smallest_sufficient_size_uses_their_mean(analyze_trials):
    lost_counts = {(32, 0): 6, (32, 1): 11, (128, 0): 4, (128, 1): 8, (512, 0): 5, (512, 1): 4}
    findings = analyze_trials({("minmax", *cell): range(count) for cell, count in lost_counts.items()})
    summary = findings.seeds[0]
    drops = 100 * np.array([6, 11]) / SAMPLE_COUNT
    assert (summary.name, summary.runs) == ("minmax size=32", ["001", "002"])
    assert [summary.mean, summary.std, summary.min, summary.max] == pytest.approx(
        [drops.mean(), drops.std(ddof=1), *drops]
    )
    assert [(size.name, size.size, size.sizes) for size in findings.sizes] == [
        ("minmax", 128, [32, 128, 512])
    ]
    assert "minmax: calib.size=128 is the smallest of 32, 128, 512 that is enough." in findings.conclusions


def test_no_size_is_sufficient_when_all_are_over_budget(analyze_trials):
    findings = analyze_trials({("minmax", size, 0): range(50) for size in (32, 128)})
    assert findings.sizes[0].size is None


def test_algorithms_are_compared_sample_by_sample(analyze_trials):
    """mse and percentile lose equally many samples, but only mse's include all of minmax's."""
    findings = analyze_trials(
        {("mse", 128, 0): range(115), ("minmax", 128, 0): range(100), ("percentile", 128, 0): range(300, 415)}
    )
    assert [(pair.better, pair.worse) for pair in findings.algorithms if pair.differs] == [("minmax", "mse")]
    assert findings.conclusions[0].startswith("minmax is better than mse, by 1.95 points")


@pytest.mark.parametrize(("other_count", "differs"), [(0, True), (4, False)])
def test_marginal_difference_disappears_among_many_comparisons(analyze_trials, other_count, differs):
    lost_indices = {("minmax", 128, 0): [], ("mse", 128, 0): range(6)}
    lost_indices |= {(f"other{index}", 128, 0): range(3) for index in range(other_count)}
    assert any(pair.differs for pair in analyze_trials(lost_indices).algorithms) == differs


@pytest.mark.parametrize(("mse_counts", "differs"), [((20, 20, 20), True), ((0, 0, 60), False)])
def test_difference_must_hold_across_seeds(analyze_trials, mse_counts, differs):
    lost_indices = {("minmax", 128, seed): [] for seed in range(3)}
    lost_indices |= {("mse", 128, seed): range(count) for seed, count in enumerate(mse_counts)}
    (pair,) = analyze_trials(lost_indices).algorithms
    assert (pair.differs, pair.difference) == (differs, pytest.approx(2000 / SAMPLE_COUNT))


def test_algorithms_are_compared_only_at_the_sizes_that_both_have(analyze_trials):
    findings = analyze_trials({("minmax", 8, 0): range(200), ("minmax", 128, 0): [], ("mse", 128, 0): []})
    assert [(pair.difference, pair.differs) for pair in findings.algorithms] == [(0, False)]


def test_outputs_that_all_agree_are_distinguished_by_their_sqnr(analyze_trials):
    normal = np.random.default_rng(0).normal
    arrays = {
        algo: {"hits": np.zeros(0, bool), "disagreements": normal(-sqnr_db, 1, SAMPLE_COUNT)}
        for algo, sqnr_db in {"minmax": 40.0, "mse": 28.9}.items()
    }
    (pair,) = analyze_trials({(algo, 128, 0): [] for algo in arrays}, **arrays).algorithms
    assert (pair.better, pair.differs, pair.unit) == ("minmax", True, "dB")
    assert pair.low < 11.1 < pair.high


def test_many_algorithms_are_compared_only_with_the_best(analyze_trials):
    cells = itertools.product(map(str, range(20)), [128], [0])
    findings = analyze_trials({cell: range(10 * index) for index, cell in enumerate(cells)})
    assert [pair.better for pair in findings.algorithms] == ["0"] * 19
    assert findings.conclusions[-1].endswith("results.json has 13 more like this.")
