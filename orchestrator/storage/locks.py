"""File locks based on flock, which the kernel releases however the holding process exits.

Every wait for a lock is bounded, and reports the lock and its holders.
"""

import fcntl
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import gettempdir

from orchestrator.errors import OrchestratorError

WaitContext = Callable[[], AbstractContextManager[object]]  # entered while blocked on a lock
CPU = "cpu"
GPU = "gpu"  # a placeholder for a step's GPU until the executor assigns one
DEFAULT_LOCK_TIMEOUT_SECONDS = 600.0
_STOPPED_HOLDER_TIMEOUT_SECONDS = 30.0
_CHECK_INTERVAL_SECONDS = 1.0
_REPEAT_INTERVAL_SECONDS = 30.0


class LockTimeoutError(OrchestratorError):
    """A wait for the lock `description` has exceeded its limit."""

    def __init__(self, message: str, description: str = "") -> None:
        super().__init__(message)
        self.description = description


@dataclass(frozen=True)
class WaitPolicy:
    """How long to wait for a busy lock, and how to report the wait.

    Attributes:
        timeout: The limit in seconds. If a holder is stopped, as by Ctrl-Z, the limit is at most 30 s.
        on_wait: Receives "waiting for LOCK, held by PROCESS" after 1 s, when that changes, and every 30 s.
        is_timeout_paused: Returns whether the current interval is exempt from `timeout`.
        timeout_overrides: Replaces `timeout` for some locks, by their description.
        setting: The name of the setting that `timeout` comes from, for the error message.
    """

    timeout: float = DEFAULT_LOCK_TIMEOUT_SECONDS
    on_wait: Callable[[str], object] = field(default=lambda _: None)
    is_timeout_paused: Callable[[], bool] = field(default=lambda: False)
    timeout_overrides: Mapping[str, float] = field(default_factory=dict)
    setting: str | None = None


DEFAULT_WAIT_POLICY = WaitPolicy()


def _open_lock_file(path: Path) -> int:
    try:
        return os.open(path, os.O_RDWR)
    except PermissionError:  # another user's file: flock needs only read access
        return os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        with suppress(OSError):  # a strict umask would prevent other users from locking the device
            os.fchmod(descriptor, os.fstat(descriptor).st_mode | 0o444)
        return descriptor


@contextmanager
def lock_file(
    path: Path,
    *,
    shared: bool = False,
    wait_context: WaitContext | None = nullcontext,
    description: str | None = None,
    policy: WaitPolicy = DEFAULT_WAIT_POLICY,
    related_paths: Sequence[Path] = (),
) -> Iterator[None]:
    """Hold a lock on `path`. The holder may delete the file.

    Args:
        path: The lock file, which is created if it is absent.
        shared: Whether other shared holders are allowed.
        wait_context: Entered while the lock is busy. If None, a busy lock raises BlockingIOError.
        description: Names the lock in messages. The default names `path`.
        policy: Bounds and reports the wait.
        related_paths: Locks for which the holder of `path` may be waiting. Their holders are reported too.

    Raises:
        LockTimeoutError: The wait exceeded the limit of `policy`.
    """
    mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    monitor = _WaitMonitor([*related_paths, path], description or f"the lock {path}", policy)
    while True:
        descriptor, pid = _open_lock_file(path), os.getpid()
        try:
            try:
                fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
            except BlockingIOError:
                if wait_context is None:
                    raise
                with wait_context():
                    monitor.wait_until_set(_start_blocking_flock(descriptor, mode))
                    fcntl.flock(descriptor, mode | fcntl.LOCK_NB)  # raises the thread's error, if it had one
            is_same_file = False  # the previous holder may have deleted or replaced it
            with suppress(FileNotFoundError):
                is_same_file = os.path.samestat(os.fstat(descriptor), path.stat())
            if is_same_file:
                yield
                return
        finally:
            if os.getpid() == pid:  # closing alone would leave the lock with any fork of this process
                with suppress(OSError):
                    fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


