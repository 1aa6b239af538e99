"""Small test models, one for each layer type and each pattern that quantization matches."""

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.helper import make_node

from orchestrator.graph.signature import read_signature
from tests.models import make_classifier, make_model

sample_normal = np.random.default_rng(0).normal
N = "batch"


def make_imbalanced_weights(*shape, axis):
    """Return weights whose channels along `axis` differ 100-fold, so a wrong channel axis is inaccurate."""
    gains = np.geomspace(0.01, 1, shape[axis]).reshape([-1 if i == axis else 1 for i in range(len(shape))])
    return sample_normal(0, 1, shape) * gains


def make_single_layer(op_type, input_shape, output_shape, weight, **attributes):
    layer = make_node(op_type, ["x", "w"], ["y"], **attributes)
    return make_model([layer], {"x": [N, *input_shape]}, {"y": [N, *output_shape]}, {"w": weight})


def make_mobile_block():
    """Depthwise convolution, SiLU, squeeze-excite, HardSwish and a concatenation."""
    nodes = [
        make_node("Conv", ["x", "expand"], ["e"]),
        make_node("HardSwish", ["e"], ["h"]),
        make_node("Conv", ["h", "depthwise"], ["d"], group=16, pads=[1] * 4),
        make_node("Sigmoid", ["d"], ["s"]),
        make_node("Mul", ["d", "s"], ["silu"]),
        make_node("ReduceMean", ["silu", "axes"], ["squeezed"]),
        make_node("Conv", ["squeezed", "excite"], ["excited"]),
        make_node("Sigmoid", ["excited"], ["gate"]),
        make_node("Mul", ["silu", "gate"], ["gated"]),
        make_node("Concat", ["gated", "h"], ["concatenated"], axis=1),
        make_node("Conv", ["concatenated", "project"], ["y"]),
    ]
    shapes = {
        "expand": (16, 8, 1, 1),
        "depthwise": (16, 1, 3, 3),
        "excite": (16, 16, 1, 1),
        "project": (8, 32, 1, 1),
    }
    weights = {name: sample_normal(0, 0.3, shape) for name, shape in shapes.items()} | {"axes": [2, 3]}
    return make_model(nodes, {"x": [N, 8, 8, 8]}, {"y": [N, 8, 8, 8]}, weights, opset=18)


def make_silu_nodes(tensor):
    return [
        make_node("Sigmoid", [tensor], [f"{tensor}_gate"]),
        make_node("Mul", [tensor, f"{tensor}_gate"], [f"{tensor}_silu"]),
    ]


def make_squeeze_excite():
    """An EfficientNet block, starting at the depthwise convolution."""
    nodes = [
        make_node("Conv", ["x", "depthwise"], ["d"], "depthwise_conv", group=8, pads=[1] * 4),
        *make_silu_nodes("d"),
        make_node("ReduceMean", ["d_silu", "axes"], ["squeezed"], "squeeze"),
        make_node("Conv", ["squeezed", "excite"], ["excited"]),
        make_node("Sigmoid", ["excited"], ["gate"]),
        make_node("Mul", ["d_silu", "gate"], ["gated"], "apply_gate"),
        make_node("Conv", ["gated", "project"], ["y"], "project_conv"),
    ]
    shapes = {"depthwise": (8, 1, 3, 3), "excite": (8, 8, 1, 1), "project": (8, 8, 1, 1)}
    weights = {name: sample_normal(0, 0.3, shape) for name, shape in shapes.items()} | {"axes": [-2, -1]}
    return make_model(nodes, {"x": [N, 8, 8, 8]}, {"y": [N, 8, 8, 8]}, weights, opset=18)


def make_bottleneck():
    """A YOLO bottleneck: a residual Add after SiLU, and a concatenation."""
    nodes = [
        make_node("Conv", ["x", "w"], ["a"]),
        *make_silu_nodes("a"),
        make_node("Conv", ["a_silu", "v"], ["b"], "branch"),
        *make_silu_nodes("b"),
        make_node("Add", ["a_silu", "b_silu"], ["sum"], "add"),
        make_node("Concat", ["sum", "x"], ["concatenated"], "concat", axis=1),
        make_node("Conv", ["concatenated", "u"], ["y"]),
    ]
    weights = {name: sample_normal(0, 0.3, (8, 16 if name == "u" else 8, 1, 1)) for name in "wvu"}
    return make_model(nodes, {"x": [N, 8, 4, 4]}, {"y": [N, 8, 4, 4]}, weights)


def make_axes_as_input():
    """A ReduceMean with its axes as an input, as in opset 18 and later."""
    nodes = [
        make_node("Conv", ["x", "w"], ["c"]),
        make_node("ReduceMean", ["c", "axes"], ["mean"]),
        make_node("Conv", ["mean", "w"], ["y"]),
    ]
    weights = {"w": sample_normal(0, 0.3, (8, 8, 1, 1)), "axes": [2, 3]}
    return make_model(nodes, {"x": [N, 8, 4, 4]}, {"y": [N, 8, 1, 1]}, weights, opset=18)


