"""A step's interface to the store, the user's files, the device locks and its supervisor."""

import io
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

import msgspec

from orchestrator.backends import open_backend
from orchestrator.backends.protocol import Backend, BackendConfig
from orchestrator.errors import OrchestratorError
from orchestrator.redaction import copy_redacted_lines
from orchestrator.steps.messages import InputLocation, StepRequest, StepStatus, compute_stat_fingerprint
from orchestrator.steps.specs import ContentDigest
from orchestrator.storage.locks import CPU, WaitPolicy, is_locked, lock_device, lock_file
from orchestrator.storage.store import Store, StoreEntry, StoreKey

_PROGRESS_INTERVAL_SECONDS = 5.0


class StepContext:
    """The state of one step process. It holds a shared lock on the CPU from construction.

    Args:
        request: What to compute.
        status_pipe: Receives `status` as one line of JSON whenever it changes.
        lock_directory: The directory of the host's device locks.
        output_descriptor: The regular file that receives the process's output, for `save_log`.

    Raises:
        LockTimeoutError: Here or in any method that takes a lock, a wait exceeded request.lock_limits.
    """

    def __init__(
        self,
        request: StepRequest,
        status_pipe: BinaryIO,
        lock_directory: str,
        output_descriptor: int | None = None,
    ) -> None:
        self.request = request
        self.status = StepStatus(request.kind)
        self.store = Store(Path(request.store_directory))
        self._status_pipe = status_pipe
        self._lock_directory = lock_directory
        self._device_locks = ExitStack()
        self._opened_inputs: dict[str, InputLocation] = {}
        self._wait_seconds = 0.0
        self._uses_gpu = False
        self._output_descriptor = output_descriptor
        self._next_progress_time = 0.0
        limits = request.lock_limits
        self._activity_path = Path(limits.activity_path) if limits.activity_path else None
        self._wait_policy = WaitPolicy(
            limits.timeout,
            self._announce_wait,
            partial(is_locked, self._activity_path) if self._activity_path else lambda: False,
            limits.timeout_overrides,
            setting="lock_timeout",
        )
        self._reacquire_locks()

    def send_status(self) -> None:
        self._status_pipe.write(msgspec.json.encode(self.status) + b"\n")

    def announce_stage(self, stage: str) -> None:
        self.status.stage, self.status.progress = stage, None
        self.send_status()

    def report_progress(self, progress: str) -> None:
        """Show `progress` within the current stage. Calls are throttled, so a loop may make many."""
        if (now := time.monotonic()) >= self._next_progress_time:
            self.status.progress, self._next_progress_time = progress, now + _PROGRESS_INTERVAL_SECONDS
            self.send_status()

    def save_log(self, destination: Path) -> None:
        """Write the step's output so far to `destination`, without secrets."""
        if (descriptor := self._output_descriptor) is None:
            output = Path(self.request.log_path).read_bytes()
        else:
            output = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
        redacted_output = io.BytesIO()
        copy_redacted_lines(io.BytesIO(output), redacted_output)
        destination.write_bytes(redacted_output.getvalue())

    def resolve_path(self, content: ContentDigest) -> Path:
        """Return the path of a user's file. If the file changes afterwards, no further entry is stored."""
        location = self._opened_inputs[content.digest] = self.request.inputs[content.digest]
        return Path(location.path)

    def get_entry(self, key: StoreKey) -> StoreEntry:
        """Return the store entry of a dependency."""
        entry = self.store.find_entry(key)
        if entry is None:
            raise OrchestratorError(
                f"the result of the {key.kind} step is missing from the store. Run again."
            )
        return entry

    def open_backend(self, config: BackendConfig, plugins: list[ContentDigest]) -> Backend:
        """Lock the step's GPU, if it has one, and initialize the backend."""
        self.lock_gpu_shared()
        return open_backend(config, [self.resolve_path(plugin) for plugin in plugins])

    def run_cached_stage(self, key: StoreKey, compute_entry: Callable[[Path], object]) -> StoreEntry:
        """Return the entry for `key`. If the store lacks it, call `compute_entry` on an empty directory."""
        outer_stage, was_computed = self.status.stage, False

        def compute_and_check(directory: Path) -> object:
            nonlocal was_computed
            self.announce_stage(key.kind)
            print(f"== {key.kind}")
            value, was_computed = compute_entry(directory), True
            self._check_inputs_unchanged()
            return value

        entry = self.store.get_or_create_entry(
            key, compute_and_check, self.release_locks_while_waiting, self.read_clock, self._wait_policy
        )
        if was_computed:
            self.status.computed.append(key.kind)
            self.announce_stage(outer_stage)
        return entry

    def read_clock(self) -> float:
        """Return monotonic seconds, excluding the time spent waiting for other processes."""
        return time.perf_counter() - self._wait_seconds

    @contextmanager
    def release_locks_while_waiting(self, *, reacquire_exclusive: bool = False) -> Iterator[None]:
        """Release the device locks around a wait, so that two steps cannot deadlock.

        On exit they are shared again, except that `reacquire_exclusive` applies to request.devices[0].
        """
        start_time, self.status.waiting = time.perf_counter(), True
        self.send_status()
        self._device_locks.close()
        yield
        for index, device in enumerate(self.request.devices):
            is_exclusive = reacquire_exclusive and index == 0
            if is_exclusive or self._uses_gpu or device == CPU:
                lock = lock_device(
                    device,
                    shared=not is_exclusive,
                    lock_directory=self._lock_directory,
                    policy=self._wait_policy,
                )
                self._device_locks.enter_context(lock)
        if self._activity_path is not None:
            self._device_locks.enter_context(lock_file(self._activity_path, shared=True))
        self._wait_seconds += time.perf_counter() - start_time
        self.status.waiting, self.status.waiting_for = False, None
        self.send_status()

    def lock_gpu_shared(self) -> None:
        """Call before any use of the GPU: even creating a context or a builder perturbs another's timing."""
        if not self._uses_gpu and set(self.request.devices) - {CPU}:
            self._uses_gpu = True
            self._reacquire_locks()

    @contextmanager
    def lock_device_exclusive(self, *, release_gpu: bool = False) -> Iterator[None]:
        """Hold an exclusive lock on request.devices[0].

        On exit, return to a shared lock. With `release_gpu`, the step gives up its GPU lock instead.
        """
        self._reacquire_locks(exclusive=True)
        try:
            yield
        finally:
            self._uses_gpu &= not release_gpu
            self._reacquire_locks()

    def _announce_wait(self, message: str) -> None:
        self.status.waiting_for = message
        self.send_status()

    def _reacquire_locks(self, *, exclusive: bool = False) -> None:
        with self.release_locks_while_waiting(reacquire_exclusive=exclusive):
            pass

    def _check_inputs_unchanged(self) -> None:
        for location in self._opened_inputs.values():
            if compute_stat_fingerprint(location.files) != location.fingerprint:
                raise OrchestratorError(f"{location.path} changed while the sweep was reading it. Run again.")
