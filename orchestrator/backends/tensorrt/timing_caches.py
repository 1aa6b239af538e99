"""Which stored timing cache a first build starts from. Imports no TensorRT.

A cache contains every timing of the cache that it started from. So that poor timings do not outlive the entry
that measured them, a cache is inherited only while all of its ancestors are in the store.
"""

import shutil
from pathlib import Path

from orchestrator.storage.store import MANIFEST_FILE, Store, StoreEntry, StoreKey

TIMING_CACHE_FILE = "timing.cache"
_PARENT_FILE = "parent.txt"  # absent if the build started from an empty cache
_ENGINE_SUFFIX = ".engine"
_GROUP_KINDS = ("tactics", "template")


def inherit_timing_cache(store: Store, kind: str, timing_cache_key: str, entry_directory: Path) -> None:
    """Copy the newest inheritable cache with `timing_cache_key`, if there is one, into `entry_directory`."""
    keys = (StoreKey(kind, path.parent.name) for path in (store.root / kind).glob(f"*/{MANIFEST_FILE}"))
    matches = [
        entry
        for entry in map(store.find_entry, keys)
        if entry and entry.decode_value(object) == timing_cache_key
    ]
    inheritable: dict[str, StoreEntry] = {}  # by id, oldest first, so a parent precedes its children
    for entry in sorted(matches, key=lambda entry: entry.manifest.files[TIMING_CACHE_FILE].modified):
        if _PARENT_FILE not in entry.manifest.files or _read_parent_id(entry) in inheritable:
            inheritable[_format_id(entry)] = entry
    for cache_id, entry in reversed(inheritable.items()):
        if store.find_entry(StoreKey(kind, entry.directory.name), verify=True):
            shutil.copyfile(entry.directory / TIMING_CACHE_FILE, entry_directory / TIMING_CACHE_FILE)
            (entry_directory / _PARENT_FILE).write_text(cache_id)
            return


def depends_on_timing_cache(entry: StoreEntry) -> bool:
    """Return whether `entry` has a timing cache, an engine built with one, or the validation of a refit."""
    return entry.directory.parent.name in _GROUP_KINDS or any(
        name.endswith(_ENGINE_SUFFIX) for name in entry.manifest.files
    )


def _format_id(entry: StoreEntry) -> str:
    """The key alone does not identify a cache: a pruned entry can be computed again, with other timings."""
    return f"{entry.directory.name} {entry.manifest.files[TIMING_CACHE_FILE].digest}"


def _read_parent_id(entry: StoreEntry) -> str:
    return (entry.directory / _PARENT_FILE).read_text()
