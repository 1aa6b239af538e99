import configparser
from functools import partial

import numpy as np
import onnx
import pytest
from PIL import Image

from benchmarks.models import caffe_nets
from orchestrator.cli.main import run_command
from orchestrator.config.schema import PreprocessConfig
from orchestrator.data.images import normalize_pixels, to_batch_layout
from orchestrator.errors import ConfigError, OrchestratorError
from orchestrator.export.deepstream import export_trial, hash_model_files, to_nvinfer_properties
from orchestrator.quantization.cache import read_cache
from orchestrator.results.schema import Run, SweepResults, TrackingInfo
from orchestrator.storage.hashing import hash_file
from tests.models import make_classifier, make_images

MODEL_OVERRIDES = ["model.path=net.onnx", "model.calib_data=frames", "preprocess=imagenet"]
NVINFER_OVERRIDES = ["preprocess.std=0.226", "preprocess.resize=stretch"]


@pytest.mark.parametrize(
    "preprocess",
    [
        PreprocessConfig(),
        PreprocessConfig(divisor=255, mean=[0.485, 0.456, 0.406], std=[0.25] * 3, color="bgr"),
        PreprocessConfig(mean=127.5, std=127.5, layout="nhwc"),
        PreprocessConfig(divisor=255, mean=[0.5], std=0.3, color="gray"),
    ],
)
def test_nvinfer_formula_matches_preprocessing(preprocess):
    properties = to_nvinfer_properties(preprocess, 4, 6)
    channels, height, width = map(int, properties["infer-dims"].split(";"))
    pixels = np.random.default_rng(0).integers(256, size=(height, width, channels), dtype=np.uint8)
    nvinfer_inputs = float(properties["net-scale-factor"]) * (
        pixels - np.array(properties["offsets"].split(";"), float)
    )
    nvinfer_inputs = (
        nvinfer_inputs if properties["network-input-order"] == 1 else nvinfer_inputs.transpose(2, 0, 1)
    )
    np.testing.assert_allclose(
        normalize_pixels(to_batch_layout(pixels, preprocess), preprocess)[0], nvinfer_inputs, atol=1e-5
    )
    assert ["rgb", "bgr", "gray"][properties["model-color-format"]] == preprocess.color
    assert (channels, height, width) == (1 if preprocess.color == "gray" else 3, 4, 6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (MODEL_OVERRIDES, "its own std.*cannot crop. Add " + " ".join(NVINFER_OVERRIDES)),
        (MODEL_OVERRIDES[:2], "needs images and their preprocessing"),
        (["preprocess=unit"], "needs images and their preprocessing"),
        (["model.path=timm:a.b", MODEL_OVERRIDES[1]], "own preprocessing. Name a preset"),
        ([*MODEL_OVERRIDES, *NVINFER_OVERRIDES, "batch_size=1,2"], "one model and one batch_size"),
        ([*MODEL_OVERRIDES, *NVINFER_OVERRIDES, "backend=tensorrt"], "remove backend"),
        ([*MODEL_OVERRIDES, *NVINFER_OVERRIDES, "calib.cache_version=11.0"], "reads no caches"),
    ],
)
def test_unsupported_settings_are_rejected_before_any_work(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=message):
        run_command(["deepstream", *arguments])
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def run_deepstream(shared_cli):
    directory = shared_cli.directory
    model = make_classifier()
    onnx.save(model, directory / "net.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    (directory / "frames").mkdir()
    for index, values in enumerate(make_images(600)):
        pixels = (128 + 40 * values.transpose(1, 2, 0)).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).resize((16, 12)).save(directory / f"frames/{index}.png")
    return partial(shared_cli.run_command, "deepstream", *MODEL_OVERRIDES, *NVINFER_OVERRIDES)


