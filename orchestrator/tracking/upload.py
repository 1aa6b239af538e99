"""Logs one sweep through the writer. Every step can be repeated after a failure."""

import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from orchestrator.errors import OrchestratorError
from orchestrator.reporting.summary import format_count
from orchestrator.results.layout import UNLOGGED_MARKER
from orchestrator.results.schema import Run, SweepResults
from orchestrator.tracking.client import TrackingClient
from orchestrator.tracking.dashboard import create_saved_views
from orchestrator.tracking.records import create_run_record, create_sweep_record, create_verdict_tags
from orchestrator.tracking.writer import WriterProcess

REQUEST_TIMEOUT_SECONDS = 10.0
SEARCH_TIMEOUT_SECONDS_PER_RUN = 0.1
_RUN_TIMEOUT_SECONDS = 20.0  # in addition to the upload time of the run's files
_MIN_UPLOAD_BYTES_PER_SECOND = 250_000
_MAX_BULK_RUNS = 250  # limits how long the database is locked
_MAX_REFUSAL_SECONDS = 30.0  # a server that refuses every run for this long is treated as unavailable


class SweepUpload:
    """One attempt to log `results`. The constructor sets `results.mlflow` to what MLflow already has.

    `limit_request(timeout)` is entered around each group of requests, with the seconds that they may take.
    """

    def __init__(
        self,
        writer: WriterProcess,
        results: SweepResults,
        limit_request: Callable[[float], AbstractContextManager[None]],
    ) -> None:
        self._call, self._results, self._limit_request = writer.call, results, limit_request
        self._refusals: dict[str, str] = {}  # error messages by run id
        self._logged_states: dict[str, tuple[dict[str, str], set[str]]] = {}  # tags and artifacts by run id
        tracking = results.mlflow
        with limit_request(REQUEST_TIMEOUT_SECONDS + SEARCH_TIMEOUT_SECONDS_PER_RUN * len(tracking.runs)):
            name, self._experiment_id = self._call(TrackingClient.open_experiment, tracking.experiment)
            tracking.experiment, tracking.experiment_id = name, self._experiment_id
            tracking.runs, self._partial_runs = self._call(
                TrackingClient.reconcile_runs, self._experiment_id, results.id
            )
            self._can_bulk_write = self._call(TrackingClient.can_bulk_write, self._experiment_id)

    def log_runs(self, runs: Iterable[Run]) -> None:
        """Log those of `runs` that MLflow lacks. `finish` reports those that it refuses."""
        logged_ids = self._results.mlflow.runs
        runs = [run for run in runs if run.id not in logged_ids and run.id not in self._refusals]
        if self._can_bulk_write:
            new_runs = [run for run in runs if run.id not in self._partial_runs]
            for start in range(0, len(new_runs), _MAX_BULK_RUNS):
                self._log_in_bulk(new_runs[start : start + _MAX_BULK_RUNS])
        deadline = time.monotonic() + _MAX_REFUSAL_SECONDS
        # A partial run may have been refused before, so it must not precede the others.
        for run in sorted(runs, key=lambda run: run.id in self._partial_runs):
            if run.id in logged_ids:
                continue
            try:
                self._log_run(run)
                deadline = time.monotonic() + _MAX_REFUSAL_SECONDS
            except OrchestratorError as error:
                if time.monotonic() > deadline:
                    raise
                with self._limit_request(REQUEST_TIMEOUT_SECONDS):  # raises in an outage
                    self._call(TrackingClient.open_experiment, self._results.mlflow.experiment)
                self._refusals[run.id] = str(error)

    def finish(self) -> None:
        """Log the final verdicts and the sweep's own run. Remove the marker unless a run was refused."""
        results = self._results
        if results.id not in results.mlflow.runs:
            self._update_logged_runs()
            with self._limit_request(_compute_upload_timeout(results.directory)):
                self._log_sweep_run()
        results.save()
        if self._refusals:
            run_id, error = next(iter(self._refusals.items()))
            raise OrchestratorError(
                f"{format_count(len(self._refusals), 'run')} refused, and the others logged. "
                f"Run {run_id}: {error}"
            )
        (results.directory / UNLOGGED_MARKER).unlink(missing_ok=True)

    def _log_run(self, run: Run) -> None:
        record, directory = create_run_record(run, self._results), self._results.get_run_directory(run)
        state = record.tags, set(run.artifacts)
        with self._limit_request(_compute_upload_timeout(directory)):
            mlflow_run_id, artifact_uri = self._call(
                TrackingClient.write_run, self._experiment_id, record, self._partial_runs.get(run.id)
            )
            self._call(TrackingClient.log_directory, mlflow_run_id, artifact_uri, directory)
            self._call(TrackingClient.end_runs, {mlflow_run_id: _get_run_status(run)})
        self._results.mlflow.runs[run.id], self._logged_states[run.id] = mlflow_run_id, state

    def _log_in_bulk(self, runs: list[Run]) -> None:
        """After a failed copy, the remaining runs stay partial, and `_log_run` completes them."""
        artifact_names = {run.id: set(run.artifacts) for run in runs}
        records = [create_run_record(run, self._results) for run in runs]
        with self._limit_request(_RUN_TIMEOUT_SECONDS):
            inserted_runs = self._call(TrackingClient.insert_runs, self._experiment_id, records)
        for run, record, (mlflow_run_id, _) in zip(runs, records, inserted_runs, strict=True):
            self._partial_runs[run.id] = mlflow_run_id
            self._logged_states[run.id] = record.tags, artifact_names[run.id]
        copied_runs = {}
        with suppress(OrchestratorError):
            for run, (mlflow_run_id, artifact_uri) in zip(runs, inserted_runs, strict=True):
                directory = self._results.get_run_directory(run)
                with self._limit_request(_RUN_TIMEOUT_SECONDS):
                    self._call(TrackingClient.log_directory, mlflow_run_id, artifact_uri, directory)
                copied_runs[mlflow_run_id] = run
        with self._limit_request(_RUN_TIMEOUT_SECONDS):
            statuses = {mlflow_run_id: _get_run_status(run) for mlflow_run_id, run in copied_runs.items()}
            self._call(TrackingClient.end_runs, statuses)
        self._results.mlflow.runs.update({run.id: mlflow_id for mlflow_id, run in copied_runs.items()})

    def _update_logged_runs(self) -> None:
        """Log what selection, gates and the layer ranking added after a run was logged."""
        results, tags_by_run = self._results, {}
        for run in results.runs:
            if (mlflow_run_id := results.mlflow.runs.get(run.id)) is None:
                continue
            # An earlier attempt logged a run without a state, and only a ranking can have been added since.
            tags, artifacts = self._logged_states.get(run.id, ({}, set(run.artifacts) - {"ranking"}))
            if changed_tags := dict(create_verdict_tags(run, results).items() - tags.items()):
                tags_by_run[mlflow_run_id] = changed_tags
            for name in run.artifacts.keys() - artifacts:
                with self._limit_request(_RUN_TIMEOUT_SECONDS):
                    self._call(TrackingClient.log_file, mlflow_run_id, results.get_artifact_path(run, name))
        batches = [tags_by_run] if self._can_bulk_write else [dict([item]) for item in tags_by_run.items()]
        for batch in batches:
            with self._limit_request(_RUN_TIMEOUT_SECONDS):
                self._call(TrackingClient.set_run_tags, batch)

    def _log_sweep_run(self) -> None:
        results = self._results
        for key, value in create_saved_views(results).items():
            # A server can limit the tags of an experiment, or who may set them. The runs matter more.
            with suppress(OrchestratorError):
                self._call(TrackingClient.set_experiment_tag, self._experiment_id, key, value)
        mlflow_run_id, _ = self._call(
            TrackingClient.write_run,
            self._experiment_id,
            create_sweep_record(results),
            self._partial_runs.get(results.id),
        )
        results.mlflow.runs[results.id] = mlflow_run_id
        results.save()  # so that the uploaded results.json has every MLflow id
        for path in results.directory.iterdir():
            if path.is_file() and not path.name.startswith("."):
                self._call(TrackingClient.log_file, mlflow_run_id, path)
        status = "FAILED" if results.exit_status else "FINISHED"
        self._call(
            TrackingClient.end_runs, {mlflow_run_id: "KILLED" if results.status == "interrupted" else status}
        )


def _get_run_status(run: Run) -> str:
    return "FINISHED" if run.status == "ok" else "FAILED"


def _compute_upload_timeout(directory: Path) -> float:
    total_bytes = sum(path.stat().st_size for path in directory.iterdir())
    return _RUN_TIMEOUT_SECONDS + total_bytes / _MIN_UPLOAD_BYTES_PER_SECOND
