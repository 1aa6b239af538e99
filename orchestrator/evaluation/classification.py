"""Top-k accuracy, and the selection of the output that holds the class scores."""

from collections.abc import Sequence

import msgspec
import numpy as np
from msgspec.structs import replace

from orchestrator.data.labels import resolve_class_indices
from orchestrator.data.records import RecordFile
from orchestrator.errors import DataError, ModelError
from orchestrator.evaluation.evaluator import (
    DATA_ERROR_NOTE,
    EvaluationResult,
    Evaluator,
    GroundTruth,
    Prediction,
    compute_percent,
    summarize_sample_agreement,
)
from orchestrator.evaluation.intervals import compute_paired_interval
from orchestrator.evaluation.outputs import DEFAULT_MIN_SQNR_DB, OutputEvaluator, OutputSplit
from orchestrator.tensors import Array, TensorDict

NO_CLASS = -1

_TOP_K = 5
_MIN_SAMPLES_FOR_CHANCE_CHECK = 8  # a correct model can miss all of fewer samples
_MAX_NORMALIZED_INPUT = 50  # no normalized image comes near this magnitude
_CONSTANT_ARGMAX_FRACTION = 0.9  # an argmax that is the same for this many samples carries no information


class OutputSemantics(msgspec.Struct, frozen=True):
    """How to interpret a model's outputs. Stored in reference entries, under the serialized names."""

    class_output_index: int | None = msgspec.field(default=None, name="class_output")  # None: no classifier
    labels: list[int] | None = None  # the true class index of each evaluation sample
    threshold: float | None = None  # of a binary classifier whose output is a single value
    splits: list[OutputSplit] = msgspec.field(default_factory=list, name="seams")

    @property
    def logits_output_index(self) -> int | None:
        """The index of the output that has one score for each class, if there is one."""
        return self.class_output_index if self.threshold is None else None

    def extract_scores(self, outputs: Sequence[Array]) -> Array:
        """Return one score for each class from one sample's `outputs`."""
        assert self.class_output_index is not None
        scores = outputs[self.class_output_index].ravel()
        return scores if self.threshold is None else np.array([self.threshold, scores[0]])


class ClassificationEvaluator(Evaluator):
    """A sample agrees if its top class is the float model's. Other outputs are compared by SQNR."""

    def __init__(self, semantics: OutputSemantics, min_sqnr_db: float = DEFAULT_MIN_SQNR_DB) -> None:
        self._semantics = semantics
        self._output_evaluator = OutputEvaluator(semantics.splits, min_sqnr_db)
        self._top_classes: list[list[Array]] = []  # by sample: the evaluated model's, the float model's

    def predict(self, outputs: TensorDict, ground_truth: GroundTruth) -> list[Array]:
        return self._output_evaluator.predict(outputs, ground_truth)

    def update(self, prediction: Prediction, reference: Prediction, ground_truth: GroundTruth) -> None:
        self._output_evaluator.update(prediction, reference, ground_truth)
        self._top_classes.append(
            [find_top_classes(self._semantics.extract_scores(outputs)) for outputs in (prediction, reference)]
        )

    def compute_metrics(self) -> EvaluationResult:
        semantics, output_evaluator = self._semantics, self._output_evaluator
        metrics = output_evaluator.compute_sqnr_metrics()
        if other_indices := [
            i for i in output_evaluator.float_part_indices if i != semantics.class_output_index
        ]:
            others_agree = output_evaluator.compute_agreement_matrix()[:, other_indices].all(axis=1)
            metrics |= summarize_sample_agreement(others_agree, "other_outputs_agreement")

        top_classes, float_top_classes = np.array(self._top_classes).transpose(1, 0, 2)
        is_correct = top_classes[:, 0] == float_top_classes[:, 0]  # without labels, the float class is true
        metrics |= summarize_sample_agreement(is_correct)
        if semantics.labels is not None:
            labels = np.array(semantics.labels)[:, None]
            matches, float_matches = top_classes == labels, float_top_classes == labels
            for suffix, model_matches in (("", matches), ("_float", float_matches)):
                metrics[f"top1{suffix}"] = compute_percent(model_matches[:, 0])
                metrics[f"top5{suffix}"] = compute_percent(model_matches.any(axis=1))
            is_correct, is_float_correct = matches[:, 0], float_matches[:, 0]
            metrics["drop"] = 100 * int(is_float_correct.sum() - is_correct.sum()) / len(is_correct)
            metrics["drop_low"], metrics["drop_high"] = compute_paired_interval(is_float_correct, is_correct)
        return EvaluationResult(metrics, {"hits": is_correct, "classes": top_classes[:, 0]})


def is_score_vector(output: Array) -> bool:
    """Return whether one sample's `output` is a float vector, ignoring axes of length 1."""
    return output.dtype.kind == "f" and output.size > 0 and output.size in (1, *output.shape)


def find_top_classes(scores: Array) -> Array:
    """Return the top 5 classes in descending order of score, or NO_CLASS for all if a score is NaN."""
    top_classes = np.argsort(-scores.ravel(), kind="stable")[:_TOP_K]
    return np.full_like(top_classes, NO_CLASS) if np.isnan(scores).any() else top_classes


