"""Checking a detector's head against model.detection.layout, and finding the columns that describe boxes.

Ultralytics' segmentation, pose and OBB heads append values to each box. Only the float model's outputs tell
those from class scores: an INT8 engine's scores can leave [0, 1].
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from orchestrator.config.schema import DetectionConfig
from orchestrator.errors import ModelError
from orchestrator.tensors import Array, TensorDict

_PROBABILITY_TOLERANCE = 1e-3
_MAX_FRACTION = 2.0  # a box in fractions of the input may extend beyond it, but not this far
_ROTATED_BOXES_ERROR = (
    "Rotated boxes (OBB) cannot be evaluated as detections. Remove model.detection and model.annotations, "
    "and set model.task=outputs or model.metric."
)
_RTDETR_HINT = "For Ultralytics' RT-DETR, set model.detection.layout=rtdetr."


class DetectionHead(NamedTuple):
    """The meaning of the columns in a detector's rows."""

    column_count: int | None = None  # of the leading columns that hold the box and its scores; None for all
    ignored_values: str | None = None  # what the other columns hold
    has_class_column: bool = False  # a row has one score and its class, instead of a score for each class


def check_export_metadata(metadata: Mapping[str, str], config: DetectionConfig) -> None:
    """Raise ModelError if the `metadata` of Ultralytics' ONNX export rules out `config.layout`."""
    if metadata.get("task") == "obb":
        raise ModelError(f"the model's metadata has task=obb. {_ROTATED_BOXES_ERROR}")
    if metadata.get("head") == "RTDETRDecoder" and str(config.layout).startswith("yolo"):
        raise ModelError(
            f"model.detection.layout={config.layout}, but the model's metadata has head=RTDETRDecoder. "
            f"{_RTDETR_HINT}"
        )


def find_dense_head(rows: Array, outputs: TensorDict, min_score_count: int) -> DetectionHead | None:
    """Interpret `rows` of a box, at least `min_score_count` probabilities, and any further values.

    Return None if they are no such rows. `outputs` are all of the float model's, with any mask prototypes.
    """
    is_probability = [_are_probabilities(column) for column in rows.T[4:]]
    if all(is_probability):
        return DetectionHead()
    max_column_count = 4 + is_probability.index(False)
    for column_count in range(max_column_count, 3 + min_score_count, -1):
        # A mask coefficient can stay within [0, 1] throughout one image.
        if _has_mask_prototypes(outputs, rows.shape[1] - column_count):
            return DetectionHead(column_count, "masks")
    return _find_pose_head(rows, max_column_count) if max_column_count >= 4 + min_score_count else None


def find_selected_head(rows: Array, outputs: TensorDict) -> DetectionHead | None:
    """Interpret `rows` of a box, a score, a class and any further values. None if they are no such rows."""
    if not _are_probabilities(rows[:, 4]) or not _are_integers(rows[:, 5]):
        return None
    head: DetectionHead | None
    if rows.shape[1] == 6:
        head = DetectionHead()
    elif _has_mask_prototypes(outputs, rows.shape[1] - 6):
        head = DetectionHead(6, "masks")
    else:
        head = _find_pose_head(rows[rows[:, 4] > 0], 6)
    return head and head._replace(has_class_column=True)


def find_query_head(rows: Array) -> DetectionHead | None:
    """Interpret the `rows` of Ultralytics' RT-DETR, whose earlier releases give a score for each class."""
    if rows.shape[1] == 6 and _are_integers(rows[:, 5]) and _are_probabilities(rows[:, 4]):
        return DetectionHead(has_class_column=True)
    return DetectionHead() if _are_probabilities(rows[:, 4:]) else None


def check_float_detections(detections: Array, config: DetectionConfig, units: str) -> None:
    """Raise ModelError if the float model's decoded `detections` contradict the layout or `units`."""
    detections = detections[np.isfinite(detections).all(axis=1) & (detections[:, 4] > 0)]
    if not len(detections):
        return
    magnitudes = np.abs(detections[:, :4]).max(axis=1)
    inverted_fraction = (detections[:, 2:4] < detections[:, :2]).any(axis=1).mean()
    are_fractions = magnitudes.max() <= _MAX_FRACTION
    if not _are_integers(detections[:, 5]):
        problem = "the classes are not integers. Choose another layout."
    elif units != "fractions" and are_fractions:
        problem = (
            f"expected boxes in pixels, but no coordinate exceeds {magnitudes.max():.2f}. {_RTDETR_HINT} "
            "For fractions in this layout, set model.detection.units=fractions."
        )
    elif units == "fractions" and np.median(magnitudes) > _MAX_FRACTION:
        problem = (
            f"expected boxes in fractions of the input, got coordinates up to {magnitudes.max():.0f}. "
            "Choose another layout, or set model.detection.units=pixels."
        )
    elif config.layout == "yolov10" and are_fractions and inverted_fraction > 0.25:
        problem = f"expected corners, but {inverted_fraction:.0%} of the boxes are inverted. {_RTDETR_HINT}"
    else:
        return
    raise ModelError(f"model.detection.layout={config.layout}: {problem}")


def _are_integers(values: Array) -> bool:
    return bool((values == np.round(values)).all())


def _are_probabilities(values: Array) -> bool:
    return bool((np.abs(values - 0.5) <= 0.5 + _PROBABILITY_TOLERANCE).all())


def _has_mask_prototypes(outputs: TensorDict, coefficient_count: int) -> bool:
    """Return whether an output has the shape [1, `coefficient_count`, height, width]."""
    return any(values.ndim == 4 and values.shape[1] == coefficient_count for values in outputs.values())


def _find_pose_head(rows: Array, column_count: int) -> DetectionHead | None:
    """Return the head if keypoints follow the first `column_count` columns. Raise if an angle does."""
    extra_values = rows[:, column_count:]
    if extra_values.shape[1] == 1 and (np.abs(extra_values) <= 2 * np.pi).all():
        raise ModelError(f"each of the model's boxes ends with an angle. {_ROTATED_BOXES_ERROR}")
    for stride in (3, 2):  # x, y and optionally a visibility
        if extra_values.shape[1] % stride == 0:
            keypoints = extra_values.reshape(len(rows), extra_values.shape[1] // stride, stride)
            # Unlike mask coefficients, keypoints are coordinates, of the same magnitude as their boxes.
            mean_ratios = keypoints[..., :2].sum(axis=0) / rows[:, :2].sum(axis=0).clip(1)
            if _are_probabilities(keypoints[..., 2:]) and (not len(rows) or np.median(mean_ratios) > 0.5):
                return DetectionHead(column_count, "keypoints")
    return None
