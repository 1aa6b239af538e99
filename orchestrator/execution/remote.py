"""The common base of the Ray and Slurm executors: one job per step, and the policy for resubmitting it."""

import uuid
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress

import msgspec

from orchestrator.config.schema import SweepConfig
from orchestrator.errors import BackendError
from orchestrator.execution.base import Executor, MessageCallback
from orchestrator.execution.node import SWEEP_LOCK_FILE, JobResult, RemoteStepRequest, refresh_nfs_cache
from orchestrator.execution.supervisor import StatusCallback
from orchestrator.steps.messages import StepRequest, StepStatus, SystemInfo
from orchestrator.steps.specs import ProbeSpec
from orchestrator.storage.hashing import compute_digest
from orchestrator.storage.locks import GPU, lock_file
from orchestrator.storage.store import Store

CANCEL_TIMEOUT_SECONDS = 15.0  # how long to wait for cancelled jobs to end
QUEUE_TIMEOUT_SECONDS = 24 * 3600.0  # for a job that only waits for its turn
_DEFAULT_JOBS = 32
_MAX_NODE_LOSSES = 3  # beyond this, the step itself is probably crashing its nodes
_MAX_REJECTIONS = 10
_POLL_SECONDS = 0.2


class NodeLostError(Exception):
    """The job ended because its node failed or was preempted."""


class RemoteExecutor(Executor):
    def __init__(self, config: SweepConfig, store: Store, log_message: MessageCallback) -> None:
        self.capacity = config.jobs or _DEFAULT_JOBS
        super().__init__(self.capacity, log_message)
        self._cluster = config.cluster
        self._store = store
        self._logged_messages: set[str] = set()
        # Digest of a step's required properties -> excluded node -> cause.
        self._excluded_nodes: dict[str, dict[str, str]] = defaultdict(dict)
        self._exit_stack = ExitStack()
        self._exit_stack.callback(store.remove_stale_entries)
        self._shared_directory = self._exit_stack.enter_context(store.create_temp_directory())
        self._exit_stack.callback(self._disconnect_cluster)
        self._exit_stack.enter_context(lock_file(self._shared_directory / SWEEP_LOCK_FILE))

    @abstractmethod
    def _has_gpus(self) -> bool: ...

    @abstractmethod
    def _run_job(
        self, request: RemoteStepRequest, needs_gpu: bool, excluded_nodes: list[str]
    ) -> Iterator[JobResult | None]:
        """Submit a job, yield None at each poll, and finally yield its result.

        Raises NodeLostError if the job can be retried, and BackendError if it cannot succeed.
        """

    @abstractmethod
    def _disconnect_cluster(self) -> None:
        """Cancel the remaining jobs, and wait for them to end."""

    def close(self) -> None:
        with self._exit_stack:
            super().close()

    def _log_once(self, message: str) -> None:
        if message not in self._logged_messages:
            self._logged_messages.add(message)
            self._log_message(message)

    def _configure_devices(self, system: SystemInfo, probe_request: StepRequest) -> str:
        return f"{system.name}, in {self.display_name}"

    def _run_step(self, request: StepRequest, on_status: StatusCallback) -> StepStatus:
        excluded_nodes = self._excluded_nodes[compute_digest(request.required_properties)]
        loss_count = rejection_count = 0
        while not self._cancelled.is_set():
            try:
                result = self._monitor_job(request, on_status, list(excluded_nodes))
            except NodeLostError as error:
                if (loss_count := loss_count + 1) == _MAX_NODE_LOSSES:
                    return StepStatus(request.kind, error=f"lost with its node {loss_count} times: {error}")
                self._log_message(f"{request.label} runs again, since it was lost with its node: {error}")
                continue
            except BackendError as error:
                causes = dict.fromkeys(list(excluded_nodes.values()))  # copied: other threads add nodes
                details = "".join(f" A node was excluded: {cause.rstrip('.')}." for cause in causes)
                return StepStatus(request.kind, error=f"{error}{details}")
            if isinstance(result, StepStatus):
                refresh_nfs_cache(self._store.root)
                return result
            if (rejection_count := rejection_count + 1) == _MAX_REJECTIONS:
                return StepStatus(request.kind, error=f"node {result.node}: {result.cause}")
            if result.node not in excluded_nodes:
                excluded_nodes[result.node] = result.cause
                self._log_message(f"Node {result.node} is excluded: {result.cause}")
        return StepStatus(request.kind, error="cancelled")

    def _monitor_job(
        self, step: StepRequest, on_status: StatusCallback, excluded_nodes: list[str]
    ) -> JobResult:
        status_path = self._shared_directory / f"{uuid.uuid4().hex}.status"
        request, last_status = RemoteStepRequest(step, self._shared_directory, status_path), b""
        on_status(StepStatus(step.kind, True, waiting_for=f"waiting in the queue of {self.display_name}"))
        for result in self._run_job(request, self._needs_gpu(step), excluded_nodes):
            with suppress(OSError):
                if (status := status_path.read_bytes()) != last_status:
                    last_status = status
                    on_status(msgspec.json.decode(status, type=StepStatus))
            if result is not None:
                status_path.unlink(missing_ok=True)
                return result
            if self._cancelled.wait(_POLL_SECONDS):
                break
        return StepStatus(step.kind, error="cancelled")

    def _needs_gpu(self, request: StepRequest) -> bool:
        if request.kind != ProbeSpec.kind:
            return GPU in request.devices
        spec: ProbeSpec = request.specs[0]
        if spec.gpu == "optional":
            return bool(self._cluster.gpu_type) or self._has_gpus()
        return spec.resources.gpu
