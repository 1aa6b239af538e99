"""The TensorRT backend on a real GPU, with tiny models. test_contract.py has further GPU tests.

TensorRT compiles a kernel for each chain of pointwise operators, in about 40 s, so these models have few.
"""

import importlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node

from orchestrator.backends import open_backend, open_gpu_probe
from orchestrator.backends.protocol import BackendConfig, EngineBuildRequest, NativeCalibration
from orchestrator.backends.shapes import create_optimization_profile
from orchestrator.backends.tensorrt.build_policy import TimingCache
from orchestrator.errors import BackendError, CacheError, DataError
from orchestrator.graph.files import save_model
from orchestrator.graph.graph import Graph, copy_model
from orchestrator.quantization.cache import read_cache
from orchestrator.quantization.fp16 import find_fp32_nodes
from orchestrator.quantization.plan import PrecisionPlan
from orchestrator.quantization.prepare import prepare_model
from orchestrator.runners.onnxruntime import OnnxRuntimeRunner
from tests.backends.markers import GPU_MARKS
from tests.conftest import REPOSITORY_ROOT
from tests.graph.cases import CASES, compute_relative_error, generate_inputs, sample_normal
from tests.models import make_classifier, make_images, make_model, save_model_and_data
from tests.quantization.helpers import calibrate_minmax, create_qdq_model

pytestmark = GPU_MARKS
NO_BUDGET_OVERRIDES = ["min_agreement=0", "repair=never"]


@pytest.fixture
def backend():
    return open_backend(BackendConfig("tensorrt", ""), [])


@pytest.fixture
def calibrators():
    from orchestrator.backends.tensorrt.library import CAPABILITIES

    if not CAPABILITIES.calibrators:
        pytest.skip("this TensorRT has no calibrators")


def get_artifact_path(sweep, run, role):
    return sweep.sweep_directory / run["artifacts"][role]


def compute_matching_fraction(sweep, first_run, second_run):
    first_classes, second_classes = (
        np.load(get_artifact_path(sweep, run, "predictions"))["classes"] for run in (first_run, second_run)
    )
    return np.mean(first_classes == second_classes)


def test_probe_reports_uuid_that_selects_same_gpu():
    gpu = open_gpu_probe(required=True).describe_gpu()
    assert gpu.visible_uuids[0] == gpu.uuid
    code = (
        "from orchestrator.backends import open_gpu_probe; "
        "print(open_gpu_probe(required=True).describe_gpu().lock_name, flush=True); import os; os._exit(0)"
    )
    env = os.environ | {"CUDA_VISIBLE_DEVICES": gpu.uuid}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=REPOSITORY_ROOT, env=env, text=True)
    assert gpu.lock_name in output.split()


def test_demo_builds_int8_engines_that_match_simulation_and_are_logged(cli):
    from mlflow import MlflowClient

    sweep = cli.run_command("-m", "backend=auto,simulate", "calib.algo=entropy2,minmax")
    gpu_trials, simulated_trials = sweep.trials[:2], sweep.trials[2:]
    client = MlflowClient(sweep.results["mlflow"]["tracking_uri"])
    for trial, simulated_trial in zip(gpu_trials, simulated_trials, strict=True):
        metrics = trial["metrics"]
        assert trial["params"]["backend"] == "tensorrt"
        assert metrics["drop"] <= 1
        assert compute_matching_fraction(sweep, trial, simulated_trial) >= 0.99
        assert metrics["layers_int8"] >= 7
        assert 0 < metrics["int8_time_percent"] <= 100
        assert metrics["cuda_graph"]
        assert 0 < metrics["latency_p50_ms"] < metrics["latency_with_transfers_p50_ms"]
        layers = json.loads(get_artifact_path(sweep, trial, "layers").read_text())
        assert all(layer["milliseconds"] > 0 for layer in layers if layer["precision"] == "int8")
        artifacts = client.list_artifacts(sweep.results["mlflow"]["runs"][trial["id"]])
        assert {"model.engine", "calibration.cache", "qdq.onnx"} <= {artifact.path for artifact in artifacts}
    baseline = next(run for run in sweep.results["baselines"] if run["precision"] == "fp16")
    assert baseline["metrics"]["layers_int8"] == 0


