"""The MLflow operations on earlier sweeps: the `log` command, and the check that `prune` makes."""

import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from orchestrator.config.schema import MlflowConfig
from orchestrator.errors import ConfigError, OrchestratorError
from orchestrator.results.layout import OutputLayout, is_sweep_logged, open_sweep
from orchestrator.results.schema import SweepResults
from orchestrator.storage.locks import WaitPolicy
from orchestrator.tracking.client import TrackingClient
from orchestrator.tracking.logger import MlflowLogger
from orchestrator.tracking.target import TrackingTarget, summarize_error, to_sqlite_uri
from orchestrator.tracking.upload import SEARCH_TIMEOUT_SECONDS_PER_RUN
from orchestrator.tracking.writer import WriterProcess

_CHECK_TIMEOUT_SECONDS = 10.0  # for each request to a server
_LOCAL_TIMEOUT_SECONDS = 600.0  # for importing MLflow, and for SQLite, which may have to be migrated


def log_sweep(
    path: Path,
    tracking_uri: str | None = None,
    experiment: str | None = None,
    on_notice: Callable[[str], None] = lambda message: None,
) -> tuple[SweepResults, str | None]:
    """Log the runs of the sweep at `path` that MLflow lacks.

    `tracking_uri` and `experiment` default to those in its results.json. `on_notice` receives what the
    command waits for. Returns the results, and an error message if MLflow did not accept them.
    """
    layout, results = open_sweep(path)
    if tracking_uri:
        target = TrackingTarget.from_config(MlflowConfig(tracking_uri), layout.root)
    else:
        target = TrackingTarget.from_results(results, layout.root)
    with ExitStack() as stack:
        stack.enter_context(layout.store.lock_store(policy=WaitPolicy(on_wait=on_notice)))  # excludes pruning
        if not all(results.get_artifact_path(run, "config").exists() for run in results.runs):
            raise ConfigError(f"the runs' files of sweep {results.id} have been removed. Run it again.")
        try:
            stack.enter_context(layout.lock_sweep(results.directory))
        except BlockingIOError:
            raise OrchestratorError(f"sweep {results.id} is running, or is being logged.") from None
        results = SweepResults.load(results.directory)  # it may have ended since the first read
        if results.status == "running":  # its lock was free, so it was killed
            results.status = "interrupted"
        results.mlflow.tracking_uri = target.public_uri
        results.mlflow.experiment = experiment or results.mlflow.experiment
        logger = stack.enter_context(closing(MlflowLogger(target, layout, on_notice)))
        logger.on_sweep_start(results)
        return results, logger.finish_logging(results)


@contextmanager
def open_sweep_checker(
    layout: OutputLayout, on_notice: Callable[[str], None] = lambda message: None, *, dry_run: bool = False
) -> Iterator[Callable[[Path], str | None]]:
    """Yield a function that takes a sweep directory of `layout`, and returns why its files must be kept.

    It returns None if MLflow has every run with all of its files. Every request has a timeout. Opening a
    SQLite database can migrate it, so with `dry_run` a temporary copy is checked.
    """
    with ExitStack() as stack:
        copy_directory = Path(stack.enter_context(TemporaryDirectory())) if dry_run else None
        yield stack.enter_context(closing(_SweepChecker(layout, on_notice, copy_directory))).check_sweep


def _copy_database(target: TrackingTarget, parent_directory: Path) -> TrackingTarget:
    """Return a target with a copy of the SQLite database of `target`, and a link to its artifacts."""
    assert target.database_path is not None
    assert target.artifact_root is not None
    path = Path(mkdtemp(dir=parent_directory), target.database_path.name)
    path.with_name(target.artifact_root.name).symlink_to(target.artifact_root.absolute())
    with closing(sqlite3.connect(target.database_path)) as source, closing(sqlite3.connect(path)) as copy:
        source.execute("BEGIN").execute("SELECT 1 FROM sqlite_master")  # unlike `backup`, this has a timeout
        source.backup(copy)
    return replace(target, uri=to_sqlite_uri(path), original_uri=target.uri)


class _SweepChecker:
    """Shares one writer between checks. A target that has timed out is not asked again."""

    def __init__(
        self, layout: OutputLayout, on_notice: Callable[[str], None], copy_directory: Path | None
    ) -> None:
        self._layout, self._on_notice, self._copy_directory = layout, on_notice, copy_directory
        self._writer = WriterProcess()
        self._connected_uri: str | None = None
        self._timeout_errors: dict[str, str] = {}  # by URI

    def close(self) -> None:
        self._writer.close()

    def check_sweep(self, sweep_directory: Path) -> str | None:
        if not is_sweep_logged(sweep_directory):
            return "it is not logged to MLflow yet."
        uri = ""
        try:
            results = SweepResults.load(sweep_directory)
            target = TrackingTarget.from_results(results, self._layout.root)
            if (uri := target.uri) in self._timeout_errors:
                return self._timeout_errors[uri]
            database_path = target.database_path
            if (database_path is None or database_path.exists()) and self._has_runs(target, results):
                return None
        except Exception as error:
            return self._timeout_errors.get(uri) or summarize_error(error, uri)
        return f"MLflow at {target.public_uri} is missing some of its runs or files."

    def _has_runs(self, target: TrackingTarget, results: SweepResults) -> bool:
        call, tracking = self._writer.call, results.mlflow
        timeout = _CHECK_TIMEOUT_SECONDS if target.database_path is None else _LOCAL_TIMEOUT_SECONDS
        if self._connected_uri != target.uri:
            self._connected_uri = None
            if target.database_path is None:
                self._on_notice(f"Asking MLflow at {target.public_uri} which sweeps it has.")
            with self._limit_request(target, _LOCAL_TIMEOUT_SECONDS):
                call(TrackingClient.import_mlflow)
            copy = None
            if self._copy_directory is not None and target.database_path is not None:
                copy = _copy_database(target, self._copy_directory)
            with self._limit_request(target, timeout):
                call(TrackingClient.connect, copy or target)
            self._connected_uri = target.uri
        with self._limit_request(target, timeout + SEARCH_TIMEOUT_SECONDS_PER_RUN * len(results.runs)):
            complete_ids = call(TrackingClient.list_complete_runs, str(tracking.experiment_id), results.id)
        for run in results.runs:
            if tracking.runs.get(run.id) not in complete_ids:
                return False
            with self._limit_request(target, timeout):
                if not call(TrackingClient.has_files, tracking.runs[run.id], results.get_run_directory(run)):
                    return False
        return True

    @contextmanager
    def _limit_request(self, target: TrackingTarget, timeout: float) -> Iterator[None]:
        """Kill the writer after `timeout` seconds, such as while it obeys a Retry-After, and replace it."""
        writer = self._writer

        def kill_writer() -> None:
            message = f"MLflow at {target.public_uri} did not respond in {timeout:.0f} s."
            self._timeout_errors[target.uri] = message
            writer.kill()

        timer = threading.Timer(timeout, kill_writer)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
            if target.uri in self._timeout_errors:
                writer.close()
                self._writer, self._connected_uri = WriterProcess(), None
