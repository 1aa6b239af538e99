"""Decoders from a detector's outputs to detections: rows of left, top, right, bottom, score and class."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from orchestrator.config.schema import DetectionConfig
from orchestrator.errors import ModelError
from orchestrator.evaluation.evaluator import format_outputs
from orchestrator.evaluation.heads import (
    DetectionHead,
    check_float_detections,
    find_dense_head,
    find_query_head,
    find_selected_head,
)
from orchestrator.tensors import Array, TensorDict, format_shape

# The values of Ultralytics' validation.
_MIN_SCORE = 0.001
MAX_DETECTIONS = 300
_MAX_NMS_CANDIDATES = 30_000


class BoxDecoder(NamedTuple):
    decode: Callable[[TensorDict, DetectionConfig, DetectionHead], Array]
    units: str  # the default of model.detection.units
    expected_outputs: str  # for error messages
    # Takes the float model's outputs, and returns None if their values contradict the layout.
    find_head: Callable[[TensorDict], DetectionHead | None] = lambda _: DetectionHead()


class _LayoutMismatchError(ModelError):
    """The outputs do not have the shapes or the values that the decoder expects."""


def get_box_units(config: DetectionConfig) -> str:
    return config.units or (BOX_DECODERS[config.layout].units if config.layout else "pixels")


def inspect_head(float_outputs: TensorDict, config: DetectionConfig) -> DetectionHead:
    """Return the head that gave one sample's `float_outputs`. Raise if they contradict `config.layout`."""
    with _open_decoder(float_outputs, config) as decoder:
        if (head := decoder.find_head(float_outputs)) is None:
            raise _LayoutMismatchError
        check_float_detections(decoder.decode(float_outputs, config, head), config, get_box_units(config))
        return head


def decode_boxes(outputs: TensorDict, config: DetectionConfig, head: DetectionHead | None = None) -> Array:
    """Return the detections in one sample's `outputs`, which have the layout `config.layout`.

    `head` is the float model's. If None, `outputs` are taken to be the float model's.
    """
    with _open_decoder(outputs, config) as decoder:
        return decoder.decode(outputs, config, head or inspect_head(outputs, config))


@contextlib.contextmanager
def _open_decoder(outputs: TensorDict, config: DetectionConfig) -> Iterator[BoxDecoder]:
    """Yield the decoder of `config.layout`, and reword a mismatch with `outputs` for the user."""
    decoder = BOX_DECODERS[str(config.layout)]
    try:
        with np.errstate(all="ignore"):
            yield decoder
    except _LayoutMismatchError:
        raise ModelError(
            f"model.detection.layout={config.layout}: expected {decoder.expected_outputs}, got "
            f"{format_outputs(outputs)}. Choose another layout, or list the outputs in that order in "
            "model.outputs."
        ) from None


def decode_faster_rcnn(rois: Array, deltas: Array, scores: Array, nms_iou: float) -> Array:
    """Return the detections of one image as py-faster-rcnn decodes them (Ren et al., 2015).

    Args:
        rois: [proposals, 4] corners, optionally after an image index. All-zero proposals are padding.
        deltas: [proposals, 4 * classes]. With 4 or 8 columns, the last 4 apply to every class.
        scores: [proposals, classes]. Class 0 is the background.
        nms_iou: the IoU above which a box suppresses another of its class.

    Axes of length 1, which TensorRT's plugin adds, are ignored.
    """
    column_count = next((size for size in rois.shape[::-1] if size > 1), 0)
    roi_count = rois.size // column_count if column_count in (4, 5) else 0
    delta_sizes = (4 * scores.size, 4 * roi_count, 8 * roi_count)
    if not roi_count or scores.size % roi_count or deltas.size not in delta_sizes:
        raise _LayoutMismatchError(
            "expected rois [N, 4 or 5], box deltas [N, 4 * classes] and scores [N, classes], got "
            f"{', '.join(format_shape(array.shape) for array in (rois, deltas, scores))}."
        )
    corners, scores = rois.reshape(roi_count, 1, column_count)[..., -4:], scores.reshape(roi_count, -1)
    classes, deltas = np.arange(scores.shape[1]), deltas.reshape(roi_count, -1, 4)
    deltas = deltas[:, np.minimum(classes, deltas.shape[1] - 1)]
    sizes = corners[..., 2:] - corners[..., :2] + 1
    centers = corners[..., :2] + sizes * (0.5 + deltas[..., :2])
    boxes = _to_corners(np.concatenate([centers, sizes * np.exp(deltas[..., 2:])], axis=-1))
    # The second stage scores padding like any proposal, which would give false boxes at the origin.
    is_proposal = corners.max(axis=2) > 0
    return _apply_nms(boxes, scores * (is_proposal & (classes > 0)), nms_iou)