@pytest.mark.usefixtures("calibrators")
def test_built_in_calibration_matches_native_calibrators_in_scales_and_accuracy(shared_cli):
    overrides = ["calib.size=64", "batch_size=8", "calib.batch_size=64", "latency.seconds=0.02", "max_drop=5"]
    algorithms = ["minmax", "entropy2", "entropy", "legacy"]
    native_sweep = shared_cli.run_command(
        "-m", *overrides, "calib.native=true", f"calib.algo={','.join(algorithms)}"
    )
    native_trials = dict(zip(algorithms, native_sweep.trials, strict=True))
    native_caches = {
        algorithm: read_cache(get_artifact_path(native_sweep, trial, "cache"))
        for algorithm, trial in native_trials.items()
    }
    assert native_caches["entropy"].header.endswith("-EntropyCalibration")
    assert native_caches["legacy"].header.endswith("-LegacyCalibration")
    assert all(
        trial["within_budget"] and trial["metrics"]["layers_int8"] >= 5 for trial in native_trials.values()
    )

    sweep = shared_cli.run_command("-m", *overrides, "tensorrt.mode=implicit", "calib.algo=minmax,entropy2")
    for trial, algorithm, tolerance in zip(sweep.trials, algorithms, (0.001, 0.02), strict=False):
        cache, native_cache = read_cache(get_artifact_path(sweep, trial, "cache")), native_caches[algorithm]
        assert cache.header == native_cache.header
        errors = [abs(scale / native_cache.scales[tensor] - 1) for tensor, scale in cache.scales.items()]
        assert np.median(errors) < tolerance
        assert abs(trial["metrics"]["top1"] - native_trials[algorithm]["metrics"]["top1"]) <= 1
        assert trial["metrics"]["layers_int8"] >= 5


@pytest.mark.usefixtures("calibrators")
def test_cache_from_other_version_builds_without_calibration_data(shared_cli):
    first_sweep = shared_cli.run_command("backend=simulate", "calib.cache_version=6.0.1")
    cache_path = get_artifact_path(first_sweep, first_sweep.trials[0], "cache")
    assert cache_path.read_text().startswith("TRT-6001-")
    overrides = [f"calib.cache={cache_path}", "model.calib_data=null", "batch_size=8", "latency.seconds=0.02"]
    trials = shared_cli.run_command("-m", *overrides, "tensorrt.mode=explicit,implicit").trials
    assert [trial["within_budget"] and trial["metrics"]["layers_int8"] >= 5 for trial in trials] == [True] * 2


@pytest.mark.parametrize(
    ("case", "int8"),
    [
        ("axes_as_input", True),
        ("shared_weights", True),
        ("batch_norm", True),
        ("dead_branch", True),
        ("overflow", True),
        ("overflow", False),
    ],
)
def test_engine_approximates_fp32_outputs_for_model_pattern(backend, tmp_path, case, int8):
    model, inputs, ranges = calibrate_minmax(CASES[case])
    expected = OnnxRuntimeRunner.from_model(model).run(inputs)["y"]
    precision_plan = PrecisionPlan(fp32_nodes=find_fp32_nodes(Graph(model), ranges))
    qdq_path = save_model(create_qdq_model(model, ranges), tmp_path / "qdq.onnx") if int8 else None
    request = EngineBuildRequest(
        save_model(model, tmp_path / "net.onnx"),
        create_optimization_profile(inputs),
        precision_plan,
        qdq_path=qdq_path,
    )
    engine = backend.load_engine(tmp_path / backend.build_engine(request, tmp_path).name)
    assert compute_relative_error(engine.run(inputs)["y"], expected) < (0.06 if int8 else 0.01)


def test_second_build_selects_same_kernels_when_it_reads_timing_cache(backend, tmp_path):
    from tensorrt import LayerInformationFormat

    model, inputs, ranges = calibrate_minmax(CASES["shared_weights"])
    qdq_path = save_model(create_qdq_model(model, ranges), tmp_path / "qdq.onnx")
    request = EngineBuildRequest(qdq_path, create_optimization_profile(inputs), qdq_path=qdq_path)
    timing_cache = TimingCache(tmp_path / "timing.cache", write_back=True)

    def build_and_run():
        engine = backend.load_engine(backend.compile_engine(request, tmp_path, timing_cache))
        layers = engine._engine.create_engine_inspector().get_engine_information(LayerInformationFormat.JSON)
        return engine.run(inputs)["y"], layers

    expected_output, expected_layers = build_and_run()
    output, layers = build_and_run()
    assert layers == expected_layers
    np.testing.assert_array_equal(output, expected_output)


def test_transformer_is_accurate_in_fp16_and_int8_when_mask_exceeds_fp16_range(cli, tmp_path):
    model = CASES["attention"]
    overrides = save_model_and_data(
        tmp_path, model, generate_inputs(model, 64), generate_inputs(model, 21, 2)
    )
    sweep = cli.run_command(
        "-m",
        *overrides,
        *NO_BUDGET_OVERRIDES,
        "batch_size=4",
        "calib.algo=minmax,mse",
        "latency.seconds=0.02",
    )
    assert sweep.results["baselines"][0]["metrics"]["sqnr_db"] > 45
    assert min(trial["metrics"]["sqnr_db"] for trial in sweep.trials) > 25


