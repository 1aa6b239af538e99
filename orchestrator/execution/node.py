"""The part of a cluster job that runs on its node: validate the node, and supervise one step."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from orchestrator.errors import BackendError
from orchestrator.execution.probing import check_gpu_health, check_required_properties, probe_host
from orchestrator.execution.supervisor import StatusCallback, supervise_step
from orchestrator.redaction import redact_text
from orchestrator.steps.messages import StepRequest, StepStatus, SystemInfo
from orchestrator.steps.specs import ProbeSpec
from orchestrator.storage.hashing import compute_digest
from orchestrator.storage.locks import GPU, LockTimeoutError, lock_file
from orchestrator.storage.store import write_atomically

SWEEP_LOCK_FILE = "running.lock"  # held by the sweep; its jobs stop once it is released
_SWEEP_POLL_SECONDS = 2.0
_SHUTDOWN_GRACE_SECONDS = 1.0


@dataclass(frozen=True)
class RemoteStepRequest:
    step: StepRequest
    shared_directory: Path  # the sweep's temporary directory under output_dir
    status_path: Path  # where the node publishes the step's latest status

    @property
    def start_marker(self) -> Path:
        """A file that exists once a node has started `run_step_on_node`."""
        return self.status_path.with_suffix(".started")


@dataclass(frozen=True)
class NodeRejection:
    """The result of a job whose step must run on another node."""

    node: str
    cause: str


JobResult = StepStatus | NodeRejection


def run_step_on_node(request: RemoteStepRequest, node: str) -> JobResult:
    """Run `request` on this machine, which the cluster knows as `node`."""
    store_directory = Path(request.step.store_directory)
    try:
        if not (request.shared_directory / SWEEP_LOCK_FILE).exists():
            raise BackendError(f"it cannot access {store_directory.parent}, and output_dir must be shared")
        if not _is_sweep_running(request):
            raise BackendError("it does not see the sweep's locks, and output_dir needs flock across hosts")
        request.start_marker.touch()
        refresh_nfs_cache(store_directory)
        with _watch_sweep(request) as cancelled:
            return _validate_and_run_step(request, node, cancelled)
    except LockTimeoutError as error:
        return StepStatus(request.step.kind, error=f"node {node}: {error}", timed_out_lock=error.description)
    except (BackendError, OSError) as error:
        return NodeRejection(node, redact_text(str(error)))


def _validate_and_run_step(request: RemoteStepRequest, node: str, cancelled: threading.Event) -> StepStatus:
    """Raises BackendError if the node is at fault."""
    step = request.step

    def publish_status(status: StepStatus) -> None:
        with suppress(OSError):  # it only feeds the progress display
            write_atomically(request.status_path, msgspec.json.encode(status))

    if step.kind == ProbeSpec.kind:
        status = supervise_step(step, publish_status, cancelled)
        if status.error is not None:
            raise BackendError(status.error)
        return status
    for location in step.inputs.values():
        if not Path(location.path).exists():
            error = redact_text(f"the nodes must see {location.path} too, at the same path")
            return StepStatus(step.kind, error=error)
    uses_gpu = GPU in step.devices
    # A GPU probe is never cached: the cluster may assign a different GPU to each job.
    if uses_gpu:
        system = probe_host(step, cancelled, publish_status, use_gpu=True)
    else:
        system = _get_node_info(request, node, cancelled, publish_status)
    check_required_properties(system, step.required_properties)
    if system.gpu is not None:
        step = step.assign_gpu(system.gpu.lock_name)
    status = supervise_step(step, publish_status, cancelled)
    if status.error is not None:
        # A node that shuts down may kill the step first. That must count as a lost node, not as a crash.
        cancelled.wait(_SHUTDOWN_GRACE_SECONDS)
        if uses_gpu and status.timed_out_lock is None:
            check_gpu_health(step, cancelled, publish_status)
    return status


def refresh_nfs_cache(store_directory: Path) -> None:
    """Invalidate NFS's cached lookups of absent entries: opening a directory revalidates it."""
    for directory in store_directory.iterdir():
        with suppress(OSError):
            os.scandir(directory).close()


def _get_node_info(
    request: RemoteStepRequest, node: str, cancelled: threading.Event, on_status: StatusCallback
) -> SystemInfo:
    """Return the node's properties without its GPU, probing once per sweep."""
    cache_path = request.shared_directory / f"{compute_digest(node)}.system"
    if not cache_path.exists():
        system = probe_host(request.step, cancelled, on_status, use_gpu=False)
        write_atomically(cache_path, msgspec.json.encode(system))
    return msgspec.json.decode(cache_path.read_bytes(), type=SystemInfo)


def _is_sweep_running(request: RemoteStepRequest) -> bool:
    try:
        with lock_file(request.shared_directory / SWEEP_LOCK_FILE, shared=True, wait_context=None):
            return False
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False


@contextmanager
def _watch_sweep(request: RemoteStepRequest) -> Iterator[threading.Event]:
    """Yield an event that is set when the sweep ends. After SIGKILL, it cannot cancel its jobs itself."""
    cancelled = threading.Event()

    def poll_sweep_lock() -> None:
        while not cancelled.wait(_SWEEP_POLL_SECONDS):
            with suppress(OSError):  # a transient file server error must not abort a build
                if not _is_sweep_running(request):
                    cancelled.set()

    threading.Thread(target=poll_sweep_lock, daemon=True).start()
    try:
        yield cancelled
    finally:
        cancelled.set()
