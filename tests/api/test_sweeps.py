import inspect
import shlex
import subprocess
import sys
from dataclasses import asdict, replace

import psutil
import pytest

import orchestrator
from orchestrator.config.serialization import PROGRAM
from tests.harness import assert_fully_logged

SETTINGS = {"backend": "simulate", "calib.size": 16, "model.eval_size": 16, "max_drop": 100}


class RecordingCallback(orchestrator.SweepCallback):
    def __init__(self):
        self.events = []

    def on_sweep_planned(self, plan):
        self.events.append("planned")

    def on_sweep_start(self, results):
        self.events.append("start")

    def on_run_complete(self, run, completed_count, total_count):
        self.events.append(f"{run.role} {completed_count}/{total_count}")

    def on_sweep_end(self, results):
        self.events.append(results.status)


@pytest.fixture(scope="module")
def output_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("outputs")


@pytest.fixture(autouse=True)
def _isolate_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # for the device locks
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


def test_run_sweep_returns_saved_results_and_prints_nothing(output_dir, capfd):
    overrides = SETTINGS | {"calib.algo": ["minmax", "mse"], "output_dir": output_dir}
    callback = RecordingCallback()
    results = orchestrator.run_sweep(overrides, callbacks=[callback])

    assert capfd.readouterr() == ("", "")
    assert callback.events == ["planned", "start", "baseline 1/3", "trial 2/3", "trial 3/3", "finished"]
    assert (results.exit_status, len(results.baselines), len(results.recommendations)) == (0, 1, 1)
    assert all(trial.metrics["top1"] > 90 for trial in results.trials)
    assert results.get_artifact_path(results.trials[0], "cache").is_file()
    for path in (output_dir, str(output_dir / "latest"), results.directory):
        assert orchestrator.load_results(path) == results
    assert_fully_logged(output_dir, asdict(results))
    arguments = shlex.split(results.command.removeprefix(f"{PROGRAM} -m"))
    assert orchestrator.load_config(arguments) == orchestrator.load_config(overrides)

    plan = orchestrator.plan_sweep(overrides | {"calib.algo": ["mse", "entropy2"]})
    assert [trial.state for trial in plan.trials] == ["stored", "pending"]
    assert plan.process_counts == {"trial": 1}


def test_plan_sweep_accepts_modified_config_and_creates_no_sweep(tmp_path):
    plan = orchestrator.plan_sweep(replace(orchestrator.load_config(SETTINGS), output_dir="relative"))
    assert [(run.role, run.state) for run in plan.runs] == [("baseline", "pending"), ("trial", "pending")]
    assert [path.name for path in (tmp_path / "relative").iterdir()] == ["store"]


@pytest.mark.parametrize(
    ("hook", "error_type", "run_count"),
    [("on_sweep_start", ValueError, 0), ("on_run_complete", KeyboardInterrupt, 1)],
)
def test_exception_in_callback_saves_interrupted_results_and_ends_subprocesses(
    output_dir, hook, error_type, run_count
):
    def raise_error(*_):
        raise error_type

    callback = RecordingCallback()
    setattr(callback, hook, raise_error)
    children = set(psutil.Process().children(recursive=True))
    with pytest.raises(error_type):
        orchestrator.run_sweep(SETTINGS | {"output_dir": output_dir}, callbacks=[callback])
    results = orchestrator.load_results(output_dir)
    assert (results.status, results.exit_status, len(results.runs)) == ("interrupted", None, run_count)
    assert callback.events[-1] == "interrupted"
    assert set(psutil.Process().children(recursive=True)) <= children


@pytest.mark.parametrize("function_name", ["load_config", "plan_sweep", "run_sweep"])
def test_invalid_setting_raises_config_error_and_writes_nothing(tmp_path, function_name):
    with pytest.raises(orchestrator.ConfigError, match=r"calib\.algo=banana"):
        getattr(orchestrator, function_name)(["calib.algo=banana"])
    assert not list(tmp_path.iterdir())


def test_sweep_config_is_validated_again():
    with pytest.raises(orchestrator.ConfigError, match="trials is empty"):
        orchestrator.run_sweep(orchestrator.SweepConfig())
    with pytest.raises(orchestrator.ConfigError, match="Pass them to load_config"):
        orchestrator.run_sweep(orchestrator.load_config(), config_dir=".")


def test_load_results_raises_for_directory_without_sweep(tmp_path):
    with pytest.raises(orchestrator.OrchestratorError, match=r"no results\.json"):
        orchestrator.load_results(tmp_path)


def test_public_names_resolve_and_api_functions_document_every_parameter():
    for name in orchestrator.__all__:
        if (value := getattr(orchestrator, name)).__module__ in (
            "orchestrator.api",
            "orchestrator.model_api",
        ):
            assert all(
                f" {parameter}: " in value.__doc__ for parameter in inspect.signature(value).parameters
            )
    assert orchestrator.quantize_model.__module__ == "orchestrator.model_api"
    assert not hasattr(orchestrator, "compose_sweep")


def test_package_import_and_exceptions_load_no_dependency(cli):
    code = "import sys, orchestrator; orchestrator.ConfigError; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], env=cli.env, text=True).split()
    assert not {"hydra", "msgspec", "numpy", "orchestrator.api"}.intersection(modules)