def test_export_contains_recommended_cache_model_and_config(run_deepstream):
    algorithms = ["calib.algo=percentile,minmax", "calib.percentile=5"]
    result = run_deepstream(*algorithms, "calib.cache_version=10.3.0", "batch_size=4")
    export_directory = result.sweep_directory / "deepstream"
    config = configparser.ConfigParser()
    config.read(export_directory / "nvinfer.txt")
    properties = config["property"]
    assert (export_directory / "nvinfer.txt").read_text() in result.output
    assert (properties["network-mode"], properties["batch-size"], properties["infer-dims"]) == (
        "1",
        "4",
        "3;8;8",
    )
    assert properties["offsets"] == "123.675;116.28;103.53"
    cache = read_cache(export_directory / properties["int8-calib-file"])
    assert cache.header == "TRT-100300-EntropyCalibration2"
    assert cache.scales == read_cache(result.sweep_directory / result.trials[1]["artifacts"]["cache"]).scales
    assert onnx.load(export_directory / properties["onnx-file"]) == onnx.load(
        result.output_dir.parent / "net.onnx"
    )


def test_repaired_trial_exports_repaired_model(run_deepstream):
    result = run_deepstream("calib.algo=percentile", "calib.percentile=5")
    unrepaired, repaired = result.trials
    assert not unrepaired["within_budget"]
    for role, name in (("model", "model.onnx"), ("cache", "calibration.cache")):
        expected = (result.sweep_directory / repaired["artifacts"][role]).read_bytes()
        assert (result.sweep_directory / "deepstream" / name).read_bytes() == expected
    assert "is the repaired model" in result.output
    assert "The cache is for TensorRT 8.5.3" in result.output


def test_converted_model_is_exported_as_onnx(run_deepstream, shared_cli):
    text = 'input: "data" input_shape { dim: [1, 3, 8, 8] }'
    text += caffe_nets.format_layer(
        "c", "Convolution", "data", "convolution_param { num_output: 2 kernel_size: 3 }"
    )
    weights = {"c": [np.random.default_rng(0).normal(size=(2, 3, 3, 3)), np.zeros(2)]}
    caffe_nets.save_network(shared_cli.directory / "deploy.prototxt", text, weights)
    result = shared_cli.run_command(
        "deepstream", "model.path=deploy.prototxt", MODEL_OVERRIDES[1], "preprocess=caffe"
    )
    converted_path = result.sweep_directory / result.results["baselines"][0]["artifacts"]["model"]
    model = onnx.load(result.sweep_directory / "deepstream/model.onnx")
    assert model == onnx.load(converted_path)
    cache = read_cache(result.sweep_directory / "deepstream/calibration.cache")
    assert model.graph.input[0].name == "data"
    assert "data" in cache.scales


def test_nothing_is_exported_when_no_trial_is_within_budget(run_deepstream):
    result = run_deepstream("calib.algo=percentile", "calib.percentile=5", "repair=never", expected_status=3)
    assert "nothing was written for DeepStream, since no INT8 engine is within budget" in result.output
    assert not (result.sweep_directory / "deepstream").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("cache", "calibration.cache has changed"),
        ("weights", "weights has changed"),
        ("inconclusive", "its verdict is 'inconclusive'"),
        ("regressed", "its verdict is 'regressed'"),
    ],
)
def test_changed_or_undeployable_trial_is_not_exported(tmp_path, change, message):
    model_path = tmp_path / "net.onnx"
    onnx.save(make_classifier(), model_path, save_as_external_data=True, location="weights", size_threshold=0)
    (cache_path := tmp_path / "calibration.cache").write_text("TRT-8503-EntropyCalibration2\nx: 3c010a14\n")
    artifacts, digests = {"config": "config.yaml"}, {cache_path.name: hash_file(cache_path)}
    trial = Run("001", "net", "ok", {}, artifacts=artifacts, digests=digests, baseline="f01")
    trial.set_budget_status("inconclusive" if change == "inconclusive" else "within")
    trial.regressed = change == "regressed"
    baseline = Run("f01", "net fp32", "ok", {}, precision="fp32")
    results = SweepResults.create(tmp_path, "", TrackingInfo("", ""), trials=[trial], baselines=[baseline])
    original_model = hash_model_files(str(model_path))
    if path := {"cache": cache_path, "weights": tmp_path / "weights"}.get(change):
        path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(OrchestratorError, match=message):
        export_trial(results, trial, original_model)
    assert not list(tmp_path.glob("*deepstream*"))
