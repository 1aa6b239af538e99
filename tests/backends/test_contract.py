"""What the steps require of every backend, given the capabilities that it declares."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

from orchestrator.backends import get_backend, list_backends
from orchestrator.backends.benchmark import benchmark_engine
from orchestrator.backends.onnxruntime import detect_weight_levels
from orchestrator.backends.protocol import EngineBuildRequest
from orchestrator.backends.shapes import create_optimization_profile
from orchestrator.config.schema import ModelConfig, OnnxRuntimeConfig, TensorRTConfig, TrialConfig
from orchestrator.graph.files import save_model
from orchestrator.runners.onnxruntime import OnnxRuntimeRunner
from orchestrator.steps.messages import SystemInfo
from tests.backends.fakes import FakeDescriptor, create_fake_gpu_environment
from tests.backends.markers import GPU_MARKS
from tests.graph.cases import CASES, compute_relative_error, generate_inputs
from tests.quantization.helpers import calibrate_minmax, create_qdq_model

MODEL, INPUTS, RANGES = calibrate_minmax(CASES["shared_weights"])
TRIAL_CONFIG = TrialConfig(ModelConfig("net.onnx"))
BACKEND_NAMES = [
    pytest.param(backend.name, marks=GPU_MARKS if backend.capabilities.needs_gpu else [])
    for backend in list_backends()
]


@pytest.fixture(scope="module", params=[*BACKEND_NAMES, "fake"])
def descriptor(request, tmp_path_factory):
    if request.param != "fake":
        yield get_backend(request.param)
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        for name, value in create_fake_gpu_environment(
            os.environ, tmp_path_factory.mktemp("gpus"), "pci:A"
        ).items():
            patch.setenv(name, value)
        yield FakeDescriptor()


@pytest.fixture(scope="module")
def system(descriptor):
    system = SystemInfo({"cpu": "test"}, {"onnxruntime": "1.0"}, detect_weight_levels(), None)
    if not descriptor.capabilities.needs_gpu:
        return system
    gpu = descriptor.open_probe().describe_gpu()
    return SystemInfo(
        system.hardware | gpu.hardware, system.versions | gpu.versions, system.weight_levels, gpu
    )


@pytest.fixture(scope="module")
def backend(descriptor, system):
    descriptor.validate_config(TRIAL_CONFIG, system)
    return descriptor.open_backend(descriptor.create_config(TRIAL_CONFIG, system), [])


@pytest.fixture(scope="module")
def engine_paths(descriptor, backend, tmp_path_factory):
    """A float and an INT8 engine, whose source files have been deleted."""
    source_directory = tmp_path_factory.mktemp("source")
    shapes = create_optimization_profile(INPUTS) if descriptor.capabilities.shape_specific_engines else {}
    float_request = EngineBuildRequest(save_model(MODEL, source_directory / "model.onnx"), shapes)
    qdq_path = save_model(create_qdq_model(MODEL, RANGES), source_directory / "qdq.onnx")
    requests = {"float": float_request, "int8": replace(float_request, ranges=RANGES, qdq_path=qdq_path)}
    paths = {}
    for precision, request in requests.items():
        output_directory = tmp_path_factory.mktemp(precision)
        paths[precision] = output_directory / backend.build_engine(request, output_directory).name
    for path in source_directory.iterdir():
        path.unlink()
    return paths


def test_backend_config_depends_only_on_own_config_section(descriptor, system):
    changes = {"tensorrt": TensorRTConfig(workspace_mb=64), "onnxruntime": OnnxRuntimeConfig(threads=2)}
    default_config = descriptor.create_config(TRIAL_CONFIG, system)
    assert default_config.backend == descriptor.name
    for section, settings in changes.items():
        config = descriptor.create_config(replace(TRIAL_CONFIG, **{section: settings}), system)
        assert (config != default_config) == (section == descriptor.name)


def test_device_is_described_only_when_backend_measures_latency(descriptor, system):
    assert bool(descriptor.describe_device(system)) == descriptor.capabilities.measures_latency


def test_engines_approximate_fp32_outputs_and_int8_engine_is_quantized(backend, engine_paths):
    expected = OnnxRuntimeRunner.from_model(MODEL).run(INPUTS)
    errors = {}
    for precision, path in engine_paths.items():
        outputs = backend.load_engine(path).run(INPUTS)
        assert list(outputs) == list(expected)
        assert outputs["y"].shape == expected["y"].shape
        errors[precision] = compute_relative_error(outputs["y"], expected["y"])
    assert errors["float"] < 0.01
    assert errors["float"] < errors["int8"] < 0.06


def test_engine_returns_same_outputs_when_run_from_several_threads(backend, engine_paths):
    engine = backend.load_engine(engine_paths["int8"])
    batches = [generate_inputs(MODEL, seed=seed) for seed in range(8)]
    expected_outputs = [engine.run(batch)["y"] for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        for outputs, expected in zip(pool.map(engine.run, batches), expected_outputs, strict=True):
            np.testing.assert_array_equal(outputs["y"], expected)
    assert not np.array_equal(*expected_outputs[:2])  # a later run must not overwrite an earlier result


def test_engine_accepts_other_batch_size_when_not_shape_specific(descriptor, backend, engine_paths):
    if not descriptor.capabilities.shape_specific_engines:
        assert len(backend.load_engine(engine_paths["int8"]).run(generate_inputs(MODEL, 3))["y"]) == 3


@pytest.mark.parametrize("precision", ["float", "int8"])
def test_benchmark_reports_latency_and_layer_precisions(descriptor, backend, engine_paths, precision):
    engine = backend.load_engine(engine_paths[precision])
    if not descriptor.capabilities.measures_latency:
        assert not engine.create_timers(INPUTS, cuda_graph=True)
        return
    metrics = benchmark_engine(
        engine, INPUTS, batch_size=32, seconds=0.01, cuda_graph=True, device_lock=nullcontext()
    ).metrics
    assert 0 < metrics["latency_p50_ms"] <= metrics["latency_p99_ms"]
    assert metrics["layers"] > 0
    assert (metrics["layers_int8"] > 0) == (precision == "int8")
    assert all(type(value) is float for value in metrics.values())


def test_float_runner_returns_extra_outputs_when_backend_supports_plugins(descriptor, backend):
    if descriptor.capabilities.supports_plugins:
        extra_output = MODEL.graph.node[0].output[0]
        outputs = backend.create_float_runner(MODEL, [extra_output], INPUTS).run(INPUTS)
        for name, expected in OnnxRuntimeRunner.from_model(MODEL, [extra_output]).run(INPUTS).items():
            assert compute_relative_error(outputs[name], expected) < 1e-4
