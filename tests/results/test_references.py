"""What the gates' references do over many sweeps, through `finalize_results`."""

import itertools
import json

import numpy as np
import pytest

from orchestrator.errors import OrchestratorError
from orchestrator.results import gates, references
from orchestrator.results.schema import SweepResults
from orchestrator.results.selection import abort_results, list_budget_violations
from tests.results.factories import conclude_sweep, make_baseline, make_results, make_trial

LENIENT = {"max_drop": 50.0}


@pytest.fixture
def run_sweep(tmp_path):
    numbers = itertools.count(1)

    def conclude_runs(*runs, gated=True):
        directories = sorted(tmp_path.glob("sweeps/*"))
        results = make_results(*runs, sweep_id=f"night-{next(numbers):02}")
        return conclude_sweep(
            results,
            tmp_path / "sweeps" / results.id,
            gated=gated,
            previous_directory=directories[-1] if directories else None,
        )

    return conclude_runs


def list_regressions(results):
    return [(change.run, change.metric, change.before) for change in results.regressions]


def test_gradual_loss_of_accuracy_fails_once_it_exceeds_the_tolerance(run_sweep):
    sweeps = [run_sweep(make_trial(top1=80 - 0.4 * night, params=LENIENT)) for night in range(30)]
    assert [results.exit_status for results in sweeps] == [0, 0] + [3] * 28
    assert list_regressions(sweeps[-1]) == [("001", "top1", 80)]


def test_gradual_slowdown_fails_once_it_exceeds_the_tolerance(run_sweep):
    sweeps = [run_sweep(make_trial(latency_ms=1.09**night)) for night in range(30)]
    assert [results.exit_status for results in sweeps] == [0, 0] + [3] * 28


def test_noise_does_not_raise_the_references(run_sweep):
    uniform = np.random.default_rng(0).uniform
    run_sweep(make_trial(top1=79.6))
    for _ in range(30):
        assert (
            run_sweep(make_trial(top1=79.6 + uniform(-0.45, 0.8), latency_ms=uniform(0.92, 1.09))).exit_status
            == 0
        )


def test_clear_gain_in_accuracy_becomes_the_reference(run_sweep):
    *_, results = (run_sweep(make_trial(top1=top1, params=LENIENT)) for top1 in (70, 80, 75))
    assert list_regressions(results) == [("001", "top1", 80)]


@pytest.mark.parametrize(
    ("latencies", "expected"),
    [
        pytest.param([0.5, 1, 0.52, 0.51], [], id="not successive"),
        pytest.param([0.5, 0.5, 0.5], [], id="one measurement reused"),
        pytest.param([0.5, 0.6, 0.55], [("001", "latency_p50_ms", 0.6)], id="three successive"),
    ],
)
def test_faster_latency_becomes_the_reference_after_three_measurements(run_sweep, latencies, expected):
    *_, results = (run_sweep(make_trial(latency_ms=latency)) for latency in (1, *latencies, 1))
    assert list_regressions(results) == expected


def test_recommended_float_engine_is_gated_and_withheld_until_accepted(run_sweep, tmp_path):
    def make_runs(top1):
        return make_baseline(top1=top1, latency_ms=0.5, params=LENIENT), make_trial(
            top1=20, params={"max_drop": 70}
        )

    assert run_sweep(*make_runs(80)).recommended_ids == {"f01"}
    results = run_sweep(*make_runs(76.3))
    assert (results.exit_status, list_regressions(results)) == (3, [("f01", "top1", 80), ("001", "top1", 80)])
    assert (results.recommended_ids, results.baselines[0].verdict) == (set(), "regressed")
    gates.accept_sweep(results.directory)
    results = run_sweep(*make_runs(76.3))
    assert (results.exit_status, results.recommended_ids) == (0, {"f01"})


def test_regressed_trial_is_marked_and_is_not_recommended(run_sweep):
    run_sweep(make_trial("001"), make_trial("002", algo="mse", latency_ms=1.5))
    runs = make_trial("001", 79.2), make_trial("002", algo="mse", latency_ms=1.5)
    results = SweepResults.load(run_sweep(*runs).directory)
    assert [(trial.verdict, trial.is_deployable) for trial in results.trials] == [
        ("regressed", False),
        ("ok", True),
    ]
    (recommendation,) = results.recommendations
    assert (recommendation.run, recommendation.withheld) == (None, "001")
    assert "top1 went from 80% to 79.2%" in recommendation.reason


@pytest.mark.parametrize(
    ("fields", "metric"), [({"top1": 79.2}, "top1"), ({"latency_ms": 1.5}, "latency_p50_ms")]
)
def test_new_trial_is_compared_with_the_accepted_recommendation(run_sweep, fields, metric):
    run_sweep(make_trial("001"))
    for _ in range(2):
        results = run_sweep(make_trial("002", algo="mse", **fields))
        (change,) = results.regressions
        assert (change.metric, change.subject, change.predecessor) == (
            metric,
            "recommendation",
            "net minmax 001",
        )
    gates.accept_sweep(results.directory)
    assert run_sweep(make_trial("002", algo="mse", **fields)).exit_status == 0


