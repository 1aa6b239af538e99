import errno
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Barrier

import pytest

from orchestrator.storage.store import MANIFEST_FILE, Store, StoreKey, link_file, write_atomically
from tests.conftest import REPOSITORY_ROOT

KEY = StoreKey("build", "a" * 32)
KILL_DURING_COMPUTATION = """
import os, sys
from pathlib import Path
from orchestrator.storage.store import Store, StoreKey

Store(Path(sys.argv[1])).get_or_create_entry(StoreKey("build", "a" * 32), lambda _: os.kill(os.getpid(), 9))
"""


def write_engine(directory):
    (directory / "engine").write_text("valid")
    return 7


def fail_test(_):
    pytest.fail("the entry was recomputed")


def test_entry_is_computed_once_for_concurrent_requests(tmp_path):
    barrier, computed_directories = Barrier(4, timeout=60), []

    @contextmanager
    def wait_at_barrier():
        if not computed_directories:
            barrier.wait()
        yield

    def compute_after_barrier(directory):
        barrier.wait()
        computed_directories.append(directory)
        return write_engine(directory)

    def request_entry(_):
        return Store(tmp_path).get_or_create_entry(KEY, compute_after_barrier, wait_at_barrier)

    with ThreadPoolExecutor(4) as pool:
        entries = list(pool.map(request_entry, range(4)))
    assert len(computed_directories) == 1
    assert [entry.decode_value(int) for entry in entries] == [7] * 4


def test_failed_computation_stores_nothing(tmp_path):
    with pytest.raises(ZeroDivisionError):
        Store(tmp_path).get_or_create_entry(KEY, lambda directory: write_engine(directory) / 0)
    assert Store(tmp_path).find_entry(KEY) is None
    assert not list((tmp_path / "work").iterdir())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("engine", None),
        ("engine", b"val"),
        ("engine", b"wrong"),
        (MANIFEST_FILE, b""),
        (MANIFEST_FILE, b'{"files":{"\xff"'),
    ],
)
def test_corrupt_entry_is_recomputed(tmp_path, name, content):
    store = Store(tmp_path)
    file = store.get_or_create_entry(KEY, write_engine).directory / name
    file.unlink()
    if content is not None:
        file.write_bytes(content)
        os.utime(file, (1, 1))  # the file system's clock may not have advanced since the first write
    assert store.find_entry(KEY) is None
    assert (store.get_or_create_entry(KEY, write_engine).directory / "engine").read_text() == "valid"


def test_entry_is_recomputed_when_corrupt_file_keeps_its_size_and_time(tmp_path):
    store = Store(tmp_path)
    file = store.get_or_create_entry(KEY, write_engine).directory / "engine"
    stat = file.stat()
    file.write_bytes(bytes(stat.st_size))
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert store.find_entry(KEY, verify=True) is None
    assert (store.get_or_create_entry(KEY, write_engine).directory / "engine").read_text() == "valid"


def test_remove_stale_entries_keeps_users_lock_files_and_directories(tmp_path):
    paths = [tmp_path / "work" / name for name in ("poetry.lock", "poetry/poem.txt", f"{'a' * 32}.lock")]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("" if path.stem == "poetry" else "text")
    Store(tmp_path).remove_stale_entries()
    assert all(path.exists() for path in paths)


def test_entry_is_reused_when_only_modification_times_differ(tmp_path):
    os.utime(Store(tmp_path).get_or_create_entry(KEY, write_engine).directory / "engine", (1, 1))
    assert Store(tmp_path).get_or_create_entry(KEY, fail_test).decode_value(int) == 7


def test_remove_stale_entries_removes_only_directories_of_killed_processes(tmp_path):
    process = subprocess.run([sys.executable, "-c", KILL_DURING_COMPUTATION, tmp_path], cwd=REPOSITORY_ROOT)
    assert process.returncode == -signal.SIGKILL
    store = Store(tmp_path)
    with store.create_temp_directory() as active_directory:
        assert len(list((tmp_path / "work").iterdir())) == 4
        store.remove_stale_entries()
        assert {path.stem for path in (tmp_path / "work").iterdir()} == {active_directory.name}
        assert active_directory.is_dir()


def test_exclusive_store_lock_fails_while_shared_locks_are_held(tmp_path):
    store = Store(tmp_path)
    with (
        store.lock_store(),
        store.lock_store(),
        pytest.raises(BlockingIOError),
        store.lock_store(exclusive=True),
    ):
        pass


def test_link_file_copies_when_hard_links_are_unsupported(tmp_path, monkeypatch):
    def raise_permission_error(*_):
        raise OSError(errno.EPERM, "hard links are unsupported")

    monkeypatch.setattr(Path, "hardlink_to", raise_permission_error)
    write_engine(tmp_path)
    link_file(tmp_path / "engine", tmp_path / "copy")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {
        "engine": "valid",
        "copy": "valid",
    }


def test_failed_atomic_write_names_destination_and_leaves_no_partial_file(tmp_path):
    (tmp_path / "existing").mkdir()
    with pytest.raises(IsADirectoryError) as raised:
        write_atomically(tmp_path / "existing", b"text")
    assert raised.value.filename == str(tmp_path / "existing")
    assert [path.name for path in tmp_path.iterdir()] == ["existing"]
