import numpy as np
import pytest

from orchestrator.backends.shapes import (
    create_optimization_profile,
    generate_random_inputs,
    resolve_batch_size,
)
from orchestrator.config.schema import ShapeRange
from orchestrator.errors import ModelError
from orchestrator.tensors import ModelSignature, TensorSpec


def make_signature(batch_axis="n", width=16):
    fixed_batch_size = batch_axis if isinstance(batch_axis, int) else None
    return ModelSignature([TensorSpec("x", "float32", (batch_axis, width))], [], fixed_batch_size)


def test_batch_size_comes_from_request_then_model_then_profile():
    shape_ranges = {"x": ShapeRange([1, 16], [8, 16], [4, 16])}
    assert resolve_batch_size(make_signature(), None, {}) == 1
    assert resolve_batch_size(make_signature(2), None, {}) == 2
    assert resolve_batch_size(make_signature(), None, shape_ranges) == 4
    assert resolve_batch_size(make_signature(), 8, shape_ranges) == 8


@pytest.mark.parametrize(
    ("batch_axis", "requested_batch_size", "shape_ranges", "message"),
    [
        (2, 4, {}, "Set batch_size=2"),
        ("n", 1, {"y": ShapeRange([1, 16], [4, 16])}, "inputs are"),
        ("n", 1, {"x": ShapeRange([1, 99], [4, 99])}, r"the input is \[n, 16\]"),
    ],
)
def test_resolve_batch_size_raises_when_shapes_conflict_with_model(
    batch_axis, requested_batch_size, shape_ranges, message
):
    with pytest.raises(ModelError, match=message):
        resolve_batch_size(make_signature(batch_axis), requested_batch_size, shape_ranges)


def test_optimization_profile_raises_when_batch_is_outside_shape_range():
    with pytest.raises(ModelError, match="outside"):
        create_optimization_profile({"x": np.zeros((1, 32))}, {"x": ShapeRange([1, 4], [1, 16])})


def test_random_inputs_require_shape_range_for_dynamic_axis():
    signature = make_signature(width="width")
    assert generate_random_inputs(signature, 2, {"x": ShapeRange([1, 4], [8, 12])})["x"].shape == (2, 12)
    with pytest.raises(ModelError, match=r"model\.shapes\.x\.min"):
        generate_random_inputs(signature, 2, {})