def _find_output(outputs: TensorDict, predicate: Callable[[Array], bool]) -> Array:
    if (output := next(filter(predicate, outputs.values()), None)) is None:
        raise _LayoutMismatchError
    return output


def _match_outputs(outputs: TensorDict, **keywords_by_role: tuple[str, ...]) -> list[Array | None]:
    """Return, for each role, the output whose name contains one of its keywords, or else the next unused."""
    unused, matches = dict(outputs), {}
    for role, keywords in keywords_by_role.items():
        if names := [name for name in unused if any(keyword in name.lower() for keyword in keywords)]:
            matches[role] = unused.pop(min(names, key=len))
    remaining = iter(unused.values())
    return [matches[role] if role in matches else next(remaining, None) for role in keywords_by_role]


def _to_corners(boxes: Array) -> Array:
    """Convert center x, center y, width and height, the first four columns of `boxes`, to corners."""
    centers, half_sizes = boxes[..., :2], boxes[..., 2:4] / 2
    return np.concatenate([centers - half_sizes, centers + half_sizes], axis=-1)


def _select_top_detections(boxes: Array, scores: Array, max_count: int) -> Array:
    """Return detections by descending score. `scores` is [box, class], and `boxes` is [box, (class,) 4]."""
    box_indices, classes = np.nonzero(scores > _MIN_SCORE)
    order = np.argsort(-scores[box_indices, classes], kind="stable")[:max_count]
    box_indices, classes = box_indices[order], classes[order]
    corners = boxes[box_indices, classes] if boxes.ndim == 3 else boxes[box_indices]
    return np.column_stack([corners, scores[box_indices, classes], classes])


def _apply_nms(boxes: Array, scores: Array, iou_threshold: float) -> Array:
    """Return the detections that greedy non-maximum suppression keeps within each class."""
    detections = _select_top_detections(boxes, scores, _MAX_NMS_CANDIDATES)
    top_left, bottom_right, classes = detections[:, :2], detections[:, 2:4], detections[:, 5]
    areas = (bottom_right - top_left).prod(axis=1)
    is_pending, kept_indices = np.ones(len(detections), bool), list[int]()
    while len(kept_indices) < MAX_DETECTIONS and is_pending.any():
        kept_indices.append(best := int(is_pending.argmax()))
        others = np.flatnonzero(is_pending & (classes == classes[best]))
        sides = np.minimum(bottom_right[others], bottom_right[best]) - np.maximum(
            top_left[others], top_left[best]
        )
        intersections = sides.clip(0).prod(axis=1)
        is_pending[others] = intersections <= iou_threshold * (areas[others] + areas[best] - intersections)
        is_pending[best] = False
    return detections[kept_indices]


def _get_yolov5_rows(outputs: TensorDict) -> Array:
    output = _find_output(outputs, lambda output: output.ndim == 3 and output.shape[1] >= output.shape[2] > 5)
    return np.asarray(output[0])


