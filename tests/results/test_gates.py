import itertools
import json

import pytest

from orchestrator.config.schema import GatesConfig
from orchestrator.errors import OrchestratorError
from orchestrator.results import gates
from tests.results.factories import make_failed_trial, make_results, make_trial


@pytest.fixture
def run_gated_sweep(tmp_path):
    """Apply the gates to the trials. Returns the regressions as (trial id, metric, earlier sweep id)."""
    numbers = itertools.count(1)

    def apply_gates(*trials):
        changes = gates.apply_gates(
            tmp_path, make_results(*trials, sweep_id=f"night-{next(numbers)}"), GatesConfig()
        )
        return [(change.run, change.metric, change.since) for change in changes if change.regression]

    return apply_gates


@pytest.mark.parametrize(("top1", "regression_count"), [(80.9, 0), (79.6, 0), (79.59, 1)])
def test_accuracy_regresses_only_beyond_the_tolerance(run_gated_sweep, top1, regression_count):
    assert run_gated_sweep(make_trial(top1=80.1)) == []
    assert len(run_gated_sweep(make_trial(top1=top1))) == regression_count


def test_regression_persists_until_accepted(run_gated_sweep, tmp_path):
    run_gated_sweep(make_trial())
    for _ in range(3):
        assert run_gated_sweep(make_trial(top1=79.2)) == [("001", "top1", "night-1")]
    gates.accept_results(tmp_path, make_results(make_trial(top1=79.2)))
    assert run_gated_sweep(make_trial(top1=79.2)) == []


def test_accepting_one_model_keeps_the_baselines_of_other_models(run_gated_sweep, tmp_path):
    run_gated_sweep(make_trial("001"), make_trial("002", model="other"))
    degraded = make_trial("001", 79.2), make_trial("002", 79.2, model="other")
    gates.accept_results(tmp_path, make_results(*degraded), ["net"])
    assert run_gated_sweep(*degraded) == [("002", "top1", "night-1")]


def test_each_model_is_compared_with_its_accepted_reference(run_gated_sweep):
    run_gated_sweep(make_trial("001"), make_trial("002"), make_trial("003", model="other"))
    run_gated_sweep(make_trial("001", 79.8), make_failed_trial("002"), make_trial("003", 79.8, model="other"))
    regressions = run_gated_sweep(make_trial("001", 79.1), make_trial("003", 79.1, model="other"))
    assert regressions == [("001", "top1", "night-1"), ("003", "top1", "night-1")]


def test_gates_stay_active_when_one_trial_always_fails(run_gated_sweep):
    run_gated_sweep(make_trial("001"), make_failed_trial("002"))
    assert [
        metric for _, metric, _ in run_gated_sweep(make_trial("001", 79.2, 2), make_failed_trial("002"))
    ] == [
        "top1",
        "latency_p50_ms",
    ]


def test_agreement_is_gated_without_labels(run_gated_sweep):
    run_gated_sweep(make_trial(top1=None))
    assert run_gated_sweep(make_trial(top1=None, metrics={"agreement": 97})) == [
        ("001", "agreement", "night-1")
    ]


def test_trial_is_not_gated_when_its_baseline_was_over_budget(run_gated_sweep):
    run_gated_sweep(make_trial("001"), make_trial("002", 40))
    assert run_gated_sweep(make_trial("001"), make_trial("002", 3, 9)) == []


def test_latency_is_compared_on_the_same_device_and_accuracy_on_any(run_gated_sweep):
    run_gated_sweep(make_trial())
    assert run_gated_sweep(make_trial(latency_ms=5, device="GPU B")) == []
    assert run_gated_sweep(make_trial(latency_ms=5)) == [("001", "latency_p50_ms", "night-1")]
    assert run_gated_sweep(make_trial(top1=79.2, latency_ms=9, device="GPU C")) == [
        ("001", "top1", "night-1")
    ]


@pytest.mark.parametrize(
    ("before", "after", "latency_ms", "regression_count"),
    [
        ({}, {}, 1.09, 0),
        ({}, {}, 1.11, 1),
        ({"latency_p90_ms": 1.2}, {}, 1.29, 0),
        ({"latency_p90_ms": 1.2}, {}, 1.31, 1),
        ({}, {"latency_drift_percent": 20}, 1.29, 0),
    ],
)
def test_latency_regresses_only_beyond_the_noise_of_both_sweeps(
    run_gated_sweep, before, after, latency_ms, regression_count
):
    run_gated_sweep(make_trial(metrics=before))
    assert len(run_gated_sweep(make_trial(latency_ms=latency_ms, metrics=after))) == regression_count


