"""Writing a float model's reference directory, and evaluating other models against it.

Beside the files of `ground_truth`, the directory holds these record files:

    outputs.bin   the float model's prediction for each evaluation sample
    example.bin   the float model's outputs for the first sample only; absent for raw outputs
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace as replace_fields
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from orchestrator.config.schema import PreprocessConfig
from orchestrator.data.loader import BatchLoader
from orchestrator.data.records import RecordFile, write_records
from orchestrator.errors import DataError, ModelError
from orchestrator.evaluation.classification import (
    ClassificationEvaluator,
    OutputSemantics,
    find_class_output_candidates,
    select_class_output,
)
from orchestrator.evaluation.composite import RawOutputEvaluator, ReducedOutputEvaluator
from orchestrator.evaluation.custom import CustomMetricEvaluator
from orchestrator.evaluation.evaluator import (
    EvaluationResult,
    Evaluator,
    GroundTruth,
    Prediction,
    run_evaluation,
)
from orchestrator.evaluation.factory import EvaluationConfig, create_task_evaluator
from orchestrator.evaluation.ground_truth import (
    EvaluationSet,
    find_targets,
    has_targets,
    open_ground_truths,
    write_ground_truths,
    write_targets,
)
from orchestrator.evaluation.outputs import (
    DEFAULT_MIN_SQNR_DB,
    SPLIT_SAMPLE_COUNT,
    OutputEvaluator,
    find_output_splits,
)
from orchestrator.evaluation.regression import RegressionEvaluator
from orchestrator.runners.protocol import ModelRunner
from orchestrator.tensors import Array, ModelSignature, TensorDict

# Of how outputs are scored. Store format 1 has revision 1, which is still right for a plain classifier.
EVALUATION_REVISION = 2

_PREDICTIONS_FILE = "outputs.bin"
_EXAMPLE_FILE = "example.bin"


class ReferenceResult(msgspec.Struct, frozen=True):
    """What `evaluate_model` needs in addition to the reference directory. Stored in reference entries.

    Attributes:
        metrics: The float model's. Empty for classification and plain outputs.
        class_names: The tags or the vocabulary, for the tasks that decode them.
        has_padding: Whether any output of any sample has values at padding.
        has_image_targets: Whether the label arrays are encoded images.
        custom_values: The float model's result of `CustomMetricEvaluator.compute_values`.
    """

    semantics: OutputSemantics = msgspec.field(name="task")
    notes: list[str]
    metrics: dict[str, float] = {}
    annotation_counts: dict[str, int] = {}
    class_names: list[str] | None = None
    min_sqnr_db: float = DEFAULT_MIN_SQNR_DB
    has_padding: bool = False
    has_image_targets: bool = False
    custom_values: list[float | None] = []
    revision: int = 1

    def complete_config(self, config: EvaluationConfig) -> EvaluationConfig:
        """Return `config` with the settings that only the reference step's spec holds."""
        return replace_fields(config, class_names=self.class_names, min_sqnr_db=self.min_sqnr_db)


def is_reference_outdated(directory: Path, reference: ReferenceResult) -> bool:
    """Return whether the runs that were scored against a stored reference would now get other metrics."""
    if reference.revision == EVALUATION_REVISION:
        return False
    return (
        reference.semantics.class_output_index is None
        or len(RecordFile(directory / _PREDICTIONS_FILE)[0]) > 1
    )


