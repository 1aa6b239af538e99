"""The messages between the sweep's process and a step's process."""

import os
from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator.backends import get_backend
from orchestrator.backends.protocol import GpuInfo
from orchestrator.steps.specs import StepResources
from orchestrator.storage.hashing import compute_digest
from orchestrator.storage.locks import DEFAULT_LOCK_TIMEOUT_SECONDS, GPU
from orchestrator.storage.store import StoreKey

LOG_FILE = "log.txt"
REQUEST_FILE = "request.json"
_REQUIRED_LIBRARIES = ("onnx", "onnxruntime", "pillow")


@dataclass(frozen=True)
class InputLocation:
    """The path of a user's file or directory, with the fingerprint of its files when they were hashed."""

    path: str
    files: list[str]
    fingerprint: str


def compute_stat_fingerprint(files: list[str]) -> str:
    """Return a digest of the sizes and modification times of `files`."""
    return compute_digest([(stat.st_size, stat.st_mtime_ns) for stat in map(os.stat, files)])


@dataclass(frozen=True)
class LockLimits:
    """Bounds a step's waits for locks.

    Attributes:
        timeout: The limit of one wait, in seconds.
        timeout_overrides: Shorter limits for the locks, by description, that earlier steps timed out on.
        activity_path: A lock that the sweep's steps share while they compute. `timeout` is paused while it is
            held, so a step can queue behind its own sweep, whose steps have their own timeout.
    """

    timeout: float = DEFAULT_LOCK_TIMEOUT_SECONDS
    timeout_overrides: dict[str, float] = field(default_factory=dict)
    activity_path: str | None = None


@dataclass(frozen=True)
class StepRequest:
    label: str
    kind: str
    specs: list[Any]  # several only if they have the same process_key
    inputs: dict[str, InputLocation]  # by content digest
    devices: list[str]  # lock names; the step measures latency on the first
    store_directory: str
    log_path: str
    timeout: float
    cuda_visible_devices: str | None = None  # None: inherit the variable
    required_properties: dict[str, str] = field(default_factory=dict)  # that the step's keys assume
    exclusive: bool = False  # for a probe: lock the GPU exclusively
    lock_limits: LockLimits = field(default_factory=LockLimits)

    def assign_gpu(self, lock_name: str) -> "StepRequest":
        """Return a copy with `lock_name` in place of the placeholder `GPU` in `devices`."""
        return replace(self, devices=[lock_name if device == GPU else device for device in self.devices])


@dataclass
class StepStatus:
    """Sent by a step whenever its state changes. The last one, with `done` set, is its result."""

    stage: str
    waiting: bool = False  # for a lock; this time does not count against the timeout
    computed: list[str] = field(default_factory=list)  # the kinds of the entries that it computed
    done: bool = False
    error: str | None = None
    value: Any = None
    waiting_for: str | None = None  # such as "waiting for the CPU lock, held by pid 12 (...)"
    progress: str | None = None  # within `stage`, such as "layer 3 of 40"
    timed_out_lock: str | None = None  # the description of the lock, if `error` is the timeout of a wait

    def describe_activity(self) -> str:
        if self.waiting:
            return self.waiting_for or "waiting for a lock"
        return f"{self.stage}, {self.progress}" if self.progress else self.stage


@dataclass(frozen=True)
class SystemInfo:
    """The hardware and library versions of a machine that runs steps."""

    hardware: dict[str, str]
    versions: dict[str, str]
    weight_levels: int
    gpu: GpuInfo | None
    notices: list[str] = field(default_factory=list)  # for the user, such as why a GPU is not used

    @property
    def name(self) -> str:
        return self.hardware.get("gpu", self.hardware["cpu"])

    @property
    def properties(self) -> dict[str, str]:
        return self.hardware | self.versions

    def get_required_properties(self, resources: StepResources) -> dict[str, str]:
        """Return the properties that another machine must share to run a step that uses `resources`."""
        names = [*_REQUIRED_LIBRARIES, *resources.required_properties]
        return {name: self.properties[name] for name in names}

    def describe_device(self, backend_name: str) -> str:
        """Return the hardware on which the backend's latency depends."""
        return get_backend(backend_name).describe_device(self)


@dataclass
class RunResult:
    """The value of a trial's or a baseline's store entry."""

    params: dict[str, int] = field(default_factory=dict)  # settings whose default depends on the inputs
    metrics: dict[str, float] = field(default_factory=dict)
    artifacts: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    stages: list[StoreKey] = field(default_factory=list)
