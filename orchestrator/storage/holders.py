"""Which processes of this host hold a file lock, according to /proc/locks."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

# A process that only waits for a lock has "->" before FLOCK, and does not match.
_FLOCK_RECORD = re.compile(r"^\d+: FLOCK +\w+ +\w+ +(\d+) (\w+):(\w+):(\d+) ", re.MULTILINE)
_STEP_MODULE = "orchestrator.steps"
_MAX_DESCRIBED_HOLDERS = 3


@dataclass(frozen=True)
class LockHolder:
    pid: int
    name: str  # a step's label or the program's name, never a command line, which may contain credentials
    user: str
    is_stopped: bool

    def __str__(self) -> str:
        return f"pid {self.pid} ({self.name}, user {self.user}{', stopped' if self.is_stopped else ''})"


def find_lock_holders(path: Path) -> list[LockHolder]:
    """Return the holders of `path`, stopped ones first. Other hosts and PID namespaces are invisible."""
    try:
        stat, records = path.stat(), _FLOCK_RECORD.findall(Path("/proc/locks").read_text())
    except OSError:
        return []
    pids_by_device: dict[int, set[int]] = {}
    for pid, major, minor, inode in records:
        if int(inode) == stat.st_ino:
            pids_by_device.setdefault(os.makedev(int(major, 16), int(minor, 16)), set()).add(int(pid))
    holders = []
    # On Btrfs and OverlayFS, stat reports another device than /proc/locks does.
    for pid in pids_by_device.get(stat.st_dev) or set().union(*pids_by_device.values()):
        with suppress(psutil.Error):
            holders.append(_inspect_process(psutil.Process(pid)))
    return sorted(holders, key=lambda holder: (not holder.is_stopped, holder.pid))


def describe_holders(holders: list[LockHolder]) -> str:
    if not holders:
        return "a process on another host or in another container"
    omitted_count = len(holders) - _MAX_DESCRIBED_HOLDERS
    description = ", ".join(map(str, holders[:_MAX_DESCRIBED_HOLDERS]))
    return description + (f" and {omitted_count} more" if omitted_count > 0 else "")


def _inspect_process(process: psutil.Process) -> LockHolder:
    arguments = process.cmdline()
    name = f"step {arguments[-1]}" if _STEP_MODULE in arguments else process.name()
    is_stopped = process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return LockHolder(process.pid, name, process.username(), is_stopped)
