"""An engine's latency, and the fraction of its layers that run in INT8."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

from orchestrator.backends.protocol import Engine, EngineLayer, Timer
from orchestrator.tensors import TensorDict

MAX_DRIFT = 0.03  # relative difference between the medians of a window's two halves
_WARM_UP_SECONDS = 0.2
_MIN_WARM_UP_RUNS = 2
_MIN_RUNS_PER_WINDOW = 10
_MAX_WINDOWS = 4
_MAX_RUN_SECONDS = 3.0  # limits the number of windows for a slow engine


@dataclass(frozen=True)
class BenchmarkResult:
    metrics: dict[str, float]
    notes: list[str]
    layers: list[EngineLayer]


def benchmark_engine(
    engine: Engine,
    inputs: TensorDict,
    *,
    batch_size: int,
    seconds: float,
    cuda_graph: bool,
    device_lock: AbstractContextManager[object],
) -> BenchmarkResult:
    """Time each launch method of `engine` on `inputs`, and inspect its layers.

    The primary method is timed for `seconds`, and each other for a tenth of that. `device_lock` is entered
    once, around everything that is timed.
    """
    timers = engine.create_timers(inputs, cuda_graph=cuda_graph)
    (primary_method, primary_timer), *secondary_timers = timers.items()
    with device_lock:
        metrics = measure_latency(primary_timer, seconds)
        for method, timer in secondary_timers:
            latency = measure_latency(timer, seconds / 10, is_warm=True)
            metrics[f"latency_{method}_p50_ms"] = latency["latency_p50_ms"]
        layers = engine.inspect_layers(inputs) if engine.profiles_layers else None
    if layers is None:
        layers = engine.inspect_layers(inputs)
    metrics["throughput_per_s"] = 1000 * batch_size / metrics["latency_p50_ms"]
    if engine.supports_cuda_graph:
        metrics["cuda_graph"] = float(primary_method == "cuda_graph")
    notes = []
    if (drift := metrics["latency_drift_percent"]) > 100 * MAX_DRIFT:
        notes.append(
            f"The latency did not stabilize (it drifted by {drift:.0f}%): "
            "another process may be using the device."
        )
    return BenchmarkResult(metrics | compute_precision_metrics(layers), notes, layers)


def measure_latency(timer: Timer, seconds: float, *, is_warm: bool = False) -> dict[str, float]:
    """Return the latency percentiles of the first window within MAX_DRIFT, else of the one with least drift.

    Each window lasts `seconds`. `is_warm` shortens the warm-up, for a device whose clocks are already up.
    """
    _collect_timings(timer, 0 if is_warm else min(_WARM_UP_SECONDS, seconds), _MIN_WARM_UP_RUNS)
    windows, run_seconds = [], 0.0
    for _ in range(_MAX_WINDOWS):
        timings = np.array(_collect_timings(timer, seconds, _MIN_RUNS_PER_WINDOW))
        first_median, second_median = map(np.median, np.array_split(timings, 2))
        drift = float(abs(second_median - first_median) / np.median(timings))
        windows.append((drift, timings))
        run_seconds += timings.sum() / 1000
        if drift <= MAX_DRIFT or run_seconds > max(_MAX_RUN_SECONDS, _MAX_WINDOWS * seconds):
            break
    drift, timings = min(windows, key=lambda window: window[0])
    percentiles = {f"latency_p{rank}_ms": float(np.percentile(timings, rank)) for rank in (50, 90, 99)}
    return percentiles | {"latency_drift_percent": 100 * drift}


def _collect_timings(timer: Timer, min_seconds: float, min_run_count: int) -> list[float]:
    timings: list[float] = []
    deadline = time.perf_counter() + min_seconds
    while len(timings) < min_run_count or time.perf_counter() < deadline:
        timings += timer()
    return timings


def compute_precision_metrics(layers: Sequence[EngineLayer]) -> dict[str, float]:
    """Count `layers` by precision and, if they were profiled, compute the INT8 layers' percentage of time."""
    compute_layers = [layer for layer in layers if not layer.is_reformat]
    int8_layers = [layer for layer in compute_layers if layer.precision == "int8"]
    counts = {
        "layers": len(compute_layers),
        "layers_int8": len(int8_layers),
        "layers_opaque": sum(layer.precision == "unknown" for layer in compute_layers),
        "reformats": len(layers) - len(compute_layers),
    }
    metrics = {name: float(count) for name, count in counts.items()}
    if total_ms := sum(layer.milliseconds or 0 for layer in layers):
        metrics["int8_time_percent"] = 100 * sum(layer.milliseconds or 0 for layer in int8_layers) / total_ms
    return metrics
