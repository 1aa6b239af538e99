"""Exporting a PyTorch module to ONNX, and validating the export against the module."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from orchestrator.errors import ModelError
from orchestrator.graph.files import load_model, save_model
from orchestrator.importing.converters import OPSET
from orchestrator.runners.onnxruntime import OnnxRuntimeRunner
from orchestrator.tensors import TensorDict

_RELATIVE_TOLERANCE = 1e-2  # of an output's norm; rounding errors are far smaller, a wrong trace far larger

ForwardFunction = Callable[..., tuple[torch.Tensor, ...]]


class ExampleInputs(NamedTuple):
    """Two sets of inputs. The axes on which their shapes differ become dynamic."""

    tracing: TensorDict
    validation: TensorDict


class _ExportWrapper(torch.nn.Module):
    """Takes positional tensors and returns a tuple, as torch.onnx.export requires."""

    def __init__(self, module: torch.nn.Module, forward: ForwardFunction) -> None:
        super().__init__()
        self.model, self._forward = module, forward  # "model" is the prefix of the exported tensor names

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self._forward(*tensors)


def export_module(
    module: torch.nn.Module,
    forward: ForwardFunction,
    examples: ExampleInputs,
    output_names: list[str],
    output_path: Path,
    temp_directory: Path,
) -> None:
    """Trace `forward`, which calls `module`, into `output_path`. Raise ModelError if validation fails."""
    dynamic_axes = {
        name: {
            axis: "sequence" if axis else "batch"
            for axis, size in enumerate(values.shape)
            if size != examples.validation[name].shape[axis]
        }
        for name, values in examples.tracing.items()
    }
    wrapper, traced_path = _ExportWrapper(module, forward).float().eval(), temp_directory / output_path.name
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the validation below covers what the tracer warns about
        expected_outputs = [
            tensor.numpy() for tensor in wrapper(*map(torch.from_numpy, examples.validation.values()))
        ]
        # The dynamo exporter starts at opset 18, which TensorRT 8 cannot parse.
        torch.onnx.export(
            wrapper,
            tuple(map(torch.from_numpy, examples.tracing.values())),
            str(traced_path),
            input_names=list(examples.tracing),
            output_names=output_names,
            dynamic_axes=dynamic_axes | {name: {0: "batch"} for name in output_names},
            opset_version=OPSET,
            dynamo=False,
        )
    model = load_model(traced_path)
    inputs = {value.name: examples.validation[value.name] for value in model.graph.input}
    actual_outputs = OnnxRuntimeRunner(save_model(model, output_path)).run(inputs)
    for name, expected in zip(output_names, expected_outputs, strict=True):
        actual, tolerance = actual_outputs[name], _RELATIVE_TOLERANCE * np.linalg.norm(expected)
        if not (actual.shape == expected.shape and np.linalg.norm(actual - expected) <= tolerance):
            raise ModelError(
                f"the export's '{name}' differs from PyTorch's. Export the model by hand, and give that file."
            )


def generate_image_examples(input_name: str, sample_shape: list[int]) -> ExampleInputs:
    """Return random inputs that differ only in their batch size."""
    generator = np.random.default_rng(0)
    return ExampleInputs(
        tracing={input_name: generator.standard_normal((2, *sample_shape), np.float32)},
        validation={input_name: generator.standard_normal((1, *sample_shape), np.float32)},
    )
