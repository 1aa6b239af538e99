"""The input shapes at which an engine is built and timed."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from orchestrator.config.schema import ShapeRange
from orchestrator.errors import ModelError
from orchestrator.tensors import ModelSignature, TensorDict, format_shape


def resolve_batch_size(
    signature: ModelSignature, requested_batch_size: int | None, shape_ranges: Mapping[str, ShapeRange]
) -> int:
    """Return the requested batch size, else the model's fixed one, else that of `shape_ranges`, else 1."""
    _validate_shape_ranges(signature, shape_ranges)
    fixed_batch_size = signature.fixed_batch
    if fixed_batch_size is not None and requested_batch_size not in (None, fixed_batch_size):
        raise ModelError(
            f"batch_size={requested_batch_size}, but the model was exported for batches of exactly "
            f"{fixed_batch_size}. Set batch_size={fixed_batch_size}, or export it with a dynamic batch axis."
        )
    profile_batch_sizes = ((shape_range.opt or shape_range.min)[0] for shape_range in shape_ranges.values())
    return requested_batch_size or fixed_batch_size or next(profile_batch_sizes, 1)


def _validate_shape_ranges(signature: ModelSignature, shape_ranges: Mapping[str, ShapeRange]) -> None:
    input_names = [spec.name for spec in signature.inputs]
    if unknown_names := [name for name in shape_ranges if name not in input_names]:
        raise ModelError(
            f"model.shapes names '{unknown_names[0]}', but the model's inputs are {input_names}."
        )
    for spec in (spec for spec in signature.inputs if spec.name in shape_ranges):
        for bound in (shape_ranges[spec.name].min, shape_ranges[spec.name].max):
            if len(bound) != len(spec.shape) or any(
                isinstance(expected, int) and expected != actual
                for expected, actual in zip(spec.shape, bound, strict=True)
            ):
                raise ModelError(
                    f"model.shapes.{spec.name} has {bound}, but the input is {format_shape(spec.shape)}."
                )


def create_optimization_profile(
    example_inputs: TensorDict, shape_ranges: Mapping[str, ShapeRange] | None = None
) -> dict[str, ShapeRange]:
    """Return each input's range from `shape_ranges`. A missing range or `opt` is the example's shape."""
    profile = {}
    for name, values in example_inputs.items():
        shape = list(values.shape)
        shape_range = (shape_ranges or {}).get(name, ShapeRange(shape, shape))
        axes = zip(shape_range.min, shape, shape_range.max, strict=False)
        if len(shape_range.min) != len(shape) or any(not low <= size <= high for low, size, high in axes):
            raise ModelError(
                f"a batch has the shape {shape}, outside model.shapes.{name}: "
                f"{shape_range.min} to {shape_range.max}."
            )
        profile[name] = replace(shape_range, opt=shape_range.opt or shape)
    return profile


def generate_random_inputs(
    signature: ModelSignature, batch_size: int, shape_ranges: Mapping[str, ShapeRange]
) -> TensorDict:
    """Return a reproducible random batch, for timing an engine without evaluation data."""
    inputs = {}
    for spec in signature.inputs:
        shape_range = shape_ranges.get(spec.name)
        sample_shape = spec.shape[1:] if shape_range is None else (shape_range.opt or shape_range.max)[1:]
        if any(isinstance(size, str) for size in sample_shape):
            raise ModelError(
                f"input '{spec.name}' has the dynamic shape {format_shape(spec.shape)}, and there is no data "
                f"to infer it from. Set model.eval_data, or model.shapes.{spec.name}.min and .max."
            )
        shape = (batch_size, *map(int, sample_shape))
        inputs[spec.name] = np.random.default_rng(0).random(shape).astype(spec.dtype)
    return inputs
