"""The sweep callback that logs to MLflow in the background, so that a slow server does not delay a sweep."""

import math
import shlex
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from orchestrator.config.serialization import PROGRAM
from orchestrator.reporting.summary import format_path
from orchestrator.results.layout import UNLOGGED_MARKER, OutputLayout, is_sweep_logged
from orchestrator.results.schema import RESULTS_FILENAME, Run, SweepResults
from orchestrator.storage.files import remove_partial_files
from orchestrator.sweep.callbacks import SweepCallback
from orchestrator.tracking.client import TrackingClient
from orchestrator.tracking.target import TrackingTarget, summarize_error
from orchestrator.tracking.upload import SweepUpload
from orchestrator.tracking.writer import WriterProcess

_CONNECT_TIMEOUT_SECONDS = 10.0
_LOCAL_TIMEOUT_SECONDS = 600.0  # for importing MLflow, and for SQLite, which may have to be migrated
_MIN_RETRY_INTERVAL_SECONDS, _MAX_RETRY_INTERVAL_SECONDS = 4.0, 60.0
_INTERRUPTED_TIMEOUT_SECONDS = 5.0  # after Ctrl-C; the next sweep logs the remainder
_FIRST_NOTICE_SECONDS, _NOTICE_INTERVAL_SECONDS = 5.0, 30.0


class MlflowLogger(SweepCallback):
    """Logs the unlogged earlier sweeps of `layout`, and then the runs of one sweep as they are saved.

    A thread decides what to log, and a WriterProcess logs it. The caller holds `layout.lock_sweep` from
    `on_sweep_start` to `on_sweep_end`. A failure of MLflow never raises: it is passed to `on_notice`.
    """

    def __init__(
        self,
        target: TrackingTarget,
        layout: OutputLayout,
        on_notice: Callable[[str], None] = lambda message: None,
    ) -> None:
        self._target, self._layout, self._on_notice = target, layout, on_notice
        self._saved_runs: list[Run] = []
        self._wakeup, self._sweep_ended = threading.Event(), threading.Event()
        self._deadline = math.inf
        self._error: str | None = None
        self._thread: threading.Thread | None = None

    def on_sweep_start(self, results: SweepResults) -> None:
        self._saved_runs = results.runs
        self._writer = WriterProcess()
        thread = threading.Thread(target=self._log_with_retries, args=[results], daemon=True)
        thread.start()
        self._thread = thread

    def on_results_saved(self, results: SweepResults) -> None:
        # Only saved runs are logged: after a kill, a partial MLflow run is completed from results.json.
        self._saved_runs = results.runs
        self._wakeup.set()

    def on_sweep_end(self, results: SweepResults) -> None:
        if results.status == "interrupted":
            self.finish_logging(results, _INTERRUPTED_TIMEOUT_SECONDS)
            return
        if error := self.finish_logging(results):
            self._on_notice(error)
            directory = shlex.quote(format_path(results.directory))
            self._on_notice(f"The next sweep will log it, or run: {PROGRAM} log {directory}")

    def finish_logging(self, results: SweepResults, timeout: float = math.inf) -> str | None:
        """Log the remainder while MLflow responds, for up to `timeout` seconds, and then `close`.

        Returns None if all of `results` is logged, and otherwise an error message.
        """
        if self._thread is None:  # on_sweep_start was interrupted, or failed
            return "MLflow logging did not start."
        with closing(self):
            self._sweep_ended.set()
            self._wakeup.set()
            deadline, notice_time = time.monotonic() + timeout, time.monotonic() + _FIRST_NOTICE_SECONDS
            while self._thread.is_alive() and time.monotonic() < min(deadline, self._deadline):
                if time.monotonic() >= notice_time:
                    self._on_notice(self._describe_wait(results))
                    notice_time += _NOTICE_INTERVAL_SECONDS
                self._thread.join(0.1)
            cause = "the request timed out" if self._thread.is_alive() else self._error
        if is_sweep_logged(results.directory):
            return None
        return f"MLflow at {self._target.public_uri} did not accept the sweep: {cause}"

    def close(self) -> None:
        """Kill the writer, if it is running, which also ends the thread. The sweep may stay unlogged."""
        if self._thread is not None:
            self._writer.kill()
        self._sweep_ended.set()
        self._wakeup.set()

    def _describe_wait(self, results: SweepResults) -> str:
        activity = f"; {self._writer.waiting_for}" if self._writer.waiting_for else ""
        return (
            f"Waiting for MLflow at {self._target.public_uri}: {len(results.mlflow.runs)} of "
            f"{len(results.runs) + 1} runs logged{activity}. If stopped, the next sweep logs the rest."
        )

    def _log_with_retries(self, results: SweepResults) -> None:
        """Retry with exponential back-off. After the sweep, retry only while attempts log more runs."""
        interval = _MIN_RETRY_INTERVAL_SECONDS
        with closing(self._writer):
            while True:
                has_ended, logged_count = self._sweep_ended.is_set(), len(results.mlflow.runs)
                try:
                    self._log_sweeps(results)
                    return
                except Exception as error:
                    self._error = summarize_error(error, self._target.uri)
                if len(results.mlflow.runs) > logged_count:
                    interval = _MIN_RETRY_INTERVAL_SECONDS
                elif has_ended:
                    return
                self._sweep_ended.wait(interval)
                interval = min(2 * interval, _MAX_RETRY_INTERVAL_SECONDS)

    def _log_sweeps(self, results: SweepResults) -> None:
        with self._limit_request(_LOCAL_TIMEOUT_SECONDS):
            self._writer.call(TrackingClient.import_mlflow)
        with self._limit_request(_CONNECT_TIMEOUT_SECONDS):
            self._writer.call(TrackingClient.connect, self._target)
        upload = SweepUpload(self._writer, results, self._limit_request)
        for directory in self._layout.list_unlogged_sweeps():
            # A sweep that is running, or cannot be logged, keeps its marker and must not block the others.
            with suppress(Exception), self._layout.lock_sweep(directory):
                self._log_earlier_sweep(directory)
        while True:
            self._wakeup.clear()
            has_ended = self._sweep_ended.is_set()
            upload.log_runs(self._saved_runs)
            if has_ended:
                break
            self._wakeup.wait()
        upload.finish()

    def _log_earlier_sweep(self, directory: Path) -> None:
        remove_partial_files(directory)
        if not (directory / RESULTS_FILENAME).exists():  # it was killed before its first save
            (directory / UNLOGGED_MARKER).unlink()
            return
        results = SweepResults.load(directory)
        if results.status == "running":  # its lock was free, so it was killed
            results.status = "interrupted"
            results.save()
        if results.mlflow.tracking_uri == self._target.public_uri:
            upload = SweepUpload(self._writer, results, self._limit_request)
            upload.log_runs(results.runs)
            upload.finish()

    @contextmanager
    def _limit_request(self, timeout: float) -> Iterator[None]:
        """Set the deadline that `finish_logging` enforces. While the sweep runs, nothing waits for MLflow."""
        is_local = self._target.database_path is not None
        self._deadline = time.monotonic() + (max(timeout, _LOCAL_TIMEOUT_SECONDS) if is_local else timeout)
        try:
            yield
        finally:
            self._deadline = math.inf
