"""A sweep in which one trial fails for each injectable fault, and its rerun."""

from types import SimpleNamespace

import pytest

from tests.harness import (
    FAULT_MESSAGES,
    LENIENT_OVERRIDES,
    FaultInjector,
    assert_fully_logged,
    find_partial_files,
    search_mlflow_runs,
)
from tests.models import save_model_and_data

# The calibration size selects the trial into which a fault is injected.
SIZES_BY_FAULT = dict(zip(FAULT_MESSAGES, range(20, 26), strict=True))
HEALTHY_SIZES = [16, 32]


@pytest.fixture(scope="module")
def sweep(shared_cli):
    injector = FaultInjector(shared_cli.directory, shared_cli.env)
    sizes = ",".join(map(str, sorted([*HEALTHY_SIZES, *SIZES_BY_FAULT.values()])))
    overrides = [*save_model_and_data(shared_cli.directory), *LENIENT_OVERRIDES]
    arguments = ["-m", *overrides, "backend=onnxruntime", f"calib.size={sizes}"]
    injector.set_faults({f"trial net minmax size={size}": fault for fault, size in SIZES_BY_FAULT.items()})
    result = shared_cli.run_command(*arguments, "timeout=25", expected_status=1)
    snapshot = SimpleNamespace(
        output=result.output,
        directory=result.sweep_directory,
        results=result.results,
        trials={trial["name"]: trial for trial in result.trials},
        processes=injector.list_processes(),
        partial_files=find_partial_files(shared_cli.output_dir),
        output_dir=shared_cli.output_dir,
    )
    injector.set_faults({})
    injector.clear_events()
    snapshot.rerun = shared_cli.run_command(*arguments)
    snapshot.rerun_step_labels = injector.read_events("started")
    return snapshot


def get_trial(sweep, size):
    return sweep.trials[f"net minmax size={size}"]


@pytest.mark.parametrize("fault", FAULT_MESSAGES)
def test_trial_reports_cause_and_log_when_its_step_fails(sweep, fault):
    trial = get_trial(sweep, SIZES_BY_FAULT[fault])
    assert (trial["status"], trial["failed_stage"]) == ("failed", "quantize")
    assert FAULT_MESSAGES[fault] in trial["error"]
    assert trial["error"] in sweep.output
    assert "engine" not in trial["artifacts"]
    log = (sweep.directory / trial["artifacts"]["log"]).read_text()
    assert "== quantize" in log
    if fault != "out_of_memory":  # SIGKILL leaves no stack trace
        assert f"in simulate_{fault}" in log


def test_healthy_trials_complete_when_others_fail(sweep):
    for size in HEALTHY_SIZES:
        assert get_trial(sweep, size)["metrics"]["latency_p50_ms"] > 0
        assert (sweep.directory / get_trial(sweep, size)["artifacts"]["engine"]).stat().st_size


def test_failed_steps_leave_no_processes_or_partial_files(sweep):
    assert not sweep.processes
    assert not sweep.partial_files


def test_failed_trial_is_logged_as_failed_mlflow_run_with_its_error(sweep):
    assert_fully_logged(sweep.output_dir, sweep.results)
    runs = {run.data.tags["id"]: run for run in search_mlflow_runs(sweep.output_dir, sweep.results["id"])}
    for trial in sweep.trials.values():
        assert runs[trial["id"]].info.status == ("FAILED" if trial["error"] else "FINISHED")
        assert runs[trial["id"]].data.tags.get("error") == trial["error"]


def test_rerun_starts_only_the_failed_trials(sweep):
    failed_labels = [f"trial net minmax size={size}" for size in SIZES_BY_FAULT.values()]
    assert sorted(sweep.rerun_step_labels) == ["probe", *failed_labels]
    assert [trial["params"]["calib.size"] for trial in sweep.rerun.trials if trial["reused"]] == HEALTHY_SIZES
