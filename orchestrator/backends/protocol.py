"""The interfaces that a backend implements, and the values that it receives and returns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Protocol

from orchestrator.backends.tensorrt.capabilities import TensorRTCapabilities
from orchestrator.config.schema import OnnxRuntimeConfig, ShapeRange, TensorRTConfig, TrialConfig
from orchestrator.quantization.formats import INT8
from orchestrator.quantization.plan import PrecisionPlan
from orchestrator.storage.store import Store, StoreEntry, StoreKey
from orchestrator.tensors import TensorDict

if TYPE_CHECKING:
    import onnx

Timer = Callable[[], list[float]]  # runs an engine one or more times, and returns each run's milliseconds


@dataclass(frozen=True)
class BackendConfig:
    """The backend's settings and machine properties that determine an engine. Hashed into store keys."""

    backend: str
    runtime: str  # the runtime's version and, if it uses one, the GPU model
    tensorrt: TensorRTConfig = field(default_factory=TensorRTConfig)
    onnxruntime: OnnxRuntimeConfig = field(default_factory=OnnxRuntimeConfig)
    weight_levels: int = INT8.max_level

    @property
    def builds_from_cache(self) -> bool:
        """Whether an INT8 engine is built from the calibration cache instead of the Q/DQ model."""
        return self.tensorrt.mode == "implicit"


@dataclass(frozen=True)
class NativeCalibration:
    """The input of one of TensorRT's calibrators, and the path to which its cache is written."""

    algorithm: str
    percentile: float
    batches: Sequence[Sequence[int]]  # sample indices
    load_batch: Callable[[Sequence[int]], TensorDict]
    cache_path: Path


@dataclass(frozen=True)
class EngineBuildRequest:
    """The input of one build: a float engine, unless `ranges` or `native` is set.

    `qdq_path` and `cache_path` are two encodings of `ranges`. A backend reads the one that it supports.
    """

    model_path: Path
    shapes: dict[str, ShapeRange]
    precision_plan: PrecisionPlan = field(default_factory=PrecisionPlan)
    ranges: dict[str, float] | None = None
    per_channel_amax: TensorDict = field(default_factory=dict)  # set for a repaired model
    qdq_path: Path | None = None
    cache_path: Path | None = None
    native: NativeCalibration | None = None


@dataclass(frozen=True)
class BuildResult:
    """The stored value of the build stage."""

    name: str  # of the engine file, in the output directory
    refitted: bool = False


class BuildContext(Protocol):
    """The store and the device locks of the step that runs a build."""

    @property
    def store(self) -> Store: ...

    def run_cached_stage(self, key: StoreKey, compute_entry: Callable[[Path], object], /) -> StoreEntry:
        """Return the entry for `key`. One process computes a missing entry while the others wait."""

    def announce_stage(self, stage: str, /) -> None:
        """Set the stage that progress and errors are attributed to."""

    def lock_device_exclusive(self) -> AbstractContextManager[None]:
        """Hold an exclusive lock on the step's device."""


@dataclass(frozen=True)
class EngineBuildGroup:
    """Identifies the engines that have the same layers, and can therefore share tactic timings."""

    context: BuildContext
    tactics_key: StoreKey  # of the entry with the group's timing cache
    template_key: StoreKey  # of the entry with the group's refittable engine
    timing_cache_key: str  # equal for groups that can have layers in common, such as a retrained model's
    example_inputs: TensorDict
    on_entry_used: Callable[[StoreKey], None]  # called with each entry that the engine depends on


@dataclass(frozen=True)
class EngineLayer:
    """One record of layers.json."""

    name: str
    kind: str
    precision: str  # int8, fp16, fp32, another type's name, or unknown
    milliseconds: float | None = None

    @property
    def is_reformat(self) -> bool:
        return self.kind in ("Reformat", "QuantizeLinear", "DequantizeLinear")


class Engine(ABC):
    """A loaded engine. One whose backend does not measure latency implements only `run`."""

    profiles_layers: ClassVar[bool] = False  # whether inspect_layers times them, and so needs an idle device
    supports_cuda_graph: ClassVar[bool] = False

    @abstractmethod
    def run(self, inputs: TensorDict) -> TensorDict:
        """Return the outputs, in the model's order. Thread-safe."""

    def create_timers(self, inputs: TensorDict, *, cuda_graph: bool) -> dict[str, Timer]:
        """Return a timer for each launch method, the primary method first."""
        return {}

    def inspect_layers(self, inputs: TensorDict) -> list[EngineLayer]:
        """Return the layers that run after fusion."""
        return []


