"""MLflow runs in a subprocess that leaves the caller's state unchanged and does not outlive it."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, suppress

import psutil
import pytest

from orchestrator.config.schema import MlflowConfig
from orchestrator.results.layout import OutputLayout, is_sweep_logged
from orchestrator.results.schema import SweepResults
from orchestrator.tracking import logger, upload
from orchestrator.tracking.commands import log_sweep
from orchestrator.tracking.target import TrackingTarget
from orchestrator.tracking.writer import WriterProcess
from tests.harness import FAST_OVERRIDES, assert_fully_logged, kill_on_exit, load_all_results, wait_until
from tests.models import save_model_and_data

CALLER_SCRIPT = """
import gc, logging, os, sys
from concurrent.futures import ThreadPoolExecutor

import mlflow, psutil, sqlalchemy
import orchestrator

def get_state(logger_names):
    loggers = [logging.getLogger(name) for name in logger_names]
    return (
        dict(os.environ),
        [(x.level, x.propagate, x.disabled, list(x.handlers), list(x.filters)) for x in loggers],
        (gc.isenabled(), gc.get_freeze_count(), gc.get_threshold()),
        len(sqlalchemy.create_engine("sqlite://").pool.dispatch.connect),
        (mlflow.get_tracking_uri(), mlflow.active_run().info.run_id),
    )

logging.basicConfig(level=logging.INFO)
mlflow.set_tracking_uri("sqlite:///caller.db")
mlflow.start_run()
logging.getLogger("mlflow").setLevel(logging.DEBUG)
logger_names = ["", *logging.root.manager.loggerDict]
state = get_state(logger_names)
with ThreadPoolExecutor() as pool:
    pool.submit(orchestrator.run_sweep, sys.argv[1:]).result()
assert get_state(logger_names) == state
assert not psutil.Process().children()
assert len(mlflow.search_runs(search_all_experiments=True, output_format="list")) == 1
"""


def list_writers(parent_pid=None):
    writers = []
    for child in psutil.Process(parent_pid).children():
        with suppress(psutil.Error):
            if "orchestrator.tracking.writer" in child.cmdline():
                writers.append(child)
    return writers


def has_exited(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.fixture
def server_socket():
    """A port that refuses connections, and after `listen` accepts them but never responds."""
    with socket.socket() as server_socket:
        server_socket.bind(("127.0.0.1", 0))
        server_socket.settimeout(120)
        yield server_socket


@pytest.fixture
def server_uri(server_socket):
    return f"http://robot7f3:hunter2xyz@127.0.0.1:{server_socket.getsockname()[1]}"


def test_run_sweep_in_a_thread_leaves_the_callers_global_state_unchanged(cli):
    overrides = [*save_model_and_data(cli.directory), *FAST_OVERRIDES]
    overrides.append(f"mlflow.tracking_uri=sqlite:///{cli.output_dir}/mlflow.db")
    env = cli.env | {"MLFLOW_DISABLE_TELEMETRY": "true"}  # for the caller's own use of MLflow
    subprocess.run([sys.executable, "-c", CALLER_SCRIPT, *overrides], cwd=cli.directory, env=env, check=True)
    assert_fully_logged(cli.output_dir, *load_all_results(cli.output_dir))


def test_logging_a_sweep_imports_no_mlflow_in_the_caller(cli, sweep_directory):
    script = (
        "import pathlib, sys; from orchestrator.tracking.commands import log_sweep\n"
        "assert log_sweep(pathlib.Path(sys.argv[1]), 'sqlite:///mlflow.db')[1] is None\n"
        "assert not {'mlflow', 'sqlalchemy', 'alembic'} & set(sys.modules)"
    )
    subprocess.run(
        [sys.executable, "-c", script, sweep_directory], cwd=cli.directory, env=cli.env, check=True
    )


@pytest.mark.parametrize("caller_value", [None, "false"])
def test_writer_disables_telemetry_regardless_of_the_callers_environment(monkeypatch, caller_value):
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    if caller_value:
        monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", caller_value)
    with closing(WriterProcess()):  # it receives no request, so it does not import MLflow
        wait_until(list_writers, timeout=30)
        assert list_writers()[0].environ()["MLFLOW_DISABLE_TELEMETRY"] == "true"
    assert os.environ.get("MLFLOW_DISABLE_TELEMETRY") == caller_value


def test_refused_connection_prints_and_logs_no_credentials(
    sweep_directory, server_uri, monkeypatch, capfd, caplog
):
    monkeypatch.setenv("MLFLOW_LOGGING_LEVEL", "DEBUG")
    caplog.set_level("DEBUG")
    _, error = log_sweep(sweep_directory, server_uri)
    assert error.startswith("MLflow at http://***@127.0.0.1")
    assert "robot7f3" not in error
    assert "hunter2xyz" not in error
    assert (*capfd.readouterr(), caplog.text) == ("", "", "")


def test_unresponsive_server_times_out_and_leaves_no_writer(
    sweep_directory, server_socket, server_uri, monkeypatch
):
    monkeypatch.setattr(upload, "REQUEST_TIMEOUT_SECONDS", 0.5)
    server_socket.listen()
    start = time.monotonic()
    _, error = log_sweep(sweep_directory, server_uri)
    assert error.endswith("the request timed out")
    assert time.monotonic() - start < 100  # MLflow's own timeout is 120 s for each attempt
    assert not list_writers()
    assert not is_sweep_logged(sweep_directory)


def test_writer_blocked_on_a_server_exits_when_the_parent_is_killed(
    cli, sweep_directory, server_socket, server_uri
):
    server_socket.listen()
    with (
        kill_on_exit(cli.start_process("log", sweep_directory, "--tracking-uri", server_uri)) as parent,
        server_socket.accept()[0],
    ):
        (writer,) = list_writers(parent.pid)
        assert "hunter2xyz" not in " ".join(writer.cmdline())
        parent.send_signal(signal.SIGKILL)
        wait_until(lambda: has_exited(writer), timeout=10)


def test_killed_writer_causes_a_notice_and_the_sweep_can_be_logged_later(sweep_directory, tmp_path):
    layout, notices = OutputLayout(tmp_path), []
    target = TrackingTarget.from_config(MlflowConfig(), tmp_path)
    results, callback = (
        SweepResults.load(sweep_directory),
        logger.MlflowLogger(target, layout, notices.append),
    )
    with layout.lock_sweep(sweep_directory):
        callback.on_sweep_start(results)
        wait_until(list_writers, timeout=30)
        list_writers()[0].kill()
        callback.on_sweep_end(results)
    assert notices[-2].endswith("the process that writes to MLflow exited with status -9")
    assert notices[-1].startswith("The next sweep will log it")
    assert log_sweep(sweep_directory, target.uri)[1] is None


def test_writer_exits_with_its_parent_although_a_forked_process_holds_the_pipes(cli):
    script = (
        "import os, sys; from orchestrator.tracking.writer import WriterProcess\n"
        "writer = WriterProcess(); os.fork() and print(flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with kill_on_exit(subprocess.Popen([sys.executable, "-c", script], env=cli.env, **pipes)) as parent:
        parent.stdout.readline()
        wait_until(lambda: list_writers(parent.pid), timeout=30)
        (writer,) = list_writers(parent.pid)
        parent.kill()
        wait_until(lambda: has_exited(writer), timeout=60)
