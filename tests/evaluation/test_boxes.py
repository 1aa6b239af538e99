import numpy as np
import pytest

from orchestrator.config.schema import DetectionConfig
from orchestrator.errors import ModelError
from orchestrator.evaluation.boxes import decode_boxes, decode_faster_rcnn

# One proposal, then a row of padding to which the second stage gives a higher score.
ROIS = np.array([[0, 10, 20, 29, 59], [0, 0, 0, 0, 0]], float)
DELTA = [0.5, 0, 0, np.log(2)]
SCORES = np.array([[0.1, 0.9, 0], [0, 0, 1]])


def test_rcnn_layout_drops_zero_padded_proposals():
    outputs = {"rois": ROIS, "bbox_pred": np.tile(DELTA, (2, 3)), "cls_prob": SCORES}
    np.testing.assert_allclose(
        decode_boxes(outputs, DetectionConfig("rcnn")), [[20, 0, 40, 80, 0.9, 1]], atol=1e-9
    )


def test_faster_rcnn_keeps_proposal_that_starts_at_origin():
    detections = decode_faster_rcnn(np.array([[0.0, 0, 9, 9]]), np.zeros((1, 8)), np.array([[0, 1.0]]), 0.3)
    np.testing.assert_allclose(detections, [[0, 0, 10, 10, 1, 1]])


@pytest.mark.parametrize(
    "deltas", [DELTA, [0, 0, 0, 0, *DELTA]], ids=["one_box", "background_and_foreground"]
)
def test_faster_rcnn_applies_class_agnostic_deltas_to_every_class(deltas):
    detections = decode_faster_rcnn(ROIS[:1], np.array([deltas]), np.array([[0.1, 0.6, 0.3]]), 0.3)
    np.testing.assert_allclose(detections, [[20, 0, 40, 80, 0.6, 1], [20, 0, 40, 80, 0.3, 2]], atol=1e-9)


def test_faster_rcnn_raises_when_delta_count_does_not_match():
    with pytest.raises(ModelError, match=r"expected rois .*, got \[2, 5\], \[2, 20\], \[2, 3\]"):
        decode_faster_rcnn(ROIS, np.zeros((2, 20)), SCORES, 0.3)
