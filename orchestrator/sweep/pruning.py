"""Removes the least recently used store entries and the run files of old sweeps.

It removes only files that an entry's manifest or a sweep's results.json names, and then empty directories.
"""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from orchestrator.backends.tensorrt.timing_caches import depends_on_timing_cache
from orchestrator.errors import ConfigError, OrchestratorError
from orchestrator.execution.base import MessageCallback
from orchestrator.results.layout import OutputLayout, is_sweep_logged
from orchestrator.results.schema import RESULTS_FILENAME, SweepResults
from orchestrator.steps.registry import STAGES, STEPS
from orchestrator.storage.hashing import hash_file
from orchestrator.storage.holders import describe_holders, find_lock_holders
from orchestrator.storage.store import MANIFEST_FILE, Store, StoreEntry
from orchestrator.sweep.plan import RUN_DIRECTORY_NAMES

_SECONDS_PER_DAY = 24 * 3600
_ENTRY_KINDS = {*STEPS, *STAGES}
_SweepCheck = Callable[[Path], str | None]


@dataclass(frozen=True)
class PruneSummary:
    """What pruning removed, or would remove in a dry run."""

    entry_count: int  # before pruning
    removed_entry_count: int
    store_bytes_before: int
    store_bytes_after: int
    freed_bytes: int
    linked_bytes: int  # removed from the store, but still on disk because a sweep's directory links to them
    pruned_sweep_count: int
    skipped_sweeps: dict[Path, str]  # old sweeps that keep their run files, with the reason
    foreign_paths: list[Path]  # in the store's directory, and kept because no sweep created them


class _DiskUsage:
    """The size of `files`. A file with several hard links counts once."""

    def __init__(self, files: Iterable[Path] = ()) -> None:
        self.total_bytes = 0
        self._link_counts: Counter[tuple[int, int]] = Counter()
        self._stats: dict[tuple[int, int], os.stat_result] = {}
        self.add_files(files)

    def add_files(self, files: Iterable[Path]) -> None:
        for stat in map(os.lstat, files):
            inode = stat.st_dev, stat.st_ino
            self.total_bytes += 0 if inode in self._stats else stat.st_size
            self._stats[inode] = stat
            self._link_counts[inode] += 1

    @property
    def reclaimable_bytes(self) -> int:
        """The size of the files that have no other hard link."""
        return sum(
            stat.st_size for inode, stat in self._stats.items() if self._link_counts[inode] == stat.st_nlink
        )


def prune_output_directory(
    output_directory: Path,
    *,
    max_age_days: float | None,
    max_gigabytes: float | None,
    max_sweep_age_days: float | None,
    dry_run: bool,
    open_sweep_checker: Callable[..., AbstractContextManager[_SweepCheck]],
    remove_timing_caches: bool = False,
    on_notice: MessageCallback = lambda _: None,
) -> PruneSummary:
    """Prune `output_directory`. A limit of None does not apply.

    Args:
        output_directory: The `output_dir` of earlier sweeps.
        max_age_days: Remove the store entries that no sweep has used for this long.
        max_gigabytes: Remove the least recently used entries until the store has at most this size.
        max_sweep_age_days: Remove the run files of older sweeps, except those of the latest sweep.
        dry_run: Compute the summary, and remove nothing.
        open_sweep_checker: Provides a function that returns why a sweep directory's run files must be kept,
            or None if they have another copy.
        remove_timing_caches: Remove TensorRT's timing caches, and the stored engines that they determined.
        on_notice: Passed to `open_sweep_checker`, which reports the server that it waits for.

    Raises:
        ConfigError: No sweep has run in `output_directory`.
        OrchestratorError: A sweep is running in `output_directory`.
    """
    layout = OutputLayout(output_directory)
    if not (layout.store.root.is_dir() and layout.sweeps_directory.is_dir()):
        raise ConfigError(f"{layout.root} is not the output_dir of a sweep.")
    with _lock_store(layout):  # only to fail before any wait for MLflow
        old_sweeps = {} if max_sweep_age_days is None else _find_old_sweeps(layout, max_sweep_age_days)
    skipped_sweeps = {}
    if old_sweeps:  # no lock is held, so a slow server cannot delay a sweep
        with open_sweep_checker(layout, on_notice=on_notice) as check_sweep:
            skipped_sweeps = {
                sweep: reason
                for sweep in old_sweeps
                if (reason := check_sweep(sweep) or _check_digests(sweep))
            }
    with _lock_store(layout):
        # A `log` command or another `prune` may have run while the store was unlocked.
        run_files = {
            sweep: list(filter(os.path.lexists, files))
            for sweep, files in old_sweeps.items()
            if sweep not in skipped_sweeps and is_sweep_logged(sweep)
        }
        entries = layout.store.list_entries(_ENTRY_KINDS)
        candidates = [
            entry for entry in entries if not (remove_timing_caches and depends_on_timing_cache(entry))
        ]
        kept_entries = _select_recent_entries(candidates, max_age_days, max_gigabytes)
        kept_files = [path for entry in kept_entries for path in entry.list_files()]
        kept_directories = {entry.directory for entry in kept_entries}
        entry_files = [
            path
            for entry in entries
            if entry.directory not in kept_directories
            for path in entry.list_files()
        ]
        removed_files = entry_files + [path for files in run_files.values() for path in files]
        kept_bytes = _DiskUsage(kept_files).total_bytes
        freed_bytes = _DiskUsage(removed_files).reclaimable_bytes
        summary = PruneSummary(
            entry_count=len(entries),
            removed_entry_count=len(entries) - len(kept_entries),
            store_bytes_before=_DiskUsage(kept_files + entry_files).total_bytes,
            store_bytes_after=kept_bytes,
            freed_bytes=freed_bytes,
            linked_bytes=_DiskUsage(kept_files + removed_files).total_bytes - kept_bytes - freed_bytes,
            pruned_sweep_count=len(run_files),
            skipped_sweeps=skipped_sweeps,
            foreign_paths=_list_foreign_paths(layout.store, entries),
        )
        if not dry_run:
            layout.store.remove_stale_entries()
            # Need not be atomic: an entry that lacks a file of its manifest counts as absent.
            for path in removed_files:
                path.unlink()
            _remove_empty_directories({path.parent for path in removed_files})
            _remove_empty_directories(
                sweep / name for sweep in run_files for name in RUN_DIRECTORY_NAMES.values()
            )
        return summary


