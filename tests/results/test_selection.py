import shlex

import msgspec
import pytest

from orchestrator.config.compose import compose_sweep
from orchestrator.results.findings import RankedLayer
from orchestrator.results.schema import MetricChange, SweepResults
from orchestrator.results.selection import abort_results, compute_exit_status, list_budget_violations
from tests.results.factories import (
    attach_artifact,
    conclude_sweep,
    finalize_sweep,
    make_baseline,
    make_counted_trial,
    make_failed_trial,
    make_results,
    make_trial,
)


@pytest.fixture
def recommend_run(tmp_path):
    def get_recommendation(*runs):
        (recommendation,) = finalize_sweep(make_results(*runs), tmp_path).recommendations
        return recommendation

    return get_recommendation


def test_fastest_trial_within_budget_is_recommended(recommend_run):
    runs = make_trial("001", 70, 0.5), make_trial("002", 79.5, 1.0), make_trial("003", 80, 1.2)
    assert recommend_run(make_baseline(), *runs).run == "002"


@pytest.mark.parametrize(("latency_ms", "expected_id"), [(1.029, "002"), (1.031, "001")])
def test_sqnr_breaks_a_tie_between_latencies_within_three_percent(recommend_run, latency_ms, expected_id):
    assert (
        recommend_run(
            make_baseline(),
            make_trial("001"),
            make_trial("002", latency_ms=latency_ms, metrics={"sqnr_db": 31}),
        ).run
        == expected_id
    )


def test_highest_sqnr_is_recommended_without_latency(recommend_run):
    runs = make_trial("001", latency_ms=None), make_trial("002", latency_ms=None, metrics={"sqnr_db": 31})
    assert recommend_run(make_baseline(latency_ms=None), *runs).run == "002"


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (make_trial(latency_ms=1.98), "INT8 gains nothing"),
        (make_trial(top1=70), "no INT8 engine is within budget"),
        (make_trial(metrics={"layers_int8": 0}), "really runs in INT8"),
    ],
)
def test_baseline_is_recommended_with_a_reason_when_no_trial_is_better(recommend_run, run, reason):
    recommendation = recommend_run(make_baseline(), run)
    assert recommendation.run == "f01"
    assert reason in recommendation.reason


def test_baseline_over_budget_is_never_recommended(recommend_run):
    assert recommend_run(make_baseline(top1=10, latency_ms=0.1), make_trial()).run == "001"
    assert recommend_run(make_baseline(top1=10), make_trial(top1=70)).run is None


def test_nothing_is_recommended_when_every_trial_failed(recommend_run):
    recommendation = recommend_run(make_baseline(), make_failed_trial())
    assert (recommendation.run, recommendation.reason) == (None, "every trial failed")


def test_each_model_and_batch_size_has_its_own_recommendation(tmp_path):
    runs = (
        make_trial("001"),
        make_trial("002", latency_ms=9, params={"batch_size": 32}),
        make_trial("003", latency_ms=5, model="other"),
    )
    assert [
        recommendation.run for recommendation in finalize_sweep(make_results(*runs), tmp_path).recommendations
    ] == ["001", "002", "003"]


def test_recommendation_warns_when_the_evaluation_set_is_too_small(tmp_path):
    runs = make_trial("001", 79.2), make_trial("002", 79.1, 1.5), make_trial("003", 60, 1.5)
    (recommendation,) = conclude_sweep(make_results(make_baseline(), *runs), tmp_path).recommendations
    interval_note, tie_note = recommendation.notes
    assert "between 0.4 and 1.2 points" in interval_note
    assert tie_note.endswith("that of net minmax 002.")


@pytest.mark.parametrize(
    ("runs", "regression", "expected_status"),
    [
        ([make_trial("001"), make_trial("002", 70)], False, 0),
        ([make_trial("001"), make_trial("002", 70, model="other")], False, 3),
        ([make_trial("001")], True, 3),
        ([make_trial("001", 70), make_failed_trial("002")], True, 1),
    ],
)
def test_exit_status_reflects_failures_budgets_and_regressions(runs, regression, expected_status):
    results = make_results(make_baseline(), *runs)
    results.changes = [MetricChange("001", "top1", 81, 80, "night-0", regression)]
    assert compute_exit_status(results) == expected_status