def test_refitted_engines_match_simulation_and_repaired_model_builds(shared_cli):
    arguments = [
        "-m",
        "calib.algo=minmax,entropy2,mse",
        "batch_size=64",
        "latency.seconds=0.02",
        "max_drop=5",
    ]
    trials = shared_cli.run_command(*arguments, "repair=always").trials
    assert sorted(trial["metrics"]["refitted"] for trial in trials) == [0, 0, 1, 1]
    assert trials[-1]["repaired"]
    assert trials[-1]["metrics"]["drop"] <= 1
    simulated_trials = shared_cli.run_command(*arguments, "backend=simulate").trials
    expected_sqnrs = [trial["metrics"]["sqnr_db"] for trial in simulated_trials]
    assert [trial["metrics"]["sqnr_db"] for trial in trials[:3]] == pytest.approx(expected_sqnrs, abs=0.5)


@pytest.mark.usefixtures("calibrators")
def test_native_calibrator_binds_inputs_by_name_and_reads_every_sample(cli, tmp_path):
    model = make_model(
        [make_node("Conv", ["image", "w"], ["a"]), make_node("Conv", ["depth", "v"], ["y"])],
        {"depth": ["n", 1, 8, 8], "image": ["n", 3, 8, 8]},
        {name: ["n", 32, 8, 8] for name in "ay"},
        {"w": sample_normal(0, 1, (32, 3, 1, 1)), "v": sample_normal(0, 1, (32, 1, 1, 1))},
    )
    data = {"image": make_images(24), "depth": np.linspace(1, 9, 24 * 64).reshape(-1, 1, 8, 8)}
    overrides = save_model_and_data(tmp_path, model, data, data)
    sweep = cli.run_command(*overrides, *NO_BUDGET_OVERRIDES, "calib.native=true", "calib.batch_size=8")
    ranges = read_cache(get_artifact_path(sweep, sweep.trials[0], "cache")).ranges
    assert ranges["depth"] == pytest.approx(9, rel=0.01)
    assert ranges["image"] == pytest.approx(np.abs(data["image"]).max(), rel=0.01)
    assert sweep.trials[0]["metrics"]["sqnr_db"] > 25


def test_engine_runs_only_at_shapes_within_optimization_profile(cli, tmp_path):
    model = make_classifier()
    for axis, name in ((2, "height"), (3, "width")):
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = name
    shapes = "model.shapes={x:{min:[1,3,4,4],opt:[4,3,8,8],max:[8,3,16,16]}}"
    overrides = save_model_and_data(tmp_path, model)
    sweep = cli.run_command(*overrides, *NO_BUDGET_OVERRIDES, shapes, "tensorrt.workspace_mb=64")
    assert sweep.trials[0]["params"]["batch_size"] == 4
    assert sweep.results["baselines"][0]["metrics"]["layers_opaque"] == 0
    backend = open_backend(BackendConfig("tensorrt", ""), [])
    engine = backend.load_engine(get_artifact_path(sweep, sweep.trials[0], "engine"))
    for shape in ((1, 3, 4, 4), (8, 3, 16, 16), (3, 3, 8, 12)):
        assert engine.run({"x": np.ones(shape, np.float32)})["y"].shape == (shape[0], 4)
    with pytest.raises(BackendError, match="rejected the shape"):
        engine.run({"x": np.ones((9, 3, 8, 8), np.float32)})


def test_engine_returns_output_with_data_dependent_shape(cli, tmp_path):
    nodes = [
        make_node("Conv", ["x", "w"], ["scores"]),
        make_node(
            "NonMaxSuppression", ["boxes", "scores", "max_count", "max_iou", "min_score"], ["selected"]
        ),
    ]
    boxes = (np.arange(8)[:, None] * 2.0 + [0, 0, 1, 1])[None]
    weights = {
        "w": np.ones((1, 1, 1)),
        "boxes": boxes,
        "max_count": [8],
        "max_iou": [0.5],
        "min_score": [0.0],
    }
    outputs = {"selected": (TensorProto.INT64, ["count", 3]), "scores": [1, 1, 8]}
    model = make_model(nodes, {"x": [1, 1, 8]}, outputs, weights)
    # The scores are far enough apart for INT8 to preserve their order. The count above min_score varies.
    data = np.array([[np.random.default_rng(seed).permutation(8) - seed % 7 - 0.5] for seed in range(21)]) / 2
    sweep = cli.run_command(*save_model_and_data(tmp_path, model, data, data), *NO_BUDGET_OVERRIDES)
    trial = sweep.trials[0]
    assert trial["metrics"]["agreement"] == 100
    assert not trial["metrics"]["cuda_graph"]
    backend = open_backend(BackendConfig("tensorrt", ""), [])
    engine = backend.load_engine(get_artifact_path(sweep, trial, "engine"))
    selected_counts = [len(engine.run({"x": sample[None].astype("f")})["selected"]) for sample in data[:7]]
    assert selected_counts == [7, 6, 5, 4, 3, 2, 1]


