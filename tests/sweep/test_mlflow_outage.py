"""Sweeps whose MLflow server is down and then recovers, with credentials in the tracking URI."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from tests.harness import (
    FAST_OVERRIDES,
    assert_fully_logged,
    load_all_results,
    search_mlflow_runs,
    wait_until,
)
from tests.models import save_model_and_data

USER, SECRET = "robot7f3", "hunter2xyz"
REJECTION_MESSAGE = "did not accept the sweep"


def has_credentials(text):
    return USER in text or SECRET in text


def find_files_with_credentials(directory):
    return [
        path for path in directory.rglob("*") if path.is_file() and has_credentials(path.read_text("latin-1"))
    ]


@contextmanager
def reserve_port():
    """Yield a bound socket, which refuses connections until `listen` is called, and its port."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield bound_socket, bound_socket.getsockname()[1]


@contextmanager
def run_mlflow_server(directory, port, env):
    def is_listening():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    directory.mkdir()
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    command.append(f"--backend-store-uri=sqlite:///{directory}/mlflow.db")
    env = env | {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with (directory / "log").open("w") as log:
        server = subprocess.Popen(
            command, cwd=directory, env=env, stdout=log, stderr=log, start_new_session=True
        )
    try:
        wait_until(is_listening, process=server)
        yield
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@pytest.fixture(scope="module")
def outage(shared_cli):
    """Three sweeps: the server refuses connections, never responds, and has recovered."""
    cli = shared_cli
    cli.env["no_proxy"] = "127.0.0.1"
    overrides, server_directory = (
        [*save_model_and_data(cli.directory), *FAST_OVERRIDES],
        cli.directory / "server",
    )
    with reserve_port() as (bound_socket, port):
        uri = f"http://{USER}:{SECRET}@127.0.0.1:{port}"
        outputs = {"refusing": cli.run_command(*overrides, f"mlflow.tracking_uri={uri}").output}
        bound_socket.listen()  # the kernel now accepts connections, and no process reads from them
        cli.env["MLFLOW_TRACKING_URI"] = uri
        outputs["unresponsive"] = cli.run_command(*overrides).output
    del cli.env["MLFLOW_TRACKING_URI"]
    unlogged_results = load_all_results(cli.output_dir)
    # This sweep sorts first and cannot be logged, since its run directories are missing.
    broken_sweep = cli.output_dir / "sweeps/0-without-its-files"
    broken_sweep.mkdir()
    (broken_sweep / ".unlogged").touch()
    (broken_sweep / "results.json").write_text(json.dumps(unlogged_results[0] | {"id": broken_sweep.name}))
    with run_mlflow_server(server_directory, port, cli.env):
        outputs["recovered"] = cli.run_command(*overrides, f"mlflow.tracking_uri={uri}").output
    return SimpleNamespace(
        cli=cli,
        overrides=overrides,
        outputs=outputs,
        unlogged_results=unlogged_results,
        server_directory=server_directory,
    )


@pytest.mark.parametrize(
    ("server_state", "cause"), [("refusing", "failed"), ("unresponsive", "the request timed out")]
)
def test_sweep_succeeds_with_warning_when_server_is_down(outage, server_state, cause):
    assert cause in outage.outputs[server_state].split(REJECTION_MESSAGE)[1]
    assert "The next sweep will log it" in outage.outputs[server_state]


def test_results_are_saved_when_server_is_down(outage):
    statuses = [(results["status"], results["trials"][0]["status"]) for results in outage.unlogged_results]
    assert statuses == [("finished", "ok")] * 2


def test_earlier_sweeps_are_logged_after_recovery_despite_a_broken_sweep(outage):
    assert REJECTION_MESSAGE not in outage.outputs["recovered"]
    for results in outage.unlogged_results:
        assert_fully_logged(outage.server_directory, results)
    assert len({run.data.tags["sweep"] for run in search_mlflow_runs(outage.server_directory)}) == 3
    assert (
        len(list(outage.server_directory.rglob("config.yaml"))) == 6
    )  # a trial and a baseline for each sweep


def test_uri_credentials_are_absent_from_output_files_and_server(outage):
    assert not has_credentials(json.dumps(outage.outputs))
    assert not find_files_with_credentials(outage.cli.output_dir)
    assert not find_files_with_credentials(outage.server_directory)


@pytest.mark.parametrize(
    "uri_template",
    [
        "http://127.0.0.1:{port}/?access={secret}",
        "postgresql://{user}:p@{secret} {secret}@127.0.0.1:{port}/runs?sslpassword={secret}",
    ],
)
def test_query_and_database_credentials_are_absent_from_output_and_files(outage, uri_template):
    with reserve_port() as (_, port):
        uri = uri_template.format(user=USER, secret=SECRET, port=port)
        result = outage.cli.run_command(*outage.overrides, f"mlflow.tracking_uri={uri}")
    assert REJECTION_MESSAGE in result.output
    assert not has_credentials(result.output)
    assert not find_files_with_credentials(result.output_dir)
