"""The presets for detectors and other frameworks, and auxiliary inputs."""

import numpy as np
import pytest
from onnx.helper import make_node
from PIL import Image

from orchestrator.config.compose import compose_sweep
from orchestrator.data.dataset import open_dataset
from orchestrator.data.index import build_index
from orchestrator.errors import ConfigError, DataError
from orchestrator.export import deepstream
from orchestrator.runners.onnxruntime import OnnxRuntimeRunner
from orchestrator.tensors import TensorSpec
from tests.models import make_model

PIXELS = np.random.default_rng(0).integers(0, 256, (30, 60, 3), np.uint8)


def compose_preprocess(overrides):
    return compose_sweep(overrides.split()).trials[0].model.preprocess


def load_inputs(directory, overrides, constant_files=None, **shapes):
    Image.fromarray(PIXELS).save(directory / "a.png")
    input_specs = [TensorSpec(name, "float32", ("n", *shape)) for name, shape in shapes.items()]
    index, preprocess = build_index(directory, directory), compose_preprocess(overrides)
    return open_dataset("data", directory, index, directory, input_specs, preprocess, constant_files)[0]


def resize_reference(height, width):
    """ONNX's linear Resize has the same definition as OpenCV's INTER_LINEAR and tf.image.resize."""
    model = make_model(
        [make_node("Resize", ["x", "", "", "size"], ["y"], mode="linear")],
        {"x": [1, 3, 30, 60]},
        {"y": [1, 3, height, width]},
        {"size": [1, 3, height, width]},
    )
    image = PIXELS.transpose(2, 0, 1)[None].astype(np.float32)
    return OnnxRuntimeRunner.from_model(model).run({"x": image})["y"]


def test_yolo_preset_centres_image_on_gray_padding(tmp_path):
    expected = np.pad(resize_reference(11, 22), [(0, 0), (0, 0), (5, 6), (0, 0)], constant_values=114)
    actual = 255 * load_inputs(tmp_path, "preprocess=yolo", x=(3, 22, 22))["x"]
    assert actual == pytest.approx(expected, abs=1.001)


def test_caffe_preset_is_bgr_minus_mean(tmp_path):
    expected = resize_reference(40, 25)[:, ::-1] - np.reshape([103.939, 116.779, 123.68], (3, 1, 1))
    actual = load_inputs(tmp_path, "preprocess=caffe", x=(3, 40, 25))["x"]
    assert actual == pytest.approx(expected, abs=1.001)


def test_tensorflow_preset_is_channels_last(tmp_path):
    expected = resize_reference(9, 8).transpose(0, 2, 3, 1) / 127.5 - 1
    actual = load_inputs(tmp_path, "preprocess=tensorflow", x=(9, 8, 3))["x"]
    assert actual == pytest.approx(expected, abs=0.008)


def test_auxiliary_inputs_may_be_derived_or_constant(tmp_path):
    np.save(tmp_path / "anchors.npy", np.eye(2))
    overrides = (
        "preprocess=yolo preprocess.align=top_left preprocess.inputs.info:0=im_info "
        "preprocess.inputs.a.b=0.5 "
        "preprocess.inputs.original=original_size preprocess.inputs.pair=[1,2] "
        "preprocess.inputs.anchors=anchors.npy"
    )
    shapes = {
        "info:0": (1, 1, 3),
        "x": (3, 20, 20),
        "a.b": (2,),
        "original": (2,),
        "pair": (2,),
        "anchors": ("k", 2),
    }
    inputs = load_inputs(tmp_path, overrides, {"anchors": tmp_path / "anchors.npy"}, **shapes)
    assert inputs.pop("info:0") == pytest.approx(np.array([[[[10, 20, 1 / 3]]]]))
    assert (np.rint(255 * inputs.pop("x")[..., 10:, :]) == 114).all()
    assert [values.tolist() for values in inputs.values()] == [
        [[0.5, 0.5]],
        [[30, 60]],
        [[1, 2]],
        [[[1, 0], [0, 1]]],
    ]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("", "preprocess.inputs.NAME=im_info"),
        ("preprocess.inputs.inf=im_info", "names 'inf'"),
        ("preprocess.inputs.info=size", r"\[2\], but the model expects \[3\]"),
    ],
)
def test_invalid_auxiliary_input_error_names_the_cause(tmp_path, overrides, message):
    with pytest.raises(DataError, match=message):
        load_inputs(tmp_path, f"preprocess=caffe {overrides}", x=(3, 8, 8), info=(3,))


def test_nvinfer_supports_only_black_letterbox_and_one_input(tmp_path):
    def validate_overrides(overrides):
        base = ["model.path=net.onnx", f"model.calib_data={tmp_path}", f"backend={deepstream.SWEEP_BACKEND}"]
        deepstream.validate_trials(compose_sweep([*base, *overrides.split()]).trials)

    with pytest.raises(ConfigError, match=r"Add preprocess\.pad_value=0"):
        validate_overrides("preprocess=yolo")
    with pytest.raises(ConfigError, match="only the image, not info"):
        validate_overrides("preprocess=caffe preprocess.inputs.info=im_info")
    properties = deepstream.to_nvinfer_properties(
        compose_preprocess("preprocess=yolo preprocess.pad_value=0"), 8, 8
    )
    keys = ("maintain-aspect-ratio", "symmetric-padding", "scaling-filter")
    assert [properties[key] for key in keys] == [1, 1, 1]
