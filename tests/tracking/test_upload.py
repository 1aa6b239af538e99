"""Logging to a real SQLite database, with the writer's operations executed in this process."""

import math
import sqlite3
from contextlib import closing, nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
from mlflow import MlflowClient
from mlflow.utils.validation import _validate_param_name

from orchestrator.config.schema import MlflowConfig
from orchestrator.errors import OrchestratorError
from orchestrator.results.layout import OutputLayout, is_sweep_logged
from orchestrator.storage.locks import CPU, LockTimeoutError, lock_device
from orchestrator.tracking import client as client_module
from orchestrator.tracking import database
from orchestrator.tracking.client import TrackingClient
from orchestrator.tracking.run_record import RunRecord, to_valid_key, to_valid_keys
from orchestrator.tracking.target import TrackingTarget
from orchestrator.tracking.upload import SweepUpload
from orchestrator.tracking.writer import describe_exception
from tests.reporting.scenarios import conclude_night, make_runs
from tests.results.factories import attach_artifact, finalize_sweep, make_baseline, make_results, make_trial


class InProcessWriter:
    """Executes operations at once. `refuse(operation, arguments)` decides which of them fail."""

    def __init__(self, target, refuse=lambda operation, arguments: False):
        self.client, self._refuse = TrackingClient(), refuse
        self.client.connect(target)

    def call(self, operation, *arguments):
        if self._refuse(operation, arguments):
            raise OrchestratorError("413 Request Entity Too Large")
        return operation(self.client, *arguments)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return TrackingTarget.from_config(
        MlflowConfig("sqlite:///" + str(tmp_path_factory.mktemp("db") / "x.db")), None
    )


@pytest.fixture(params=["bulk", "client"])
def write_mode(request, monkeypatch):
    """On an untested schema, every write goes through MLflow's client."""
    if request.param == "client":
        monkeypatch.setattr(database, "TESTED_SCHEMA_REVISIONS", ())


def start_upload(target, results, tmp_path, **writer_options):
    results.mlflow.experiment = str(tmp_path)
    (results.directory / ".unlogged").touch()
    return SweepUpload(InProcessWriter(target, **writer_options), results, lambda timeout: nullcontext())


def log_results(target, results, tmp_path, **writer_options):
    upload = start_upload(target, results, tmp_path, **writer_options)
    upload.log_runs(results.runs)
    upload.finish()


def search_runs(target, results, query="", **options):
    runs = MlflowClient(target.uri).search_runs([results.mlflow.experiment_id], query, **options)
    return {run.data.tags["id"]: run for run in runs}


def dump_run(target, mlflow_run_id):
    """Return the run's rows in every table that has a run id, without the values that must differ."""
    rows = {}
    with closing(sqlite3.connect(target.database_path)) as connection:
        connection.row_factory = sqlite3.Row
        tables = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        for (table,) in tables:
            for row in map(dict, connection.execute(f'SELECT * FROM "{table}"')):
                if mlflow_run_id in row.values():
                    row |= {name: type(row[name]) for name in ("start_time", "end_time") if name in row}
                    rows.setdefault(table, set()).add(repr(row).replace(mlflow_run_id, "ID"))
    return rows


def test_bulk_writes_leave_the_same_rows_as_mlflows_client(target, tmp_path, monkeypatch):
    metrics = {"top1": 79.5, "count": 3, "nan": math.nan, "high": math.inf, "low": -math.inf}
    record = RunRecord("né 'x'", {"a.b": "1", "c": "é" * 900}, metrics, {"verdict": "ok", "id": "1"}, 1234)
    bulk_client = InProcessWriter(target).client
    monkeypatch.setattr(database, "TESTED_SCHEMA_REVISIONS", ())
    plain_client = InProcessWriter(target).client
    _, experiment_id = plain_client.open_experiment(str(tmp_path))
    assert not plain_client.can_bulk_write(experiment_id)
    if not bulk_client.can_bulk_write(experiment_id):
        pytest.fail("the installed MLflow's schema is not in TESTED_SCHEMA_REVISIONS: add it")
    for variant in (record, replace(record, params={}, metrics={})):
        run_ids = {
            bulk_client: bulk_client.insert_runs(experiment_id, [variant])[0][0],
            plain_client: plain_client.write_run(experiment_id, variant, None)[0],
        }
        for client, run_id in run_ids.items():
            client.set_run_tags({run_id: {"verdict": "regressed", "new": "true"}})
            client.end_runs({run_id: "FAILED"})
        actual_rows, expected_rows = (dump_run(target, run_id) for run_id in run_ids.values())
        assert actual_rows == expected_rows
        assert {"runs", "tags"} <= set(actual_rows)


@pytest.mark.usefixtures("write_mode")
def test_runs_logged_before_the_gates_get_their_final_verdicts_and_ranking(target, tmp_path):
    conclude_night(tmp_path, 1, make_runs())
    final_results = conclude_night(tmp_path, 2, make_runs(latency_ms=1.5))
    results = make_results(*make_runs(latency_ms=1.5), sweep_id=final_results.id)
    finalize_sweep(results, final_results.directory).recommendations = []
    upload = start_upload(target, results, tmp_path)
    upload.log_runs(results.runs)
    assert search_runs(target, results)["001"].data.tags["verdict"] == "ok"

    for name in ("trials", "baselines", "recommendations", "changes", "exit_status"):
        setattr(results, name, getattr(final_results, name))
    attach_artifact(results.directory, results.get_run("001"), "ranking", "ranking.json", [])
    upload.finish()
    run = search_runs(target, results)["001"]
    assert (run.data.tags["verdict"], run.data.tags["regressed"]) == ("regressed", "true")
    assert "latency went from 1 ms to 1.5 ms" in run.data.tags["reason"]
    assert "ranking.json" in [file.path for file in MlflowClient(target.uri).list_artifacts(run.info.run_id)]
    assert not search_runs(target, results, "tags.recommended = 'true'")