@pytest.mark.parametrize(("top1", "may_be_chance"), [(78.8, True), (78.5, False)])
def test_near_miss_is_noted_when_the_interval_includes_max_drop(recommend_run, top1, may_be_chance):
    next_step = recommend_run(make_baseline(), make_trial("001", 60), make_trial("002", top1)).next_step
    assert next_step.startswith("The closest trial is net minmax 002.")
    assert ("may be chance" in next_step) == may_be_chance


def test_sqnr_rounding_error_does_not_break_a_tie(recommend_run):
    assert (
        recommend_run(make_baseline(), make_trial("001"), make_trial("002", metrics={"sqnr_db": 30.0008})).run
        == "001"
    )


def test_task_fidelity_breaks_a_tie_before_sqnr(recommend_run):
    runs = (
        make_trial("001", metrics={"sqnr_db": 25, "fidelity": 80}),
        make_trial("002", metrics={"sqnr_db": 22, "fidelity": 97}),
    )
    assert recommend_run(make_baseline(), *runs).run == "002"


def test_inconclusive_trial_is_not_recommended_and_exits_3_with_a_sample_count(tmp_path):
    baseline = make_counted_trial("f01", 32, 0, 0, algo=None, precision="fp32", latency_ms=2)
    results = conclude_sweep(make_results(baseline, make_counted_trial("001", 32, 2, 3)), tmp_path)
    (trial,), (recommendation,) = results.trials, results.recommendations
    assert (trial.budget_status, trial.within_budget, trial.verdict) == (
        "inconclusive",
        False,
        "inconclusive",
    )
    assert (recommendation.run, results.exit_status) == ("f01", 3)
    sample_text = f"About {trial.budget.required_samples:,} evaluation samples"
    assert sample_text in list_budget_violations(results)["net"]
    assert sample_text in recommendation.next_step
    assert "repair" not in recommendation.next_step
    assert SweepResults.load(tmp_path) == results


def test_inconclusive_trial_does_not_fail_a_model_that_has_one_within_budget(tmp_path):
    runs = (
        make_counted_trial("001", 768, 10, 1),
        make_counted_trial("002", 768, 3, 1, algo="mse", latency_ms=1.5),
    )
    results = conclude_sweep(make_results(*runs), tmp_path)
    assert [trial.budget_status for trial in results.trials] == ["inconclusive", "within"]
    assert (results.recommended_ids, results.exit_status) == ({"002"}, 0)


def test_next_step_names_the_most_sensitive_layers_in_a_valid_override(tmp_path):
    trial = make_trial(top1=10, params={"repair": "never", "model.keep_float": ["head"]})
    noise_percents = {"/blocks[0]/it's, dw": 60, "stem": 25, "last": 15}
    layers = [RankedLayer(name, "Conv", percent, 9.0, 1.0) for name, percent in noise_percents.items()]
    attach_artifact(tmp_path, trial, "ranking", "ranking.json", msgspec.to_builtins(layers))
    next_step = conclude_sweep(make_results(trial), tmp_path).recommendations[0].next_step
    assert "repair=auto" in next_step
    overrides = shlex.split(next_step.partition("85% of the noise: ")[2].removesuffix("."))
    (config,) = compose_sweep(overrides).trials
    assert config.model.keep_float == ["head", "/blocks[[]0]/it's, dw", "stem"]


def test_aborted_sweep_records_its_exit_status_and_allows_for_selection():
    trials = [make_counted_trial(f"{index:03}", 130, 0, 0, algo=f"algo{index}") for index in range(1, 5)]
    for trial in trials:
        trial.set_budget_status("within")
    abort_results(results := make_results(*trials), "failed", 1, "No space left on device")
    assert (results.status, results.exit_status, results.error) == ("failed", 1, "No space left on device")
    assert {trial.budget_status for trial in trials} == {"inconclusive"}
