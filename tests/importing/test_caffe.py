"""Tests of the Caffe converter against OpenCV's Caffe runtime, which shares no code with it."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from benchmarks.models.caffe_nets import (
    PYTHON_PROPOSAL,
    encode_caffemodel,
    format_layer,
    make_faster_rcnn,
    save_network,
)
from orchestrator.config.model_source import ModelSource
from orchestrator.config.schema import ConversionConfig
from orchestrator.errors import ModelError
from orchestrator.graph.files import load_model
from orchestrator.graph.signature import read_signature
from orchestrator.importing.caffe.rcnn import detections
from orchestrator.importing.converters import ConversionRequest, convert_model
from orchestrator.quantization.fp16 import convert_to_fp16
from orchestrator.quantization.prepare import prepare_model
from orchestrator.runners.onnxruntime import OnnxRuntimeRunner
from tests.models import make_model

cv2 = pytest.importorskip("cv2")

INPUT = (
    'layer { name: "x" type: "Input" top: "x" input_param { shape { dim: 10 dim: 4 dim: 11 dim: 14 } } }\n'
)
CONV = format_layer("c", "Convolution", "x", "convolution_param { num_output: 4 kernel_size: 3 pad: 1 }")
CONV_BLOBS = {"c": [(4, 4, 3, 3), (4,)]}
NORM = format_layer("n", "BatchNorm", "c", tops="c") + format_layer(
    "s", "Scale", "c", "scale_param { bias_term: true }", "c"
)
NORM_BLOBS = {"n": [(4,), (4,), (1,)], "s": [(4,), (4,)]}


def make_unary_case(layer_type, block="", options="", *blobs):
    return format_layer("y", layer_type, "x", block and f"{block}_param {{ {options} }}"), {
        "y": blobs
    } if blobs else {}


def make_binary_case(layer_type, options="", bottoms="x c"):
    return CONV + format_layer("y", layer_type, bottoms, options), CONV_BLOBS


def make_conv_case(options, *blobs, layer_type="Convolution"):
    return make_unary_case(layer_type, "convolution", f"num_output: 6 {options}", *blobs)


CASES = {
    "strided": make_conv_case(
        "kernel_size: 3 stride: 2 pad: 1 weight_filler { type: 'xavier' }", (6, 4, 3, 3), (6,)
    ),
    "rectangular kernel": make_conv_case(
        "kernel_h: 1 kernel_w: 3 pad_h: 0 pad_w: 2 stride_h: 2 stride_w: 1", (6, 4, 1, 3), (6,)
    ),
    "dilated groups": make_conv_case("kernel_size: 3 dilation: 2 group: 2 bias_term: false", (6, 2, 3, 3)),
    "deconvolution": make_conv_case(
        "kernel_size: 4 stride: 2 pad: 1", (4, 6, 4, 4), (6,), layer_type="Deconvolution"
    ),
    "grouped deconvolution": make_conv_case(
        "kernel_size: 2 stride: 2 group: 2", (4, 3, 2, 2), (6,), layer_type="Deconvolution"
    ),
    "inner product": make_unary_case("InnerProduct", "inner_product", "num_output: 5", (5, 616), (5,)),
    "inner product by row": make_unary_case(
        "InnerProduct", "inner_product", "num_output: 5 axis: 3", (5, 14), (5,)
    ),
    **{
        f"{pool} {window}": make_unary_case("Pooling", "pooling", f"pool: {pool} {window}")
        for pool in ("MAX", "AVE")
        for window in (
            "global_pooling: true",
            "kernel_size: 3 stride: 2",
            "kernel_size: 3 stride: 2 pad: 1",
            "kernel_size: 2 stride: 2 pad: 1",
            "kernel_size: 3 stride: 3 pad: 2",
            "kernel_size: 3 stride: 2 ceil_mode: false",
        )
    },
    "leaky": make_unary_case("ReLU", "relu", "negative_slope: 0.1"),
    "prelu": make_unary_case("PReLU", "", "", (4,)),
    **{
        layer_type: make_unary_case(layer_type)
        for layer_type in ("ReLU", "ReLU6", "ELU", "Sigmoid", "TanH", "AbsVal", "Softmax", "Flatten")
    },
    "power": make_unary_case("Power", "power", "power: 2 scale: 0.5 shift: -1"),
    "lrn": make_unary_case("LRN", "lrn", "local_size: 3 alpha: 0.5 beta: 0.6"),
    "lrn within": make_unary_case("LRN", "lrn", "local_size: 3 alpha: 0.5 norm_region: WITHIN_CHANNEL"),
    "batch norm": make_unary_case("BatchNorm", "batch_norm", "eps: 0.01", (4,), (4,), (1,)),
    "folded norm": (CONV + NORM + format_layer("y", "ReLU", "c"), CONV_BLOBS | NORM_BLOBS),
    "norm with skip connection": (
        CONV + format_layer("n", "BatchNorm", "c") + format_layer("y", "Eltwise", "c n"),
        CONV_BLOBS | {"n": NORM_BLOBS["n"]},
    ),
    "scale": make_unary_case("Scale", "scale", "bias_term: true", (4,), (4,)),
    "sum": make_binary_case("Eltwise", "eltwise_param { coeff: [1, -2.5] }"),
    "product": make_binary_case("Eltwise", "eltwise_param { operation: PROD }"),
    "maximum": make_binary_case("Eltwise", "eltwise_param { operation: MAX }"),
    "concat": make_binary_case("Concat", "concat_param { axis: 2 }"),
    "slice": (
        format_layer("s", "Slice", "x", "slice_param { slice_point: 1 }", "a b")
        + format_layer("y", "Concat", "b a"),
        {},
    ),
    "split": (format_layer("s", "Split", "x", tops="a b") + format_layer("y", "Eltwise", "a b"), {}),
    "dropout": (
        CONV + format_layer("d", "Dropout", "c", tops="c") + format_layer("y", "Dropout", "c"),
        CONV_BLOBS,
    ),
    "crop": (
        format_layer("p", "Pooling", "x", "pooling_param { kernel_size: 4 }")
        + format_layer("y", "Crop", "x p", "crop_param { axis: 2 offset: 1 offset: 3 }"),
        {},
    ),
    "reshape": make_unary_case("Reshape", "reshape", "shape { dim: 0 dim: 2 dim: -1 dim: 0 }"),
    "permute": make_unary_case("Permute", "permute", "order: 0 order: 2 order: 3 order: 1"),
    "interp": make_unary_case("Interp", "interp", "height: 20 width: 31"),
}


def generate_weights(shapes):
    generator = np.random.default_rng(0)
    return {
        name: [generator.uniform(0.5 if len(shape) == 1 else -0.5, 1, shape) for shape in blob_shapes]
        for name, blob_shapes in shapes.items()
    }


def convert_network(path, outputs=(), size=None):
    weights_path, output_path = path.with_suffix(".caffemodel"), path.with_suffix(".onnx")
    options = ConversionConfig(outputs=list(outputs))
    convert_model(ConversionRequest(ModelSource("caffe"), path, weights_path, options, size, output_path))
    onnx.checker.check_model(output_path, full_check=True)
    return prepare_model(load_model(output_path))


def run_opencv(path, inputs, layers):
    net = cv2.dnn.readNetFromCaffe(str(path), str(path.with_suffix(".caffemodel")))
    net.enableFusion(False)
    for name, values in inputs.items():
        net.setInput(values, name)
    return net.forward(layers)


def convert_and_run(directory, prototxt, shapes=None):
    x = np.random.default_rng(1).normal(0, 3, (3, 4, 11, 14)).astype(np.float32)
    path = save_network(
        directory / "net.prototxt", INPUT + prototxt, weights := generate_weights(shapes or {})
    )
    return x, weights, OnnxRuntimeRunner.from_model(convert_network(path)).run({"x": x})["y"]


@pytest.mark.parametrize("case", CASES)
def test_layer_output_matches_opencv(tmp_path, case):
    x, _, actual = convert_and_run(tmp_path, *CASES[case])
    (expected,) = run_opencv(tmp_path / "net.prototxt", {"x": x}, ["y"])
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize(
    ("case", "compute_expected"),
    [
        (make_unary_case("ArgMax", "argmax", "axis: 1"), lambda x, _: x.argmax(1, keepdims=True)),
        (make_unary_case("Upsample", "upsample", "scale: 2"), lambda x, _: x.repeat(2, 2).repeat(2, 3)),
        (make_unary_case("Bias", "", "", (4,)), lambda x, weights: x + weights["y"][0][:, None, None]),
        (
            make_unary_case("Dropout", "dropout", "dropout_ratio: 0.25 scale_train: false"),
            lambda x, _: x * 0.75,
        ),
        (make_unary_case("Reshape", "reshape", "shape { dim: 10 dim: -1 }"), lambda x, _: x.reshape(3, -1)),
        (
            make_unary_case(
                "InnerProduct", "inner_product", "num_output: 5 transpose: true bias_term: false", (616, 5)
            ),
            lambda x, weights: x.reshape(3, -1) @ weights["y"][0],
        ),
        (
            (
                format_layer("p", "Pooling", "x", "pooling_param { global_pooling: true }")
                + format_layer("f", "Flatten", "p")
                + format_layer("y", "Scale", "x f", "scale_param { axis: 0 }"),
                {},
            ),
            lambda x, _: x * x.max((2, 3), keepdims=True),
        ),
    ],
)
def test_layer_missing_from_opencv_matches_its_definition(tmp_path, case, compute_expected):
    x, weights, actual = convert_and_run(tmp_path, *case)
    np.testing.assert_allclose(actual, compute_expected(x, weights), rtol=1e-4, atol=1e-4)


def test_normalization_folds_into_convolution_and_blob_names_are_kept(tmp_path):
    prototxt = (
        INPUT + CONV + NORM + format_layer("r", "ReLU", "c", tops="c") + format_layer("y", "Sigmoid", "c")
    )
    model = convert_network(
        save_network(tmp_path / "net.prototxt", prototxt, generate_weights(CONV_BLOBS | NORM_BLOBS))
    )
    assert [(node.op_type, node.name) for node in model.graph.node] == [
        ("Conv", "c"),
        ("Relu", "r"),
        ("Sigmoid", "y"),
    ]
    assert model.graph.node[1].output == ["c"]
    assert read_signature(model).fixed_batch is None


def test_folded_convolution_output_is_renamed(tmp_path):
    prototxt = INPUT + CONV + format_layer("n", "BatchNorm", "c") + format_layer("t", "TanH", "n", tops="n")
    conv, tanh = convert_network(
        save_network(tmp_path / "net.prototxt", prototxt, generate_weights(CONV_BLOBS | NORM_BLOBS))
    ).graph.node
    assert conv.output != ["c"]  # a calibration cache's range for c is from before the normalization
    assert tanh.output == ["n"]


@pytest.mark.parametrize("seed", range(40))
def test_named_blobs_have_caffe_values_in_random_network(tmp_path, seed):
    """The networks mix in-place layers with others, and their blobs have several consumers."""
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(2, 4, 11, 14)).astype(np.float32)
    prototxt, weights, blobs = INPUT, {}, {"x": x}
    for name in "abcdefgh":
        layer_type = generator.choice(
            ["Convolution", "Convolution", "BatchNorm", "Scale", "TanH", "Dropout", "Eltwise"]
        )
        bottom, other = generator.choice(list(blobs)[-2:]), generator.choice(list(blobs))
        value, options, (scale, shift) = blobs[bottom], "", generator.uniform(0.5, 1, (2, 4, 1, 1))
        if layer_type == "Convolution":
            weights[name], value = [scale, shift], value * scale + shift
            options = "convolution_param { num_output: 4 group: 4 kernel_size: 1 }"
        elif layer_type == "BatchNorm":
            weights[name], value = (
                [scale * 9, shift * 9, np.array([9.0])],
                (value - scale) / np.sqrt(shift + 1e-5),
            )
        elif layer_type == "Scale":
            weights[name], value = [scale], value * scale
        elif layer_type != "Dropout":
            value = np.tanh(value) if layer_type == "TanH" else value + blobs[other]
        is_in_place = (
            layer_type not in ("Convolution", "Eltwise") and bottom != "x" and generator.random() < 0.5
        )
        top = bottom if is_in_place else name
        prototxt += format_layer(
            name, layer_type, f"{bottom} {other}" if layer_type == "Eltwise" else bottom, options, top
        )
        blobs[top] = value
    model = convert_network(save_network(tmp_path / "net.prototxt", prototxt, weights))
    blob_names = {node.output[0] for node in model.graph.node} & blobs.keys()
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in blob_names)
    actual = OnnxRuntimeRunner.from_model(model).run({"x": x})
    assert top in actual
    for name, values in actual.items():
        np.testing.assert_allclose(values, blobs[name], atol=1e-4, err_msg=name)


def test_image_size_applies_to_image_input_at_any_position(tmp_path):
    prototxt = 'input: "info" input_shape { dim: [1, 1, 1, 3] }' + INPUT
    path = save_network(
        tmp_path / "net.prototxt",
        prototxt + format_layer("y", "ReLU", "x") + format_layer("z", "ReLU", "info"),
        {},
    )
    shapes = [spec.shape[1:] for spec in read_signature(convert_network(path, size=[20, 30])).inputs]
    assert shapes == [(1, 1, 3), (4, 20, 30)]


def test_python_proposal_layer_accepts_yaml_tuple_tag(tmp_path):
    models = []
    for scales in ("!!python/tuple [2, 4, 8]", "[2, 4, 8]", "[8, 16, 32]"):
        proposal = PYTHON_PROPOSAL.replace(": 16", f": 16 \\n'scales': {scales}")
        models.append(convert_network(save_network(tmp_path / "net.prototxt", *make_faster_rcnn(proposal))))
    assert models[0] == models[1] != models[2]


def test_legacy_file_format_gives_same_output(tmp_path):
    prototxt = """\ufeffinput: "x" input_dim: 1 input_dim: 4 input_dim: 11 input_dim: 14  # a comment\r
    layers { name: "c" type: CONVOLUTION bottom: "x" top: "y"
             convolution_param: { num_output: 4, kernel_size: 3; pad: 1 } }
    layers { name: "loss" type: SOFTMAX_LOSS bottom: "y" top: "loss" include { phase: TRAIN } }"""
    x, weights, expected = convert_and_run(tmp_path, CONV + format_layer("y", "Dropout", "c"), CONV_BLOBS)
    (path := tmp_path / "old.prototxt").write_text(prototxt, encoding="utf-8")
    path.with_suffix(".caffemodel").write_bytes(encode_caffemodel(weights, old=True))
    np.testing.assert_array_equal(
        OnnxRuntimeRunner.from_model(convert_network(path)).run({"x": x})["y"], expected
    )


@pytest.mark.parametrize("pre_nms_count", [6000, 150])
def test_faster_rcnn_outputs_match_opencv(tmp_path, pre_nms_count):
    options = f"feat_stride: 16 ratio: [0.5, 1, 2] scale: [2, 4, 8] pre_nms_topn: {pre_nms_count} min_size: 0"
    path = save_network(
        tmp_path / "net.prototxt", *make_faster_rcnn(f"type: 'Proposal' proposal_param {{ {options} }}")
    )
    image = np.random.default_rng(0).normal(0, 50, (1, 3, 224, 224)).astype(np.float32)
    inputs = {"data": image, "im_info": np.array([[200, 224, 1]], np.float32)}
    actual = OnnxRuntimeRunner.from_model(convert_network(path)).run(inputs)
    rois, boxes, classes = run_opencv(path, inputs, ["proposal", "bbox_pred", "cls_prob"])
    assert 50 < rois.any(axis=1).sum() <= min(pre_nms_count, 300)
    for name, expected in (("rois", rois), ("bbox_pred", boxes), ("cls_prob", classes)):
        np.testing.assert_allclose(actual[name], expected, atol=1e-3)


def test_proposal_min_size_scales_with_im_info(tmp_path):
    model = convert_network(save_network(tmp_path / "net.prototxt", *make_faster_rcnn()), size=[256, 320])
    image = np.random.default_rng(0).normal(0, 50, (1, 3, 256, 320)).astype(np.float32)
    min_side_by_scale = {}
    for scale in (1, 8):
        rois = OnnxRuntimeRunner.from_model(model).run(
            {"data": image, "im_info": np.array([[256, 320, scale]], "f")}
        )["rois"]
        rois = rois[rois.any(axis=1)]
        min_side_by_scale[scale] = (rois[:, 3:] - rois[:, 1:3] + 1).min()
    assert min_side_by_scale[1] < 16 * 8 <= min_side_by_scale[8]


@pytest.mark.parametrize("use_fp16", [False, True])
def test_roi_pooling_matches_onnx_max_roi_pool(tmp_path, use_fp16):
    prototxt = 'input: ["x", "rois"] input_shape { dim: [1, 2, 38, 50] } input_shape { dim: [1, 200, 5] }'
    prototxt += format_layer(
        "y", "ROIPooling", "x rois", "roi_pooling_param { pooled_h: 7 pooled_w: 6 spatial_scale: 0.25 }"
    )
    generator = np.random.default_rng(0)
    x = generator.normal(size=(1, 2, 38, 50)).astype(np.float16).astype(np.float32)
    rois = np.sort(generator.integers(0, 230, (200, 2, 2)), axis=1).reshape(200, 4)  # some exceed the image
    rois = np.pad(rois, ((0, 0), (1, 0))).astype(np.float32)
    pool = make_node("MaxRoiPool", ["x", "rois"], ["y"], pooled_shape=[7, 6], spatial_scale=0.25)
    reference = OnnxRuntimeRunner.from_model(
        make_model([pool], {"x": list(x.shape), "rois": [200, 5]}, {"y": None})
    )
    model = convert_network(save_network(tmp_path / "net.prototxt", prototxt, {}))
    actual = OnnxRuntimeRunner.from_model(convert_to_fp16(model, ()) if use_fp16 else model).run(
        {"x": x, "rois": rois[None]}
    )
    np.testing.assert_array_equal(actual["y"], reference.run({"x": x, "rois": rois})["y"])


def test_detections_applies_class_deltas_and_drops_padding():
    rois = np.array([[0, 10, 20, 29, 59], [0, 11, 20, 30, 59], [0, 0, 0, 0, 0]], float)
    deltas = np.tile([0, 0, 0, 0, 0.5, 0, 0, np.log(2)], (3, 1))
    boxes = detections(
        {"rois": rois, "bbox_pred": deltas, "cls_prob": np.array([[0.1, 0.9], [0.2, 0.8], [0, 1]])}
    )
    np.testing.assert_allclose(boxes, [[20, 0, 40, 80, 0.9, 1]], atol=1e-9)


@pytest.mark.parametrize(
    ("prototxt", "shapes", "message"),
    [
        (
            format_layer("p", "PriorBox", "x") + format_layer("y", "LSTM", "p"),
            {},
            r"PriorBox \('p'\), LSTM \('y'\)",
        ),
        (format_layer("y", "Python", "x", "python_param { layer: 'Mine' }"), {}, r"Python Mine \('y'\)"),
        (CONV, {}, "'c': the caffemodel lacks its weights"),
        (CONV, {"c": [(4, 4, 1, 1)]}, r"shape \[4, 4, 3, 3\], but the caffemodel has 16"),
        (CONV, {"c": [(4, 4, 3, 3), (4,), (4,)]}, "more blobs"),
        (
            *make_unary_case("Pooling", "pooling", "kernel_size: 2 torch_pooling: true"),
            "option torch_pooling",
        ),
        (*make_unary_case("Pooling", "pooling", "kernel_size: 2 pool: STOCHASTIC"), "pool STOCHASTIC"),
        (*make_unary_case("Pooling", "pooling", "kernel_size: two"), "kernel_size cannot be two"),
        (format_layer("y", "Pooling", "x", "pooling_param { kernel_size: 2 }", "y mask"), {}, "2 tops"),
        (*make_unary_case("ReLU6", "relu6", "negative_slope: 0.1"), "option negative_slope"),
        (format_layer("y", "Slice", "x", "slice_param { axis: 0 }", "a b"), {}, "divides the batch"),
        (format_layer("y", "ReLU", "z"), {}, "produces the blob 'z'"),
        (format_layer("y", "ReLU", "x x"), {}, "2 bottoms"),
        (CONV[:-3], {}, "ends in the middle"),
        ("} layer", {}, "line 2"),
        ("", {}, "Give the deploy file"),
    ],
)
def test_unsupported_network_error_names_the_cause(tmp_path, prototxt, shapes, message):
    with pytest.raises(ModelError, match=message):
        convert_and_run(tmp_path, prototxt, shapes)


def test_outputs_option_excludes_unsupported_layers(tmp_path):
    path = save_network(
        tmp_path / "net.prototxt",
        INPUT + CONV + format_layer("y", "DetectionOutput", "c"),
        generate_weights(CONV_BLOBS),
    )
    assert [output.name for output in convert_network(path, ["c"]).graph.output] == ["c"]


def test_truncated_caffemodel_raises_model_error(tmp_path):
    path = save_network(tmp_path / "net.prototxt", INPUT + CONV, weights := generate_weights(CONV_BLOBS))
    path.with_suffix(".caffemodel").write_bytes(encode_caffemodel(weights)[:-9])
    with pytest.raises(ModelError, match="cannot be read as a caffemodel"):
        convert_network(path)
