import itertools
from contextlib import contextmanager

import pytest

from orchestrator.backends.benchmark import (
    MAX_DRIFT,
    benchmark_engine,
    compute_precision_metrics,
    measure_latency,
)
from orchestrator.backends.protocol import Engine, EngineLayer
from orchestrator.backends.tensorrt.inspection import parse_layers


def measure_timings(timings):
    """With seconds=0 a window has the minimum number of runs, so the result does not depend on the clock."""
    return measure_latency(lambda: [next(timings)], 0)


def test_latency_excludes_slow_initial_runs():
    metrics = measure_timings(itertools.chain([50] * 7, itertools.repeat(2)))
    assert metrics["latency_p50_ms"] == metrics["latency_p99_ms"] == 2


def test_latency_percentiles_reflect_tail():
    metrics = measure_timings(itertools.cycle([1, 1, 1, 1, 9]))
    assert [metrics[f"latency_p{rank}_ms"] for rank in (50, 90, 99)] == pytest.approx([1, 9, 9])


def test_drift_is_reported_when_latency_never_stabilizes():
    assert measure_timings(itertools.count(1))["latency_drift_percent"] > 100 * MAX_DRIFT


def test_slow_engine_is_timed_for_one_window_despite_drift():
    timings = itertools.count(1000, 100)
    assert measure_timings(timings)["latency_drift_percent"] > 3
    assert next(timings) == 1000 + 100 * (2 + 10)


@pytest.mark.parametrize(
    ("is_gpu_engine", "expected_events"),
    [(True, ["create", "lock", "inspect", "unlock"]), (False, ["create", "lock", "unlock", "inspect"])],
)
def test_benchmark_holds_device_lock_only_while_timing(is_gpu_engine, expected_events):
    events, drifting_timings = [], itertools.count(1)

    class RecordingEngine(Engine):
        profiles_layers = supports_cuda_graph = is_gpu_engine

        def run(self, inputs):
            return inputs

        def create_timers(self, inputs, *, cuda_graph):
            events.append("create")
            return {"cuda_graph": lambda: [next(drifting_timings)], "enqueue": lambda: [4.0]}

        def inspect_layers(self, inputs):
            events.append("inspect")
            return []

    @contextmanager
    def lock_device():
        events.append("lock")
        yield
        events.append("unlock")

    result = benchmark_engine(
        RecordingEngine(), {}, batch_size=8, seconds=0, cuda_graph=True, device_lock=lock_device()
    )
    assert events == expected_events
    assert result.metrics["latency_enqueue_p50_ms"] == 4
    assert result.metrics["throughput_per_s"] == 8000 / result.metrics["latency_p50_ms"]
    assert result.metrics.get("cuda_graph") == (1 if is_gpu_engine else None)
    assert "did not stabilize" in result.notes[0]


def test_precision_metrics_count_layers_from_inspector_records():
    records = [
        {"Name": "cast", "LayerType": "Reformat", "Inputs": [{"Format/Datatype": "Row major linear FP32"}]},
        {"Name": "conv", "LayerType": "CaskConvolution", "Inputs": [{"Format/Datatype": "Wide Int8 format"}]},
        {"Name": "head", "LayerType": "gemm", "Inputs": [], "Outputs": [{"Datatype": "Half"}]},
        {"Name": "fused", "LayerType": "Myelin", "Inputs": [{"Format/Datatype": "Int8"}]},
        {"Name": "view", "LayerType": "NoOp"},
    ]
    layers = parse_layers({"Layers": records}, {"cast": 1.0, "conv": 2.0, "fused": 5.0})
    assert [layer.precision for layer in layers] == ["fp32", "int8", "fp16", "unknown"]
    assert layers[2] == EngineLayer("head", "gemm", "fp16")
    assert compute_precision_metrics(layers) == {
        "layers": 3,
        "layers_int8": 1,
        "layers_opaque": 1,
        "reformats": 1,
        "int8_time_percent": 25,
    }
