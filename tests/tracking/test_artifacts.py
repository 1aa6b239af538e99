import os
import shutil
from contextlib import suppress

import pytest

from orchestrator.tracking.artifacts import copy_artifacts

ENGINE = bytes(range(256)) * 5000


@pytest.fixture
def log_run(tmp_path):
    (source := tmp_path / "trial").mkdir()

    def copy_run(run_id, engine=ENGINE):
        (source / "engine").write_bytes(engine)
        (source / "config").write_text(run_id)
        copy_artifacts(source, destination := tmp_path / "mlartifacts" / run_id, tmp_path / "mlartifacts")
        assert ((destination / "engine").read_bytes(), (destination / "config").read_text()) == (
            engine,
            run_id,
        )
        return destination / "engine"

    return copy_run


def test_editing_one_runs_artifact_leaves_the_other_runs_unchanged(log_run, tmp_path):
    first, second = log_run("a"), log_run("b")
    with suppress(PermissionError):
        second.write_bytes(b"edited")
    assert first.read_bytes() == (tmp_path / "trial/engine").read_bytes() == ENGINE


@pytest.mark.skipif(os.geteuid() == 0, reason="permissions do not bind root, whose files are copied")
def test_large_file_is_linked_between_runs_but_not_to_the_sweep_directory(log_run):
    first, second, other = log_run("a"), log_run("b"), log_run("c", ENGINE[::-1])
    assert first.samefile(second)
    assert (first.read_bytes(), first.stat().st_nlink, other.stat().st_nlink) == (ENGINE, 2, 1)


def test_copying_a_run_again_leaves_other_runs_unchanged(log_run):
    first, _, _ = log_run("a"), log_run("b"), log_run("b", ENGINE[::-1])
    assert first.read_bytes() == ENGINE


def test_modified_or_deleted_copy_is_not_linked(log_run):
    log_run("a").write_bytes(ENGINE[::-1])
    shutil.rmtree(log_run("b").parent)
    assert log_run("c").stat().st_nlink == 1
