"""The recorded mlflow.db has the schema of MLflow 3.1, which every supported release has to migrate."""

import resource
import signal
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing

import pytest

from orchestrator.errors import OrchestratorError
from orchestrator.results.layout import OutputLayout
from orchestrator.tracking.commands import open_sweep_checker
from orchestrator.tracking.database import prepare_database
from orchestrator.tracking.target import TrackingTarget
from tests.conftest import REPOSITORY_ROOT

ARCHIVE_PATH = REPOSITORY_ROOT / "tests/compatibility/format-1.tar.xz"
OVERRIDES = ["model.path=net.onnx", "model.calib_data=calib.npz", "model.eval_data=eval.npz", "max_drop=100"]
OVERRIDES += ["backend=simulate", "repair=never"]
PREPARE_DATABASE = """
import os, resource, signal, sys
from pathlib import Path
from sqlalchemy import Engine, event
from orchestrator.config.schema import MlflowConfig
from orchestrator.tracking import database
from orchestrator.tracking.target import TrackingTarget

kill_point, output_dir = sys.argv[1], Path("outputs").absolute()
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)

def limit_file_size(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

@event.listens_for(Engine, "after_cursor_execute")
def kill_after_schema_change(connection, cursor, statement, *_):
    if kill_point == "migration" and statement.lstrip().startswith("ALTER TABLE"):
        os.kill(os.getpid(), signal.SIGKILL)

def upgrade_then_limit(*arguments, upgrade=database.upgrade.main, **options):
    upgrade(*arguments, **options)
    # The journal of the old pages fits, and the migrated database's last page does not.
    limit_file_size(next(output_dir.glob(".*.partial")).stat().st_size - 1)

if kill_point == "copy":
    limit_file_size((output_dir / "mlflow.db").stat().st_size // 2)
elif kill_point == "write-back":
    database.upgrade.main = upgrade_then_limit
database.prepare_database(TrackingTarget.from_config(MlflowConfig(), output_dir))
"""


@pytest.fixture
def released_output(cli):
    """A recorded output_dir, extracted with its inputs into the command's working directory."""
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(cli.directory, filter="data")
    return cli.output_dir


def dump_database(output_dir):
    with closing(sqlite3.connect(output_dir / "mlflow.db")) as database:
        return list(database.iterdump())


def read_runs(output_dir):
    queries = ("run_uuid, name, status FROM runs", "run_uuid, key, value FROM metrics")
    queries += ("run_uuid, key, value FROM params", "run_uuid, key, value FROM tags")
    with closing(sqlite3.connect(output_dir / "mlflow.db")) as database:
        return {row for query in queries for row in database.execute(f"SELECT {query}")}


def test_sweep_migrates_the_default_database_and_keeps_its_runs(cli, released_output):
    recorded_rows = read_runs(released_output)
    sweep = cli.run_command(*OVERRIDES)
    assert "did not accept" not in sweep.output
    assert recorded_rows < (rows := read_runs(released_output))
    assert set(sweep.results["mlflow"]["runs"].values()) <= {row[0] for row in rows}
    assert len(sweep.results["mlflow"]["runs"]) == 3


@pytest.mark.parametrize("kill_point", ["copy", "migration", "write-back"])
def test_killed_migration_loses_nothing_and_is_repeated(cli, released_output, kill_point):
    recorded_dump, recorded_rows = dump_database(released_output), read_runs(released_output)
    process = subprocess.run(
        [sys.executable, "-B", "-c", PREPARE_DATABASE, kill_point],
        cwd=cli.directory,
        env=cli.env | {"MLFLOW_DISABLE_TELEMETRY": "true"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CORE, (0, 0)),
        capture_output=True,
    )
    assert -process.returncode in (signal.SIGKILL, signal.SIGXFSZ), process.stderr
    assert (released_output / "mlflow.db-journal").exists() == (kill_point == "write-back")
    assert dump_database(released_output) == recorded_dump

    cli.run_command("log")
    assert recorded_rows <= read_runs(released_output)
    assert not list(released_output.glob("*.partial*"))


@pytest.mark.parametrize("source", ["setting", "environment"])
def test_named_database_is_never_migrated(cli, released_output, source):
    recorded_dump, tracking_uri = dump_database(released_output), f"sqlite:///{released_output}/mlflow.db"
    arguments = [f"mlflow.tracking_uri={tracking_uri}"] if source == "setting" else []
    if source == "environment":
        cli.env["MLFLOW_TRACKING_URI"] = tracking_uri
    assert f"mlflow db upgrade {tracking_uri}" in cli.run_command(*OVERRIDES, *arguments).output
    assert "mlflow db upgrade" in cli.run_command("log", expected_status=1).output
    assert dump_database(released_output) == recorded_dump


def test_database_of_a_newer_mlflow_is_left_unchanged(cli, released_output):
    with closing(sqlite3.connect(released_output / "mlflow.db")) as database, database:
        database.execute("UPDATE alembic_version SET version_num = 'ffffffffffff'")
    expected_dump = dump_database(released_output)
    assert "a newer MLflow" in cli.run_command("log", expected_status=1).output
    assert dump_database(released_output) == expected_dump


def test_database_with_a_run_that_no_sweep_logged_is_not_migrated(released_output):
    with closing(sqlite3.connect(released_output / "mlflow.db")) as connection, connection:
        connection.execute("INSERT INTO runs (run_uuid, experiment_id) VALUES ('training', 0)")
    expected_dump = dump_database(released_output)
    with pytest.raises(OrchestratorError, match="mlflow db upgrade"):
        prepare_database(TrackingTarget(f"sqlite:///{released_output}/mlflow.db", released_output, True))
    assert dump_database(released_output) == expected_dump


def test_dry_run_check_of_an_old_and_moved_database_succeeds_and_changes_nothing(released_output):
    def read_files():
        return {path: path.read_bytes() for path in released_output.rglob("*") if path.is_file()}

    expected_files = read_files()
    with open_sweep_checker(OutputLayout(released_output), dry_run=True) as check_sweep:
        assert check_sweep((released_output / "latest").resolve()) is None
    assert read_files() == expected_files
