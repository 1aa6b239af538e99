"""Matching detections to boxes, and COCO's average precision of any subset of the images.

The results equal those of pycocotools' COCOeval, which would repeat the matching for each subset.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from orchestrator.tensors import Array

COCO_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALL_THRESHOLDS = np.linspace(0, 1, 101)
_MAX_CLASS_DETECTIONS = 100  # COCO's maxDets, which applies to each class of each image


class BoxMatch(NamedTuple):
    detection_index: int
    box_index: int
    iou: float
    threshold_bits: int  # bit i is set if the two are matched at IoU threshold i


def match_boxes(detections: Array, boxes: Array, iou_thresholds: Array) -> list[BoxMatch]:
    """Match each of one image's `detections` to the unmatched box of its class with the highest IoU.

    Args:
        detections: rows of left, top, right, bottom, score and class, by descending score.
        boxes: rows of left, top, right, bottom, class and crowd flag. A crowd matches any number of
            detections, but only those that match no other box.
        iou_thresholds: ascending. The matching is done at each.
    """
    if not len(detections) or not len(boxes):
        return []
    from pycocotools.mask import iou as compute_ious

    is_crowd = boxes[:, 5] != 0
    ious = compute_ious(_to_coco_boxes(detections), _to_coco_boxes(boxes), is_crowd.astype(np.uint8))
    rows, columns = np.nonzero((ious >= iou_thresholds[0]) & (detections[:, 5:6] == boxes[:, 4]))
    order = np.lexsort((-columns, -ious[rows, columns], is_crowd[columns], rows))  # ties go to the last box
    rows, columns = rows[order], columns[order]
    pair_ious = ious[rows, columns]
    reached_bits = (1 << np.searchsorted(iou_thresholds, pair_ious, side="right")) - 1

    matches, detection_bits, box_bits = [], [0] * len(detections), [0] * len(boxes)
    for row, column, iou, bits in zip(
        rows.tolist(), columns.tolist(), pair_ious.tolist(), reached_bits.tolist(), strict=True
    ):
        if free_bits := bits & ~detection_bits[row] & ~box_bits[column]:
            matches.append(BoxMatch(row, column, iou, free_bits))
            detection_bits[row] |= free_bits
            if not is_crowd[column]:
                box_bits[column] |= free_bits
    return matches


def _to_coco_boxes(rows: Array) -> Array:
    """Return left, top, width and height in C order: pycocotools reads the buffer without its strides."""
    return np.ascontiguousarray(np.hstack([rows[:, :2], rows[:, 2:4] - rows[:, :2]]), np.float64)


class _ClassRecords(NamedTuple):
    """One class's matches. Detections are ranked by descending score."""

    box_images: Array  # the image index of each box that is no crowd
    detection_images: Array
    matched_ranks: Array  # of the detections that are matched at some threshold
    is_true_positive: Array  # [threshold, matched detection]
    is_ignored: Array  # likewise; matched to a crowd


class MatchRecords:
    """The outcome of each detection at COCO's ten IoU thresholds, grouped by class."""

    def __init__(self, detections: Sequence[Array], true_boxes: Sequence[Array]) -> None:
        """Both arguments have one array for each image, with the rows that `match_boxes` takes."""
        self._image_count = len(detections)
        outcomes = stack_images(
            [_record_outcomes(*pair) for pair in zip(detections, true_boxes, strict=True)]
        )
        outcomes = outcomes[np.lexsort((-outcomes[:, 1], outcomes[:, 2]))]
        images, classes, true_bits, ignored_bits = outcomes[:, [0, 2, 3, 4]].T.astype(np.int32, order="C")
        boxes = stack_images(true_boxes)
        box_images, box_classes = boxes[boxes[:, 6] == 0][:, [0, 5]].T.astype(np.int32)
        shifts = np.arange(len(COCO_IOU_THRESHOLDS))[:, None]
        self._classes = []
        for class_id in np.unique(box_classes):
            start, end = np.searchsorted(classes, [class_id, class_id + 1])
            ranks = np.flatnonzero(true_bits[start:end] | ignored_bits[start:end])
            flags = ((bits[start + ranks] >> shifts) & 1 == 1 for bits in (true_bits, ignored_bits))
            self._classes.append(
                _ClassRecords(box_images[box_classes == class_id], images[start:end], ranks, *flags)
            )

    def compute_average_precision(self, image_indices: Array | None = None) -> Array:
        """Return the AP of `image_indices` (default: all), in percent, at each IoU threshold.

        It is the mean over the classes that have a box in those images, and NaN if none has.
        """
        is_selected = np.zeros(self._image_count, bool)
        is_selected[slice(None) if image_indices is None else image_indices] = True
        class_precisions = [
            _compute_class_precision(records, is_selected)
            for records in self._classes
            if is_selected[records.box_images].any()
        ]
        if not class_precisions:
            return np.full(len(COCO_IOU_THRESHOLDS), np.nan)
        return np.asarray(100 * np.mean(class_precisions, axis=0))


def stack_images(rows_by_image: Sequence[Array]) -> Array:
    """Concatenate the rows of all images, with the image index as a new first column."""
    image_indices = np.repeat(np.arange(len(rows_by_image)), [len(rows) for rows in rows_by_image])
    return np.column_stack([image_indices, np.concatenate(rows_by_image)])


def _record_outcomes(detections: Array, boxes: Array) -> Array:
    """Return rows of score, class, and the threshold bits at which it is a true positive, or is ignored."""
    if len(detections) > _MAX_CLASS_DETECTIONS:
        order = np.argsort(detections[:, 5], kind="stable")
        classes = detections[order, 5]
        class_ranks = np.arange(len(order)) - np.searchsorted(classes, classes)
        detections = detections[np.sort(order[class_ranks < _MAX_CLASS_DETECTIONS])]
    outcomes = np.column_stack([detections[:, 4:6], np.zeros((len(detections), 2))])
    for match in match_boxes(detections, boxes, COCO_IOU_THRESHOLDS):
        outcomes[match.detection_index, 3 if boxes[match.box_index, 5] else 2] += match.threshold_bits
    return outcomes


def _compute_class_precision(records: _ClassRecords, is_selected: Array) -> list[float]:
    """Return the mean of the interpolated precision at COCO's 101 recalls, for each IoU threshold."""
    is_counted = is_selected[records.detection_images]
    is_match_counted = is_counted[records.matched_ranks]
    true_counts = (records.is_true_positive & is_match_counted).cumsum(axis=1)
    ignored_counts = (records.is_ignored & is_match_counted).cumsum(axis=1)
    # Precision peaks only at true positives, so unmatched detections need only be counted.
    precisions = true_counts / np.maximum(1, is_counted.cumsum()[records.matched_ranks] - ignored_counts)
    precisions = np.column_stack([precisions, np.zeros(len(precisions))])  # for recalls that are not reached
    envelopes = np.maximum.accumulate(precisions[:, ::-1], axis=1)[:, ::-1]
    recalls = true_counts / is_selected[records.box_images].sum()
    return [
        float(envelope[np.searchsorted(recall, _RECALL_THRESHOLDS)].mean())
        for envelope, recall in zip(envelopes, recalls, strict=True)
    ]
