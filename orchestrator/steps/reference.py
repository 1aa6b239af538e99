"""The reference step: the float model's outputs on the evaluation samples, to compare engines with."""

from dataclasses import replace
from pathlib import Path

from msgspec import UNSET

from orchestrator.data.labels import read_class_names
from orchestrator.data.loader import BatchLoader
from orchestrator.evaluation.ctc import read_vocabulary
from orchestrator.evaluation.factory import EvaluationConfig
from orchestrator.evaluation.heads import check_export_metadata
from orchestrator.evaluation.reference import ReferenceResult, write_reference
from orchestrator.graph.files import load_model
from orchestrator.runners.onnxruntime import create_float_runner
from orchestrator.runners.protocol import ModelRunner
from orchestrator.steps.context import StepContext
from orchestrator.steps.entries import MODEL_FILE, load_signature
from orchestrator.steps.evaluation import create_evaluation_config, open_evaluation_set
from orchestrator.steps.registry import compute_step_key
from orchestrator.steps.specs import ReferenceSpec


def run_reference_step(context: StepContext, spec: ReferenceSpec) -> None:
    def compute_entry(directory: Path) -> ReferenceResult:
        signature = load_signature(context, spec.model.prepared)
        evaluation_set, _ = open_evaluation_set(context, spec.samples, signature)

        config = _create_config(context, spec)

        def create_runner() -> ModelRunner:
            model = load_model(context.get_entry(spec.model.prepared).directory / MODEL_FILE)
            if config.detection and not config.decoder:
                check_export_metadata(
                    {item.key: item.value for item in model.metadata_props}, config.detection
                )
            if spec.model.backend_config is None:
                return create_float_runner(model)
            example_inputs = BatchLoader(
                evaluation_set.dataset, [0], signature.fixed_batch or 1
            ).load_example()
            backend = context.open_backend(spec.model.backend_config, spec.model.plugins)
            return backend.create_float_runner(model, (), example_inputs)

        annotations = spec.evaluation.annotations if spec.evaluation else None
        return write_reference(
            directory,
            config,
            evaluation_set,
            signature,
            create_runner,
            annotations=context.resolve_path(annotations) if annotations else None,
            report_progress=context.report_progress,
        )

    context.run_cached_stage(compute_step_key(spec), compute_entry)


def _create_config(context: StepContext, spec: ReferenceSpec) -> EvaluationConfig:
    config = EvaluationConfig(spec.task, spec.outputs, spec.use_labels)
    if spec.evaluation is not None:
        config = create_evaluation_config(context, spec.evaluation)
    if spec.classes is not None and config.class_names is None:
        read_names = read_vocabulary if config.task == "ctc" else read_class_names
        config = replace(config, class_names=read_names(context.resolve_path(spec.classes)))
    return config if spec.min_sqnr_db is UNSET else replace(config, min_sqnr_db=spec.min_sqnr_db)
