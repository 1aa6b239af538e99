"""The subprocess that makes every MLflow call, and the parent's handle on it.

MLflow cannot run in the process that calls the API. Importing it replaces the handlers of four loggers, sets
an environment variable and starts a telemetry client; telemetry, retries and the printing of run URLs are
controlled only through the environment; and its warnings quote the tracking URI with its credentials. A
subprocess has its own environment, has its output discarded, and can be killed when a server hangs.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from tempfile import gettempdir
from typing import Concatenate, ParamSpec, TypeVar, cast

from orchestrator.errors import OrchestratorError
from orchestrator.process import configure_process, create_subprocess_environment
from orchestrator.tracking.client import TrackingClient

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

# MLflow retries at once, and again after 2 s. Its default takes four minutes. MlflowLogger retries later.
_ENVIRONMENT_DEFAULTS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1"}
# The writer is killed after its last reply, so no write may still be queued.
_ENVIRONMENT_OVERRIDES = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ENABLE_ASYNC_LOGGING": "false"}
_PARENT_POLL_SECONDS = 0.2
# The extra and the package that provide each module that MLflow imports on demand.
_OPTIONAL_MODULES = {
    "boto3": ("s3", "boto3"),
    "botocore": ("s3", "boto3"),
    "psycopg": ("postgresql", "'psycopg[binary]'"),
    "psycopg2": ("postgresql", "psycopg2-binary"),
}


class WriterProcess:
    """Starts the writer. One thread may use `call` and `close`; any thread may use `kill`.

    Attributes:
        waiting_for: A description of the lock that the current call has waited for, if any.
    """

    def __init__(self) -> None:
        self.waiting_for: str | None = None
        environment = _ENVIRONMENT_DEFAULTS | create_subprocess_environment() | _ENVIRONMENT_OVERRIDES
        self._connection, child_connection = Pipe()
        with child_connection:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(child_connection.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[child_connection.fileno()],
                start_new_session=True,  # Ctrl-C must not reach it: it logs the interrupted sweep
                env=environment | {"TMPDIR": gettempdir()},  # the directory of the CPU lock
            )

    def call(
        self,
        operation: Callable[Concatenate[TrackingClient, _Parameters], _Result],
        *args: _Parameters.args,
        **kwargs: _Parameters.kwargs,
    ) -> _Result:
        """Execute `operation`, a method of TrackingClient, in the writer and return its result.

        Raises OrchestratorError on failure. Its message may contain credentials: use `summarize_error`.
        """
        try:
            self._connection.send((operation, args, kwargs))
            while isinstance(reply := self._connection.recv(), str):
                self.waiting_for = reply
            self.waiting_for, (result, error) = None, reply
        except (EOFError, OSError):
            self.kill()
            raise OrchestratorError(
                f"the process that writes to MLflow exited with status {self._process.returncode}"
            ) from None
        if error is not None:
            raise OrchestratorError(error)
        return cast(_Result, result)

    def kill(self) -> None:
        """Kill and reap the writer. A `call` that is in progress raises."""
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        with self._process, self._connection:
            self.kill()


def _exit_with_parent(parent_pid: int) -> None:
    """Poll the parent's id. A pipe would stay open in any process that the parent has forked."""
    while os.getppid() == parent_pid:
        time.sleep(_PARENT_POLL_SECONDS)
    os._exit(1)


def describe_exception(error: Exception) -> str:
    """Return the message of `error`, or the installation command if its cause is a missing module."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, ModuleNotFoundError):
        cause = cause.__cause__ or cause.__context__
    if cause is not None and cause.name in _OPTIONAL_MODULES:
        extra, package = _OPTIONAL_MODULES[cause.name]
        return f'it needs {cause.name}. Install the "{extra}" extra, or: pip install {package}'
    return str(error) or type(error).__name__


def _serve_requests(connection: Connection, parent_pid: int) -> None:
    configure_process()
    # Slurm and systemd send SIGTERM to every process at once, and the parent then logs the interruption.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=[parent_pid], daemon=True).start()
    client = TrackingClient(on_wait=connection.send)
    while True:
        operation, args, kwargs = connection.recv()
        try:
            connection.send((operation(client, *args, **kwargs), None))
        except Exception as error:
            connection.send((None, describe_exception(error)))


if __name__ == "__main__":
    _serve_requests(Connection(int(sys.argv[1])), int(sys.argv[2]))
