"""The repair step: transform a float model so that it keeps its accuracy in INT8."""

import logging
from pathlib import Path

import msgspec

from orchestrator.evaluation.evaluator import GroundTruth
from orchestrator.evaluation.reference import ReferenceResult
from orchestrator.graph.files import load_model, save_model
from orchestrator.quantization.histogram import save_histograms
from orchestrator.repair.budget import ErrorBudget
from orchestrator.repair.pipeline import repair_model
from orchestrator.steps.context import StepContext
from orchestrator.steps.data import open_calibration_data, open_source_label_arrays
from orchestrator.steps.entries import HISTOGRAMS_FILE, MODEL_FILE, RANKING_FILE, RepairResult, load_signature
from orchestrator.steps.evaluation import create_evaluation_config
from orchestrator.steps.registry import compute_step_key
from orchestrator.steps.specs import RepairSpec


def run_repair_step(context: StepContext, spec: RepairSpec) -> None:
    logging.basicConfig(format="%(message)s", level=logging.INFO)

    def compute_entry(directory: Path) -> RepairResult:
        signature = load_signature(context, spec.prepared)
        dataset, sample_indices = open_calibration_data(context, spec.samples, signature)
        reference = context.get_entry(spec.reference).decode_value(ReferenceResult)
        config = (
            reference.complete_config(create_evaluation_config(context, spec.evaluation))
            if spec.evaluation
            else None
        )
        has_labels = config is not None and config.metric_factory is not None and config.use_labels
        labels = dataset.index.labels if has_labels else None
        label_arrays = open_source_label_arrays(context, spec.samples.data, dataset) if has_labels else None

        def load_label(sample_index: int) -> GroundTruth:
            return GroundTruth(
                label=labels[sample_index] if labels else None,
                label_array=None if label_arrays is None else label_arrays[sample_index],
            )

        repaired = repair_model(
            load_model(context.get_entry(spec.prepared).directory / MODEL_FILE),
            dataset,
            sample_indices,
            signature,
            reference.semantics.logits_output_index,
            spec.keep_float,
            ErrorBudget.from_reference(reference, len(signature.outputs), spec.max_drop, spec.min_agreement),
            config,
            load_label,
        )
        save_model(repaired.model, directory / MODEL_FILE)
        save_histograms(repaired.histograms, directory / HISTOGRAMS_FILE)
        (directory / RANKING_FILE).write_bytes(msgspec.json.encode(repaired.ranking))
        return RepairResult(repaired.dynamic_ranges, repaired.plan.keep_float, repaired.changes)

    context.run_cached_stage(compute_step_key(spec), compute_entry)
