import numpy as np
import pytest

from orchestrator.errors import ConfigError
from orchestrator.evaluation.evaluator import summarize_drop
from orchestrator.evaluation.intervals import compute_proportion_interval
from orchestrator.results.budget import assess_runs, record_budget_statuses
from orchestrator.results.losses import list_losses
from tests.results.factories import make_counted_trial, make_trial
from tests.results.simulation import (
    FLIP_PERCENTS,
    SAMPLE_COUNTS,
    TASK_METRICS,
    assess_task_trial,
    simulate_task_within_percent,
    simulate_within_percent,
)


def assess_run(run):
    return assess_runs([run])[run.id]


@pytest.mark.parametrize("sample_count", SAMPLE_COUNTS)
@pytest.mark.parametrize("flip_percent", FLIP_PERCENTS.values(), ids=FLIP_PERCENTS)
@pytest.mark.parametrize(
    ("trial_count", "varied_key", "sweep_count"),
    [(1, "calib.seed", 1000), (12, "calib.seed", 100), (12, "calib.algo", 300)],
)
def test_true_loss_of_three_budgets_is_within_at_most_5_percent_of_the_time(
    sample_count, flip_percent, trial_count, varied_key, sweep_count
):
    options = {"trial_count": trial_count, "varied_key": varied_key, "sweep_count": sweep_count}
    assert simulate_within_percent(3, sample_count, flip_percent, **options) <= 5


@pytest.mark.parametrize("case", ["labels, 1.5% in total", "no labels"])
def test_true_loss_of_a_quarter_budget_is_within_at_least_90_percent_of_the_time(case):
    assert simulate_within_percent(0.25, 768, FLIP_PERCENTS[case], sweep_count=2000) >= 90


def test_only_a_measured_drop_over_budget_rejects_a_quarter_budget_with_flips_each_way():
    """With 3% of flips in total, the measured drop itself exceeds max_drop in 13% of the sweeps."""
    lost_counts, gained_counts, _ = np.random.default_rng(0).multinomial(768, [0.0175, 0.015, 0.9675], 2000).T
    measured_percent = 100 * np.mean(lost_counts - gained_counts <= 7.68)
    assert simulate_within_percent(0.25, 768, 1.5, sweep_count=2000) == pytest.approx(
        measured_percent, abs=0.2
    )


@pytest.mark.parametrize(
    ("sample_count", "lost_count", "gained_count", "expected_status"),
    [
        pytest.param(32, 2, 3, "inconclusive", id="32 labelled samples with a gain"),
        pytest.param(5, 0, None, "inconclusive", id="5 samples that all agree"),
        pytest.param(1, 0, 0, "inconclusive", id="1 sample"),
        pytest.param(21, 0, None, "inconclusive", id="21 flawless samples without labels"),
        pytest.param(22, 0, None, "within", id="22 flawless samples without labels"),
        pytest.param(124, 0, 0, "inconclusive", id="124 flawless samples with labels"),
        pytest.param(125, 0, 0, "within", id="125 flawless samples with labels"),
        pytest.param(1000, 260, 250, "inconclusive", id="drop within budget among many flips"),
        pytest.param(10_000, 2600, 2500, "within", id="drop at the limit, agreement ignored"),
        pytest.param(10_000, 101, 0, "inconclusive", id="drop just over the limit"),
        pytest.param(1000, 50, None, "within", id="agreement at the limit"),
        pytest.param(1000, 51, None, "inconclusive", id="agreement just under the limit"),
        pytest.param(1000, 80, None, "over", id="agreement clearly under the limit"),
        pytest.param(8, 8, None, "over", id="no sample agrees"),
        pytest.param(32, 10, 0, "over", id="large drop on few samples"),
    ],
)
def test_budget_status_follows_the_interval(sample_count, lost_count, gained_count, expected_status):
    assessment = assess_run(make_counted_trial("001", sample_count, lost_count, gained_count))
    assert assessment.status == expected_status
    assert (assessment.check.required_samples is None) == (expected_status != "inconclusive")


def test_run_without_accuracy_metrics_is_not_assessed():
    run = make_trial()
    run.metrics = {"latency_p50_ms": 1.0}
    assert assess_runs([run]) == {}