class Backend(ABC):
    """An initialized runtime."""

    @abstractmethod
    def build_engine(
        self, request: EngineBuildRequest, output_directory: Path, group: EngineBuildGroup | None = None
    ) -> BuildResult:
        """Write an engine to `output_directory`. A backend that tunes tactics shares them within `group`."""

    @abstractmethod
    def load_engine(self, path: Path) -> Engine: ...

    def create_float_runner(
        self, model: onnx.ModelProto, extra_outputs: Collection[str], example_inputs: TensorDict
    ) -> Engine:
        """Return an FP32 engine that also outputs the intermediate tensors `extra_outputs`.

        Required of a backend that supports plugins, because ONNX Runtime cannot run their operators.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class GpuInfo:
    """The first visible GPU, and the runtime installed for it."""

    lock_name: str
    uuid: str  # in the form that CUDA_VISIBLE_DEVICES accepts
    visible_uuids: list[str]
    hardware: dict[str, str]
    versions: dict[str, str]
    tensorrt: TensorRTCapabilities
    dla_core_count: int


class GpuProbe(Protocol):
    def describe_gpu(self) -> GpuInfo:
        """Create a context on the first visible GPU. Raise BackendError or OSError if that fails."""

    def list_gpu_uuids(self) -> list[str]:
        """Return the visible GPUs, even if the first is unusable. Empty if CUDA cannot enumerate them."""


class SystemProperties(Protocol):
    """What the probe step reports about the machine that runs the steps."""

    @property
    def hardware(self) -> dict[str, str]: ...

    @property
    def versions(self) -> dict[str, str]: ...

    @property
    def weight_levels(self) -> int: ...

    @property
    def gpu(self) -> GpuInfo | None: ...


@dataclass(frozen=True)
class BackendCapabilities:
    float_precision: str = "fp32"  # of the baseline that quantized engines are compared with
    needs_gpu: bool = False
    measures_latency: bool = True
    shape_specific_engines: bool = False  # otherwise one engine file serves every batch size
    tunes_tactics: bool = False  # builds time kernels on the device, and take an EngineBuildGroup
    supports_plugins: bool = False
    supports_native_calibration: bool = False


class BackendDescriptor(ABC):
    """A registry entry: what planning needs to know about a backend, available without its runtime."""

    name: ClassVar[str]
    capabilities: ClassVar[BackendCapabilities]
    # The hardware and versions in this backend's store keys, which must be equal on every node.
    required_properties: ClassVar[tuple[str, ...]] = ()

    @property
    def engine_tag(self) -> str:
        """The value of the MLflow tag `engine`."""
        return f"not TensorRT ({self.name})"

    @abstractmethod
    def describe_device(self, system: SystemProperties) -> str:
        """Return the hardware that latency depends on. Hashed into store keys."""

    @abstractmethod
    def create_config(self, config: TrialConfig, system: SystemProperties) -> BackendConfig:
        """Select this backend's settings only, so that another backend's settings cannot cause a rebuild."""

    def create_float_config(self, config: TrialConfig, system: SystemProperties) -> BackendConfig:
        """Select the settings that affect `Backend.create_float_runner`."""
        return self.create_config(config, system)

    def validate_config(self, config: TrialConfig, system: SystemProperties) -> None:  # noqa: B027
        """Raise ConfigError if the runtime on `system` does not support a setting in `config`."""

    def supports_int8_attention(self, config: TrialConfig, system: SystemProperties) -> bool:
        """Return whether a MatMul of two quantized activations is computed correctly."""
        return True

    @abstractmethod
    def open_backend(self, config: BackendConfig, plugin_paths: list[Path]) -> Backend:
        """Import and initialize the runtime."""


class GpuBackendDescriptor(BackendDescriptor):
    """The registry entry of a backend that needs a GPU."""

    @abstractmethod
    def is_installed(self) -> bool:
        """Return whether the runtime's package is present, without importing it."""

    @abstractmethod
    def diagnose_missing_runtime(self) -> list[str]:
        """Return notices on how to install the runtime, if the machine has a GPU that it could use."""

    @abstractmethod
    def open_probe(self) -> GpuProbe:
        """Import the runtime without using the GPU. Raise BackendError if the import fails."""
