"""Kill-safe creation and migration of MLflow's database, and its update after output_dir moves.

Only the writer subprocess imports this module.
"""

import os
import shlex
import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from mlflow import MlflowClient
from mlflow.db import upgrade
from mlflow.entities import RunInfo
from mlflow.store import db_migrations
from mlflow.utils.file_utils import local_file_uri_to_path
from sqlalchemy import Engine, NullPool, create_engine, event

from orchestrator.errors import OrchestratorError
from orchestrator.storage.locks import WaitPolicy, lock_file
from orchestrator.storage.store import PARTIAL_SUFFIX
from orchestrator.tracking.target import TrackingTarget, to_sqlite_uri

# The Alembic revisions up to MLflow 3.19, oldest first. A test runs our direct writes on each of them.
TESTED_SCHEMA_REVISIONS = """
    bda7b8c39065 cbc13b556ace 770bee3ae1dd a1b2c3d4e5f6 de4033877273 1a0cddfcaa16 534353b11cbc
    71994744cf8e 3da73c924c2f bf29a5ff90ea 1bd49d398cd23 b7c8d9e0f1a2 5d2d30f0abce c9d4e5f6a7b8
    2c33131f4dae d3e4f5a6b7c8 d0e1f2a3b4c5 c8d9e0f1a2b3 1b5f0d9ad7c1 e1f2a3b4c5d6 76601a5f987d
    c3d6457b6d8a a5b4c3d2e1f0 ae8bbe7743c9 7d34483879f0 da6fb0208061 89d3d66ed43f b7e4c1a90f23
    a8b9c0d1e2f3 c1d2e3f4a5b6 c3d9e7f1a2b4 6f8d9c3b2a1e 1971f2d9a75b 17e22815139b b7e2c1a4d9f3
    75868b020152 dc11669786a5 e7d1f4b2a9c6 8b6ad64cb8f5 f4a9b2c7d1e6 e7f8a9b0c1d2 a8f7c2d654e9
""".split()  # noqa: SIM905
_BUSY_TIMEOUT_SECONDS = 20
_LOCK_TIMEOUT_SECONDS = 120


@event.listens_for(Engine, "connect")
def _disable_sqlite_sync(connection: object, _: object) -> None:
    if not isinstance(connection, sqlite3.Connection):
        return
    _, _, path = connection.execute("PRAGMA database_list").fetchone()
    if path.endswith(PARTIAL_SUFFIX):
        # The migrations need not each reach the disk: nothing else opens the file before it is complete.
        connection.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY")


def prepare_database(target: TrackingTarget, on_wait: Callable[[str], None] = lambda message: None) -> None:
    """Create a missing SQLite file, and migrate the default one to the installed MLflow's schema.

    Call this before `MlflowClient`, which migrates any database in place when it lacks a table.
    """
    if (path := target.database_path) is None:
        _check_schema(target)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    policy = WaitPolicy(_LOCK_TIMEOUT_SECONDS, on_wait)
    with lock_file(path.with_name(f".{path.name}.lock"), description=f"the lock on {path}", policy=policy):
        partial_path = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
        partial_path.unlink(missing_ok=True)  # left by a killed process
        if not path.exists():
            _create_database(path, partial_path)
        elif _check_schema(target):
            _migrate_database(path, partial_path)


def open_tested_database(target: TrackingTarget) -> Engine | None:
    """Return an engine for `bulk`, or None if the SQLite database's schema is untested."""
    engine = create_engine(target.uri, connect_args={"timeout": _BUSY_TIMEOUT_SECONDS}, poolclass=NullPool)
    return engine if _read_revision(engine) in TESTED_SCHEMA_REVISIONS else None


def _read_revision(engine: Engine) -> str | None:
    with engine.connect() as connection:
        return MigrationContext.configure(connection).get_current_revision()


def _has_only_our_runs(engine: Engine) -> bool:
    """Whether sweeps created the database, judging by its runs. MLflow cannot open an old schema to tell."""
    query = "SELECT (SELECT COUNT(*) FROM runs), (SELECT COUNT(*) FROM tags WHERE key = 'sweep')"
    with engine.connect() as connection:
        run_count, tagged_count = connection.exec_driver_sql(query).one()
    return bool(0 < run_count == tagged_count)


def _check_schema(target: TrackingTarget) -> bool:
    """Return whether the database needs a migration. Raise if it needs one that we must not run."""
    engine = create_engine(target.uri, poolclass=NullPool)
    revision = _read_revision(engine)
    scripts = ScriptDirectory(db_migrations.__path__[0])
    if revision in (None, scripts.get_current_head()):
        return False
    if revision not in {script.revision for script in scripts.walk_revisions()}:
        raise OrchestratorError(f"a newer MLflow wrote its schema ({revision}). Run: pip install -U mlflow")
    if not (target.is_default and _has_only_our_runs(engine)):
        raise OrchestratorError(
            f"its schema ({revision}) is older than the installed MLflow's. Back it up, then run: "
            + shlex.join(["mlflow", "db", "upgrade", target.public_uri])
        )
    return True


def _create_database(path: Path, partial_path: Path) -> None:
    """MLflow's own creation survives neither a race nor a kill, so create `partial_path` and rename it."""
    MlflowClient(to_sqlite_uri(partial_path))
    with partial_path.open("rb") as file:
        os.fsync(file.fileno())
    partial_path.rename(path)


def _migrate_database(path: Path, partial_path: Path) -> None:
    """MLflow's migrations are not atomic, so migrate a copy and write it back in one transaction.

    Unlike a rename, that is also correct for a dashboard that has `path` open.
    """
    with closing(sqlite3.connect(path, timeout=_BUSY_TIMEOUT_SECONDS)) as connection:
        # Keep the lock until the connection closes: a write between the two copies would be lost.
        connection.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
        try:
            with closing(sqlite3.connect(partial_path)) as copy:
                connection.backup(copy)
                upgrade.main([to_sqlite_uri(partial_path)], standalone_mode=False)
                copy.backup(connection)
        finally:
            partial_path.unlink(missing_ok=True)


def relocate_artifact_uris(path: Path, artifact_root: Path, moved_runs: list[RunInfo]) -> None:
    """Point `moved_runs` and their experiments to `artifact_root` in the database `path`.

    MLflow records absolute URIs and has no API that changes them, so this updates its tables directly. On an
    untested schema it changes nothing, and raises OrchestratorError unless the old URIs still resolve to
    `artifact_root`: new runs would otherwise write their files to the old location.
    """
    if not moved_runs:
        return
    with closing(sqlite3.connect(path, timeout=_BUSY_TIMEOUT_SECONDS)) as connection, connection:
        (revision,) = connection.execute("SELECT version_num FROM alembic_version").fetchone()
        for run in moved_runs:
            directory = artifact_root / run.run_id / "artifacts"
            if revision in TESTED_SCHEMA_REVISIONS:
                connection.execute(
                    "UPDATE runs SET artifact_uri = ? WHERE run_uuid = ?", (directory.as_uri(), run.run_id)
                )
                connection.execute(
                    "UPDATE experiments SET artifact_location = ? WHERE experiment_id = ?",
                    (artifact_root.as_uri(), run.experiment_id),
                )
                continue
            old_directory = Path(local_file_uri_to_path(run.artifact_uri))
            if old_directory.resolve() != directory.resolve():
                raise OrchestratorError(
                    f"output_dir has moved, and the database was left unchanged because its schema "
                    f"{revision} is untested with this release. Move output_dir back, or link to it from "
                    f"{old_directory.parents[2]}"
                )
