"""The MLflow operations that the writer subprocess executes. Each can be repeated after any failure.

The parent imports this module to name the operations, so MLflow is imported inside them.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from fnmatch import fnmatchcase
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.process import pause_garbage_collection
from orchestrator.storage.locks import CPU, WaitPolicy, lock_device
from orchestrator.tracking.artifacts import copy_artifacts

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from sqlalchemy import Engine

    from orchestrator.tracking.run_record import RunRecord
    from orchestrator.tracking.target import TrackingTarget

_CPU_LOCK_TIMEOUT_SECONDS = 60.0


class TrackingClient:
    """The writer's state. Call `connect` before any operation except `import_mlflow`.

    `on_wait` receives a description of any lock that an operation waits for.
    """

    _client: MlflowClient
    _target: TrackingTarget
    _bulk_engine: Engine | None  # for SQLite with a tested schema

    def __init__(self, on_wait: Callable[[str], None] = lambda message: None) -> None:
        self._on_wait = on_wait

    def import_mlflow(self) -> None:
        """Import MLflow, which takes seconds that must not count against a server's timeout."""
        with self._share_cpu(), pause_garbage_collection():
            importlib.import_module("mlflow")

    def connect(self, target: TrackingTarget) -> None:
        """Open `target`. A database is first created or migrated, and updated if output_dir has moved."""
        self._target, self._bulk_engine, root = target, None, target.artifact_root
        with self._share_cpu_if_local(), pause_garbage_collection():
            from mlflow import MlflowClient

            if root is not None:
                from orchestrator.tracking import database  # a server needs no SQLAlchemy

                database.prepare_database(target, self._on_wait)
            self._client = MlflowClient(target.uri)
            if root is not None and target.database_path is not None:
                database.relocate_artifact_uris(target.database_path, root, self._find_moved_runs(root))
                self._bulk_engine = database.open_tested_database(target)

    def open_experiment(self, name: str) -> tuple[str, str]:
        """Return the name and id of the experiment `name`, or of its successor if it was deleted."""
        from mlflow.exceptions import MlflowException

        name = self._target.qualify_experiment_name(name)
        try:
            return self._get_or_create_experiment(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
            return self._get_or_create_experiment(name)  # a concurrent sweep created it

    def reconcile_runs(self, experiment_id: str, sweep_id: str) -> tuple[dict[str, str], dict[str, str]]:
        """Delete duplicate runs of a sweep. Returns its complete and its partial runs' MLflow ids by ours."""
        complete_runs: dict[str, str] = {}
        partial_runs: dict[str, str] = {}
        for run in self._search_sweep_runs(experiment_id, sweep_id):
            run_id = run.data.tags["id"]
            # A request that was retried after a timeout may have created the run twice.
            if run_id in partial_runs:
                self._client.delete_run(partial_runs.pop(run_id))
            if run.info.status != "RUNNING":
                complete_runs[run_id] = run.info.run_id
            elif run_id in complete_runs:
                self._client.delete_run(run.info.run_id)
            else:
                partial_runs[run_id] = run.info.run_id
        return complete_runs, partial_runs

    def can_bulk_write(self, experiment_id: str) -> bool:
        """Whether `insert_runs` applies: the schema is tested, and the experiment's files are local."""
        root = self._target.artifact_root
        if self._bulk_engine is None or root is None:
            return False
        return bool(self._client.get_experiment(experiment_id).artifact_location == root.as_uri())

    def insert_runs(self, experiment_id: str, records: list[RunRecord]) -> list[tuple[str, str]]:
        """Do what `write_run` does for new runs, in one transaction. Requires `can_bulk_write`."""
        from orchestrator.tracking import bulk

        assert self._bulk_engine is not None
        assert self._target.artifact_root is not None
        with self._share_cpu():
            return bulk.insert_runs(self._bulk_engine, experiment_id, self._target.artifact_root, records)

    def write_run(self, experiment_id: str, record: RunRecord, mlflow_run_id: str | None) -> tuple[str, str]:
        """Write `record` to the run `mlflow_run_id`, or to a new one. Returns its id and artifact URI."""
        from mlflow.entities import Metric, Param, RunTag

        with self._share_cpu_if_local():
            if mlflow_run_id is None:  # passing the tags here saves MLflow a transaction
                run = self._client.create_run(experiment_id, tags=record.tags, run_name=record.name)
            else:
                run = self._client.get_run(mlflow_run_id)
            self._client.log_batch(
                run.info.run_id,
                [Metric(key, value, record.timestamp_ms, 0) for key, value in record.metrics.items()],
                [Param(key, value) for key, value in record.params.items()],
                [RunTag(key, value) for key, value in record.tags.items() if mlflow_run_id],
            )
        return run.info.run_id, run.info.artifact_uri

    def log_directory(self, mlflow_run_id: str, artifact_uri: str, directory: Path) -> None:
        root = self._target.artifact_root
        if root is not None and artifact_uri == (destination := root / mlflow_run_id / "artifacts").as_uri():
            with self._share_cpu():
                copy_artifacts(directory, destination, root)
        else:
            self._client.log_artifacts(mlflow_run_id, str(directory))

    def log_file(self, mlflow_run_id: str, path: Path) -> None:
        self._client.log_artifact(mlflow_run_id, str(path))

    def end_runs(self, statuses: dict[str, str]) -> None:
        """Set the final status of each run, by its MLflow id."""
        if self._bulk_engine is not None:
            from orchestrator.tracking import bulk

            bulk.end_runs(self._bulk_engine, statuses)
            return
        for mlflow_run_id, status in statuses.items():
            self._client.set_terminated(mlflow_run_id, status)

    def set_run_tags(self, tags_by_run: dict[str, dict[str, str]]) -> None:
        """Add or replace tags of each run, by its MLflow id."""
        from mlflow.entities import RunTag

        if self._bulk_engine is not None:
            from orchestrator.tracking import bulk

            bulk.set_tags(self._bulk_engine, tags_by_run)
            return
        for mlflow_run_id, tags in tags_by_run.items():
            self._client.log_batch(mlflow_run_id, tags=[RunTag(key, value) for key, value in tags.items()])

    def set_experiment_tag(self, experiment_id: str, key: str, value: str) -> None:
        self._client.set_experiment_tag(experiment_id, key, value)

    def list_complete_runs(self, experiment_id: str, sweep_id: str) -> set[str]:
        """Return the MLflow ids of a sweep's runs that are neither RUNNING nor deleted."""
        runs = self._search_sweep_runs(experiment_id, sweep_id)
        return {run.info.run_id for run in runs if run.info.status != "RUNNING"}

    def has_files(self, mlflow_run_id: str, directory: Path) -> bool:
        """Whether the run has an artifact of the same name and size as each file in `directory`."""
        sizes = {file.path: file.file_size for file in self._client.list_artifacts(mlflow_run_id)}
        return all(sizes.get(path.name) == path.stat().st_size for path in directory.glob("*"))

    def _share_cpu(self) -> AbstractContextManager[None]:
        """Keep local work from disturbing an engine's benchmark. Never make a network call inside this.

        Operations are short, so they wait only for a benchmark in progress, and not for one that is queued.
        """
        policy = WaitPolicy(_CPU_LOCK_TIMEOUT_SECONDS, self._on_wait)
        return lock_device(CPU, shared=True, policy=policy, skip_gate=True)

    def _share_cpu_if_local(self) -> AbstractContextManager[None]:
        return nullcontext() if self._target.database_path is None else self._share_cpu()

    def _get_or_create_experiment(self, name: str) -> tuple[str, str]:
        # A deleted experiment keeps its name, and restoring it would bring back runs that the user deleted.
        for candidate in (name if number == 1 else f"{name}-{number}" for number in count(1)):
            experiment = self._client.get_experiment_by_name(candidate)
            if experiment is None:
                tags = {"mlflow.experimentKind": "custom_model_development"}  # opens on runs, not on traces
                location = root.as_uri() if (root := self._target.artifact_root) else None
                return candidate, str(self._client.create_experiment(candidate, location, tags))
            if experiment.lifecycle_stage == "active":
                return candidate, str(experiment.experiment_id)
        raise AssertionError

    def _search_sweep_runs(self, experiment_id: str, sweep_id: str) -> Iterator[Any]:
        return _iterate_pages(
            partial(self._client.search_runs, [experiment_id], f"tags.sweep = '{sweep_id}'")
        )

    def _find_moved_runs(self, artifact_root: Path) -> list[Any]:
        """Return the RunInfo of each of our runs with files in `artifact_root` but a URI elsewhere."""
        from mlflow.entities import ViewType

        experiment_ids = [
            experiment.experiment_id
            for experiment in _iterate_pages(partial(self._client.search_experiments, ViewType.ALL))
            if experiment.artifact_location != artifact_root.as_uri()
            and fnmatchcase(experiment.artifact_location or "", f"file:*/{artifact_root.name}")
        ]
        if not experiment_ids:
            return []
        runs = _iterate_pages(partial(self._client.search_runs, experiment_ids, run_view_type=ViewType.ALL))
        return [
            run.info
            for run in runs
            if "sweep" in run.data.tags and (artifact_root / run.info.run_id / "artifacts").is_dir()
        ]


def _iterate_pages(search: Callable[..., Any]) -> Iterator[Any]:
    token = None
    while True:
        page = search(page_token=token)
        yield from page
        if not (token := page.token):
            return