def write_reference(
    directory: Path,
    config: EvaluationConfig,
    evaluation_set: EvaluationSet,
    signature: ModelSignature,
    create_runner: Callable[[], ModelRunner],
    *,
    annotations: Path | None = None,
    report_progress: Callable[[str], None] = lambda _: None,
) -> ReferenceResult:
    """Run the float model on `evaluation_set`, check its results, and write the reference to `directory`.

    Args:
        create_runner: loads the float model. It is called after the annotations are read, so that errors
            in them are reported without that delay.
        annotations: the path of model.annotations.
    """
    annotation_counts = write_ground_truths(directory, config, evaluation_set, annotations)
    targets = find_targets(config, evaluation_set, annotations)
    outputs = _run_model(
        create_runner(), signature.fixed_batch or 1, evaluation_set, signature, report_progress
    )
    example_outputs = next(outputs)
    selected_outputs = config.select_outputs(example_outputs)  # validated before the other samples run
    if targets is not None:
        write_targets(directory, config, targets, selected_outputs)
    load_ground_truth, masker = (
        open_ground_truths(directory, config, evaluation_set),
        config.create_masker(signature),
    )
    padded_samples = []

    def check_outputs() -> Iterator[TensorDict]:
        for sample_index, sample_outputs in enumerate(chain([example_outputs], outputs)):
            masked = masker.mask_tensors(sample_outputs, load_ground_truth(sample_index))
            if any(values.dtype.kind == "f" and np.isnan(values).any() for values in masked.values()):
                raise ModelError(f"the float model itself gives NaN for evaluation sample {sample_index}.")
            if any(masked[name] is not values for name, values in sample_outputs.items()):
                padded_samples.append(sample_index)
            yield sample_outputs

    reference = ReferenceResult(
        OutputSemantics(),
        [],
        annotation_counts=annotation_counts,
        class_names=config.class_names if config.task in ("token_classification", "ctc") else None,
        min_sqnr_db=config.min_sqnr_db,
        has_image_targets=targets is not None and targets.are_images,
        revision=EVALUATION_REVISION,
    )
    if config.uses_raw_outputs:
        semantics, notes = _write_raw_outputs(
            directory, config, evaluation_set, signature, example_outputs, check_outputs()
        )
        reference = replace(reference, semantics=semantics, notes=notes)
    else:
        write_records(directory / _EXAMPLE_FILE, [list(example_outputs.values())])
    evaluator = _create_evaluator(directory, config, evaluation_set, signature, reference)
    if not config.uses_raw_outputs:
        write_records(
            directory / _PREDICTIONS_FILE, _predict_samples(evaluator, check_outputs(), load_ground_truth)
        )
    reference = replace(reference, has_padding=bool(padded_samples))
    scorer = evaluator.scorer if isinstance(evaluator, RawOutputEvaluator) else evaluator
    if scorer is None:
        return reference
    metrics = run_evaluation(evaluator, _pair_with_reference(None, directory), load_ground_truth).metrics
    evaluator.check_float_metrics(metrics)
    if isinstance(scorer, CustomMetricEvaluator):
        reference = replace(reference, custom_values=scorer.compute_values())
    return replace(reference, metrics=metrics, notes=reference.notes + evaluator.list_notes())


def evaluate_model(
    runner: ModelRunner | None,
    batch_size: int,
    config: EvaluationConfig,
    evaluation_set: EvaluationSet,
    signature: ModelSignature,
    reference_directory: Path,
    reference: ReferenceResult,
    report_progress: Callable[[str], None] = lambda _: None,
) -> EvaluationResult:
    """Run `runner` on `evaluation_set` in batches of `batch_size`, and compare it with the reference.

    If `runner` is None, evaluate the float model itself from its stored predictions.
    """
    evaluator = _create_evaluator(reference_directory, config, evaluation_set, signature, reference)
    load_ground_truth = open_ground_truths(reference_directory, config, evaluation_set)
    predictions = None
    if runner is not None:
        outputs = _run_model(runner, batch_size, evaluation_set, signature, report_progress)
        predictions = _predict_samples(evaluator, outputs, load_ground_truth)
    return run_evaluation(
        evaluator, _pair_with_reference(predictions, reference_directory), load_ground_truth
    )


def _create_evaluator(
    directory: Path,
    config: EvaluationConfig,
    evaluation_set: EvaluationSet,
    signature: ModelSignature,
    reference: ReferenceResult,
) -> Evaluator:
    """Return a new evaluator for the predictions in `directory`."""
    config, semantics = reference.complete_config(config), reference.semantics
    output_names, masker = [spec.name for spec in signature.outputs], config.create_masker(signature)
    selected_names = list(config.outputs or output_names)
    if not config.uses_raw_outputs:
        example_outputs = dict(zip(output_names, RecordFile(directory / _EXAMPLE_FILE)[0], strict=True))
        task_evaluator = create_task_evaluator(config, signature, config.select_outputs(example_outputs))
        return ReducedOutputEvaluator(task_evaluator, selected_names, len(output_names), masker)

    scorer: Evaluator | None = None
    if config.metric_factory is not None:
        scorer = CustomMetricEvaluator(config.metric_factory, selected_names, reference.custom_values)
    elif has_targets(directory):
        preprocess = evaluation_set.dataset.preprocess or PreprocessConfig(divisor=255.0)
        image_preprocess = preprocess if reference.has_image_targets else None
        scorer = RegressionEvaluator(config.regression, selected_names, masker, image_preprocess)
    output_evaluator: Evaluator
    if semantics.class_output_index is None:
        name = "unpadded_agreement" if reference.has_padding else "agreement"
        output_evaluator = OutputEvaluator(semantics.splits, config.min_sqnr_db, name)
    else:
        output_evaluator = ClassificationEvaluator(semantics, config.min_sqnr_db)
    return RawOutputEvaluator(output_evaluator, output_names, masker, scorer)


