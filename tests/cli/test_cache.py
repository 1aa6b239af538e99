import numpy as np
import onnx
import pytest

from orchestrator.cli.main import run_command
from orchestrator.errors import OrchestratorError
from orchestrator.graph.graph import Graph
from orchestrator.quantization.cache import CalibrationCache, read_cache
from orchestrator.runners.onnxruntime import OnnxRuntimeRunner
from tests.models import make_classifier, make_images, run_qdq_model, save_model_and_data


def create_old_cache():
    """Return what an old TensorRT could write for the classifier: only the required tensors."""
    inputs = {"x": make_images(64, 1)}
    tensors = inputs | OnnxRuntimeRunner.from_model(make_classifier(), ["r1", "pooled"]).run(inputs)
    ranges = {name: np.abs(values).max() for name, values in tensors.items()}
    return CalibrationCache.from_ranges(ranges, "minmax", "7.1.3")


@pytest.fixture
def run_cache_command(tmp_path, monkeypatch, capsys):
    """A function that runs `cache LINE` next to old.cache and net.onnx, and returns its output."""
    monkeypatch.chdir(tmp_path)
    create_old_cache().write_file(tmp_path / "old.cache")
    onnx.save(make_classifier(), "net.onnx")

    def run_line(line):
        assert run_command(["cache", *line.split()]) == 0
        return capsys.readouterr().out

    return run_line


def test_show_prints_ranges_and_unusable_scales(run_cache_command, tmp_path):
    (tmp_path / "a").write_text("1\ninput:0: 3f000000\n[b] c: 7f800000\n")
    lines = [" ".join(line.split()) for line in run_cache_command("show a").splitlines()]
    assert lines[0] == "a: no TensorRT version, entropy calibrator, 2 tensors"
    assert lines[3:] == ["63.5 0.5 input:0", "inf inf [b] c", "", "With no positive, finite scale:", "[b] c"]


def test_compare_prints_changes_and_unmatched_tensors(run_cache_command, tmp_path):
    CalibrationCache.from_ranges({"x": 127, "y": 127, "z": 1}, "minmax", "8.6.1").write_file(tmp_path / "a")
    CalibrationCache.from_ranges({"x": 127, "y": 254}, "entropy2", "10.3").write_file(tmp_path / "b")
    lines = [" ".join(line.split()) for line in run_cache_command("compare a b").splitlines()]
    assert lines[1:3] == [
        "B b: TensorRT 10.3.0, entropy2 calibrator, 2 tensors",
        "2 tensors in both: 50.0% within 1%, 50.0% within 5%",
    ]
    assert lines[5:] == ["127 254 +100.00% y", "127 127 +0.00% x", "", "Only in A (1):", "z"]


@pytest.mark.parametrize(
    ("options", "header"),
    [
        ("--tensorrt 10.3.0", "TRT-100300-MinMaxCalibration"),
        ("--calibrator entropy2", "TRT-7103-EntropyCalibration2"),
    ],
)
def test_convert_changes_only_the_header(run_cache_command, tmp_path, options, header):
    before = (tmp_path / "old.cache").read_text().splitlines()
    run_cache_command(f"convert old.cache -o old.cache {options}")
    assert (tmp_path / "old.cache").read_text().splitlines() == [header, *before[1:]]


@pytest.mark.parametrize(("option", "dtype"), [("", np.float32), ("--fp16", np.float16)])
def test_to_qdq_writes_cache_scales_into_model(run_cache_command, tmp_path, option, dtype):
    run_cache_command(f"to-qdq old.cache net.onnx -o int8.onnx {option}")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["int8.onnx", "net.onnx", "old.cache"]
    model = onnx.load("int8.onnx")
    onnx.checker.check_model(model, full_check=True)
    graph = Graph(model)
    scales = [graph.get_array(node.input[1]) for node in graph.nodes if node.op_type == "QuantizeLinear"]
    cache_scales = create_old_cache().scales
    assert [scale for scale in scales if not scale.ndim] == [
        dtype(cache_scales[name]) for name in ("x", "r1", "pooled")
    ]
    inputs = {"x": make_images(16, 1)}
    expected = OnnxRuntimeRunner.from_model(make_classifier()).run(inputs)["y"]
    actual = run_qdq_model(model, inputs)["y"]
    assert 0 < np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)