def make_attention(mask_value=-3.4e38, use_where=False):
    """Integer ids, an additive mask, two activations multiplied, LayerNormalization and Gelu."""
    penalty_op = ("Where", ["is_visible", "hidden", "masked"]) if use_where else ("Mul", ["hidden", "masked"])
    nodes = [
        make_node("Gather", ["table", "ids"], ["embedded"]),
        make_node("LayerNormalization", ["embedded", "gain", "shift"], ["normed"]),
        *(make_node("MatMul", ["normed", f"w{part}"], [part]) for part in "qkv"),
        make_node("Transpose", ["k"], ["kt"], perm=[0, 2, 1]),
        make_node("MatMul", ["q", "kt"], ["scores"]),
        make_node("Cast", ["mask"], ["visible"], to=TensorProto.FLOAT),
        make_node("Sub", ["one", "visible"], ["hidden"]),
        *[make_node("Cast", ["mask"], ["is_visible"], to=TensorProto.BOOL)] * use_where,
        make_node(*penalty_op, ["penalty"], "penalize"),
        make_node("Unsqueeze", ["penalty", "head_axis"], ["bias"]),
        make_node("Add", ["scores", "bias"], ["biased"], "add_mask"),
        make_node("Softmax", ["biased"], ["weights"], "softmax"),
        make_node("MatMul", ["weights", "v"], ["mixed"]),
        make_node("Gelu", ["mixed"], ["active"]),
        make_node("MatMul", ["active", "out"], ["y"]),
    ]
    weights = {name: sample_normal(0, 0.15, (16, 16)) for name in ("wq", "wk", "wv", "out")}
    weights |= {
        "table": sample_normal(0, 1, (20, 16)),
        "gain": np.ones(16),
        "shift": sample_normal(0, 0.1, 16),
    }
    weights |= {"one": 1.0, "masked": mask_value, "head_axis": [1]}
    inputs = {name: (TensorProto.INT64, [N, 8]) for name in ("ids", "mask")}
    return make_model(nodes, inputs, {"y": [N, 8, 16]}, weights, opset=20)


def make_shared_weights():
    """A weight shared through a Constant and an Identity, and tensor names that collide with Q/DQ names."""
    nodes = [
        make_node(
            "Constant",
            [],
            ["w"],
            value=numpy_helper.from_array(sample_normal(0, 0.3, (8, 8, 1, 1)).astype("f")),
        ),
        make_node("Identity", ["w"], ["alias"]),
        make_node("Conv", ["x", "w", "x_scale"], ["x_q"]),
        make_node("Conv", ["x_q", "alias", "x_scale"], ["x_dq"]),
        make_node("Conv", ["x_dq", "w"], ["y"]),
    ]
    return make_model(nodes, {"x": [N, 8, 4, 4]}, {"y": [N, 8, 4, 4]}, {"x_scale": sample_normal(0, 1, 8)})


def make_batch_norm():
    nodes = [
        make_node("Conv", ["x", "w"], ["onnx::Conv_1"]),
        make_node("BatchNormalization", ["onnx::Conv_1", "gain", "shift", "mean", "variance"], ["a b"]),
        make_node("Add", ["a b", "x"], ["sum:0"]),
        make_node("Relu", ["sum:0"], ["r"]),
        make_node("MaxPool", ["r"], ["p"], kernel_shape=[2, 2], strides=[2, 2]),
        make_node("Conv", ["p", "w"], ["y"]),
    ]
    weights = {"w": sample_normal(0, 0.3, (8, 8, 1, 1)), "variance": np.linspace(0.5, 2, 8)}
    weights |= {name: sample_normal(0, 1, 8) for name in ("gain", "shift", "mean")}
    return make_model(nodes, {"x": [N, 8, 4, 4]}, {"y": [N, 8, 2, 2]}, weights)


def make_dead_branch():
    """A ReLU that is always zero, a channel of zero weights and a channel of 1e-9 with a bias of 1."""
    weight = sample_normal(0, 0.3, (8, 8, 1, 1))
    weight[0], weight[1] = 0, 1e-9
    nodes = [
        make_node("Conv", ["x", "w", "negative_bias"], ["negative"]),
        make_node("Relu", ["negative"], ["dead"], "dead_relu"),
        make_node("Conv", ["dead", "w"], ["zeros"]),
        make_node("Conv", ["x", "w", "b"], ["alive"]),
        make_node("Add", ["zeros", "alive"], ["y"]),
    ]
    weights = {"w": weight, "negative_bias": np.full(8, -100.0), "b": np.ones(8)}
    return make_model(nodes, {"x": [N, 8, 4, 4]}, {"y": [N, 8, 4, 4]}, weights)


