"""Declarative INT8 calibration sweeps for TensorRT.

    results = orchestrator.run_sweep(["calib.algo=entropy2,minmax", "output_dir=out"])
    results.trials[0].metrics["top1"]

The public names are imported on first use, because every step process imports this package.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from orchestrator.api import load_config, load_results, plan_sweep, run_sweep
    from orchestrator.config.schema import PreprocessConfig, SweepConfig, TrialConfig
    from orchestrator.errors import (
        BackendError,
        CacheError,
        ConfigError,
        DataError,
        ModelError,
        OrchestratorError,
    )
    from orchestrator.model_api import calibrate_model, quantize_model
    from orchestrator.quantization.cache import CalibrationCache, read_cache
    from orchestrator.quantization.quantize import QuantizedModel
    from orchestrator.quantization.statistics import CalibrationStatistics
    from orchestrator.results.schema import MetricChange, Recommendation, Run, SweepResults
    from orchestrator.sweep.callbacks import SweepCallback
    from orchestrator.sweep.plan import PlannedRun, PlannedStep, SweepPlan

__all__ = [
    "BackendError", "CacheError", "CalibrationCache", "CalibrationStatistics", "ConfigError", "DataError",
    "MetricChange", "ModelError", "OrchestratorError", "PlannedRun", "PlannedStep", "PreprocessConfig",
    "QuantizedModel", "Recommendation", "Run", "SweepCallback", "SweepConfig", "SweepPlan", "SweepResults",
    "TrialConfig", "calibrate_model", "load_config", "load_results", "plan_sweep", "quantize_model",
    "read_cache", "run_sweep",
]  # fmt: skip

# Searched in order, so that a name does not import modules that are slower to load than its own.
_PUBLIC_MODULES = (
    "errors", "config.schema", "sweep.callbacks", "sweep.plan", "results.schema", "quantization.cache",
    "model_api", "api", "quantization.quantize", "quantization.statistics",
)  # fmt: skip

if not TYPE_CHECKING:  # a type checker would accept any name in a module with __getattr__

    def __getattr__(name):
        if name in __all__:
            for module_name in _PUBLIC_MODULES:
                if hasattr(module := import_module(f"{__name__}.{module_name}"), name):
                    return getattr(module, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