def is_near_chance(accuracy: float, class_count: int) -> bool:
    """Return whether `accuracy` (0 to 1) is less than a tenth of the way from random guessing to 1."""
    return accuracy < 1 / class_count + 0.1 * (1 - 1 / class_count)


def find_class_output_candidates(
    example_outputs: TensorDict,
    selected_names: Sequence[str],
    task: str,
    labels: list[str] | None,
    class_names: list[str] | None,
) -> list[OutputSemantics]:
    """Return the semantics for each output that could hold class scores, judging by one sample.

    `selected_names` (model.outputs) restricts the candidates unless it is empty. `task` is model.task.
    """
    # Without labels, only a model's single output is assumed to be class scores: a detector's scores are not.
    if task == "outputs" or (
        task == "auto" and not labels and not selected_names and len(example_outputs) > 1
    ):
        return []
    is_binary = len(set(labels)) <= 2 if labels else task == "classification"
    candidates, label_errors = [], []
    for output_index, (name, values) in enumerate(example_outputs.items()):
        is_selected = not selected_names or name in selected_names
        if is_selected and is_score_vector(values) and (values.size > 1 or is_binary):
            try:
                indices = resolve_class_indices(labels, max(2, values.size), class_names) if labels else None
                candidates.append(OutputSemantics(output_index, indices))
            except DataError as error:
                label_errors.append(error)
    if label_errors and not candidates:
        raise label_errors[0]
    if task == "classification" and not candidates:
        raise ModelError("model.task=classification, but no output is a vector of class scores.")
    return candidates


def select_class_output(
    candidates: Sequence[OutputSemantics],
    float_outputs: RecordFile,
    output_names: Sequence[str],
    *,
    task: str,
    input_amax: float,
) -> tuple[OutputSemantics, list[str]]:
    """Return the candidate with the highest accuracy on `float_outputs`, and notes for the user.

    Raises DataError if that accuracy is near chance. `input_amax` helps to name the cause.
    """
    if not candidates:
        return OutputSemantics(), []
    semantics, predicted_classes = max(
        (_predict_classes(candidate, float_outputs) for candidate in candidates),
        key=lambda pair: np.mean(pair[1] == pair[0].labels),
    )
    assert semantics.class_output_index is not None
    name = output_names[semantics.class_output_index]
    if semantics.labels is not None:
        class_count = len(semantics.extract_scores(float_outputs[0]))
        _check_above_chance(semantics.labels, predicted_classes, class_count, input_amax)
    elif task == "auto":
        if np.bincount(predicted_classes).max() >= _CONSTANT_ARGMAX_FRACTION * len(predicted_classes):
            return OutputSemantics(), [
                f"'{name}' is compared by value, since its argmax is the same for nearly all samples. "
                "For class scores, set model.task=classification."
            ]
        return semantics, [f"'{name}' is interpreted as class scores. If it is not, set model.task=outputs."]
    note = f"Of several outputs, '{name}' is interpreted as the class scores. model.outputs selects another."
    return semantics, [note] if len(candidates) > 1 else []


def _predict_classes(semantics: OutputSemantics, float_outputs: RecordFile) -> tuple[OutputSemantics, Array]:
    """Return `semantics` with the threshold of a single-value output set, and each sample's top class."""
    output_index, sample_indices = semantics.class_output_index, range(len(float_outputs))
    assert output_index is not None
    if float_outputs[0][output_index].size == 1:
        is_probability = all(0 <= float_outputs[i][output_index].item() <= 1 for i in sample_indices)
        semantics = replace(semantics, threshold=0.5 if is_probability else 0.0)
    classes = [find_top_classes(semantics.extract_scores(float_outputs[i]))[0] for i in sample_indices]
    return semantics, np.array(classes)


def _check_above_chance(
    labels: list[int], predicted_classes: Array, class_count: int, input_amax: float
) -> None:
    """Raise DataError if the float model fails on this data, which then cannot measure quantization error."""
    accuracies = {
        offset: float(np.mean(np.add(labels, offset) == predicted_classes)) for offset in (0, 1, -1)
    }
    if len(labels) < _MIN_SAMPLES_FOR_CHANCE_CHECK or not is_near_chance(accuracies[0], class_count):
        return
    offset = max((1, -1), key=accuracies.__getitem__)
    majority_accuracy = np.bincount(labels).max() / len(labels)  # of a constant prediction
    if accuracies[offset] > majority_accuracy and not is_near_chance(accuracies[offset], class_count):
        cause = f"The labels seem off by one: adding {offset} to each gives {accuracies[offset]:.1%}."
    elif input_amax > _MAX_NORMALIZED_INPUT:
        cause = f"Inputs reach {input_amax:.0f}: it may expect 0 to 1 (for images, preprocess.divisor=255)."
    else:
        cause = "Check the preprocessing and the order of the classes, or set model.labels=false."
    raise DataError(
        f"the float model is correct on only {accuracies[0]:.1%} of the evaluation samples, near chance for "
        f"{class_count} classes. {DATA_ERROR_NOTE} {cause}"
    )