def make_ceil_mode_pool():
    pool_attributes = {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1}
    nodes = [
        make_node("Conv", ["x", "w"], ["c"]),
        make_node("Relu", ["c"], ["r"]),
        make_node("AveragePool", ["r"], ["p"], **pool_attributes),
        make_node("Conv", ["p", "w"], ["y"]),
    ]
    return make_model(
        nodes, {"x": [N, 8, 5, 5]}, {"y": [N, 8, 3, 3]}, {"w": sample_normal(0, 0.3, (8, 8, 1, 1))}
    )


def make_overflow():
    """Activations of about 1e6, which overflow FP16, between two layers."""
    nodes = [
        make_node("Conv", ["x", "w"], ["c"]),
        make_node("Mul", ["c", "thousand"], ["large"]),
        make_node("Mul", ["large", "large"], ["huge"], "square"),
        make_node("Sqrt", ["huge"], ["root"], "root"),
        make_node("Div", ["root", "thousand"], ["small"]),
        make_node("Conv", ["small", "w"], ["y"]),
    ]
    weights = {"w": sample_normal(0, 0.3, (8, 8, 1, 1)), "thousand": 1000.0}
    return make_model(nodes, {"x": [N, 8, 4, 4]}, {"y": [N, 8, 4, 4]}, weights)


SINGLE_LAYERS = {
    "conv1d": make_single_layer("Conv", [4, 8], [6, 6], make_imbalanced_weights(6, 4, 3, axis=0)),
    "conv3d": make_single_layer(
        "Conv", [4, 3, 3, 3], [6, 2, 2, 2], make_imbalanced_weights(6, 4, 2, 2, 2, axis=0)
    ),
    "grouped": make_single_layer(
        "Conv", [8, 4, 4], [8, 4, 4], make_imbalanced_weights(8, 4, 1, 1, axis=0), group=2
    ),
    "transposed": make_single_layer(
        "ConvTranspose", [4, 3, 3], [6, 6, 6], make_imbalanced_weights(4, 6, 2, 2, axis=1), strides=[2, 2]
    ),
    "gemm": make_single_layer("Gemm", [8], [6], make_imbalanced_weights(8, 6, axis=1)),
    "gemm_transposed": make_single_layer("Gemm", [8], [6], make_imbalanced_weights(6, 8, axis=0), transB=1),
    "matmul": make_single_layer("MatMul", [5, 8], [5, 6], make_imbalanced_weights(8, 6, axis=1)),
}
CASES = SINGLE_LAYERS | {
    "classifier": make_classifier(),
    "mobile_block": make_mobile_block(),
    "axes_as_input": make_axes_as_input(),
    "attention": make_attention(),
    "shared_weights": make_shared_weights(),
    "batch_norm": make_batch_norm(),
    "dead_branch": make_dead_branch(),
    "ceil_mode_pool": make_ceil_mode_pool(),
    "overflow": make_overflow(),
    "squeeze_excite": make_squeeze_excite(),
    "bottleneck": make_bottleneck(),
}

_DETECTOR_WEIGHTS = {name: sample_normal(0, 0.3, (8, 8, 1)) for name in "uvw"}
_DETECTOR_HEADS = [
    make_node("Conv", ["x", "u"], ["features"]),
    make_node("Conv", ["features", "v"], ["logits"]),
    make_node("Conv", ["features", "w"], ["offsets"]),
    make_node("Sigmoid", ["logits"], ["scores"]),
]


def make_top_k_detector():
    """A detector whose outputs are ordered by score."""
    tail = [
        make_node("TopK", ["scores", "k"], ["top_scores", "order"]),
        make_node("GatherElements", ["offsets", "order"], ["boxes"], axis=2),
    ]
    outputs = {"boxes": ["n", 8, 50], "order": (TensorProto.INT64, ["n", 8, 50])}
    return make_model(_DETECTOR_HEADS + tail, {"x": ["n", 8, 200]}, outputs, _DETECTOR_WEIGHTS | {"k": [50]})


def make_concatenating_detector():
    """A detector that concatenates boxes in pixels with scores from 0 to 1."""
    tail = [
        make_node("Mul", ["offsets", "size"], ["boxes"]),
        make_node("Concat", ["boxes", "scores"], ["y"], axis=1),
    ]
    weights = _DETECTOR_WEIGHTS | {"size": 640.0}
    return make_model(_DETECTOR_HEADS + tail, {"x": ["n", 8, 4]}, {"y": ["n", 16, 4]}, weights)


def generate_inputs(model, count=32, seed=1):
    generator, inputs = np.random.default_rng(seed), {}
    for spec in read_signature(model).inputs:
        shape = (count, *spec.shape[1:])
        if spec.name == "mask":
            values = np.arange(shape[1]) < generator.integers(2, 9, (count, 1))
        elif spec.name == "ids":
            values = generator.integers(0, 20, shape)
        else:
            values = generator.normal(0, 1, shape)
        inputs[spec.name] = values.astype(spec.dtype)
    return inputs


def compute_relative_error(actual, expected, axis=None):
    return np.sqrt(np.square(actual - expected).sum(axis) / np.square(expected).sum(axis))
