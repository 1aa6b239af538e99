"""Factories for models with recurrent and random operators."""

import numpy as np
from onnx.helper import make_node

from tests.models import make_model


def sample_normal(*shape, scale=0.3, seed=0):
    return np.random.default_rng(seed).normal(0, scale, shape).astype(np.float32)


def make_lstm(input_shape, *, batch_first=False, returns_last_state=False):
    """Build an LSTM from 8 features to 16, and a MatMul to 5. It is time-major unless `batch_first`."""
    nodes = [
        make_node("Transpose", ["x"], ["steps"], perm=[1, 0, 2] if batch_first else [0, 1, 2]),
        make_node("LSTM", ["steps", "W", "R"], ["all", "last"], "lstm", hidden_size=16),
        make_node("Squeeze", ["last" if returns_last_state else "all", "direction_axis"], ["states"]),
    ]
    if batch_first and not returns_last_state:
        nodes.append(make_node("Transpose", ["states"], ["batch_major"], perm=[1, 0, 2]))
    nodes.append(make_node("MatMul", [nodes[-1].output[0], "head"], ["y"]))
    weights = {"W": sample_normal(1, 64, 8), "R": sample_normal(1, 64, 16), "head": sample_normal(16, 5)}
    weights["direction_axis"] = [0 if returns_last_state else 1]
    return make_model(nodes, {"x": input_shape}, {"y": None}, weights)


def make_noisy_model(op_type="RandomNormalLike", **attributes):
    """Build two MatMuls on [batch, 32, 8], with the output of the random operator added between them."""
    inputs = [] if op_type in ("RandomNormal", "RandomUniform") else ["mean"]
    nodes = [
        make_node("MatMul", ["x", "w"], ["logits"]),
        make_node("Sigmoid", ["logits"], ["mean"]),
        make_node(op_type, inputs, ["noise"], "sampler", **attributes),
        make_node("Add", ["mean", "noise"], ["z"]),
        make_node("MatMul", ["z", "w"], ["y"]),
    ]
    shape = ["batch", 32, 8]
    return make_model(nodes, {"x": shape}, {"y": shape}, {"w": sample_normal(8, 8)}, opset=17)
