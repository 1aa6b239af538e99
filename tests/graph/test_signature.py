import numpy as np
import pytest
from onnx.helper import make_node

from orchestrator.graph.graph import copy_model
from orchestrator.graph.signature import read_signature
from orchestrator.quantization.prepare import prepare_model
from tests.graph.cases import sample_normal
from tests.models import make_classifier, make_model
from tests.quantization.helpers import run_model


def make_rank_3_model(input_shape, unsqueeze_axis, channel_count):
    nodes = [make_node("Unsqueeze", ["x", "axis"], ["batch"]), make_node("Conv", ["batch", "w"], ["y"])]
    weights = {"axis": [unsqueeze_axis], "w": sample_normal(0, 1, (2, channel_count, 1, 1))}
    return make_model(nodes, {"x": input_shape}, {"y": ["n", 2, "h", "w"]}, weights)


def test_signature_has_fixed_batch_when_reshape_hard_codes_it():
    nodes = [make_node("Reshape", ["x", "shape"], ["flat"]), make_node("MatMul", ["flat", "w"], ["y"])]
    model = make_model(nodes, {"x": ["n", 2, 3]}, {"y": ["n", 5]}, {"shape": [4, -1], "w": np.ones((6, 5))})
    assert read_signature(prepare_model(model)).fixed_batch == 4
    assert read_signature(prepare_model(make_classifier())).fixed_batch is None
    assert read_signature(prepare_model(make_classifier(batch=2))).fixed_batch == 2


def test_batch_axis_is_added_when_input_is_one_image():
    model, image = make_rank_3_model([3, "h", "w"], 0, 3), sample_normal(0, 1, (3, 4, 5)).astype(np.float32)
    prepared = prepare_model(copy_model(model))
    signature = read_signature(prepared)
    assert (signature.inputs[0].shape, signature.fixed_batch) == ((1, 3, "h", "w"), 1)
    np.testing.assert_array_equal(run_model(prepared, {"x": image[None]}), run_model(model, {"x": image}))


@pytest.mark.parametrize(
    ("shape", "axis", "channel_count"),
    [([3, 8, 8], 1, 1), (["n", 3, "points"], 3, 3), (["n", "c", "points"], 3, 3)],
    ids=["three grayscale images", "point clouds", "dynamic point clouds"],
)
def test_batch_axis_is_not_added_when_rank_3_input_is_a_batch(shape, axis, channel_count):
    prepared = prepare_model(make_rank_3_model(shape, axis, channel_count))
    assert read_signature(prepared).inputs[0].shape == tuple(shape)