@pytest.mark.usefixtures("write_mode")
def test_refused_run_does_not_block_later_ones_and_is_completed_later(target, sweep_directory, tmp_path):
    def refuse_first_trial(operation, arguments):
        return operation is TrackingClient.log_directory and arguments[2].name == "001"

    results = finalize_sweep(
        make_results(make_baseline(), make_trial("001"), make_trial("002")), sweep_directory
    )
    with pytest.raises(OrchestratorError, match=r"1 run refused, and the others logged. Run 001: 413"):
        log_results(target, results, tmp_path, refuse=refuse_first_trial)
    statuses = {run_id: run.info.status for run_id, run in search_runs(target, results).items()}
    assert statuses == {"f01": "FINISHED", "001": "RUNNING", "002": "FINISHED", results.id: "FINISHED"}
    assert not is_sweep_logged(sweep_directory)

    log_results(target, results, tmp_path)
    runs = MlflowClient(target.uri).search_runs([results.mlflow.experiment_id])
    assert [run.info.status for run in runs] == ["FINISHED"] * 4
    assert is_sweep_logged(sweep_directory)


@pytest.mark.usefixtures("write_mode")
def test_run_with_invalid_keys_is_logged_with_every_value(target, tmp_path):
    params = {"inputs.im[0]": "a", "inputs.im(0)": "b", "inputs.im_0_": "c", "/x//../y/": "d", "k" * 300: "e"}
    trial = make_trial(params=params, metrics={"sqnr@out[1]": 3.0}, name="n" * 300)
    log_results(target, results := finalize_sweep(make_results(trial), tmp_path / "night"), tmp_path)
    run = search_runs(target, results)["001"]
    assert set(params.values()) <= set(run.data.params.values())
    assert (run.data.params["inputs.im_0_"], run.data.metrics["sqnr_out_1_"]) == ("c", 3.0)


@pytest.mark.parametrize(
    "key", ["", ".", "..", "..a", "/", "a/", "a//b", "a/./b", "a/../b", "a\nb", "a/" * 200]
)
def test_to_valid_key_satisfies_mlflow(key):
    _validate_param_name(to_valid_key(key))


def test_to_valid_keys_leaves_valid_keys_unchanged():
    values = dict.fromkeys(["calib.size", "model.shapes", "inputs.x:0", "a b/c-d", "é"], 1)
    assert to_valid_keys(values) == values


def test_each_sweep_logs_its_models_metrics_at_its_start_time(target, tmp_path):
    nights = [conclude_night(tmp_path, day, make_runs(top1=80 - day / 10)) for day in (1, 2)]
    for results in nights:
        log_results(target, results, tmp_path)
    client, key = MlflowClient(target.uri), "INT8 top1/net at batch 1 on tensorrt"
    first, second = (client.get_metric_history(night.mlflow.runs[night.id], key)[0] for night in nights)
    assert (first.value, second.value, second.timestamp - first.timestamp) == (79.9, 79.8, 24 * 3600 * 1000)
    view_keys = client.get_experiment(nights[0].mlflow.experiment_id).tags
    assert sum("sharedViewState.history" in key for key in view_keys) == 1


def test_failed_sweep_is_a_failed_run_with_its_error(target, tmp_path):
    results = conclude_night(tmp_path, 1, [], error="There is no model net.onnx.")
    log_results(target, results, tmp_path)
    run = search_runs(target, results)[results.id]
    assert (run.info.status, run.data.tags["error"]) == ("FAILED", "There is no model net.onnx.")


def test_wait_for_a_benchmark_is_announced_and_bounded(target, monkeypatch):
    monkeypatch.setattr(client_module, "_CPU_LOCK_TIMEOUT_SECONDS", 2.0)
    messages = []
    with lock_device(CPU, shared=False), pytest.raises(LockTimeoutError):
        TrackingClient(messages.append).connect(target)
    assert messages[0].startswith("waiting for")


@pytest.mark.parametrize(
    ("uri", "name", "expected_name"),
    [
        ("databricks", "int8", "/Shared/int8"),
        ("databricks://profile", "/Users/me/int8", "/Users/me/int8"),
        ("http://127.0.0.1:1", "int8", "int8"),
    ],
)
def test_experiment_name_is_absolute_on_databricks(tmp_path, monkeypatch, uri, name, expected_name):
    fake_client = SimpleNamespace(get_experiment_by_name=lambda name: None, create_experiment=lambda *_: 7)
    monkeypatch.setattr("mlflow.MlflowClient", lambda uri: fake_client)
    client = TrackingClient()
    client.connect(TrackingTarget(uri, OutputLayout(tmp_path).root))
    assert client.open_experiment(name) == (expected_name, "7")


@pytest.mark.parametrize(("module", "extra"), [("boto3", "s3"), ("psycopg", "postgresql")])
def test_missing_module_is_reported_with_its_extra(module, extra):
    error = RuntimeError("upload failed")
    error.__cause__ = ModuleNotFoundError(f"No module named {module!r}", name=module)
    assert f'Install the "{extra}" extra' in describe_exception(error)
