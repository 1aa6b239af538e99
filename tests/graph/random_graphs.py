"""Seeded random networks: common blocks with random connections and unusual tensor and node names."""

import numpy as np
from onnx import numpy_helper
from onnx.helper import make_node

from tests.models import make_model

CHANNELS, SIZE = 6, 5
SHAPE = ["batch", CHANNELS, SIZE, SIZE]  # of every block's output, so that blocks can be chained in any order
NAME_TEMPLATES = ["t{}", "onnx::Conv_{}", "a b {}", "/block/{}:0", "x_scale{}"]


class NetworkBuilder:
    def __init__(self, seed):
        self.generator = np.random.default_rng(seed)
        self.nodes, self.weights, self.tensors, self.weights_by_shape = [], {}, ["x"], {}

    def choose_option(self, options):
        return options[self.generator.integers(len(options))]

    def add_node(self, op_type, *inputs, **attributes):
        inputs = [x if isinstance(x, str) else self.add_constant(x) for x in inputs]
        output = self.choose_option(NAME_TEMPLATES).format(len(self.nodes))
        self.nodes.append(
            make_node(op_type, inputs, [output], self.choose_option(["", "same", output]), **attributes)
        )
        return output

    def add_constant(self, values):
        values = np.asarray(values)
        values = values.astype(np.float32) if values.dtype.kind == "f" else values
        if self.generator.random() < 0.2:
            return self.add_node("Constant", value=numpy_helper.from_array(values))
        self.weights[name := f"w{len(self.weights)}"] = values
        return self.add_node("Identity", name) if self.generator.random() < 0.2 else name

    def add_weight(self, *shape, fan_in):
        if (
            shape not in self.weights_by_shape or self.generator.random() < 0.7
        ):  # else shared with an earlier layer
            self.weights_by_shape[shape] = self.add_constant(self.generator.normal(0, fan_in**-0.5, shape))
        return self.weights_by_shape[shape]

    def choose_bias(self):
        return self.choose_option(
            [[], [""], [self.generator.normal(0, 0.3, CHANNELS)], [self.generator.normal(0, 0.3, CHANNELS)]]
        )

    def add_conv(self, x, channels=CHANNELS):
        size, group = self.choose_option([1, 3]), self.choose_option([1, 1, 2, CHANNELS])
        op_type = self.choose_option(["Conv", "Conv", "ConvTranspose"]) if channels == CHANNELS else "Conv"
        weight = self.add_weight(CHANNELS, channels // group, size, size, fan_in=size**2 * channels / group)
        return self.add_node(op_type, x, weight, *self.choose_bias(), group=group, pads=[size // 2] * 4)

    def add_batch_norm_block(self, x):
        return self.add_node(
            "BatchNormalization", self.add_conv(x), *self.generator.uniform(0.5, 1.5, (4, CHANNELS))
        )

    def add_activation_block(self, x):
        x = self.add_conv(x)
        if (kind := self.choose_option(["Relu", "Relu", "Clip", "SiLU", "HardSwish", "LeakyRelu"])) == "SiLU":
            return self.add_node("Mul", x, self.add_node("Sigmoid", x))
        return self.add_node(
            kind, x, *([self.choose_option([0.0, -1.0, 0.5]), 6.0] if kind == "Clip" else [])
        )

    def add_residual_block(self, x):
        total = self.add_node(
            "Add", *self.generator.permutation([self.add_conv(x), self.choose_option(self.tensors)]).tolist()
        )
        return self.add_node("Relu", total) if self.generator.random() < 0.5 else total

    def add_concat_block(self, x):
        return self.add_conv(
            self.add_node("Concat", x, self.choose_option(self.tensors), axis=1), 2 * CHANNELS
        )

    def add_pool_block(self, x):
        return self.add_node(
            self.choose_option(["MaxPool", "AveragePool"]), x, kernel_shape=[3, 3], pads=[1] * 4
        )

    def add_gate_block(self, x):
        flat = self.add_node("Flatten", self.add_node("GlobalAveragePool", x))
        weight = self.add_weight(CHANNELS, CHANNELS, fan_in=CHANNELS)
        gate = self.add_node(
            "Sigmoid",
            self.add_node("Gemm", flat, weight, *self.choose_bias(), transB=self.choose_option([0, 1])),
        )
        return self.add_node("Mul", x, self.add_node("Reshape", gate, [-1, CHANNELS, 1, 1]))

    def add_linear_block(self, x):
        tokens = self.add_node("Transpose", x, perm=[0, 2, 3, 1])
        tokens = self.add_node("MatMul", tokens, self.add_weight(CHANNELS, CHANNELS, fan_in=CHANNELS))
        return self.add_node("Transpose", tokens, perm=[0, 3, 1, 2])

    def add_left_matmul_block(self, x):
        return self.add_node("MatMul", self.add_weight(SIZE, SIZE, fan_in=SIZE), x)

    def add_attention_block(self, x):
        scores = self.add_node(
            "MatMul", x, self.add_node("Transpose", self.choose_option(self.tensors), perm=[0, 1, 3, 2])
        )
        return self.add_node("MatMul", self.add_node("Softmax", self.add_node("Div", scores, 8.0)), x)


BLOCKS = [
    NetworkBuilder.add_conv,
    NetworkBuilder.add_batch_norm_block,
    NetworkBuilder.add_activation_block,
    NetworkBuilder.add_residual_block,
    NetworkBuilder.add_concat_block,
    NetworkBuilder.add_pool_block,
    NetworkBuilder.add_gate_block,
    NetworkBuilder.add_linear_block,
    NetworkBuilder.add_left_matmul_block,
    NetworkBuilder.add_attention_block,
]


def make_random_model(seed):
    builder = NetworkBuilder(seed)
    builder.tensors.append(builder.add_conv("x"))
    for _ in range(builder.generator.integers(2, 7)):
        add_block = builder.choose_option(BLOCKS)
        builder.tensors.append(add_block(builder, builder.choose_option(builder.tensors[1:][-2:])))
    outputs = dict.fromkeys([builder.tensors[-1], builder.choose_option(builder.tensors[1:])], SHAPE)
    opset = builder.choose_option([14, 17, 18])
    return make_model(builder.nodes, {"x": SHAPE}, outputs, builder.weights, opset=opset)