def _get_yolov8_rows(outputs: TensorDict) -> Array:
    output = _find_output(outputs, lambda output: output.ndim == 3 and output.shape[2] >= output.shape[1] > 4)
    return np.asarray(output[0].T)


def _get_yolov10_rows(outputs: TensorDict) -> Array:
    try:
        output = _find_output(outputs, lambda output: output.shape[-1:] == (6,))
    except _LayoutMismatchError:
        output = _find_output(outputs, lambda output: output.ndim == 3 and output.shape[2] > 6)
    return output.reshape(-1, output.shape[-1])


def _get_rtdetr_rows(outputs: TensorDict) -> Array | None:
    """Return the rows of Ultralytics' export, or None for separate logits and boxes."""
    if len(outputs) > 1:
        return None
    return np.asarray(_find_output(outputs, lambda output: output.ndim == 3 and output.shape[2] > 4)[0])


def _decode_yolov5(outputs: TensorDict, config: DetectionConfig, head: DetectionHead) -> Array:
    rows = _get_yolov5_rows(outputs)[:, : head.column_count]
    return _apply_nms(_to_corners(rows), rows[:, 5:] * rows[:, 4:5], config.nms_iou)


def _decode_yolov8(outputs: TensorDict, config: DetectionConfig, head: DetectionHead) -> Array:
    rows = _get_yolov8_rows(outputs)[:, : head.column_count]
    return _apply_nms(_to_corners(rows), rows[:, 4:], config.nms_iou)


def _decode_yolov10(outputs: TensorDict, *_: object) -> Array:
    return _get_yolov10_rows(outputs)[:, :6]


def _decode_ssd(outputs: TensorDict, *_: object) -> Array:
    rows = _find_output(outputs, lambda output: output.shape[-1:] == (7,)).reshape(-1, 7)
    return rows[rows[:, 0] >= 0][:, [3, 4, 5, 6, 2, 1]]  # unused rows have the image index -1


def _decode_separate_outputs(outputs: TensorDict) -> Array:
    """Decode boxes, scores and classes that are outputs of their own. Instance masks are ignored."""
    count_names = [name for name, values in outputs.items() if "num" in name.lower() and values.size == 1]
    mask_names = [name for name, values in outputs.items() if values.ndim > 3 and min(values.shape[-2:]) > 5]
    boxes, scores, classes = _match_outputs(
        {name: values for name, values in outputs.items() if name not in count_names + mask_names},
        boxes=("box", "dets"),
        scores=("score", "conf"),
        classes=("class", "label"),
    )
    if boxes is not None and boxes.shape[-1:] == (5,):  # MMDetection appends the score to each box
        boxes, scores, classes = boxes[..., :4], boxes[..., 4], scores if classes is None else classes
    if boxes is None or scores is None or classes is None:
        raise _LayoutMismatchError
    if scores.dtype.kind != "f":  # torchvision's order is boxes, classes, scores
        scores, classes = classes, scores
    if boxes.shape[-1:] != (4,) or not boxes.size == 4 * scores.size == 4 * classes.size:
        raise _LayoutMismatchError
    detections = np.column_stack([boxes.reshape(-1, 4), scores.ravel(), classes.ravel()])
    if not count_names:
        return detections
    return detections[: int(np.nan_to_num(outputs[count_names[0]].item(), posinf=0, neginf=0))]


def _decode_rcnn(outputs: TensorDict, config: DetectionConfig, _: DetectionHead) -> Array:
    with contextlib.suppress(_LayoutMismatchError):
        return _decode_separate_outputs(outputs)
    rois, deltas, scores = _match_outputs(outputs, rois=("roi",), deltas=("box",), scores=("prob", "score"))
    if rois is None or deltas is None or scores is None:
        raise _LayoutMismatchError
    return decode_faster_rcnn(rois, deltas, scores, config.nms_iou)


