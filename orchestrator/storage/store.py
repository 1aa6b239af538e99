"""The content-addressed store. Entries are published by an atomic rename, so none is ever partial."""

import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from orchestrator.storage.files import PARTIAL_SUFFIX as PARTIAL_SUFFIX
from orchestrator.storage.files import export_file
from orchestrator.storage.files import link_file as link_file
from orchestrator.storage.files import write_atomically as write_atomically
from orchestrator.storage.hashing import hash_file
from orchestrator.storage.locks import DEFAULT_WAIT_POLICY, WaitContext, WaitPolicy, lock_file

_Value = TypeVar("_Value")

MANIFEST_FILE = "entry.json"
_KEY_PATTERN = re.compile(r"[0-9a-f]{32}")
_WORK_NAME_PATTERN = re.compile(r"([a-z]+-)?[0-9a-f]{32}")  # KIND-KEY, or a temporary directory's UUID


@dataclass(frozen=True)
class StoreKey:
    kind: str
    key: str


@dataclass(frozen=True)
class FileState:
    size: int
    modified: int  # st_mtime_ns
    digest: str


@dataclass(frozen=True)
class Manifest:
    value: msgspec.Raw
    seconds: float  # the time taken to compute the entry
    files: dict[str, FileState]


@dataclass(frozen=True)
class StoreEntry:
    directory: Path
    manifest: Manifest

    def decode_value(self, value_type: type[_Value]) -> _Value:
        return msgspec.json.decode(self.manifest.value, type=value_type)

    def get_digests(self, prefix: str) -> list[str]:
        """Return the digests of the files named `prefix`*, such as a model and its external data."""
        files = sorted(self.manifest.files.items())
        return [state.digest for name, state in files if name.startswith(prefix)]

    def list_files(self) -> list[Path]:
        """Return the entry's existing files, the manifest last, without any that a user has added."""
        files = [path for path in self.directory.iterdir() if path.name in self.manifest.files]
        return [*files, self.directory / MANIFEST_FILE]

    def link_into(self, directory: Path, prefix: str = "") -> None:
        """Link the files named `prefix`* into `directory`, which will become another entry."""
        for name in self.manifest.files:
            if name.startswith(prefix):
                link_file(self.directory / name, directory / name)

    def export_files(self, directory: Path, prefix: str = "") -> dict[str, str]:
        """Export the files named `prefix`* to `directory`, outside the store. Returns name -> digest."""
        digests = {
            name: state.digest for name, state in self.manifest.files.items() if name.startswith(prefix)
        }
        for name in digests:
            export_file(self.directory / name, directory / name)
        return digests


