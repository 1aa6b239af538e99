from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import orchestrator
from orchestrator.graph.plain import is_plain_network
from tests.graph.sequence_models import make_lstm, make_noisy_model
from tests.models import make_classifier, make_model


def test_residual_classifiers_are_plain():
    assert is_plain_network(make_classifier())
    assert is_plain_network(onnx.load(Path(orchestrator.__file__).with_name("demo") / "digits.onnx"))


def test_recurrent_and_random_models_are_not_plain():
    assert not is_plain_network(make_lstm(["batch", 4, 8], batch_first=True))
    assert not is_plain_network(make_noisy_model())


@pytest.mark.parametrize(
    "node",
    [
        make_node("Softmax", ["x"], ["y"], axis=0),
        make_node("Concat", ["x", "x"], ["y"], axis=-2),
        make_node("Flatten", ["x"], ["y"], axis=0),
        make_node("Gemm", ["x", "matrix"], ["y"], transA=1),
        make_node("MatMul", ["matrix", "x"], ["y"]),
        make_node("Add", ["x", "cube"], ["y"]),
        make_node("Add", ["x", "image"], ["y"]),
        make_node("Conv", ["image", "image"], ["y"]),
        make_node("Relu", ["x"], ["y"], domain="custom"),
    ],
    ids=lambda node: node.op_type,
)
def test_node_that_may_mix_or_move_the_batch_is_not_plain(node):
    weights = {"matrix": np.ones((4, 4)), "cube": np.ones((4, 4, 4))}
    assert not is_plain_network(make_model([node], {"x": [4, 4], "image": [4, 4, 4]}, {"y": None}, weights))