@pytest.mark.parametrize(("lost_count", "gained_count"), [(0, 0), (7, 0), (3, 9), (40, 25)])
def test_flip_count_is_recovered_from_the_stored_interval(lost_count, gained_count):
    (loss,) = list_losses(make_counted_trial("001", 200, lost_count, gained_count))
    assert 200 * loss.flip_rate == pytest.approx(lost_count + gained_count, abs=0.01)


@pytest.mark.parametrize("lost_count", [0, 3, 60])
def test_label_free_bound_is_wilsons_at_the_adjusted_level(lost_count):
    (loss,) = list_losses(make_counted_trial("001", 200, lost_count))
    _, expected = compute_proportion_interval(lost_count / 2, 200, 1 - 0.05 / 12)
    assert loss.compute_upper_bound(12) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("sample_count", "lost_count", "gained_count", "expected_status"),
    [
        (5, 0, None, "within"),
        (32, 3, 3, "within"),
        (100, 3, 2, "within"),
        (200, 5, 1, "over"),
        (100, 8, None, "over"),
    ],
)
def test_required_samples_settle_the_verdict_at_the_measured_rates(
    sample_count, lost_count, gained_count, expected_status
):
    def assess_scaled_run(factor):
        counts = sample_count * factor, lost_count * factor, gained_count and gained_count * factor
        return assess_run(make_counted_trial("001", *counts))

    factor = -(-assess_scaled_run(1).check.required_samples // sample_count)
    assert assess_scaled_run(factor).status == expected_status
    assert assess_scaled_run(max(factor // 4, 1)).status == "inconclusive"


def make_seed_trials(sample_count, net_counts, max_drop):
    return [
        make_counted_trial(
            str(seed), sample_count, count + 2, 2, params={"calib.seed": seed, "max_drop": max_drop}
        )
        for seed, count in enumerate(net_counts)
    ]


def test_best_of_12_seeds_is_inconclusive_when_their_mean_is_over_budget():
    trials = make_seed_trials(200, [4, 6, 6, 7, 7, 7, 7, 7, 8, 8, 8, 9], max_drop=3)
    assert assess_run(trials[0]).status == "within"
    assessments = assess_runs(trials)
    assert "within" not in {assessment.status for assessment in assessments.values()}
    assert "its mean over seeds, 3.50, does not" in assessments["0"].check.reason
    assert assessments["0"].calls_for_repair


@pytest.mark.parametrize(
    ("sample_count", "net_counts"),
    [
        pytest.param(768, [4, 5, 300], id="one seed collapses"),
        pytest.param(20_000, [162, 215, 215, 215, 215], id="interval within budget"),
    ],
)
def test_seed_that_the_samples_distinguish_is_within_despite_the_mean(sample_count, net_counts):
    assert assess_runs(make_seed_trials(sample_count, net_counts, max_drop=1))["0"].status == "within"


@pytest.mark.parametrize(("other_lost_count", "expected"), [(1, ("inconclusive", 12)), (100, ("within", 1))])
def test_only_trials_that_could_be_selected_widen_the_interval(other_lost_count, expected):
    others = [
        make_counted_trial(str(index), 200, other_lost_count, 0, algo=str(index)) for index in range(11)
    ]
    assessment = assess_runs([make_counted_trial("best", 200, 0, 0), *others])["best"]
    assert (assessment.status, assessment.check.compared_count) == expected


@pytest.mark.parametrize(("precision", "expected_status"), [("fp32", "within"), ("fp16", "inconclusive")])
def test_only_the_fp32_baseline_needs_no_samples(precision, expected_status):
    assert assess_run(make_counted_trial("f01", 5, 0, 0, precision=precision)).status == expected_status


def test_budget_of_zero_is_never_confirmed_and_says_so():
    assessment = assess_run(make_counted_trial("001", 5000, 0, params={"min_agreement": 100}))
    assert (assessment.status, assessment.check.required_samples) == ("inconclusive", None)
    assert "relax min_agreement" in assessment.check.reason


def test_other_outputs_decide_when_they_are_worse_than_the_class_scores():
    assessment = assess_run(make_counted_trial("001", 1000, 0, 0, metrics={"other_outputs_agreement": 50.0}))
    assert (assessment.status, assessment.check.metric) == ("over", "other_outputs_agreement")


@pytest.mark.parametrize(
    ("metrics", "expected_status"),
    [
        ({"cer": 4.5, "drop": 0.5, "drop_low": -0.5, "drop_high": 1.5}, "within"),
        ({"cer": 4.5, "drop": 0.5, "drop_low": -3.0, "drop_high": 4.0}, "inconclusive"),
        ({"psnr": 28.9, "drop": 11.1, "drop_low": 10.0, "drop_high": 12.2}, "over"),
        ({"box_agreement": 80.0, "box_agreement_low": 70.0, "box_agreement_high": 90.0}, "over"),
        ({"box_agreement": 97.0, "box_agreement_low": 80.0, "box_agreement_high": 100.0}, "inconclusive"),
        ({"box_agreement": 97.0, "box_agreement_low": 93.0, "box_agreement_high": 100.0}, "within"),
    ],
)
def test_other_tasks_are_judged_by_their_own_interval(metrics, expected_status):
    assert assess_run(make_trial(top1=None, metrics=metrics)).status == expected_status


@pytest.fixture(params=TASK_METRICS)
def task_metric(request):
    if request.param in ("map", "box_agreement"):
        pytest.importorskip("pycocotools")
    if request.param in ("cer", "character_agreement"):
        pytest.importorskip("jiwer")
    return request.param


@pytest.mark.parametrize(("sample_count", "wrong_unit_count"), [(8, 5), (32, 5), (32, 10), (128, 10)])
def test_three_budgets_concentrated_in_some_samples_are_within_at_most_5_percent_of_the_time(
    task_metric, sample_count, wrong_unit_count
):
    assert simulate_task_within_percent(task_metric, 3, sample_count, wrong_unit_count) <= 5


def test_small_loss_of_any_task_is_within_on_300_samples(task_metric):
    assert assess_task_trial(task_metric, 300, 7, 1).status == "within"


@pytest.mark.parametrize("sample_count", [1, 5])
def test_required_samples_confirm_a_flawless_engine_of_any_task(task_metric, sample_count):
    assessment = assess_task_trial(task_metric, sample_count)
    assert (assessment.status, assessment.is_confirmable) == ("inconclusive", False)
    required_samples = assessment.check.required_samples
    assert assess_task_trial(task_metric, required_samples).status == "within"
    assert assess_task_trial(task_metric, required_samples * 9 // 10).status == "inconclusive"


@pytest.mark.parametrize(
    ("metrics", "max_sample_loss", "max_drop", "required_samples"),
    [({"psnr": 30, "psnr_float": 30}, 30, 1, 35), ({"custom": 0.9, "custom_float": 0.9}, 1, 0.01, 130)],
)
def test_required_samples_follow_the_scale_of_the_metric(
    metrics, max_sample_loss, max_drop, required_samples
):
    metrics = metrics | summarize_drop(np.zeros(5), 5, None, max_sample_loss).metrics | {"eval_samples": 5}
    check = assess_run(make_trial(top1=None, metrics=metrics, params={"max_drop": max_drop})).check
    assert (check.required_samples, check.worst_case) == (
        required_samples,
        pytest.approx(check.high, rel=1e-3),
    )


@pytest.mark.parametrize(("low", "expected"), [(1.5, ("over", "box_f1_drop")), (0.5, ("within", "drop"))])
def test_box_f1_drop_decides_only_if_its_interval_is_beyond_the_budget(low, expected):
    metrics = {"map": 40.0, "drop": 0.0, "drop_low": -0.5, "drop_high": 0.5}
    metrics |= {"box_f1_drop": 4.0, "box_f1_drop_low": low, "box_f1_drop_high": 8.0}
    assessment = assess_run(make_trial(top1=None, metrics=metrics))
    assert (assessment.status, assessment.check.metric) == expected
    assert (assessment.check.setting, assessment.check.limit) == ("max_drop", 1)


def test_custom_fraction_that_cannot_exceed_max_drop_raises_with_both_fixes():
    metrics = {"custom": 0.31, "custom_float": 1.0, "drop": 0.69, "drop_low": 0.6, "drop_high": 0.8}
    with pytest.raises(ConfigError, match=r"max_drop=1\..*compute\(\) by 100.*max_drop=0\.01"):
        record_budget_statuses([make_trial(top1=None, metrics=metrics)])
    run = make_trial(top1=None, metrics=metrics, params={"max_drop": 0.01})
    record_budget_statuses([run])
    assert run.budget_status == "over"
