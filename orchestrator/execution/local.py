"""Running steps on this host, distributed over its GPUs."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import psutil

from orchestrator.backends import get_gpu_backend
from orchestrator.errors import BackendError
from orchestrator.execution.base import Executor, MessageCallback
from orchestrator.execution.probing import check_gpu_health, check_required_properties, probe_host
from orchestrator.execution.supervisor import StatusCallback, supervise_step
from orchestrator.parallel import count_cores, reserve_cores
from orchestrator.steps.messages import StepRequest, StepStatus, SystemInfo
from orchestrator.steps.specs import ProbeSpec, StepResources
from orchestrator.storage.locks import GPU

_MAX_DEFAULT_JOBS_PER_GPU = 8  # more concurrent TensorRT builds starve each other
_BYTES_PER_JOB = 2 << 30


@dataclass(eq=False)
class _GpuSlot:
    # Not an index: when a GPU drops off the bus, CUDA gives its index to the next one.
    uuid: str | None  # None if it is the only visible GPU, so that CUDA_VISIBLE_DEVICES is inherited
    lock_name: str
    step_count: int = 0


class LocalExecutor(Executor):
    """Runs up to `jobs` steps at once. The default depends on the host's cores, memory and GPUs."""

    display_name = "this machine"

    def __init__(self, jobs: int | None, log_message: MessageCallback = print) -> None:
        self._jobs = jobs
        self._host_capacity = max(1, min(count_cores(), psutil.virtual_memory().available // _BYTES_PER_JOB))
        self._visible_gpus: list[str] = []  # includes the excluded ones
        self._slots: list[_GpuSlot] = []
        self._slots_lock = threading.Lock()
        super().__init__(jobs or self._host_capacity, log_message)
        self._update_capacity()

    def _update_capacity(self) -> None:
        gpu_capacity = _MAX_DEFAULT_JOBS_PER_GPU * max(1, len(self._slots))
        self.capacity = self._jobs or min(self._host_capacity, gpu_capacity)

    def _configure_devices(self, system: SystemInfo, probe_request: StepRequest) -> str:
        if system.gpu is None:
            return system.name
        visible_gpus = self._visible_gpus or system.gpu.visible_uuids
        if len(visible_gpus) <= 1:
            # If the default GPU failed its probe, steps must not inherit it.
            self._slots = [_GpuSlot(next(iter(self._visible_gpus), None), system.gpu.lock_name)]
            return system.name
        required_properties = system.get_required_properties(
            StepResources.from_backend(get_gpu_backend().name)
        )

        def create_slot(gpu_id: str) -> _GpuSlot:
            request = replace(probe_request, cuda_visible_devices=gpu_id)
            candidate = probe_host(request, self._cancelled, use_gpu=True)
            check_required_properties(candidate, required_properties)
            assert candidate.gpu is not None
            return _GpuSlot(candidate.gpu.uuid, candidate.gpu.lock_name)

        with ThreadPoolExecutor(len(visible_gpus)) as pool:
            futures = {gpu_id: pool.submit(create_slot, gpu_id) for gpu_id in visible_gpus}
        self._slots = []
        for gpu_id, future in futures.items():
            try:
                self._slots.append(future.result())
            except BackendError as error:
                self._log_message(f"GPU {gpu_id} is excluded: {error}")
        if not self._slots:
            raise BackendError(f"{self.display_name} cannot run the sweep: none of its GPUs works.")
        self._update_capacity()
        return f"{len(self._slots)} x {system.name}"

    def _run_step(self, request: StepRequest, on_status: StatusCallback) -> StepStatus:
        if request.kind == ProbeSpec.kind:
            return self._probe_first_working_gpu(request, on_status)
        if GPU in request.devices:
            return self._run_gpu_step(request, on_status)
        # Leave a core for each thread that times a GPU, unless this step measures the CPU's own latency.
        with reserve_cores(0 if "cpu" in request.required_properties else len(self._slots)):
            return supervise_step(request, on_status, self._cancelled)

    def _probe_first_working_gpu(self, request: StepRequest, on_status: StatusCallback) -> StepStatus:
        first_status = supervise_step(request, on_status, self._cancelled)
        if isinstance(first_status.value, list):  # the first GPU failed; these are the visible UUIDs
            # If CUDA could not enumerate the GPUs, the user's own list may still name a working one.
            user_gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split()
            self._visible_gpus = first_status.value or user_gpus
            for gpu_id in self._visible_gpus:  # all of them: the list omits a GPU that has no UUID
                status = supervise_step(
                    replace(request, cuda_visible_devices=gpu_id), on_status, self._cancelled
                )
                if status.error is None:
                    return status
        return first_status

    def _run_gpu_step(self, request: StepRequest, on_status: StatusCallback) -> StepStatus:
        """Run the step on the least loaded GPU, and again on another if that GPU turns out to be broken."""
        while True:
            with self._slots_lock:
                slot = min(self._slots, key=lambda candidate: candidate.step_count)
                slot.step_count += 1
            assigned_request = replace(request.assign_gpu(slot.lock_name), cuda_visible_devices=slot.uuid)
            status = supervise_step(assigned_request, on_status, self._cancelled)
            if status.error is not None and status.timed_out_lock is None and self._can_exclude(slot):
                self._exclude_gpu_if_broken(slot, assigned_request, on_status)
            with self._slots_lock:
                slot.step_count -= 1
                if status.error is None or slot in self._slots or self._cancelled.is_set():
                    return status
            self._log_message(f"{request.label} moves from GPU {slot.uuid}, where it failed: {status.error}")

    def _can_exclude(self, slot: _GpuSlot) -> bool:
        """The last GPU is never excluded, so that its steps fail with their own errors."""
        return slot in self._slots and len(self._slots) > 1 and not self._cancelled.is_set()

    def _exclude_gpu_if_broken(
        self, slot: _GpuSlot, failed_request: StepRequest, on_status: StatusCallback
    ) -> None:
        try:
            check_gpu_health(failed_request, self._cancelled, on_status)
        except BackendError as error:
            with self._slots_lock:
                if self._can_exclude(slot):
                    self._slots.remove(slot)
                    self._update_capacity()
                    self._log_message(f"GPU {slot.uuid} is excluded: {error}")
