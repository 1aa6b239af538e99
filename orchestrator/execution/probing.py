"""Checking, in a separate process, whether this host and one of its GPUs can run a step."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from orchestrator.errors import BackendError
from orchestrator.execution.supervisor import StatusCallback, supervise_step
from orchestrator.steps.messages import LOG_FILE, StepRequest, StepStatus, SystemInfo
from orchestrator.steps.specs import ProbeSpec
from orchestrator.storage.locks import GPU, LockTimeoutError
from orchestrator.storage.store import Store

_MAX_PROBE_SECONDS = 300.0  # a GPU that has not responded by then is broken, however long a build may take


@contextmanager
def create_probe_request(spec: ProbeSpec, store: Store, timeout: float) -> Iterator[StepRequest]:
    """Yield a request that locks no device and logs to a temporary file."""
    with store.create_temp_directory() as directory:
        yield StepRequest(
            "probe", spec.kind, [spec], {}, [], str(store.root), str(directory / LOG_FILE), timeout
        )


def probe_host(
    request: StepRequest,
    cancelled: threading.Event,
    on_status: StatusCallback = lambda _: None,
    *,
    use_gpu: bool,
    exclusive: bool = False,
) -> SystemInfo:
    """Return the system as `request` would see it. `on_status` receives the probe's waits for locks.

    Raises BackendError if the GPU or the libraries fail, and LockTimeoutError if a device stays locked.
    """

    def forward_status(status: StepStatus) -> None:
        on_status(StepStatus(status.stage, status.waiting, waiting_for=status.waiting_for))

    spec, store = ProbeSpec("required" if use_gpu else "none"), Store(Path(request.store_directory))
    with create_probe_request(spec, store, min(request.timeout, _MAX_PROBE_SECONDS)) as probe_request:
        probe_request = replace(
            probe_request,
            # Without the step's locks, the probe could perturb another step's timing.
            devices=[device for device in request.devices if device != GPU],
            cuda_visible_devices=request.cuda_visible_devices,
            exclusive=exclusive,
            lock_limits=request.lock_limits,
        )
        status = supervise_step(probe_request, forward_status, cancelled)
    if status.timed_out_lock is not None:
        raise LockTimeoutError(str(status.error), status.timed_out_lock)
    if status.error is not None:
        raise BackendError(status.error)
    return msgspec.convert(status.value, SystemInfo)


def check_gpu_health(request: StepRequest, cancelled: threading.Event, on_status: StatusCallback) -> None:
    """Raise BackendError if the GPU assigned to `request` is broken. One that stays locked is not."""
    with suppress(LockTimeoutError):
        try:
            probe_host(request, cancelled, on_status, use_gpu=True)
        except BackendError:
            # Concurrent builds can exhaust a healthy GPU's memory, so only a failure in isolation counts.
            probe_host(request, cancelled, on_status, use_gpu=True, exclusive=True)


def check_required_properties(system: SystemInfo, required_properties: dict[str, str]) -> None:
    """Raise BackendError if results from `system` would be stored under keys that describe another one."""
    for name, expected in required_properties.items():
        if (actual := system.properties.get(name)) != expected:
            raise BackendError(
                f"it does not match the sweep's environment: expected {name}={expected}, got {actual}"
            )
