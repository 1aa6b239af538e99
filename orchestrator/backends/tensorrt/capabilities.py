"""What the installed TensorRT supports. No other module depends on its version."""

from dataclasses import dataclass
from typing import Any

from orchestrator.config.schema import TensorRTConfig, TrialConfig
from orchestrator.errors import BackendError, ConfigError


@dataclass(frozen=True)
class TensorRTCapabilities:
    version: str
    calibrators: bool
    weak_typing: bool
    strong_typing: bool
    explicit_batch_flag: bool
    optimization_level: bool
    axes_as_inputs: bool  # the parser accepts the Reduce operators of opset 18
    int8_attention: bool  # 8.5 aborts on a product of two quantized activations, or computes it incorrectly
    float_zero_points: bool  # the parser converts zero points to floats, so a refit must supply floats
    min_timing_iterations: bool  # the builder can take the minimum of several timings of a tactic
    tactic_sources: list[str]

    @classmethod
    def from_module(cls, trt: Any) -> "TensorRTCapabilities":
        """Detect the capabilities from the names that the `tensorrt` module defines."""
        if not hasattr(trt.IExecutionContext, "execute_async_v3"):
            raise BackendError(f"TensorRT is too old: expected 8.5 or later, got {trt.__version__}.")
        strong_typing = hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED")
        calibrators = hasattr(trt, "IInt8EntropyCalibrator2")
        tactic_sources = getattr(getattr(trt, "TacticSource", None), "__members__", {})
        return cls(
            version=trt.__version__,
            calibrators=calibrators,
            weak_typing=hasattr(trt.BuilderFlag, "FP16") and calibrators,
            strong_typing=strong_typing,
            explicit_batch_flag=not strong_typing,
            optimization_level=hasattr(trt.IBuilderConfig, "builder_optimization_level"),
            min_timing_iterations=hasattr(trt.IBuilderConfig, "min_timing_iterations"),
            # No name in the API indicates these. They are assumed to have changed in 10, as typing did.
            axes_as_inputs=strong_typing,
            int8_attention=strong_typing,
            float_zero_points=not strong_typing,
            tactic_sources=[name.lower() for name in tactic_sources],
        )

    def is_strongly_typed(self, settings: TensorRTConfig) -> bool:
        """Return `settings.strongly_typed`, which defaults to false where weak typing is supported."""
        return not self.weak_typing if settings.strongly_typed is None else settings.strongly_typed

    def validate_config(self, config: TrialConfig, dla_core_count: int) -> None:
        """Raise a ConfigError that names the alternative if `config` has an unsupported setting."""
        name, settings = f"TensorRT {self.version}", config.tensorrt
        strongly_typed = self.is_strongly_typed(settings)
        if config.calib.native and not self.calibrators:
            raise ConfigError(
                f"{name} has no calibrators. Use calib.native=false: "
                "the built-in entropy2 and minmax match them."
            )
        if settings.mode == "implicit" and not self.calibrators:
            raise ConfigError(
                f"{name} cannot build from a calibration cache. "
                "Use tensorrt.mode=explicit, which applies the same ranges."
            )
        if strongly_typed and not self.strong_typing:
            raise ConfigError(f"{name} has no strong typing (10 does). Remove tensorrt.strongly_typed.")
        if not strongly_typed and not self.weak_typing:
            raise ConfigError(f"{name} is always strongly typed. Remove tensorrt.strongly_typed.")
        if strongly_typed and settings.mode == "implicit":
            raise ConfigError(
                "A strongly typed build accepts no calibrator or cache. Use tensorrt.mode=explicit."
            )
        if settings.optimization_level is not None and not self.optimization_level:
            raise ConfigError(
                f"{name} has no optimization levels (8.6 does). Remove tensorrt.optimization_level."
            )
        if settings.dla_core is not None and settings.dla_core >= dla_core_count:
            raise ConfigError(
                f"tensorrt.dla_core={settings.dla_core}, but this device has {dla_core_count} DLA cores. "
                "Remove it to use the GPU."
            )
        if settings.dla_core is not None and settings.mode != "implicit":
            raise ConfigError("DLA runs INT8 only from a calibration cache. Add tensorrt.mode=implicit.")
