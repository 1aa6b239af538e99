"""Copies of the runs' files in mlartifacts/, for a database that has no server."""

import shutil
from contextlib import suppress
from pathlib import Path

from orchestrator.storage.files import copy_file, export_file
from orchestrator.storage.hashing import hash_file

_MIN_DEDUPLICATED_BYTES = 1 << 20


def copy_artifacts(source: Path, destination: Path, artifact_root: Path) -> None:
    """Copy the files of `source` to `destination`, which is under `artifact_root`.

    A large file shares the space of an identical one under `artifact_root` where `export_file` can prevent
    an edit of one from changing the other. Nothing is linked to `source`.
    """
    destination.mkdir(parents=True, exist_ok=True)
    for path in filter(Path.is_file, source.iterdir()):
        copy = destination / path.name
        copy.unlink(missing_ok=True)  # an interrupted attempt may have linked it
        if path.stat().st_size < _MIN_DEDUPLICATED_BYTES:
            shutil.copyfile(path, copy)  # need not be atomic: the run is RUNNING until its files are complete
            continue
        # The index holds symbolic links, so that the space is freed with the last run that has the file.
        index_link = artifact_root / ".by-content" / hash_file(path)
        with suppress(OSError):
            if hash_file(existing_copy := index_link.resolve()) == index_link.name:
                export_file(existing_copy, copy)
        if not copy.exists():
            copy_file(path, copy)
        with suppress(OSError):  # a missing index entry only costs another copy
            index_link.parent.mkdir(exist_ok=True)
            index_link.unlink(missing_ok=True)
            index_link.symlink_to(".." / copy.relative_to(artifact_root))
