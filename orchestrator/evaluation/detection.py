"""A detector's COCO mean average precision, and its recall and precision against the float model's boxes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from orchestrator.config.schema import DetectionConfig
from orchestrator.errors import DataError, ModelError
from orchestrator.evaluation.average_precision import MatchRecords, match_boxes, stack_images
from orchestrator.evaluation.boxes import MAX_DETECTIONS, decode_boxes, get_box_units, inspect_head
from orchestrator.evaluation.evaluator import (
    DATA_ERROR_NOTE,
    EvaluationResult,
    Evaluator,
    GroundTruth,
    Prediction,
    summarize_agreement,
    summarize_drop,
)
from orchestrator.evaluation.intervals import compute_jackknife_values, compute_ratio_values
from orchestrator.tensors import Array, TensorDict, format_shape

_MIN_FLOAT_MAP50 = 2.0
_AGREEMENT_IOU_THRESHOLDS = np.array([0.5])


class _BoxComparison(NamedTuple):
    """One image's boxes at or above `confidence`, of the evaluated model against the float model's."""

    match_count: int
    box_count: int
    float_box_count: int
    overlap: float  # the sum, over the matches, of the IoU times the lower score
    score_sum: float  # of both models' boxes


class DetectionEvaluator(Evaluator):
    """`box_agreement` is the lower of the recall and the precision against the float model's boxes.

    Both models' boxes are thresholded at `confidence`, as in deployment. A ranking metric such as AP would
    not notice that all scores have sunk. Boxes are normalized to fractions of the original image, since
    scaling an axis changes no IoU.
    """

    def __init__(
        self,
        config: DetectionConfig,
        decoder: Callable[[TensorDict], Any] | None = None,
        example_outputs: TensorDict | None = None,
    ) -> None:
        """`decoder` (model.decoder) replaces the decoder of `config.layout`.

        `example_outputs`, the float model's for one sample, show which columns hold class scores.
        """
        self._confidence, self._units = config.confidence, get_box_units(config)
        self._head = inspect_head(example_outputs, config) if example_outputs and not decoder else None
        self._decode = decoder or (lambda outputs: decode_boxes(outputs, config, self._head))
        self._comparisons: list[_BoxComparison] = []
        self._detections: list[Array] = []
        self._float_detections: list[Array] = []  # only with annotations
        self._true_boxes: list[Array] = []

    def list_notes(self) -> list[str]:
        if self._head is None or self._head.ignored_values is None:
            return []
        return [f"Only the model's boxes are evaluated, not its {self._head.ignored_values}."]

    def predict(self, outputs: TensorDict, ground_truth: GroundTruth) -> list[Array]:
        """Return one array of the valid detections with the highest scores."""
        detections = np.array(self._decode(outputs), np.float64)
        if detections.size and detections.shape[1:] != (6,):
            raise ModelError(
                f"model.decoder: expected the shape [boxes, 6], got {format_shape(detections.shape)}."
            )
        detections = detections.reshape(-1, 6)
        detections = detections[np.isfinite(detections).all(axis=1) & (detections[:, 4] > 0)]
        if (transform := ground_truth.transform) is not None:
            detections[:, :4] = transform.normalize_boxes(detections[:, :4], self._units).clip(0, 1)
        detections = detections[(detections[:, 2:4] > detections[:, :2]).all(axis=1)]
        return [detections[np.argsort(-detections[:, 4], kind="stable")[:MAX_DETECTIONS]]]

    def update(self, prediction: Prediction, reference: Prediction, ground_truth: GroundTruth) -> None:
        self._detections.append(prediction[0])
        self._comparisons.append(_compare_boxes(prediction[0], reference[0], self._confidence))
        if ground_truth.annotation is not None:
            self._float_detections.append(reference[0])
            self._true_boxes.append(ground_truth.annotation)

    def compute_metrics(self) -> EvaluationResult:
        result = EvaluationResult({}, {"detections": stack_images(self._detections).astype(np.float32)})
        if self._true_boxes:
            result |= self._compute_map()
        if any(comparison.float_box_count for comparison in self._comparisons):
            result |= self._compute_box_agreement()
        elif not self._true_boxes:
            raise DataError(
                f"the float model has no detection with a score of {self._confidence:g} or more, so "
                "box_agreement is undefined. Check the preprocessing, or lower model.detection.confidence."
            )
        return result

    def check_float_metrics(self, metrics: Mapping[str, float]) -> None:
        if metrics.get("map50", 100) >= _MIN_FLOAT_MAP50:
            return
        # A class-agnostic AP separates wrong classes from wrong boxes.
        records = MatchRecords(
            [detections * [1, 1, 1, 1, 1, 0] for detections in self._detections],
            [boxes * [1, 1, 1, 1, 0, 1] for boxes in self._true_boxes],
        )
        cause = (
            "Its boxes match but its classes do not: set model.detection.class_ids."
            if records.compute_average_precision()[0] > 10 * _MIN_FLOAT_MAP50
            else "Check the preprocessing, model.detection.layout and model.detection.units."
        )
        raise DataError(
            f"the float model's mAP at IoU 0.5 is only {metrics['map50']:.1f}. {cause} {DATA_ERROR_NOTE}"
        )

    def _compute_map(self) -> EvaluationResult:
        box_count = sum(int((boxes[:, 5] == 0).sum()) for boxes in self._true_boxes)  # crowds are ignored
        if not box_count:
            raise DataError("model.annotations has no box for any of the evaluation images.")
        records = MatchRecords(self._detections, self._true_boxes)
        float_records = MatchRecords(self._float_detections, self._true_boxes)
        metrics: dict[str, float] = {}
        for suffix, model_records in (("", records), ("_float", float_records)):
            precisions = model_records.compute_average_precision()
            metrics |= {f"map{suffix}": float(precisions.mean()), f"map50{suffix}": float(precisions[0])}

        def compute_drop(image_indices: Array) -> float:
            float_precisions = float_records.compute_average_precision(image_indices)
            return float((float_precisions - records.compute_average_precision(image_indices)).mean())

        drops = compute_jackknife_values(compute_drop, len(self._true_boxes))
        summary = summarize_drop(drops, len(self._true_boxes), box_count)
        return EvaluationResult(metrics) | summary | self._compute_box_f1(box_count)

    def _compute_box_f1(self, box_count: int) -> EvaluationResult:
        """Return both models' F1 against the annotations at `confidence`, and the paired drop."""
        scores, float_scores = (
            compute_ratio_values(
                *np.transpose(
                    [
                        _count_f1_terms(image_detections, boxes, self._confidence)
                        for image_detections, boxes in zip(detections, self._true_boxes, strict=True)
                    ]
                )
            )
            for detections in (self._detections, self._float_detections)
        )
        drop_metrics = summarize_drop(float_scores - scores, len(scores), box_count).metrics
        metrics = {"box_f1": float(scores.mean()), "box_f1_float": float(float_scores.mean())}
        return EvaluationResult(metrics | {f"box_f1_{name}": value for name, value in drop_metrics.items()})

    def _compute_box_agreement(self) -> EvaluationResult:
        match_counts, box_counts, float_box_counts, overlaps, score_sums = np.array(self._comparisons).T
        metrics = {
            "box_recall": 100 * match_counts.sum() / float_box_counts.sum(),
            "box_precision": 100 * match_counts.sum() / max(1, box_counts.sum()),
            # An F1 score that is weighted by IoU and by score, so that it also separates engines whose
            # boxes all match.
            "fidelity": 200 * overlaps.sum() / score_sums.sum(),
        }
        denominators = max(float_box_counts, box_counts, key=np.sum)  # of the lower of the two
        disagreements = compute_ratio_values(denominators - match_counts, denominators)
        return EvaluationResult(
            {name: float(value) for name, value in metrics.items()}
        ) | summarize_agreement("box_agreement", disagreements, len(disagreements), float(denominators.sum()))


