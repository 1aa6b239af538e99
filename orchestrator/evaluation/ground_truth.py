"""Storing each sample's ground truth in a reference directory, so that trials parse no annotations.

truths.bin    the resize transform, the boxes or mask, and the token mask
targets.bin   the label array; absent if the task uses none
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path

import numpy as np

from orchestrator.data.annotations import count_annotations, read_boxes, read_masks
from orchestrator.data.dataset import Dataset
from orchestrator.data.images import ResizeTransform
from orchestrator.data.label_arrays import LabelArrays, read_target_directory, resolve_token_labels
from orchestrator.data.records import RecordFile, write_records
from orchestrator.errors import DataError
from orchestrator.evaluation.evaluator import GroundTruth
from orchestrator.evaluation.factory import EvaluationConfig
from orchestrator.evaluation.padding import read_padding
from orchestrator.evaluation.tokens import find_token_output
from orchestrator.tensors import Array, TensorDict

_GROUND_TRUTHS_FILE = "truths.bin"
_TARGETS_FILE = "targets.bin"
_ABSENT = np.zeros(0)  # encodes None in a record
_MAX_CLASS_COUNT = 1 << 16  # assumed for a model that outputs classes instead of scores


@dataclass(frozen=True)
class EvaluationSet:
    """The evaluation samples. `names`, `labels` and `label_arrays` have one item for each."""

    dataset: Dataset
    names: list[str] | None = None  # of image files
    labels: list[str] | None = None
    label_error: str | None = None  # why the source's labels are not class labels
    label_arrays: LabelArrays | None = None

    def get_image_names(self) -> list[str]:
        if self.names is None:
            raise DataError("model.annotations needs images, but the evaluation samples are not images.")
        return self.names


def write_ground_truths(
    directory: Path, config: EvaluationConfig, evaluation_set: EvaluationSet, annotations_path: Path | None
) -> dict[str, int]:
    """Write each sample's padding, and its boxes or mask. Return their `count_annotations`, if any."""
    dataset = evaluation_set.dataset
    paddings = [read_padding(dataset, sample_index) for sample_index in range(len(dataset))]
    annotations: Iterable[Array] = repeat(_ABSENT, len(dataset))
    if config.task == "regression":  # its annotations are targets
        annotations_path = None
    if annotations_path is not None:
        names = evaluation_set.get_image_names()
        if config.detection is not None:
            annotations = read_boxes(annotations_path, names, config.detection, config.class_names)
        else:
            transforms = [padding.transform for padding in paddings if padding.transform]
            annotations = read_masks(annotations_path, names, transforms)
    write_records(
        directory / _GROUND_TRUTHS_FILE,
        (
            [
                padding.transform.to_array() if padding.transform else _ABSENT,
                annotation,
                _ABSENT if padding.token_mask is None else padding.token_mask,
            ]
            for padding, annotation in zip(paddings, annotations, strict=True)
        ),
    )
    if annotations_path is None:
        return {}
    records = RecordFile(directory / _GROUND_TRUTHS_FILE)
    stored_annotations = (records[sample_index][1] for sample_index in range(len(records)))
    return count_annotations(stored_annotations, are_boxes=config.detection is not None)


def find_targets(
    config: EvaluationConfig, evaluation_set: EvaluationSet, annotations_path: Path | None
) -> LabelArrays | None:
    """Return the label arrays that the task is scored on. Raises DataError if it cannot use the labels."""
    takes_text = config.task == "ctc" or config.metric_factory is not None
    if not config.use_labels or not (takes_text or config.task in ("regression", "token_classification")):
        return None
    if config.task == "regression" and annotations_path is not None:
        return read_target_directory(annotations_path, evaluation_set.get_image_names())
    if evaluation_set.label_arrays is not None:
        return evaluation_set.label_arrays
    if evaluation_set.label_error:
        raise DataError(f"{evaluation_set.label_error} Set model.labels=false to evaluate without labels.")
    if evaluation_set.labels and not takes_text:
        expected = "numbers, arrays or images" if config.task == "regression" else "one tag for each token"
        raise DataError(
            f"model.task={config.task}: expected {expected} as labels, got {evaluation_set.labels[0]!r}. "
            "Set model.labels=false to evaluate without labels."
        )
    return None


def write_targets(
    directory: Path, config: EvaluationConfig, targets: LabelArrays, example_outputs: TensorDict
) -> None:
    """Write `targets`, with tags resolved to the classes of the model that gave `example_outputs`."""
    arrays: Iterable[Array] = (targets[sample_index] for sample_index in range(len(targets)))
    if config.task == "token_classification":
        class_count = find_token_output(example_outputs)[1] or len(config.class_names or ())
        arrays = resolve_token_labels(targets, class_count or _MAX_CLASS_COUNT, config.class_names)
    write_records(directory / _TARGETS_FILE, ([array] for array in arrays))


def has_targets(directory: Path) -> bool:
    return (directory / _TARGETS_FILE).exists()


def open_ground_truths(
    directory: Path, config: EvaluationConfig, evaluation_set: EvaluationSet
) -> Callable[[int], GroundTruth]:
    """Return a function that loads a sample's ground truth from `directory`."""
    if not (directory / _GROUND_TRUTHS_FILE).exists():  # a classifier's reference in store format 1
        return lambda _: GroundTruth()
    records = RecordFile(directory / _GROUND_TRUTHS_FILE)
    targets = RecordFile(directory / _TARGETS_FILE) if has_targets(directory) else None
    names, labels = evaluation_set.names, evaluation_set.labels if config.use_labels else None

    def load_ground_truth(sample_index: int) -> GroundTruth:
        transform, annotation, token_mask = records[sample_index]
        return GroundTruth(
            name=names[sample_index] if names else f"sample {sample_index}",
            transform=ResizeTransform.from_array(transform) if transform.size else None,
            annotation=annotation if annotation.ndim == 2 else None,  # an image without boxes has [0, 6]
            token_mask=token_mask if token_mask.size else None,
            label=labels[sample_index] if labels else None,
            label_array=None if targets is None else targets[sample_index][0],
        )

    return load_ground_truth
