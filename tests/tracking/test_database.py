"""The SQLite database of an output_dir that is moved or copied."""

import shutil
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import alembic.command
import pytest
import sqlalchemy
from alembic.script import ScriptDirectory
from mlflow.store.db.utils import _get_alembic_config
from mlflow.store.tracking.dbmodels.initial_models import Base

from orchestrator.errors import OrchestratorError
from orchestrator.results.layout import OutputLayout
from orchestrator.tracking import bulk, database
from orchestrator.tracking.client import TrackingClient
from orchestrator.tracking.commands import log_sweep
from orchestrator.tracking.run_record import RunRecord
from orchestrator.tracking.target import TrackingTarget, to_sqlite_uri
from tests.harness import FAST_OVERRIDES, search_mlflow_runs
from tests.models import save_model_and_data
from tests.results.factories import finalize_sweep, make_results, make_trial


def test_moved_output_dir_keeps_its_artifacts_and_the_old_path_is_not_recreated(cli):
    overrides = [*save_model_and_data(cli.directory), *FAST_OVERRIDES]
    first_sweep_id = cli.run_command(*overrides).sweep_directory.name
    moved_directory = cli.output_dir.rename(cli.directory / "moved")
    cli.run_command(*overrides, "calib.algo=mse", "output_dir=moved")

    runs = search_mlflow_runs(moved_directory)
    assert len(runs) == 6
    for run in runs:
        assert (
            run.info.artifact_uri
            == (moved_directory / "mlartifacts" / run.info.run_id / "artifacts").as_uri()
        )
    assert "are logged to MLflow" in cli.run_command("log", f"moved/sweeps/{first_sweep_id}").output
    assert "the runs' files of 1 sweep" in cli.run_command("prune", "moved", "--sweep-days", 0).output
    assert not cli.output_dir.exists()

    shutil.copytree(moved_directory, cli.output_dir)  # follows the link `latest`
    assert (
        "expected a link to the latest sweep, got a directory"
        in cli.run_command(*overrides, expected_status=2).output
    )


@pytest.fixture
def output_directory(tmp_path):
    """An output directory with one logged sweep."""
    layout = OutputLayout(tmp_path / "outputs")
    results = finalize_sweep(make_results(make_trial()), layout.sweeps_directory / "night-1")
    assert log_sweep(results.directory, to_sqlite_uri(layout.root / "mlflow.db"))[1] is None
    return layout.root


def open_database(output_directory):
    """Connect in this process, where monkeypatching applies."""
    TrackingClient().connect(TrackingTarget(to_sqlite_uri(output_directory / "mlflow.db"), output_directory))


def test_database_is_not_accessed_directly_unless_output_dir_has_moved(output_directory, monkeypatch):
    def fail_to_connect(*_, **__):
        pytest.fail("the database was opened without MLflow")

    monkeypatch.setattr(database, "sqlite3", SimpleNamespace(**vars(sqlite3) | {"connect": fail_to_connect}))
    open_database(output_directory)


def test_untested_schema_is_left_unchanged_until_the_old_path_is_linked(output_directory, monkeypatch):
    monkeypatch.setattr(database, "TESTED_SCHEMA_REVISIONS", ())
    moved_directory = output_directory.rename(output_directory.with_name("moved"))
    content = (moved_directory / "mlflow.db").read_bytes()
    with pytest.raises(OrchestratorError, match=r"output_dir has moved.* is untested") as raised:
        open_database(moved_directory)
    assert str(raised.value).endswith(f"link to it from {output_directory}")
    assert not output_directory.exists()

    output_directory.symlink_to(moved_directory)
    open_database(moved_directory)
    assert (moved_directory / "mlflow.db").read_bytes() == content


def test_direct_writes_change_only_their_runs_on_every_tested_schema(tmp_path):
    path = tmp_path / "mlflow.db.partial"  # for which the migrations are not synced to disk
    config = _get_alembic_config(to_sqlite_uri(path))
    engine = sqlalchemy.create_engine(to_sqlite_uri(path), poolclass=sqlalchemy.NullPool)
    Base.metadata.create_all(engine)
    with closing(sqlite3.connect(path)) as connection, connection:
        for experiment_id, name in enumerate(["moved", "other"], 1):
            connection.execute(
                "INSERT INTO experiments (experiment_id, name, artifact_location) VALUES (?, ?, 'old')",
                (experiment_id, name),
            )
            connection.execute(
                "INSERT INTO runs (experiment_id, run_uuid, artifact_uri) VALUES (?, ?, 'old')",
                (experiment_id, name),
            )
    installed_revisions = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
    revisions = [revision for revision in database.TESTED_SCHEMA_REVISIONS if revision in installed_revisions]
    assert revisions
    for revision in revisions:
        alembic.command.upgrade(config, revision)
        root = tmp_path / revision
        database.relocate_artifact_uris(path, root, [SimpleNamespace(run_id="moved", experiment_id="1")])
        with closing(sqlite3.connect(path)) as connection:
            rows = connection.execute(
                "SELECT artifact_location, artifact_uri FROM runs JOIN experiments USING (experiment_id) "
                "WHERE run_uuid IN ('moved', 'other') ORDER BY experiment_id"
            ).fetchall()
        assert rows == [(root.as_uri(), (root / "moved/artifacts").as_uri()), ("old", "old")], revision

        ((run_id, _),) = bulk.insert_runs(
            engine, "1", root, [RunRecord("run", {"p": "1"}, {"m": 2}, {"t": "a"}, 0)]
        )
        bulk.set_tags(engine, {run_id: {"t": "b"}})
        bulk.end_runs(engine, {run_id: "FINISHED"})
        with closing(sqlite3.connect(path)) as connection:
            rows = connection.execute(
                "SELECT status, params.value, latest_metrics.value, tags.value FROM runs "
                "JOIN params USING (run_uuid) JOIN latest_metrics USING (run_uuid) "
                "JOIN tags USING (run_uuid) WHERE run_uuid = ? AND tags.key = 't'",
                [run_id],
            ).fetchall()
        assert rows == [("FINISHED", "1", 2, "b")], revision