def _decode_tensorflow(outputs: TensorDict, *_: object) -> Array:
    with contextlib.suppress(_LayoutMismatchError):
        return _decode_separate_outputs(outputs)[:, [1, 0, 3, 2, 4, 5]]
    # Matterport's Mask R-CNN has rows of box, class and score.
    rows = _find_output(outputs, lambda output: output.ndim == 3 and output.shape[2] == 6).reshape(-1, 6)
    return rows[:, [1, 0, 3, 2, 5, 4]]


def _extract_queries(outputs: TensorDict) -> tuple[Array, Array]:
    """Return the logits and the corners of a DETR-style model's object queries."""
    logits, boxes = _match_outputs(outputs, logits=("logit",), boxes=("box",))
    if logits is None or boxes is None or logits.ndim != 3 or boxes.shape != (*logits.shape[:2], 4):
        raise _LayoutMismatchError
    return logits[0].astype(np.float64), _to_corners(boxes[0])


def _decode_detr(outputs: TensorDict, *_: object) -> Array:
    logits, boxes = _extract_queries(outputs)
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    scores = (exponentials / exponentials.sum(axis=1, keepdims=True))[:, :-1]  # the last class is "no object"
    return np.column_stack([boxes, scores.max(axis=1), scores.argmax(axis=1)])


def _find_rtdetr_head(outputs: TensorDict) -> DetectionHead | None:
    return DetectionHead() if (rows := _get_rtdetr_rows(outputs)) is None else find_query_head(rows)


def _decode_rtdetr(outputs: TensorDict, _: DetectionConfig, head: DetectionHead) -> Array:
    if (rows := _get_rtdetr_rows(outputs)) is None:
        logits, boxes = _extract_queries(outputs)
        return _select_top_detections(boxes, 1 / (1 + np.exp(-logits)), MAX_DETECTIONS)
    if head.has_class_column:
        return np.column_stack([_to_corners(rows), rows[:, 4:]])
    return _select_top_detections(_to_corners(rows), rows[:, 4:], MAX_DETECTIONS)


_SEPARATE_OUTPUTS = "boxes [N, 4], scores [N] and classes [N]"
_YOLO_VALUES = "with scores from 0 to 1 (then any keypoints, or mask coefficients with their prototypes)"
# By the value of model.detection.layout.
BOX_DECODERS = {
    "yolov5": BoxDecoder(
        _decode_yolov5,
        "pixels",
        f"[1, boxes, 5 + classes] {_YOLO_VALUES}",
        lambda outputs: find_dense_head(_get_yolov5_rows(outputs), outputs, min_score_count=2),
    ),
    "yolov8": BoxDecoder(
        _decode_yolov8,
        "pixels",
        f"[1, 4 + classes, boxes] {_YOLO_VALUES}",
        lambda outputs: find_dense_head(_get_yolov8_rows(outputs), outputs, min_score_count=1),
    ),
    "yolov10": BoxDecoder(
        _decode_yolov10,
        "pixels",
        f"[1, boxes, 6] of corners, score and integer class, {_YOLO_VALUES}",
        lambda outputs: find_selected_head(_get_yolov10_rows(outputs), outputs),
    ),
    "ssd": BoxDecoder(_decode_ssd, "fractions", "[1, 1, boxes, 7]"),
    "rcnn": BoxDecoder(_decode_rcnn, "pixels", f"{_SEPARATE_OUTPUTS}, or rois, bbox_pred and cls_prob"),
    "tensorflow": BoxDecoder(_decode_tensorflow, "fractions", f"{_SEPARATE_OUTPUTS}, or [1, boxes, 6]"),
    "detr": BoxDecoder(
        _decode_detr, "fractions", "logits [1, queries, classes + 1] and boxes [1, queries, 4]"
    ),
    "rtdetr": BoxDecoder(
        _decode_rtdetr,
        "fractions",
        "logits [1, queries, classes] and boxes [1, queries, 4], or one output [1, queries, 6 or 4 + "
        "classes] with scores from 0 to 1",
        _find_rtdetr_head,
    ),
}
