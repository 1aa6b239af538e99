"""The registry entries of the built-in backends. Each imports its runtime only when it is opened."""

from dataclasses import replace
from importlib import util
from pathlib import Path

from orchestrator.backends.protocol import (
    Backend,
    BackendCapabilities,
    BackendConfig,
    BackendDescriptor,
    GpuBackendDescriptor,
    GpuProbe,
    SystemProperties,
)
from orchestrator.backends.tensorrt import installation
from orchestrator.config.schema import TensorRTConfig, TrialConfig
from orchestrator.errors import BackendError


class SimulateDescriptor(BackendDescriptor):
    name = "simulate"
    capabilities = BackendCapabilities(measures_latency=False)

    def describe_device(self, system: SystemProperties) -> str:
        return ""

    def create_config(self, config: TrialConfig, system: SystemProperties) -> BackendConfig:
        return BackendConfig(self.name, f"onnxruntime {system.versions['onnxruntime']}")

    def open_backend(self, config: BackendConfig, plugin_paths: list[Path]) -> Backend:
        from orchestrator.backends.simulate import SimulateBackend

        return SimulateBackend()


class OnnxRuntimeDescriptor(BackendDescriptor):
    name = "onnxruntime"
    capabilities = BackendCapabilities()
    required_properties = ("cpu",)

    def describe_device(self, system: SystemProperties) -> str:
        return system.hardware["cpu"]

    def create_config(self, config: TrialConfig, system: SystemProperties) -> BackendConfig:
        return BackendConfig(
            self.name,
            f"onnxruntime {system.versions['onnxruntime']}",
            onnxruntime=config.onnxruntime,
            weight_levels=system.weight_levels,
        )

    def open_backend(self, config: BackendConfig, plugin_paths: list[Path]) -> Backend:
        from orchestrator.backends.onnxruntime import OnnxRuntimeBackend

        return OnnxRuntimeBackend(config)


class TensorRTDescriptor(GpuBackendDescriptor):
    name = "tensorrt"
    capabilities = BackendCapabilities(
        float_precision="fp16",
        needs_gpu=True,
        shape_specific_engines=True,
        tunes_tactics=True,
        supports_plugins=True,
        supports_native_calibration=True,
    )
    required_properties = ("gpu", "compute_capability", "cuda_driver", "tensorrt")

    @property
    def engine_tag(self) -> str:
        return "TensorRT"

    def describe_device(self, system: SystemProperties) -> str:
        return f"{system.hardware['gpu']}, CUDA driver {system.hardware['cuda_driver']}"

    def create_config(self, config: TrialConfig, system: SystemProperties) -> BackendConfig:
        gpu = f"{system.hardware['gpu']} {system.hardware['compute_capability']}"
        runtime = f"tensorrt {system.versions['tensorrt']} on {gpu}"
        return BackendConfig(self.name, runtime, tensorrt=config.tensorrt)

    def create_float_config(self, config: TrialConfig, system: SystemProperties) -> BackendConfig:
        settings = TensorRTConfig(tactic_sources=config.tensorrt.tactic_sources)
        return self.create_config(replace(config, tensorrt=settings), system)

    def validate_config(self, config: TrialConfig, system: SystemProperties) -> None:
        assert system.gpu is not None
        system.gpu.tensorrt.validate_config(config, system.gpu.dla_core_count)

    def supports_int8_attention(self, config: TrialConfig, system: SystemProperties) -> bool:
        assert system.gpu is not None
        return config.tensorrt.mode != "explicit" or system.gpu.tensorrt.int8_attention

    def is_installed(self) -> bool:
        return util.find_spec("tensorrt") is not None

    def diagnose_missing_runtime(self) -> list[str]:
        if (driver_major := installation.get_driver_cuda_major()) is None:
            return []
        return [
            "This machine has an NVIDIA GPU, but TensorRT cannot be imported, so backend=auto runs on the "
            f"CPU. {installation.format_install_advice(driver_major)}"
        ]

    def open_probe(self) -> GpuProbe:
        installation.check_driver_version()
        try:
            from orchestrator.backends.tensorrt.backend import TensorRTProbe
        except (ImportError, OSError) as error:  # OSError: TensorRT's wheel loads its libraries with ctypes
            advice = installation.format_install_advice(installation.get_driver_cuda_major())
            raise BackendError(
                f"backend=tensorrt needs TensorRT, PyCUDA and NVIDIA's driver: {error}. {advice} "
                "To run on the CPU, use backend=onnxruntime or backend=simulate."
            ) from None
        return TensorRTProbe()

    def open_backend(self, config: BackendConfig, plugin_paths: list[Path]) -> Backend:
        from orchestrator.backends.tensorrt.backend import TensorRTBackend

        return TensorRTBackend(config.tensorrt, plugin_paths)
