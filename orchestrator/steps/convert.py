"""The convert step: export a model from another framework, or from Hugging Face, to ONNX."""

import os
from pathlib import Path

from orchestrator.errors import ModelError
from orchestrator.importing.converters import (
    ConversionRequest,
    ConversionResult,
    convert_model,
    get_converter_versions,
)
from orchestrator.steps.context import StepContext
from orchestrator.steps.entries import MODEL_FILE
from orchestrator.steps.registry import compute_step_key
from orchestrator.steps.specs import ConvertSpec


def run_convert_step(context: StepContext, spec: ConvertSpec) -> None:
    def compute_entry(directory: Path) -> ConversionResult:
        if (installed := get_converter_versions(spec.source.kind)) != spec.packages:
            raise ModelError(f"the sweep was planned with {spec.packages}, but this machine has {installed}.")
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # TensorFlow would allocate the memory of a GPU in use
        path = context.resolve_path(spec.file) if spec.file else None
        weights_path = context.resolve_path(spec.weights) if spec.weights else None
        return convert_model(
            ConversionRequest(
                spec.source, path, weights_path, spec.options, spec.image_size, directory / MODEL_FILE
            )
        )

    context.run_cached_stage(compute_step_key(spec), compute_entry)
