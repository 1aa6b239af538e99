import numpy as np
import onnx
import pytest
from PIL import Image

from orchestrator import (
    CacheError,
    CalibrationCache,
    ConfigError,
    DataError,
    ModelError,
    PreprocessConfig,
    calibrate_model,
    load_config,
    quantize_model,
    read_cache,
)
from orchestrator.runners.onnxruntime import OnnxRuntimeRunner
from tests.models import make_classifier, make_images, run_qdq_model

DATA = make_images(32, 1)


@pytest.fixture(scope="module")
def statistics():
    return calibrate_model(make_classifier(), DATA)


def test_cache_and_qdq_model_equal_those_of_sweep(cli, tmp_path):
    result = cli.run_command(
        "backend=simulate",
        "calib.algo=entropy2",
        "calib.size=48",
        "calib.seed=3",
        "model.eval_size=16",
        "max_drop=100",
    )
    model = load_config().trials[0].model
    statistics = calibrate_model(model.path, model.calib_data, size=48, seed=3)
    quantize_model(model.path, statistics, algo="entropy2").save_artifacts(tmp_path)
    trial_directory = (result.sweep_directory / result.trials[0]["artifacts"]["cache"]).parent
    for name in ("calibration.cache", "qdq.onnx", "tensors.json"):
        assert (tmp_path / name).read_bytes() == (trial_directory / name).read_bytes(), name


def test_all_model_and_data_types_give_same_result(tmp_path, statistics, capfd):
    model = make_classifier()
    onnx.save(model, tmp_path / "net.onnx")
    np.save(tmp_path / "data.npy", DATA)
    np.savez(tmp_path / "data.npz", x=DATA)
    expected = quantize_model(model, statistics)
    for data in (DATA, {"x": DATA}, list(DATA), tmp_path / "data.npy", str(tmp_path / "data.npz")):
        assert quantize_model(tmp_path / "net.onnx", data).cache == expected.cache
    assert statistics.sample_count == len(DATA)
    assert model == make_classifier()
    assert len(list(tmp_path.iterdir())) == 3
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("fp16", [False, True])
def test_qdq_model_approximates_float_model(statistics, fp16):
    qdq_model = quantize_model(make_classifier(), statistics, fp16=fp16).qdq_model
    expected = OnnxRuntimeRunner.from_model(make_classifier()).run({"x": DATA})["y"]
    actual = run_qdq_model(qdq_model, {"x": DATA})["y"]
    assert 0 < np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)
    assert any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in qdq_model.graph.initializer) == fp16


def test_options_select_ranges_layers_and_cache_header(statistics):
    result = quantize_model(
        make_classifier(),
        statistics,
        algo="percentile",
        percentile=90,
        keep_float=("head",),
        cache_version="10.3.0",
    )
    assert result.summary.ranges["x"] == pytest.approx(np.percentile(np.abs(DATA), 90), rel=0.02)
    assert result.summary.keep_float == ["head"]
    assert result.cache.header == "TRT-100300-EntropyCalibration2"


def test_saved_cache_reproduces_qdq_model(tmp_path, statistics):
    expected = quantize_model(make_classifier(), statistics)
    expected.save_artifacts(tmp_path)
    actual = quantize_model(make_classifier(), read_cache(tmp_path / "calibration.cache"))
    assert actual.qdq_model.graph == expected.qdq_model.graph


@pytest.mark.parametrize("preprocess", ["unit", PreprocessConfig(divisor=255)])
def test_images_are_preprocessed_by_preset_or_config(tmp_path, preprocess):
    for index, pixels in enumerate(np.random.default_rng(0).integers(52, size=(4, 8, 8, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(tmp_path / f"{index}.png")
    ranges = quantize_model(make_classifier(), tmp_path, preprocess=preprocess).summary.ranges
    assert ranges["x"] == pytest.approx(51 / 255)


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        ({"size": 0}, ConfigError, "size=0: expected an integer >= 1"),
        ({"size": 33}, DataError, "only 32 samples"),
        ({"preprocess": "imagnet"}, ConfigError, "Did you mean imagenet"),
        ({"preprocess": {"divisor": 255}}, ConfigError, "expected a preset's name or a PreprocessConfig"),
        ({"preprocess": PreprocessConfig(mean=[1, 2])}, ConfigError, "mean has 2 values"),
        ({"data": "absent.npy"}, DataError, r"absent\.npy"),
        ({"data": "absent"}, DataError, "absent"),
        ({"data": DATA[:, :2]}, DataError, "the model expects"),
        ({"data": DATA[:0]}, DataError, "0 samples"),
        ({"data": np.zeros_like(DATA)}, DataError, "dummy data"),
        ({"data": DATA[[0, 0, 0]]}, DataError, "one sample repeated"),
        ({"data": [DATA[0], DATA[1, :2]]}, DataError, "data: expected a path"),
        ({"data": iter(DATA)}, DataError, "data: expected a path"),
        ({"model": "absent.onnx"}, ModelError, "no model absent"),
        ({"model": "timm:resnet18.a1_in1k"}, ModelError, "not an ONNX file"),
        ({"model": onnx.ModelProto()}, ModelError, "opset 0"),
        ({"model": object()}, ModelError, "expected a path or an onnx.ModelProto"),
    ],
)
def test_calibrate_model_rejects_invalid_argument(arguments, error_type, message):
    with pytest.raises(error_type, match=message):
        calibrate_model(**{"model": make_classifier(), "data": DATA} | arguments)


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        ({"algo": "banana"}, ConfigError, "is not one of"),
        ({"algo": "legacy"}, ConfigError, "exists only in TensorRT"),
        ({"percentile": 0.999}, ConfigError, "percentage, not a fraction"),
        ({"cache_version": "8"}, ConfigError, r"such as 8\.6\.1"),
        ({"keep_float": ["tail"]}, (ConfigError, ModelError), "'tail' matches no layer"),
        ({"calibration": CalibrationCache("1", {"x": 1.0})}, CacheError, "covers 1 of the 3 tensors"),
    ],
)
def test_quantize_model_rejects_invalid_argument(statistics, arguments, error_type, message):
    with pytest.raises(error_type, match=message):
        quantize_model(**{"model": make_classifier(), "calibration": statistics} | arguments)


def test_quantize_model_rejects_statistics_of_another_model(statistics):
    with pytest.raises(ModelError, match="statistics are those of another model"):
        quantize_model(load_config().trials[0].model.path, statistics)
