"""YOLO label files, whose rows are a class and then a box, a polygon, or a box with keypoints."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from orchestrator.errors import DataError
from orchestrator.limits import MAX_CLASSES, check_file_size
from orchestrator.tensors import Array

_MAX_OVERSHOOT = 0.1  # of a coordinate beyond the image, as a fraction of the image
_VISIBILITY_FLAGS = {0, 1, 2}
_POSE_MARGIN = 0.05  # of a box beyond the image, and of a keypoint beyond its box
_MIN_POSE_FRACTION = 0.75  # of the rows that must be plausible as poses for the labels to be read as such


class _LabelRow(NamedTuple):
    path: Path
    line_number: int
    class_id: int
    values: list[float]


def read_yolo_labels(paths: Sequence[Path | None], label_format: str | None) -> list[Array]:
    """Return each file's rows of left, top, right, bottom, class and crowd flag. None has no rows.

    `label_format` is model.detection.label_format. If None, it is detected from the rows of all files.
    """
    rows_by_file = [_read_rows(path) if path else [] for path in paths]
    long_rows = [row for rows in rows_by_file for row in rows if len(row.values) > 5]
    has_keypoints = label_format == "pose" if label_format else _detect_keypoints(long_rows)
    return [
        np.array(
            [[*_to_corners(row, has_keypoints=has_keypoints), row.class_id, 0] for row in rows], float
        ).reshape(-1, 6)
        for rows in rows_by_file
    ]


def _read_rows(path: Path) -> list[_LabelRow]:
    rows = []
    text = check_file_size(path).read_text(encoding="utf-8-sig", errors="replace")
    for line_number, line in enumerate(text.splitlines(), 1):
        if not (cells := line.partition("#")[0].split()):
            continue
        try:
            # No value reaches 1,000, so a comma within a cell can only be a decimal separator.
            class_id, *values = (float(cell.rstrip(",").replace(",", ".")) for cell in cells)
        except ValueError:
            raise _create_row_error(path, line_number) from None
        if len(values) < 4 or not class_id.is_integer() or not 0 <= class_id < MAX_CLASSES:
            raise _create_row_error(path, line_number)
        rows.append(_LabelRow(path, line_number, int(class_id), values))
    return rows


def _to_corners(row: _LabelRow, *, has_keypoints: bool) -> list[float]:
    values = row.values[:4] if has_keypoints and len(row.values) > 5 else row.values
    is_in_range = all(-_MAX_OVERSHOOT < value < 1 + _MAX_OVERSHOOT for value in values)
    if len(values) % 2 or not is_in_range or (len(values) == 4 and min(values[2:]) < 0):
        raise _create_row_error(row.path, row.line_number)
    if len(values) > 4:
        return [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]
    center_x, center_y, width, height = values
    return [center_x - width / 2, center_y - height / 2, center_x + width / 2, center_y + height / 2]


def _detect_keypoints(rows: list[_LabelRow]) -> bool:
    """Return whether `rows`, which are too long for boxes, are poses. Raise if they may be polygons too."""
    if not rows:
        return False
    lengths = {len(row.values) - 4 for row in rows}
    if all(length % 3 == 0 for length in lengths):
        flags = {flag for row in rows for flag in row.values[6::3]}
        if flags <= _VISIBILITY_FLAGS and (2 in flags or _are_plausible_poses(rows, 3)):
            return True
    if len(lengths) > 1:  # a data set has one number of keypoints
        return False
    (length,) = lengths
    if not any(length % stride == 0 and _are_plausible_poses(rows, stride) for stride in (2, 3)):
        return False
    if length % 2:  # a polygon has two values for each vertex
        return True
    raise DataError(
        f"model.annotations: {rows[0].path}, line {rows[0].line_number}: the {length + 4} values after the "
        "class may be a polygon's vertices, or a box and its keypoints. Set model.detection.label_format to "
        "polygons or pose."
    )


def _are_plausible_poses(rows: list[_LabelRow], stride: int) -> bool:
    """Return whether most `rows` are a box in the image, then keypoints of `stride` values inside it."""

    def is_plausible(values: list[float]) -> bool:
        center, half_size = np.array(values[:2]), np.array(values[2:4]) / 2
        keypoints = np.reshape(values[4:], (-1, stride))[:, :2]
        keypoints = keypoints[(keypoints > 0).any(axis=1)]  # unlabelled ones are zero or negative
        is_inside = (abs(keypoints - center) <= half_size + _POSE_MARGIN).all(axis=1)
        is_box_in_image = (abs(center - 0.5) + half_size <= 0.5 + _POSE_MARGIN).all()
        return bool(is_box_in_image and 2 * is_inside.sum() >= len(keypoints))

    return sum(is_plausible(row.values) for row in rows) >= _MIN_POSE_FRACTION * len(rows)


def _create_row_error(path: Path, line_number: int) -> DataError:
    return DataError(
        f"model.annotations: {path}, line {line_number}: expected a class number, then the box's centre, "
        "width and height (or a polygon's corners) as fractions of the image, separated by spaces, in UTF-8. "
        "If keypoints follow the box, set model.detection.label_format=pose."
    )
