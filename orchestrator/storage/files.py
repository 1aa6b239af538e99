"""Atomic writes, and the ways to duplicate a file: a hard link inside the store, a copy outside it."""

import fcntl
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.errors import OrchestratorError
from orchestrator.storage.hashing import hash_file

PARTIAL_SUFFIX = ".partial"  # of a file that is still being written
_PARTIAL_NAME = re.compile(rf"\.[0-9a-f]{{32}}{re.escape(PARTIAL_SUFFIX)}")
_FICLONE = 0x40049409  # the fcntl module has this constant only from Python 3.12
_MIN_LINKED_BYTES = 1 << 20  # smaller files, such as calibration caches, are the ones that users edit
_WRITE_PERMISSIONS = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def write_atomically(path: Path, data: bytes) -> None:
    with replace_atomically(path) as partial_path:
        partial_path.write_bytes(data)


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield an unused path, and rename the file that the caller creates there to `path`."""
    partial_path = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        yield partial_path
        partial_path.replace(path)
    except BaseException as error:
        with suppress(OSError):
            partial_path.unlink()
        if isinstance(error, OSError):  # a write error has no file name
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise


def remove_partial_files(directory: Path) -> None:
    """Remove the files that a killed `replace_atomically` left under `directory`, and no others."""
    for path in list(directory.rglob(f".*{PARTIAL_SUFFIX}")):
        if _PARTIAL_NAME.fullmatch(path.name):
            path.unlink(missing_ok=True)


def copy_file(source: Path, destination: Path) -> None:
    """Create an independent, writable copy. It is a reflink if the file system supports that."""
    with replace_atomically(destination) as partial_path:
        if not _try_reflink(source, partial_path):
            shutil.copyfile(source, partial_path)


def link_file(source: Path, destination: Path) -> None:
    """Hard-link `source` to `destination`, or else copy it. Both must be in the store: see `export_file`."""
    if not _try_hard_link(source, destination):
        with replace_atomically(destination) as partial_path:
            shutil.copy2(source, partial_path)


def export_file(source: Path, destination: Path) -> None:
    """Duplicate `source` so that a write to `destination` cannot change it.

    A large file becomes a read-only hard link if the permission bits bind this user. Otherwise, as for root,
    it is copied.
    """
    if source.stat().st_size < _MIN_LINKED_BYTES:
        # A sweep exports thousands of these, and the overhead of copy_file would dominate.
        with suppress(OSError):  # copy_file replaces an existing file, and names the path in an error
            with destination.open("xb") as file:
                file.write(source.read_bytes())
            return
    elif _try_write_protect(source) and _try_hard_link(source, destination):
        return
    copy_file(source, destination)


def verify_file(path: Path, expected_digest: str) -> None:
    """Raise OrchestratorError unless the content of `path` has `expected_digest`."""
    try:
        actual_digest = hash_file(path)
    except FileNotFoundError:
        raise OrchestratorError(f"{path} has been removed. Run the sweep again.") from None
    if actual_digest != expected_digest:
        raise OrchestratorError(
            f"{path} has changed since the sweep wrote it: expected digest {expected_digest}, "
            f"got {actual_digest}. Run the sweep again."
        )


def _try_reflink(source: Path, destination: Path) -> bool:
    with source.open("rb", buffering=0) as source_file, destination.open("wb", buffering=0) as target_file:
        try:
            fcntl.ioctl(target_file, _FICLONE, source_file.fileno())
        except OSError:
            destination.unlink()  # ext4 flushes a file that is truncated and rewritten
            return False
    return True


def _try_hard_link(source: Path, destination: Path) -> bool:
    if source.suffix == ".data":  # ONNX rejects external data files that have several links
        return False
    try:
        destination.hardlink_to(source)
    except OSError:
        return False
    return True


def _try_write_protect(path: Path) -> bool:
    """Clear the write permissions of `path`, and return whether that prevents this user from writing it."""
    if os.geteuid() == 0:
        return False
    try:
        path.chmod(stat.S_IMODE(path.stat().st_mode) & ~_WRITE_PERMISSIONS)
    except OSError:  # another user's file, which its owner may write
        return False
    return not os.access(path, os.W_OK)  # some file systems ignore chmod