def _lock_store(layout: OutputLayout) -> ExitStack:
    stack = ExitStack()
    try:
        stack.enter_context(layout.store.lock_store(exclusive=True))
    except BlockingIOError:
        holders = describe_holders(find_lock_holders(layout.store.lock_path))
        raise OrchestratorError(
            f"a sweep is using {layout.root}: {holders}. Prune once it has ended."
        ) from None
    return stack


def _select_recent_entries(
    entries: list[StoreEntry], max_age_days: float | None, max_gigabytes: float | None
) -> list[StoreEntry]:
    """Return the most recently used of `entries` that meet both limits."""
    last_used = {entry.directory: (entry.directory / MANIFEST_FILE).stat().st_mtime for entry in entries}
    entries, usage = sorted(entries, key=lambda entry: -last_used[entry.directory]), _DiskUsage()
    for index, entry in enumerate(entries):
        usage.add_files(entry.list_files())
        is_too_old = max_age_days is not None and _is_older_than(last_used[entry.directory], max_age_days)
        if is_too_old or (max_gigabytes is not None and usage.total_bytes > max_gigabytes * 1e9):
            return entries[:index]
    return entries


def _list_foreign_paths(store: Store, entries: list[StoreEntry]) -> list[Path]:
    kind_directories = [store.root / kind for kind in _ENTRY_KINDS]
    paths = {path for directory in (store.root, *kind_directories) for path in directory.glob("*")}
    own_paths = {store.lock_path, store.work_directory, *filter(Path.is_dir, kind_directories)}
    return sorted(paths - own_paths - {entry.directory for entry in entries})


def _remove_empty_directories(directories: Iterable[Path]) -> None:
    for directory in directories:
        with suppress(OSError):  # it is absent, or has a user's files
            directory.rmdir()


def _is_older_than(timestamp: float, days: float) -> bool:
    return timestamp < time.time() - days * _SECONDS_PER_DAY


def _find_old_sweeps(layout: OutputLayout, max_age_days: float) -> dict[Path, list[Path]]:
    """Return the run files of the sweeps older than `max_age_days` that have any, except the latest sweep."""
    latest_sweep = layout.find_latest_sweep()
    return {
        path.parent: run_files
        for path in sorted(layout.sweeps_directory.glob(f"*/{RESULTS_FILENAME}"))
        if _is_older_than(path.stat().st_mtime, max_age_days)
        and path.parent.resolve() != latest_sweep
        and (run_files := _list_run_files(path.parent))
    }


def _check_digests(sweep_directory: Path) -> str | None:
    """Return why the run files must be kept if one differs from its recorded digest, or else None."""
    results = SweepResults.load(sweep_directory)
    for run in results.runs:
        for name, digest in run.digests.items():
            path = results.get_run_directory(run) / name
            with suppress(FileNotFoundError):  # a removed file has no content to lose
                if hash_file(path) != digest:
                    return f"{path.relative_to(results.directory)} has changed since the sweep wrote it."
    return None


def _list_run_files(sweep_directory: Path) -> list[Path]:
    """List the runs' artifacts, which MLflow has a copy of. The results, report and step logs are kept."""
    if not any((sweep_directory / name).is_dir() for name in RUN_DIRECTORY_NAMES.values()):
        return []
    try:
        results = SweepResults.load(sweep_directory)
    except OrchestratorError:
        return []
    if results.id != sweep_directory.name:  # a user's copy of a sweep
        return []
    names = {
        name + suffix for run in results.runs for name in run.artifacts.values() for suffix in ("", ".data")
    }
    return [path for name in sorted(names) if (path := sweep_directory / name).is_file()]