class Store:
    """Entries in `root/KIND/KEY/`, shared between concurrent processes."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.lock_path = root / "in-use.lock"
        self.work_directory = root / "work"

    def find_entry(self, key: StoreKey, *, verify: bool = False) -> StoreEntry | None:
        """Return the entry, or None if it is absent or one of its files was modified or removed.

        With `verify`, every file is hashed. Otherwise only those whose modification time has changed are.
        """
        directory = self._get_entry_directory(key)
        if (manifest := _read_manifest(directory)) is None:
            return None
        with suppress(FileNotFoundError):
            if all(
                _is_intact(directory / name, state, verify=verify) for name, state in manifest.files.items()
            ):
                return StoreEntry(directory, manifest)
        return None

    def list_entries(self, kinds: Collection[str]) -> list[StoreEntry]:
        """Return the entries of `kinds`, without checking their files.

        A directory is an entry only if it is named like a digest and has a valid manifest.
        """
        return [
            StoreEntry(directory, manifest)
            for kind in kinds
            for directory in (self.root / kind).glob("*")
            if _KEY_PATTERN.fullmatch(directory.name)
            and not directory.is_symlink()
            and (manifest := _read_manifest(directory)) is not None
        ]

    def is_in_progress(self, key: StoreKey) -> bool:
        """Return whether a process is computing the entry. Only a hint: it can exit at any time."""
        return (self.work_directory / f"{_get_work_name(key)}.lock").exists()

    def mark_used(self, key: StoreKey) -> None:
        """Update the entry's last-use time, by which pruning orders entries."""
        with suppress(FileNotFoundError, PermissionError):
            os.utime(self._get_entry_directory(key) / MANIFEST_FILE)

    def get_or_create_entry(
        self,
        key: StoreKey,
        compute_entry: Callable[[Path], object],
        wait_context: WaitContext = nullcontext,
        clock: Callable[[], float] = time.perf_counter,
        policy: WaitPolicy = DEFAULT_WAIT_POLICY,
    ) -> StoreEntry:
        """Return the entry for `key`, verified by digest. Compute it if it is absent or corrupt.

        One process calls `compute_entry`, which writes files into an empty directory and returns the entry's
        value. Other processes block inside `wait_context()`, subject to `policy`. `clock` measures the
        computation.
        """
        entry = self.find_entry(key, verify=True)
        if entry is None:
            with self._reserve_work_directory(_get_work_name(key), wait_context, policy) as directory:
                if (entry := self.find_entry(key, verify=True)) is None:
                    directory.mkdir()
                    start_time = clock()
                    value = compute_entry(directory)
                    entry = self._publish_entry(key, directory, value, clock() - start_time)
        self.mark_used(key)
        return entry

    @contextmanager
    def create_temp_directory(self) -> Iterator[Path]:
        """Yield an empty private directory, and remove it on exit."""
        with self._reserve_work_directory(uuid.uuid4().hex, nullcontext) as directory:
            directory.mkdir()
            yield directory

    def remove_stale_entries(self) -> None:
        """Remove the work directories of killed processes. This needs no free disk space."""
        for lock_path in list(self.work_directory.glob("*.lock")):
            with suppress(OSError):  # the directory is in use, or belongs to another user
                if _WORK_NAME_PATTERN.fullmatch(lock_path.stem) and not lock_path.lstat().st_size:
                    with self._reserve_work_directory(lock_path.stem, wait_context=None):
                        pass

    def lock_store(
        self, *, exclusive: bool = False, policy: WaitPolicy = DEFAULT_WAIT_POLICY
    ) -> AbstractContextManager[None]:
        """Sweeps share this lock. `exclusive` is for pruning, and raises BlockingIOError if one runs."""
        self.root.mkdir(parents=True, exist_ok=True)
        return lock_file(
            self.lock_path,
            shared=not exclusive,
            wait_context=None if exclusive else nullcontext,
            description=f"the pruning of {self.root}",
            policy=policy,
        )

    def _get_entry_directory(self, key: StoreKey) -> Path:
        return self.root / key.kind / key.key

    def _publish_entry(self, key: StoreKey, directory: Path, value: object, seconds: float) -> StoreEntry:
        files = {
            path.name: FileState(path.stat().st_size, path.stat().st_mtime_ns, hash_file(path))
            for path in directory.iterdir()
        }
        manifest = Manifest(msgspec.Raw(msgspec.json.encode(value)), seconds, files)
        (directory / MANIFEST_FILE).write_bytes(msgspec.json.encode(manifest))
        destination = self._get_entry_directory(key)
        destination.parent.mkdir(exist_ok=True)
        shutil.rmtree(destination, ignore_errors=True)  # a corrupt entry
        return StoreEntry(directory.rename(destination), manifest)

    @contextmanager
    def _reserve_work_directory(
        self, name: str, wait_context: WaitContext | None, policy: WaitPolicy = DEFAULT_WAIT_POLICY
    ) -> Iterator[Path]:
        self.work_directory.mkdir(parents=True, exist_ok=True)
        directory, lock_path = self.work_directory / name, self.work_directory / f"{name}.lock"
        description = f"the store entry {name[:-24]}"  # the kind, and eight digits of the key
        with lock_file(lock_path, wait_context=wait_context, description=description, policy=policy):
            try:
                shutil.rmtree(directory, ignore_errors=True)  # left by a killed process
                yield directory
            finally:
                shutil.rmtree(directory, ignore_errors=True)
                lock_path.unlink(missing_ok=True)


def _get_work_name(key: StoreKey) -> str:
    return f"{key.kind}-{key.key}"


def _is_intact(path: Path, expected: FileState, *, verify: bool) -> bool:
    actual = path.stat()
    is_trusted = actual.st_mtime_ns == expected.modified and not verify
    return actual.st_size == expected.size and (is_trusted or hash_file(path) == expected.digest)


def _read_manifest(directory: Path) -> Manifest | None:
    try:
        return msgspec.json.decode((directory / MANIFEST_FILE).read_bytes(), type=Manifest)
    except (
        FileNotFoundError,
        NotADirectoryError,
        IsADirectoryError,
        UnicodeDecodeError,
        msgspec.DecodeError,
    ):
        return None