def test_to_qdq_keeps_fp32_where_cached_range_overflows_fp16(run_cache_command, tmp_path):
    CalibrationCache("1", create_old_cache().scales | {"sum": 1000.0}).write_file(tmp_path / "large")
    output = run_cache_command("to-qdq large net.onnx -o int8.onnx --fp16 --keep-float head")
    assert "Not quantized: head" in output
    graph = Graph(onnx.shape_inference.infer_shapes(onnx.load("int8.onnx")))
    assert graph.get_dtype("sum") == onnx.TensorProto.FLOAT


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("show absent", "absent cannot be read"),
        ("to-qdq old.cache net.onnx -o new --keep-float tail", "--keep-float: 'tail' matches no layer"),
        ("show net.onnx", "not a calibration cache"),
        ("compare old.cache other", "share no tensor"),
        ("convert old.cache -o new", "Specify what to convert to"),
        ("convert other -o new --calibrator minmax", "Add --tensorrt"),
        ("convert old.cache -o new --tensorrt 11.0", "to-qdq"),
        ("convert old.cache -o absent/new --tensorrt 8.6", "an existing directory"),
        ("to-qdq other net.onnx -o new", r"covers 0 of the 3 tensors"),
        ("to-qdq old.cache absent.onnx -o new", "no model absent.onnx"),
        ("to-qdq old.cache deploy.prototxt -o new", "in its baseline's directory"),
        ("to-qdq old.cache other -o new", "Export it to ONNX"),
        ("to-qdq old.cache net.onnx -o net.onnx", "would overwrite"),
    ],
)
def test_invalid_command_raises_and_writes_nothing(run_cache_command, tmp_path, line, message):
    (tmp_path / "other").write_text("1\nelse: 3f800000\n")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(OrchestratorError, match=message):
        run_cache_command(line)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.fixture(scope="module")
def cache_sweep_overrides(shared_cli):
    """The overrides of a sweep with no calibration data, and its model.eval_data override."""
    model_path, latency, _, eval_data = save_model_and_data(shared_cli.directory)
    (shared_cli.directory / "valid").write_text(create_old_cache().to_text())
    return ["-m", model_path, latency, "min_agreement=80"], eval_data


@pytest.fixture(scope="module")
def valid_cache_results(shared_cli, cache_sweep_overrides):
    overrides, eval_data = cache_sweep_overrides
    result = shared_cli.run_command(
        *overrides, f"{eval_data},null", "calib.cache=valid", "backend=simulate,onnxruntime"
    )
    return result.trials, result.sweep_directory


@pytest.fixture(scope="module")
def trials_by_cache_name(shared_cli, cache_sweep_overrides):
    overrides, eval_data = cache_sweep_overrides
    text = create_old_cache().to_text()
    contents = {"empty": "", "truncated": text[:-4], "other": "1\nx: 3c000000\n", "ort": "x 2.6\n"}
    for name, content in contents.items():
        (shared_cli.directory / name).write_text(content)
    names = ["valid", *contents, "missing"]
    result = shared_cli.run_command(
        *overrides, eval_data, f"calib.cache={','.join(names)}", "backend=simulate", expected_status=1
    )
    return dict(zip(names, result.trials, strict=True))


@pytest.mark.parametrize("backend", ["simulate", "onnxruntime"])
def test_sweep_builds_from_cache_without_calibration_data(valid_cache_results, backend):
    trials, sweep_directory = valid_cache_results
    scored, unscored = (trial for trial in trials if trial["params"]["backend"] == backend)
    assert (bool(scored["params"]["model.eval_data"]), unscored["params"]["model.eval_data"]) == (True, None)
    assert scored["within_budget"]
    assert 25 < scored["metrics"]["sqnr_db"] < 60
    assert read_cache(sweep_directory / scored["artifacts"]["cache"]) == CalibrationCache(
        "TRT-8503-MinMaxCalibration", create_old_cache().scales
    )
    assert (unscored["status"], unscored["within_budget"]) == ("ok", None)
    assert "accuracy is unknown" in " ".join(unscored["notes"])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing", "No such file"),
        ("empty", "is empty"),
        ("truncated", "truncated"),
        ("other", "covers 1 of the 3 tensors to quantize (33%)"),
        ("ort", "ONNX Runtime's"),
    ],
)
def test_invalid_cache_fails_only_its_trial(trials_by_cache_name, name, message):
    assert message in trials_by_cache_name[name]["error"]
    assert trials_by_cache_name["valid"]["status"] == "ok"