def test_slower_latency_is_not_recorded_when_only_noise_excuses_it(run_gated_sweep):
    run_gated_sweep(make_trial())
    assert run_gated_sweep(make_trial(latency_ms=1.5, metrics={"latency_p90_ms": 3})) == []
    assert run_gated_sweep(make_trial(latency_ms=1.5)) == [("001", "latency_p50_ms", "night-1")]


def test_compare_results_reports_no_regression_without_gates():
    changes = gates.compare_results(
        make_results(make_trial(top1=10, latency_ms=2)),
        gates.update_gate_baselines({}, make_results(make_trial())),
        None,
    )
    assert [(change.delta, change.regression) for change in changes] == [(-70, False), (100, False)]


def test_invalid_gates_file_raises_and_is_not_overwritten(run_gated_sweep, tmp_path):
    (tmp_path / gates.GATES_FILENAME).write_text("{")
    with pytest.raises(OrchestratorError, match=r"gates\.json is damaged"):
        run_gated_sweep(make_trial())
    assert (tmp_path / gates.GATES_FILENAME).read_text() == "{"


def test_new_sweep_axis_neither_hides_nor_records_a_regression(run_gated_sweep):
    def make_percentile_trial(percentile, top1, run_id="001", swept=("calib.percentile",)):
        return make_trial(
            run_id, top1, params={"calib.percentile": percentile}, identity="same", swept=list(swept)
        )

    run_gated_sweep(make_percentile_trial(99.99, 80.0, swept=()))
    assert run_gated_sweep(make_percentile_trial(99.99, 60.0), make_percentile_trial(99.9, 60.0, "002")) == [
        ("001", "top1", "night-1")
    ]
    assert run_gated_sweep(make_percentile_trial(99.99, 80.0), make_percentile_trial(99.9, 80.0, "002")) == []
    assert run_gated_sweep(make_percentile_trial(99.9, 79.2, swept=())) == [("001", "top1", "night-3")]


def test_unrepaired_trial_is_compared_with_the_repaired_trial_that_it_replaces(run_gated_sweep, tmp_path):
    run_gated_sweep(make_trial("001", 40), make_trial("002", 79.9, algo="repaired", repaired=True))
    degraded_trial = make_trial("001", 70, within_budget=True)
    for _ in range(2):
        assert run_gated_sweep(degraded_trial) == [("001", "top1", "night-1")]
    gates.accept_results(tmp_path, make_results(degraded_trial))
    assert run_gated_sweep(degraded_trial) == []


def test_describe_change_names_the_replaced_repaired_trial(run_gated_sweep, tmp_path):
    run_gated_sweep(make_trial("001", 40), make_trial("002", 79.9, algo="repaired", repaired=True))
    degraded = make_results(make_trial("001", 79.1))
    accuracy, _ = gates.apply_gates(tmp_path, degraded, GatesConfig())
    assert "from 79.9% (that of net repaired 002) to 79.1%" in gates.describe_change(accuracy, degraded)


def test_baseline_is_kept_when_an_explicit_size_becomes_the_default_and_data_grows(run_gated_sweep):
    run_gated_sweep(make_trial(identity="128 samples"))
    assert run_gated_sweep(make_trial(top1=79.2, identity="all samples")) == [("001", "top1", "night-1")]
    larger_trial = make_trial(top1=79.2, identity="all samples", params={"calib.size": 130})
    assert run_gated_sweep(larger_trial) == [("001", "top1", "night-1")]
    assert run_gated_sweep(make_trial(top1=79.2, identity="64 samples", params={"calib.size": 64})) == []


def test_baseline_without_params_matches_no_other_trial(run_gated_sweep, tmp_path):
    (tmp_path / gates.GATES_FILENAME).write_text(json.dumps({"0" * 32: [{"name": "other minmax"}]}))
    assert run_gated_sweep(make_trial()) == []
    assert run_gated_sweep(make_trial(top1=79.2)) == [("001", "top1", "night-1")]


def test_replacement_trial_becomes_the_baseline_when_it_does_not_regress(run_gated_sweep):
    run_gated_sweep(make_trial("001", 40), make_trial("002", 79.9, algo="repaired", repaired=True))
    assert run_gated_sweep(make_trial("001", 79.6)) == []
    assert run_gated_sweep(make_trial("001", 79.2)) == []
