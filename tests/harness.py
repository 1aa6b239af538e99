"""Helpers that run real sweeps, inject faults into them and inspect their output."""

import json
import os
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil

# Tiny random models cannot be expected to meet an accuracy budget.
LENIENT_OVERRIDES = ["min_agreement=0", "repair=never"]
FAST_OVERRIDES = ["backend=simulate", *LENIENT_OVERRIDES]
# For each injectable fault, a substring of the failed run's error.
FAULT_MESSAGES = {
    "segfault": "segmentation fault",
    "abort": "aborted",
    "out_of_memory": "lack of memory",
    "illegal_address": "CUDA illegal address",
    "hang": "timed out",
    "exception": "RuntimeError: a bug in a library",
}


class FaultInjector:
    """Updates `env` so that every process started with it loads fault_injection/sitecustomize.py."""

    def __init__(self, directory, env):
        self._state_directory, self._env = directory / "fault_injection", env
        self._state_directory.mkdir()
        self.clear_events()
        env["FAULT_INJECTION_DIRECTORY"] = str(self._state_directory)
        hook_directory = Path(__file__).with_name("fault_injection")
        env["PYTHONPATH"] = os.pathsep.join([str(hook_directory), env["PYTHONPATH"]])
        self.set_faults({})

    def set_faults(self, faults):
        """`faults` maps a step's label, or "parent", to a key of FAULT_MESSAGES or to "pause"."""
        self._env["INJECTED_FAULTS"] = json.dumps(faults)

    def resume_paused(self):
        (self._state_directory / "resume").touch()

    def read_events(self, kind):
        """Return step labels for "started" and "injected", and store entry names for "began" and "stored"."""
        lines = (self._state_directory / "events").read_text().split("\n")[:-1]
        return [subject for event, subject in map(json.loads, lines) if event == kind]

    def clear_events(self):
        (self._state_directory / "events").write_text("")

    def list_processes(self):
        """Return the live processes that were started with `env`, including reparented ones."""
        processes = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("FAULT_INJECTION_DIRECTORY") == str(self._state_directory):
                    processes.append(process)
        return processes

    def list_surviving_processes(self):
        """Return the processes that are still alive after a grace period of 10 seconds."""
        with suppress(TimeoutError):
            wait_until(lambda: not self.list_processes(), timeout=10)
        return self.list_processes()


def wait_until(condition, timeout=300, process=None):
    """Poll `condition` for `timeout` seconds. Fail at once if `process` exits before it is true."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert process is None or process.poll() is None, f"process exited with status {process.returncode}"
        if time.monotonic() > deadline:
            raise TimeoutError(f"condition is still false after {timeout} s")
        time.sleep(0.05)


@contextmanager
def kill_on_exit(process):
    with process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def create_runner(output_dir, *overrides):
    """Plan a sweep in this process. It runs real steps, but logs nothing to MLflow."""
    from orchestrator.config.compose import compose_sweep
    from orchestrator.execution.local import LocalExecutor
    from orchestrator.results.layout import OutputLayout
    from orchestrator.sweep.runner import SweepRunner

    with closing(LocalExecutor(2)) as executor:
        yield SweepRunner(compose_sweep(overrides), OutputLayout(output_dir), executor)


def run_to_completion(runner, callback=None):
    """Run the sweep, and return its runs by name."""
    from orchestrator.results.schema import SweepResults, TrackingInfo
    from orchestrator.sweep.callbacks import SweepCallback

    results = SweepResults.create(runner.sweep_directory, "", TrackingInfo("", ""))
    runner.run(results, callback or SweepCallback())
    return {run.name: run for run in results.runs}


def search_mlflow_runs(uri_or_output_dir, sweep_id=None):
    from mlflow import MlflowClient

    is_uri = isinstance(uri_or_output_dir, str)
    client = MlflowClient(uri_or_output_dir if is_uri else f"sqlite:///{uri_or_output_dir}/mlflow.db")
    experiment_ids = [experiment.experiment_id for experiment in client.search_experiments()]
    filter_string = f"tags.sweep = '{sweep_id}'" if sweep_id else ""
    return client.search_runs(experiment_ids, filter_string, max_results=10_000)


def assert_fully_logged(uri_or_output_dir, results):
    """Assert that the sweep and each of its runs has exactly one MLflow run, and that none is RUNNING."""
    runs = search_mlflow_runs(uri_or_output_dir, results["id"])
    expected_ids = [results["id"], *(run["id"] for run in results["baselines"] + results["trials"])]
    assert sorted(run.data.tags["id"] for run in runs) == sorted(expected_ids)
    assert "RUNNING" not in {run.info.status for run in runs}


def load_all_results(output_dir):
    return [json.loads(path.read_text()) for path in sorted(output_dir.glob("sweeps/*/results.json"))]


def find_partial_files(output_dir):
    return [*output_dir.glob("store/work/*"), *output_dir.rglob("*.partial")]
