"""The backend registry. Reading it imports no runtime: each is slow to import, and TensorRT may be absent.

A BackendDescriptor in the entry-point group `orchestrator.backends` replaces the built-in one of its name.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from importlib import metadata
from pathlib import Path

from orchestrator.backends.descriptors import OnnxRuntimeDescriptor, SimulateDescriptor, TensorRTDescriptor
from orchestrator.backends.protocol import (
    Backend,
    BackendConfig,
    BackendDescriptor,
    GpuBackendDescriptor,
    GpuProbe,
    SystemProperties,
)
from orchestrator.config.schema import TrialConfig
from orchestrator.errors import ConfigError
from orchestrator.quantization.cache import DEFAULT_CACHE_VERSION

AUTO_BACKEND = "auto"
ENTRY_POINT_GROUP = "orchestrator.backends"


@cache
def _load_registry() -> dict[str, BackendDescriptor]:
    built_in = [TensorRTDescriptor(), OnnxRuntimeDescriptor(), SimulateDescriptor()]
    registered = [entry_point.load()() for entry_point in metadata.entry_points(group=ENTRY_POINT_GROUP)]
    return {descriptor.name: descriptor for descriptor in [*built_in, *registered]}


def list_backends() -> list[BackendDescriptor]:
    return list(_load_registry().values())


def get_backend(name: str) -> BackendDescriptor:
    """Return the descriptor for `name`, which must not be AUTO_BACKEND."""
    return _load_registry()[name]


def get_gpu_backend() -> GpuBackendDescriptor:
    """Return the backend that backend=auto selects on a machine with a GPU."""
    return next(backend for backend in list_backends() if isinstance(backend, GpuBackendDescriptor))


def requires_gpu(names: Iterable[str]) -> bool:
    """Return whether one of the backends cannot run without a GPU. AUTO_BACKEND can."""
    return any(name != AUTO_BACKEND and get_backend(name).capabilities.needs_gpu for name in names)


def open_backend(config: BackendConfig, plugin_paths: list[Path]) -> Backend:
    """Import and initialize the runtime of `config.backend`."""
    return get_backend(config.backend).open_backend(config, plugin_paths)


def open_gpu_probe(*, required: bool) -> GpuProbe | None:
    """Import the GPU backend's runtime. Return None if it is neither installed nor `required`."""
    backend = get_gpu_backend()
    return backend.open_probe() if required or backend.is_installed() else None


def resolve_trial_config(config: TrialConfig, system: SystemProperties) -> TrialConfig:
    """Fill in the settings that depend on `system`. Raise ConfigError if it cannot run the trial."""
    if config.backend == AUTO_BACKEND:
        config = replace(config, backend="tensorrt" if system.gpu else "onnxruntime")
    backend = get_backend(config.backend)
    if config.calib.native:
        if not backend.capabilities.supports_native_calibration:
            raise ConfigError(
                f"calib.native=true needs backend=tensorrt, not {backend.name}. "
                "Remove it to use the built-in calibrators."
            )
        config = replace(config, tensorrt=replace(config.tensorrt, mode="implicit"))
    backend.validate_config(config, system)
    cache_version = config.calib.cache_version or system.versions.get("tensorrt", DEFAULT_CACHE_VERSION)
    return replace(config, calib=replace(config.calib, cache_version=cache_version))


def describe_auto_choice(system: SystemProperties) -> str:
    """Return the reason for the backend that backend=auto selects on `system`."""
    return f"TensorRT is {'installed' if system.gpu else 'not installed'}"
