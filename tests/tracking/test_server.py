"""One real sweep, read through the MLflow server that its printed command starts."""

import base64
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import zlib
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs

import pytest
from mlflow import MlflowClient

from orchestrator.cli.main import run_command
from orchestrator.errors import ConfigError
from orchestrator.results.schema import SweepResults
from tests.harness import wait_until
from tests.models import save_model_and_data

MODEL_NAME = 'né <b>t\'s 50% "x"/v2'
OUTPUT_DIRECTORY_NAME = "out é's #1?a=b&c 100%41 x@y"


@pytest.fixture(scope="module")
def server(shared_cli):
    cli = shared_cli
    cli.output_dir = cli.directory / OUTPUT_DIRECTORY_NAME
    overrides = ["calib.size=16,32,999", "min_agreement=0", "backend=onnxruntime", f"model.name={MODEL_NAME}"]
    overrides += [*save_model_and_data(cli.directory), f"output_dir={OUTPUT_DIRECTORY_NAME}"]
    result = cli.run_command("-m", *overrides, expected_status=1)
    history_link, _, command, link = (line.strip() for line in result.output.splitlines()[-4:])
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        port = unused_socket.getsockname()[1]
    process = subprocess.Popen(
        [sys.executable, "-m", *shlex.split(command), f"--port={port}", "--workers=1"],
        cwd=cli.directory / "tmp",
        env=cli.env | {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
        start_new_session=True,
    )
    try:
        wait_until(lambda: is_listening(port), timeout=180, process=process)
        uri, results = f"http://127.0.0.1:{port}", SweepResults.load(result.sweep_directory)
        yield SimpleNamespace(
            uri=uri, client=MlflowClient(uri), link=link, history_link=history_link, results=results
        )
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def get_runs_by_id(client, results):
    """Return the sweep's MLflow runs by our ids, and assert that each is logged exactly once."""
    runs = client.search_runs([results.mlflow.experiment_id], f"tags.sweep = '{results.id}'")
    expected_ids = [results.id, *(run.id for run in results.runs)]
    assert sorted(run.data.tags["id"] for run in runs) == sorted(expected_ids)
    return {run.data.tags["id"]: run for run in runs}


def list_artifact_names(client, run):
    return {file.path for file in client.list_artifacts(run.info.run_id)}


def load_saved_view(server, link):
    """Return the view that `link` opens, and its runs in the view's order."""
    path, query = link.split("#")[1].split("?")
    experiment = server.client.get_experiment(path.split("/")[2])
    encoded_view = experiment.tags[f"mlflow.sharedViewState.{parse_qs(query)['viewStateShareKey'][0]}"]
    view = json.loads(zlib.decompress(base64.b64decode(encoded_view.removeprefix("deflate;"))))
    order_by = (
        [f"{view['orderByKey']} {'ASC' if view['orderByAsc'] else 'DESC'}"] if "orderByKey" in view else []
    )
    return view, server.client.search_runs(
        [experiment.experiment_id], view["searchFilter"], order_by=order_by
    )


def test_saved_view_starts_with_the_recommended_run_and_its_reason_and_has_the_baseline_next(server):
    view, (first_run, *other_runs) = load_saved_view(server, server.link)
    (recommendation,) = server.results.recommendations
    assert first_run.data.tags["id"] == recommendation.run
    assert recommendation.reason[1:] in first_run.data.tags["reason"]
    assert "tags.`reason`" in view["selectedColumns"]
    assert "baseline" in (first_run.data.tags["kind"], other_runs[0].data.tags["kind"])


def test_history_link_plots_metrics_of_the_sweeps_run_against_time(server):
    view, (run,) = load_saved_view(server, server.history_link)
    assert len(view["compareRunCharts"]) == 4
    for chart in view["compareRunCharts"]:
        assert (chart["xAxisKey"], chart["metricKey"] in run.data.metrics) == ("time", True)


def test_sweep_logged_over_http_has_every_file_as_a_proxied_artifact(server, tmp_path):
    directory = tmp_path / "sweeps" / server.results.id
    shutil.copytree(server.results.directory, directory)
    assert run_command(["log", str(directory), "--tracking-uri", server.uri, "--experiment", "proxied"]) == 0
    results = SweepResults.load(directory)
    runs = get_runs_by_id(server.client, results)
    assert {run.info.artifact_uri.partition(":")[0] for run in runs.values()} == {"mlflow-artifacts"}
    for run_id, source in [
        (results.id, directory),
        *((run.id, results.get_run_directory(run)) for run in results.runs),
    ]:
        (destination := tmp_path / "downloads" / run_id).mkdir(parents=True)
        server.client.download_artifacts(runs[run_id].info.run_id, "", str(destination))
        expected_files = {path.name: path.read_bytes() for path in source.iterdir() if path.is_file()}
        assert {path.name: path.read_bytes() for path in destination.iterdir()} == expected_files


def test_printed_link_opens_a_saved_view_of_the_sweeps_runs(server):
    view, runs = load_saved_view(server, server.link)
    assert {run.info.run_id for run in runs} == set(server.results.mlflow.runs.values())
    parallel, scatter = view["compareRunCharts"]
    assert parallel["selectedParams"] == ["calib.size"]
    axes = {*parallel["selectedMetrics"], scatter["xaxis"]["key"], scatter["yaxis"]["key"]}
    assert axes == {"agreement", "latency_p50_ms"}
    assert axes <= set(get_runs_by_id(server.client, server.results)["001"].data.metrics)


def test_trial_is_logged_with_params_metrics_and_artifacts(server, tmp_path):
    trial, run = server.results.get_run("001"), get_runs_by_id(server.client, server.results)["001"]
    assert (run.info.run_name, run.info.status) == (f"{MODEL_NAME} minmax size=16", "FINISHED")
    assert (run.data.params["model"], run.data.params["calib.size"]) == (MODEL_NAME, "16")
    assert run.data.metrics == pytest.approx(trial.metrics)
    assert {"command", "hardware.cpu", "version.onnxruntime"} <= set(run.data.tags)
    assert {"calibration.cache", "qdq.onnx", "config.yaml", "log.txt"} <= list_artifact_names(
        server.client, run
    )
    engine_path = server.results.get_artifact_path(trial, "engine")
    downloaded_path = server.client.download_artifacts(run.info.run_id, engine_path.name, str(tmp_path))
    assert Path(downloaded_path).read_bytes() == engine_path.read_bytes()


def test_baseline_failure_and_recommendation_are_tagged(server):
    runs = get_runs_by_id(server.client, server.results)
    assert (runs["f01"].data.tags["kind"], runs["f01"].data.params["precision"]) == ("baseline", "fp32")
    assert runs["003"].info.status == "FAILED"
    assert "999" in runs["003"].data.tags["error"]
    tagged_ids = [run_id for run_id, run in runs.items() if run.data.tags.get("recommended") == "true"]
    assert tagged_ids == [server.results.recommendations[0].run]


def test_sweep_run_has_the_summary_and_the_reports(server):
    run = get_runs_by_id(server.client, server.results)[server.results.id]
    assert "Recommended for né" in run.data.tags["mlflow.note.content"]
    assert (run.info.status, run.data.metrics["trials_failed"]) == ("FAILED", 1)
    expected_names = {"report.html", "summary.md", "results.json", "results.csv", "junit.xml"}
    assert list_artifact_names(server.client, run) == expected_names


def test_first_sweep_has_no_changes(server):
    assert server.results.changes == []


def test_log_command_adds_only_the_missing_runs(server, sweep_directory, capsys):
    assert run_command(["log", str(sweep_directory), "--tracking-uri", server.uri]) == 0
    assert f"{server.uri}/#/experiments/" in capsys.readouterr().out
    original_ids = SweepResults.load(sweep_directory).mlflow.runs
    server.client.delete_run(original_ids["001"])
    assert run_command(["log", str(sweep_directory)]) == 0
    runs = get_runs_by_id(server.client, SweepResults.load(sweep_directory))
    assert [run_id for run_id, run in runs.items() if run.info.run_id != original_ids[run_id]] == ["001"]
    assert runs["001"].data.tags["recommended"] == "true"


def test_log_command_uses_a_numbered_experiment_when_the_named_one_is_deleted(server, sweep_directory):
    deleted_id = server.client.create_experiment("obsolete")
    server.client.delete_experiment(deleted_id)
    arguments = ["log", str(sweep_directory), "--tracking-uri", server.uri, "--experiment", "obsolete"]
    assert run_command(arguments) == 0
    results = SweepResults.load(sweep_directory)
    assert server.client.get_experiment(results.mlflow.experiment_id).name == "obsolete-2"
    assert server.client.get_experiment(deleted_id).lifecycle_stage == "deleted"
    assert len(get_runs_by_id(server.client, results)) == 4


def test_prune_removes_run_files_only_when_mlflow_has_every_run(server, sweep_directory, capsys):
    prune_arguments = ["prune", str(sweep_directory.parents[1]), "--sweep-days", "0"]
    run_command(["log", str(sweep_directory), "--tracking-uri", server.uri])
    run_id = SweepResults.load(sweep_directory).mlflow.runs["002"]
    server.client.delete_run(run_id)
    run_command(prune_arguments)
    assert "is missing some of its runs or files" in capsys.readouterr().out
    assert (sweep_directory / "trials").exists()

    server.client.restore_run(run_id)
    run_command(prune_arguments)
    assert [path.name for path in sweep_directory.iterdir()] == ["results.json"]
    assert "model.engine" in list_artifact_names(server.client, server.client.get_run(run_id))
    with pytest.raises(ConfigError, match="have been removed"):
        run_command(["log", str(sweep_directory)])


def test_prune_keeps_run_files_when_mlflows_artifacts_are_deleted(server, sweep_directory, tmp_path):
    run_command(["log", str(sweep_directory), "--tracking-uri", server.results.mlflow.tracking_uri])
    run_id = SweepResults.load(sweep_directory).mlflow.runs["001"]
    shutil.rmtree(server.results.directory.parents[1] / "mlartifacts" / run_id)
    run_command(["prune", str(tmp_path), "--sweep-days", "0"])
    assert (sweep_directory / "trials").exists()