@pytest.fixture
def plugin_paths(tmp_path):
    """A correct plugin library, and one that writes out of bounds."""
    include_directory = os.environ.get("TENSORRT_INCLUDE")
    if not include_directory or not shutil.which("nvcc"):
        pytest.skip("needs nvcc, and the directory of TensorRT's headers in TENSORRT_INCLUDE")
    importlib.import_module("tensorrt")
    libnvinfer = next(
        word for word in Path("/proc/self/maps").read_text().split() if "/libnvinfer.so" in word
    )
    source_path = Path(__file__).with_name("prelu.cu")
    options = ["-shared", "-w", "-arch=native", "-Xcompiler", "-fPIC", "-I", include_directory]
    options += ["-Xlinker", libnvinfer]
    for name, defines in (("correct", []), ("out_of_bounds", ["-DOUT_OF_BOUNDS"])):
        subprocess.run(["nvcc", *options, *defines, source_path, "-o", tmp_path / f"{name}.so"], check=True)
    return tmp_path / "correct.so", tmp_path / "out_of_bounds.so"


def test_faulting_or_missing_plugin_fails_only_its_own_trial(cli, tmp_path, plugin_paths):
    model = make_classifier(width=32)
    model.graph.node[1].op_type, model.graph.node[1].domain = "FixedPRelu", "tests"
    model.opset_import.add(domain="tests", version=1)
    correct_path, out_of_bounds_path = plugin_paths
    sweep = cli.run_command(
        "-m",
        *save_model_and_data(tmp_path, model),
        *NO_BUDGET_OVERRIDES,
        f"model.plugins=[{out_of_bounds_path}],[],[{correct_path}]",
        "jobs=1",
        expected_status=1,
    )
    crashed_trial, trial_without_plugin, passed_trial = sweep.trials
    assert crashed_trial["error"].startswith("CUDA illegal address")
    assert crashed_trial["failed_stage"] in ("observe", "reference")
    assert "illegal" in get_artifact_path(sweep, crashed_trial, "log").read_text()
    assert "FixedPRelu" in trial_without_plugin["error"]
    assert "model.plugins" in trial_without_plugin["error"]
    assert passed_trial["metrics"]["sqnr_db"] > 25
    assert read_cache(get_artifact_path(sweep, passed_trial, "cache")).ranges["r1"] > 0


@pytest.mark.usefixtures("calibrators")
def test_build_fails_and_writes_no_cache_when_calibrator_callback_raises(backend, tmp_path):
    def load_batch(sample_indices):
        if sample_indices[0] == 4:
            raise DataError("the second batch is unreadable")
        return {"x": np.ones((4, 4, 8), np.float32)}

    batches = [range(4), range(4, 8), range(8, 12)]
    native = NativeCalibration("entropy2", 100, batches, load_batch, tmp_path / "cache")
    model_path = save_model(prepare_model(copy_model(CASES["conv1d"])), tmp_path / "net.onnx")
    request = EngineBuildRequest(model_path, create_optimization_profile(load_batch([0])), native=native)
    with pytest.raises(DataError, match="unreadable"):
        backend.build_engine(request, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["net.onnx"]


@pytest.mark.usefixtures("calibrators")
def test_calibration_reader_raises_on_unread_batches_and_on_changed_batch_size(tmp_path):
    from orchestrator.backends.tensorrt import cuda
    from orchestrator.backends.tensorrt.calibrators import CalibrationDataReader

    def load_batch(sample_indices):
        return {"x": make_images(len(sample_indices))}

    native = NativeCalibration("minmax", 100, [range(4), range(3)], load_batch, tmp_path / "cache")
    with cuda.activate_context():
        reader = CalibrationDataReader(native)
        calibrator = reader.create_calibrator({"x": np.dtype(np.float32)})
        with pytest.raises(CacheError, match="read 0 of 2"):
            reader.save_cache()
        assert calibrator.get_batch(["x"])
        assert calibrator.get_batch(["x"]) is None
    with pytest.raises(BackendError, match="expected 3072 bytes, got 2304"):
        reader.raise_deferred_error()


def test_planning_fails_when_dla_core_does_not_exist(cli):
    assert "DLA cores" in cli.run_command("tensorrt.dla_core=7", expected_status=2).output