def test_timing_noise_may_alternate_the_recommendation_between_accepted_trials(run_sweep):
    for latency_ms, expected_id in [(1.04, "001"), (0.96, "002"), (1.04, "001")]:
        results = run_sweep(make_trial("001"), make_trial("002", 79.2, latency_ms, algo="mse"))
        assert (results.recommended_ids, results.exit_status) == ({expected_id}, 0)


@pytest.mark.parametrize(("gated", "expected_status"), [(True, 3), (False, 0)])
def test_gated_sweep_fails_when_a_model_is_not_scored(run_sweep, gated, expected_status):
    trial = make_trial(within_budget=None)
    trial.metrics = {}
    results = run_sweep(trial, make_trial("002", model="other"), gated=gated)
    assert results.exit_status == expected_status
    assert list(list_budget_violations(results)) == ["net"] * gated


def make_task_trial(name, value, **params):
    metrics = {name: value, "drop": 0.0, "drop_low": -0.1, "drop_high": 0.1}
    return make_trial(top1=None, metrics=metrics, params=params)


@pytest.mark.parametrize(("cer", "expected"), [(3.0, []), (5.0, [("001", "cer", 4.0)])])
def test_lower_is_better_metric_regresses_when_it_rises(run_sweep, cer, expected):
    run_sweep(make_task_trial("cer", 4.0))
    assert list_regressions(run_sweep(make_task_trial("cer", cer))) == expected


def test_renamed_metric_starts_a_new_reference(run_sweep):
    def make_detector(percent):
        metrics = {
            "box_agreement": percent,
            "box_agreement_low": percent - 1,
            "box_agreement_high": percent + 1,
        }
        return make_trial(top1=None, metrics=metrics)

    run_sweep(make_trial(top1=None, metrics={"agreement": 99.9}))
    assert run_sweep(make_detector(97.0)).regressions == []
    assert list_regressions(run_sweep(make_detector(96.0))) == [("001", "box_agreement", 97.0)]


def test_custom_metric_is_not_compared_with_another_class(run_sweep):
    sweeps = [
        run_sweep(make_task_trial("custom", value, **{"model.metric._target_": target}))
        for target, value in [("my.Accuracy", 90.0), ("my.Bleu", 30.0), ("my.Bleu", 20.0)]
    ]
    assert [list_regressions(results) for results in sweeps] == [[], [], [("001", "custom", 30.0)]]


def make_group(float_top1, top1, **params):
    """Return an FP32 baseline and a trial of a model whose float top-1 is `float_top1`."""

    def get_fields(value):
        drop = float_top1 - value
        metrics = {"top1_float": float_top1, "drop": drop, "drop_low": drop - 0.1, "drop_high": drop + 0.1}
        return {"top1": value, "metrics": metrics, "params": params, "identity": str(params)}

    return make_baseline(precision="fp32", **get_fields(float_top1)), make_trial(**get_fields(top1))


def test_trial_of_a_regressed_baseline_is_marked_and_withheld(run_sweep, tmp_path):
    assert run_sweep(*make_group(80, 60)).recommended_ids == {"f01"}
    index = references.ReferenceIndex(gates.load_gate_baselines(tmp_path))
    assert index.find_recommendation_reference(make_trial().group).accuracy["top1"].value == 80
    results = run_sweep(*make_group(74, 73.8))
    assert (results.exit_status, results.recommended_ids, results.trials[0].verdict) == (
        3,
        set(),
        "regressed",
    )


@pytest.mark.parametrize("params", [{"batch_size": 4}, {"backend": "onnxruntime"}])
def test_new_group_is_compared_with_the_float_reference_until_accepted(run_sweep, params):
    run_sweep(*make_group(80, 79.8))
    for _ in range(2):
        results = run_sweep(*make_group(74, 73.8, **params))
        assert (results.exit_status, results.trials[0].verdict) == (3, "regressed")
        assert "its float baseline's top1 went from 80% to 74%" in results.recommendations[0].reason
    gates.accept_sweep(results.directory)
    assert run_sweep(*make_group(74, 73.8, batch_size=8)).exit_status == 0


def test_new_groups_do_not_lower_the_float_reference(run_sweep):
    sweeps = [run_sweep(*make_group(80 - 0.4 * i, 80 - 0.4 * i, batch_size=i + 1)) for i in range(3)]
    assert [results.exit_status for results in sweeps] == [0, 0, 3]


def test_float_reference_is_restored_for_a_gates_file_with_only_trials(run_sweep, tmp_path):
    run_sweep(*make_group(80, 79.8))
    path = tmp_path / gates.GATES_FILENAME
    path.write_text(json.dumps({"0" * 32: json.loads(path.read_text())["{}"]}))
    assert run_sweep(*make_group(74, 73.8, batch_size=4)).exit_status == 3


