"""The interface between the scheduler and an executor."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor, wait

import msgspec

from orchestrator.errors import BackendError
from orchestrator.execution.probing import create_probe_request
from orchestrator.execution.progress import ProgressReporter
from orchestrator.execution.supervisor import StatusCallback
from orchestrator.steps.messages import StepRequest, StepStatus, SystemInfo
from orchestrator.steps.specs import ProbeSpec
from orchestrator.storage.store import Store

MessageCallback = Callable[[str], None]  # tells the user about excluded hardware and rescheduled steps
_POLL_SECONDS = 1.0


class Executor(ABC):
    """Monitors each step from its own thread. The scheduler submits at most `capacity` steps at a time."""

    capacity: int
    display_name: str

    def __init__(self, thread_count: int, log_message: MessageCallback) -> None:
        self._pool = ThreadPoolExecutor(thread_count)
        self._log_message = log_message
        self._cancelled = threading.Event()

    def submit_step(self, request: StepRequest, on_status: StatusCallback) -> Future[StepStatus]:
        """Start a step. `on_status` is called from another thread, and the future holds the last status."""
        return self._pool.submit(self._run_step, request, on_status)

    def probe_system(
        self,
        backend_names: Collection[str],
        store: Store,
        timeout: float,
        while_waiting: Callable[[], object] = lambda: None,
        on_progress: MessageCallback = lambda _: None,
    ) -> tuple[SystemInfo, str]:
        """Probe a machine that will run steps, and select the devices to use.

        Args:
            backend_names: The sweep's backends, which decide whether a GPU is probed.
            store: Provides a temporary directory for the probe's log.
            timeout: The probe's timeout in seconds.
            while_waiting: Called on this thread while the probe runs.
            on_progress: Receives the probe's activity, if it takes long.

        Returns:
            The machine's properties, and a description of the selected hardware.
        """
        with create_probe_request(ProbeSpec.from_backends(backend_names), store, timeout) as request:
            progress = ProgressReporter(on_progress)
            future = self.submit_step(request, progress.update_status)
            while_waiting()
            while not wait([future], _POLL_SECONDS).done:
                progress.report_if_due()
            status = future.result()
        if status.error is not None:
            raise BackendError(f"{self.display_name} cannot run the sweep: {status.error}")
        system = msgspec.convert(status.value, SystemInfo)
        return system, self._configure_devices(system, request)

    def close(self) -> None:
        """Stop all running steps, and wait for their processes to exit."""
        self._cancelled.set()
        self._pool.shutdown(cancel_futures=True)

    @abstractmethod
    def _run_step(self, request: StepRequest, on_status: StatusCallback) -> StepStatus:
        """Run the step to completion, on a thread of the pool."""

    @abstractmethod
    def _configure_devices(self, system: SystemInfo, probe_request: StepRequest) -> str:
        """Select the devices that match `system`, and return a description of them."""