def is_locked(path: Path) -> bool:
    """Return whether any process holds a lock on `path`."""
    try:
        with lock_file(path, wait_context=None):
            return False
    except BlockingIOError:
        return True


@contextmanager
def lock_device(
    device: str,
    *,
    shared: bool,
    lock_directory: str | None = None,
    policy: WaitPolicy = DEFAULT_WAIT_POLICY,
    skip_gate: bool = False,
) -> Iterator[None]:
    """Hold a host-wide lock on `device`: shared for computation, exclusive for latency measurement.

    With `skip_gate`, wait only for a measurement in progress, not for a queued one. That suits brief work.
    """
    path = Path(lock_directory or gettempdir()) / f"orchestrator-{device}.lock"
    description = "the CPU lock" if device == CPU else f"the lock on {device}"
    with ExitStack() as stack:
        # flock has no writer priority: hold .gate so that new shared holders cannot starve an exclusive one.
        gate = lock_file(
            path.with_suffix(".gate"), description=description, policy=policy, related_paths=[path]
        )
        with nullcontext() if skip_gate else gate:
            stack.enter_context(lock_file(path, shared=shared, description=description, policy=policy))
        yield


def _start_blocking_flock(descriptor: int, mode: int) -> threading.Event:
    """Lock `descriptor` on a thread, since flock has no timeout. The event is set when flock returns.

    The thread locks a duplicate. If the caller has closed `descriptor` by then, the lock is released at once.
    """
    duplicate, has_returned = os.dup(descriptor), threading.Event()

    def acquire_lock() -> None:
        with suppress(OSError):
            fcntl.flock(duplicate, mode)
        os.close(duplicate)
        has_returned.set()

    threading.Thread(target=acquire_lock, daemon=True).start()
    return has_returned


@dataclass
class _WaitMonitor:
    """Applies `policy` to one wait. It counts intervals, to exclude the time of a Ctrl-Z."""

    paths: list[Path]
    description: str
    policy: WaitPolicy
    counted_seconds: float = 0.0

    def wait_until_set(self, event: threading.Event) -> None:
        timeout = self.policy.timeout_overrides.get(self.description, self.policy.timeout)
        interval = min(_CHECK_INTERVAL_SECONDS, timeout)
        stopped_seconds, silent_seconds, last_message = 0.0, 0.0, ""
        was_paused = self.policy.is_timeout_paused()
        while not event.wait(interval):
            from orchestrator.storage.holders import describe_holders, find_lock_holders  # lazy: loads psutil

            holders = list(dict.fromkeys(holder for path in self.paths for holder in find_lock_holders(path)))
            holders.sort(key=lambda holder: not holder.is_stopped)
            if event.is_set():  # the holders would now include this process
                return
            message = f"waiting for {self.description}, held by {describe_holders(holders)}"
            silent_seconds += interval
            if message != last_message or silent_seconds >= _REPEAT_INTERVAL_SECONDS:
                self.policy.on_wait(message)
                silent_seconds, last_message = 0.0, message
            is_paused = self.policy.is_timeout_paused()
            self.counted_seconds += 0 if is_paused or was_paused else interval
            was_paused = is_paused
            stopped_seconds = stopped_seconds + interval if holders and holders[0].is_stopped else 0.0
            if stopped_seconds >= min(timeout, _STOPPED_HOLDER_TIMEOUT_SECONDS):
                fix = f"Resume it (fg, or kill -CONT {holders[0].pid}) or end it, then run again."
                raise LockTimeoutError(
                    f"timed out after {stopped_seconds:g} s {message}. {fix}", self.description
                )
            if self.counted_seconds >= timeout:
                setting = f", or increase {self.policy.setting}" if self.policy.setting else ""
                raise LockTimeoutError(
                    f"timed out after {timeout:g} s {message}. Run again once it has ended{setting}.",
                    self.description,
                )
