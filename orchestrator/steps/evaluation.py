"""Converting specs and store entries to the arguments of the evaluation package."""

from functools import partial

from msgspec import UNSET

from orchestrator.config.schema import RegressionConfig
from orchestrator.data.dataset import DecodedDataset
from orchestrator.evaluation.factory import EvaluationConfig
from orchestrator.evaluation.ground_truth import EvaluationSet
from orchestrator.steps.context import StepContext
from orchestrator.steps.data import load_plugin, open_label_arrays
from orchestrator.steps.entries import SAMPLES_FILE, LoadResult
from orchestrator.steps.specs import EvaluationSpec
from orchestrator.storage.store import StoreKey
from orchestrator.tensors import ModelSignature


def open_evaluation_set(
    context: StepContext, load_key: StoreKey, signature: ModelSignature
) -> tuple[EvaluationSet, LoadResult]:
    """Return the samples that the load step stored under `load_key`, and that step's value."""
    entry = context.get_entry(load_key)
    result = entry.decode_value(LoadResult)
    dataset = DecodedDataset(entry.directory / SAMPLES_FILE, signature.inputs, result.preprocess)
    label_arrays = open_label_arrays(entry)
    return EvaluationSet(dataset, result.image_names, result.labels, result.label_error, label_arrays), result


def create_evaluation_config(context: StepContext, spec: EvaluationSpec) -> EvaluationConfig:
    return EvaluationConfig(
        spec.task,
        spec.outputs,
        spec.use_labels,
        spec.detection,
        spec.ignore_index,
        decoder=load_plugin(context, spec.decoder, _partial_=True) if spec.decoder else None,
        metric_factory=partial(load_plugin, context, spec.metric) if spec.metric else None,
        class_names=spec.tags or None,
        blank_index=None if spec.blank_index is UNSET else spec.blank_index,
        regression=spec.regression or RegressionConfig(),
    )
