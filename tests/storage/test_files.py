import os

import pytest

from orchestrator.errors import OrchestratorError
from orchestrator.storage.files import export_file, remove_partial_files, verify_file
from orchestrator.storage.hashing import hash_file

LARGE_BYTES = 1 << 20


def export_new_file(directory, size):
    source, destination = directory / "stored", directory / "exported"
    source.write_bytes(b"x" * size)
    export_file(source, destination)
    assert destination.read_bytes() == b"x" * size
    return source, destination


@pytest.mark.parametrize(
    ("size", "user_id", "is_writable_after_chmod"),
    [(10, 1000, False), (LARGE_BYTES, 0, True), (LARGE_BYTES, 1000, True)],
    ids=["small file", "root", "chmod is ignored"],
)
def test_write_to_exported_file_does_not_change_its_source(
    tmp_path, monkeypatch, size, user_id, is_writable_after_chmod
):
    monkeypatch.setattr(os, "geteuid", lambda: user_id)
    monkeypatch.setattr(os, "access", lambda *_: is_writable_after_chmod)
    source, destination = export_new_file(tmp_path, size)
    destination.write_text("edited")
    assert source.read_bytes() == b"x" * size
    assert {path.name for path in tmp_path.iterdir()} == {"stored", "exported"}


def test_large_file_is_exported_as_read_only_link_when_permissions_bind_the_user(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(os, "access", lambda path, _: bool(path.stat().st_mode & 0o222))
    source, destination = export_new_file(tmp_path, LARGE_BYTES)
    assert destination.samefile(source)
    assert not destination.stat().st_mode & 0o222


def test_remove_partial_files_keeps_files_that_other_programs_named(tmp_path):
    user_names = {".notes.partial", "download.partial", f"{'a' * 32}.partial"}
    for name in (*user_names, f".{'a' * 32}.partial"):
        (tmp_path / name).touch()
    remove_partial_files(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == user_names


def test_verify_file_raises_when_file_is_changed_or_removed(tmp_path):
    (path := tmp_path / "model.engine").write_text("valid")
    verify_file(path, digest := hash_file(path))
    path.write_text("wrong")
    with pytest.raises(OrchestratorError, match=r"model\.engine has changed"):
        verify_file(path, digest)
    path.unlink()
    with pytest.raises(OrchestratorError, match=r"model\.engine has been removed"):
        verify_file(path, digest)