def _count_f1_terms(detections: Array, true_boxes: Array, confidence: float) -> tuple[int, int]:
    """Return the numerator and the denominator of one image's F1. Crowds and their matches are ignored."""
    detections, is_crowd = detections[detections[:, 4] >= confidence], true_boxes[:, 5] != 0
    matches = match_boxes(detections, true_boxes, _AGREEMENT_IOU_THRESHOLDS)
    ignored_count = sum(bool(is_crowd[match.box_index]) for match in matches)
    return 2 * (len(matches) - ignored_count), len(detections) - ignored_count + int((~is_crowd).sum())


def _compare_boxes(detections: Array, float_detections: Array, confidence: float) -> _BoxComparison:
    actual = detections[detections[:, 4] >= confidence]
    # Reversed, so that of boxes with the same IoU, the one with the highest score is matched first.
    expected = float_detections[float_detections[:, 4] >= confidence][::-1]
    boxes = np.column_stack([expected[:, :4], expected[:, 5], np.zeros(len(expected))])
    matches = match_boxes(actual, boxes, _AGREEMENT_IOU_THRESHOLDS)
    overlap = sum(
        match.iou * min(actual[match.detection_index, 4], expected[match.box_index, 4]) for match in matches
    )
    score_sum = actual[:, 4].sum() + expected[:, 4].sum()
    return _BoxComparison(len(matches), len(actual), len(expected), overlap, score_sum)
