"""The output formats of Ultralytics' exports, each with one confident box of class 1."""

import numpy as np
import pytest

from orchestrator.config.schema import DetectionConfig
from orchestrator.errors import ModelError
from orchestrator.evaluation.boxes import decode_boxes, inspect_head
from orchestrator.evaluation.detection import DetectionEvaluator
from orchestrator.evaluation.heads import check_export_metadata

ROW_COUNT = 100
GENERATOR = np.random.default_rng(0)
BOXES = np.vstack([[30.0, 45, 40, 20], GENERATOR.uniform(5, 95, (ROW_COUNT - 1, 4))])  # center and size
CORNERS = np.hstack([BOXES[:, :2] - BOXES[:, 2:] / 2, BOXES[:, :2] + BOXES[:, 2:] / 2])
SCORES = np.vstack([[0, 0.9], GENERATOR.uniform(0, 0.01, (ROW_COUNT - 1, 2))])
SCORE_AND_CLASS = np.column_stack([SCORES.max(axis=1), SCORES.argmax(axis=1)])
COLUMNS_BY_LAYOUT = {
    "yolov5": [BOXES, np.ones(ROW_COUNT), SCORES],
    "yolov8": [BOXES, SCORES],
    "yolov10": [CORNERS, SCORE_AND_CLASS],
}
COEFFICIENTS, PROTOTYPES = GENERATOR.normal(0, 1, (ROW_COUNT, 32)), np.zeros((1, 32, 8, 8))
KEYPOINTS = np.dstack(
    [BOXES[:, None, :2] + GENERATOR.normal(0, 3, (1, 17, 2)), np.full((ROW_COUNT, 17), 0.9)]
)
EXPECTED = np.array([[10, 35, 50, 55, 0.9, 1]])


def make_outputs(layout, *extra_columns):
    rows = np.column_stack([*COLUMNS_BY_LAYOUT[layout], *extra_columns])
    return {"output0": (rows.T if layout == "yolov8" else rows)[None]}


def decode_confident_boxes(outputs, config, head=None):
    detections = decode_boxes(outputs, config, head)
    return detections[detections[:, 4] > 0.25]


@pytest.mark.parametrize("layout", COLUMNS_BY_LAYOUT)
@pytest.mark.parametrize(
    ("extra_columns", "extra_outputs", "ignored_values"),
    [
        (COEFFICIENTS, {"output1": PROTOTYPES}, "masks"),
        (np.column_stack([np.full(ROW_COUNT, 0.8), COEFFICIENTS[:, 1:]]), {"output1": PROTOTYPES}, "masks"),
        (KEYPOINTS.reshape(ROW_COUNT, -1), {}, "keypoints"),
        (KEYPOINTS[:, :12, :2].reshape(ROW_COUNT, -1), {}, "keypoints"),
    ],
    ids=["masks", "coefficient_like_a_score", "keypoints", "keypoints_without_visibility"],
)
def test_mask_coefficients_and_keypoints_are_not_class_scores(
    layout, extra_columns, extra_outputs, ignored_values
):
    outputs, config = make_outputs(layout, extra_columns) | extra_outputs, DetectionConfig(layout)
    assert decode_confident_boxes(outputs, config) == pytest.approx(EXPECTED)
    (note,) = DetectionEvaluator(config, example_outputs=outputs).list_notes()
    assert f"not its {ignored_values}" in note


def test_semantic_segmentation_output_beside_detections_removes_no_class():
    outputs = make_outputs("yolov8") | {"lanes": np.zeros((1, 1, 8, 8))}
    assert decode_confident_boxes(outputs, DetectionConfig("yolov8")) == pytest.approx(EXPECTED)


def test_engine_is_decoded_with_columns_of_float_model():
    config, outputs = DetectionConfig("yolov8"), make_outputs("yolov8")
    head = inspect_head(outputs, config)
    outputs["output0"][0, 5, 0] = 5  # a score that was quantized with the scale of the coordinates
    assert decode_confident_boxes(outputs, config, head)[:, 4:].tolist() == [[5, 1]]


@pytest.mark.parametrize("layout", COLUMNS_BY_LAYOUT)
def test_mask_coefficients_without_prototypes_are_refused(layout):
    with pytest.raises(ModelError, match="mask coefficients with their prototypes"):
        inspect_head(make_outputs(layout, COEFFICIENTS), DetectionConfig(layout))


@pytest.mark.parametrize("layout", ["yolov8", "yolov10"])
def test_rotated_boxes_are_refused(layout):
    with pytest.raises(ModelError, match=r"Rotated boxes .* model\.task=outputs"):
        inspect_head(make_outputs(layout, np.linspace(-0.7, 2.3, ROW_COUNT)), DetectionConfig(layout))


@pytest.mark.parametrize("columns", [SCORE_AND_CLASS, SCORES], ids=["class_column", "score_for_each_class"])
def test_rtdetr_layout_decodes_single_output(columns):
    outputs = {"output0": np.hstack([BOXES / 100, columns])[None]}
    assert decode_confident_boxes(outputs, DetectionConfig("rtdetr")) == pytest.approx(
        EXPECTED / [100, 100, 100, 100, 1, 1]
    )


@pytest.mark.parametrize(
    "config", [DetectionConfig("yolov10"), DetectionConfig("yolov10", "fractions"), DetectionConfig("yolov5")]
)
def test_rtdetr_output_under_yolo_layout_error_names_rtdetr(config):
    outputs = {"output0": np.hstack([BOXES / 100, SCORE_AND_CLASS])[None]}
    with pytest.raises(ModelError, match="layout=rtdetr"):
        inspect_head(outputs, config)


@pytest.mark.parametrize(
    ("layout", "message"), [("rtdetr", "expected boxes in fractions"), ("tensorflow", "not integers")]
)
def test_yolov10_output_under_layout_of_same_shape_is_refused(layout, message):
    with pytest.raises(ModelError, match=message):
        inspect_head(make_outputs("yolov10"), DetectionConfig(layout))


@pytest.mark.parametrize(
    ("metadata", "message"),
    [({"task": "obb"}, "Rotated boxes"), ({"head": "RTDETRDecoder"}, "layout=rtdetr")],
)
def test_export_metadata_that_contradicts_layout_is_refused(metadata, message):
    check_export_metadata({"task": "segment", "head": "Segment"}, DetectionConfig("yolov8"))
    with pytest.raises(ModelError, match=message):
        check_export_metadata(metadata, DetectionConfig("yolov8"))