def _write_raw_outputs(
    directory: Path,
    config: EvaluationConfig,
    evaluation_set: EvaluationSet,
    signature: ModelSignature,
    example_outputs: TensorDict,
    outputs: Iterable[TensorDict],
) -> tuple[OutputSemantics, list[str]]:
    """Store all `outputs`, and infer from them which one holds class scores and which are split."""
    task, has_metric = (
        "outputs" if config.task == "regression" else config.task,
        config.metric_factory is not None,
    )
    uses_labels = config.use_labels and task != "outputs"
    if uses_labels and evaluation_set.label_error and not has_metric:
        raise DataError(f"{evaluation_set.label_error} Set model.labels=false to evaluate without labels.")
    labels, output_names = evaluation_set.labels if uses_labels else None, list(example_outputs)

    def find_candidates(class_labels: list[str] | None) -> list[OutputSemantics]:
        return find_class_output_candidates(
            example_outputs, config.outputs, task, class_labels, config.class_names
        )

    def select_candidate(class_labels: list[str] | None) -> tuple[OutputSemantics, list[str]]:
        input_amax = max(float(np.abs(values).max()) for values in evaluation_set.dataset[0].values())
        return select_class_output(
            find_candidates(class_labels), records, output_names, task=task, input_amax=input_amax
        )

    find_candidates(None if has_metric else labels)  # reports invalid labels before the other samples run
    write_records(
        directory / _PREDICTIONS_FILE, (list(sample_outputs.values()) for sample_outputs in outputs)
    )
    records = RecordFile(directory / _PREDICTIONS_FILE)
    try:
        semantics, notes = select_candidate(labels)
    except DataError:
        if not has_metric:
            raise
        semantics, notes = select_candidate(None)  # the labels are for the metric, and are not classes
    if has_metric:
        semantics = replace(semantics, labels=None)
    elif labels and semantics.labels is None:
        notes.append("The labels are not used, since no output holds class scores for them.")
    load_ground_truth, masker = (
        open_ground_truths(directory, config, evaluation_set),
        config.create_masker(signature),
    )
    first_samples = [
        list(
            masker.mask_tensors(
                dict(zip(output_names, records[i], strict=True)), load_ground_truth(i)
            ).values()
        )
        for i in range(len(records))[:SPLIT_SAMPLE_COUNT]
    ]
    splits = find_output_splits(first_samples, semantics.class_output_index)
    notes += [
        f"'{output_names[split.output]}' is compared in two parts, since its values change in magnitude at "
        f"index {split.position} of axis {split.axis}."
        for split in splits
    ]
    return replace(semantics, splits=splits), notes


def _run_model(
    runner: ModelRunner,
    batch_size: int,
    evaluation_set: EvaluationSet,
    signature: ModelSignature,
    report_progress: Callable[[str], None],
) -> Iterator[TensorDict]:
    """Yield each sample's outputs, with the keys in the order of `signature`."""

    def run_batch(inputs: TensorDict) -> TensorDict:
        outputs = runner.run(inputs)
        return {spec.name: outputs[spec.name] for spec in signature.outputs}

    dataset = evaluation_set.dataset
    loader = BatchLoader(dataset, range(len(dataset)), batch_size)
    for sample_number, sample_outputs in enumerate(loader.run_by_sample(run_batch, strict=True), 1):
        report_progress(f"sample {sample_number} of {len(dataset)}")
        yield sample_outputs


def _predict_samples(
    evaluator: Evaluator, outputs: Iterable[TensorDict], load_ground_truth: Callable[[int], GroundTruth]
) -> Iterator[list[Array]]:
    for sample_index, sample_outputs in enumerate(outputs):
        yield evaluator.predict(sample_outputs, load_ground_truth(sample_index))


def _pair_with_reference(
    predictions: Iterable[Prediction] | None, directory: Path
) -> Iterator[tuple[Prediction, Prediction]]:
    """Yield (prediction, stored float prediction) for each sample. None stands for the stored ones."""
    records = RecordFile(directory / _PREDICTIONS_FILE)
    references = (records[sample_index] for sample_index in range(len(records)))
    if predictions is None:
        return ((reference, reference) for reference in references)
    return zip(predictions, references, strict=True)