@pytest.mark.parametrize(
    ("metric", "key", "before", "after", "is_redefined"),
    [
        ("custom", "model.metric.k", 2, 1, True),
        ("custom", "model.metric.k", None, 1, False),
        ("custom", "model.metric.api_key", "verbatim", "***", False),
        ("custom", "model.metric.judge", "${oc.env:OLD}", "${oc.env:NEW}", False),
        ("custom", "model.metric.url", "https://user:old@host/a", "https://***@host/a", False),
        ("agreement", "model.task", "classification", "outputs", True),
        ("agreement", "model.task", "auto", "classification", False),
        ("agreement", "model.outputs", ["a"], ["b"], True),
        ("agreement", "model.min_sqnr_db", None, 20.0, False),
        ("miou", "model.ignore_index", 255, 0, True),
        ("top1", "model.task", "auto", "classification", False),
    ],
)
def test_only_a_changed_definition_starts_a_new_reference_and_adds_a_note(
    run_sweep, metric, key, before, after, is_redefined
):
    run_sweep(make_task_trial(metric, 99.0, **({} if before is None else {key: before})))
    results = run_sweep(make_task_trial(metric, 90.0, **{key: after}))
    assert list_regressions(results) == ([] if is_redefined else [("001", metric, 99.0)])
    assert [key in note for note in results.trials[0].notes] == [True] * is_redefined
    results = run_sweep(make_task_trial(metric, 80.0, **{key: after}))
    assert list_regressions(results) == [("001", metric, 90.0 if is_redefined else 99.0)]
    assert results.trials[0].notes == []


def test_sweep_that_lacks_the_reference_metric_adds_a_note(run_sweep):
    run_sweep(make_trial())
    (note,) = run_sweep(make_trial(top1=None)).trials[0].notes
    assert "did not compare top1" in note


@pytest.mark.parametrize(
    ("quiet_count", "latency_ms", "expected_status"), [(0, 1.5, 0), (0, 3, 3), (4, 1.05, 0), (4, 1.2, 3)]
)
def test_noise_allowance_is_capped_and_decays(run_sweep, quiet_count, latency_ms, expected_status):
    run_sweep(make_trial(metrics={"latency_p90_ms": 3.0}))
    for _ in range(quiet_count):
        run_sweep(make_trial())
    assert run_sweep(make_trial(latency_ms=latency_ms)).exit_status == expected_status


def test_sweep_without_labels_keeps_the_labelled_reference(run_sweep):
    *_, results = (run_sweep(make_trial(top1=top1)) for top1 in (80, None, 79.2))
    assert list_regressions(results) == [("001", "top1", 80)]


def test_foreign_gates_file_is_refused_and_a_symlink_is_kept(run_sweep, tmp_path):
    path, content = tmp_path / "gates.json", json.dumps({"gates": [{"name": "north", "height": 3}]})
    path.write_text(content)
    results = make_results(make_trial())
    with pytest.raises(OrchestratorError, match="was not written by the orchestrator"):
        conclude_sweep(results, tmp_path / "sweeps" / "refused", gated=True)
    assert results.recommendations == []  # they never passed the gates
    assert path.read_text() == content
    path.unlink()
    path.symlink_to("shared.json")
    run_sweep(make_trial())
    assert path.is_symlink()
    assert gates.load_gate_baselines(tmp_path)


def test_ungated_sweep_is_compared_with_the_last_sweep_that_has_each_trial(run_sweep):
    run_sweep(make_trial("001", 79.0), gated=False)
    run_sweep(make_trial("001", 79.5), gated=False)
    run_sweep(make_trial("002", model="other"), gated=False)
    abort_results(failed := run_sweep(gated=False), "failed", 2, "an invalid setting")
    failed.save()
    changes = run_sweep(make_trial("001"), make_trial("002", model="other"), gated=False).changes
    assert [(change.run, change.before, change.since) for change in changes if not change.is_latency] == [
        ("001", 79.5, "night-02"),
        ("002", 80, "night-03"),
    ]


@pytest.mark.parametrize("key", ["calib.seed", "calib.percentile"])
def test_param_lookups_are_linear_in_trials(tmp_path, key):
    class CountingParams(dict):
        lookup_count = 0

        def get(self, *arguments):
            CountingParams.lookup_count += 1
            return super().get(*arguments)

    def count_lookups(trial_count):
        trials = [make_trial(str(index), params={key: index}) for index in range(trial_count)]
        for trial in trials:
            trial.params = CountingParams(trial.params)
            if key not in references.IDENTITY_PARAMS:
                trial.identity, trial.swept = "same", [key]
        CountingParams.lookup_count = 0
        (directory := tmp_path / str(trial_count)).mkdir()
        for _ in range(2):
            gates.apply_gates(directory, make_results(*trials), gates.GatesConfig())
        return CountingParams.lookup_count

    assert count_lookups(200) <= 11 * count_lookups(20)
