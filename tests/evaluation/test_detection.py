import numpy as np
import pytest

from orchestrator.config.schema import DetectionConfig
from orchestrator.data.images import ResizeTransform
from orchestrator.errors import DataError, ModelError
from orchestrator.evaluation.detection import DetectionEvaluator
from orchestrator.evaluation.evaluator import GroundTruth, run_evaluation
from orchestrator.evaluation.metrics import get_fidelity
from tests.evaluation.samples import evaluate_sample

pytest.importorskip("pycocotools")

# A 200 x 100 image, letterboxed to 100 x 100, with one box of class 1.
TRANSFORM = ResizeTransform(0, 25, 100, 50, 100, 100, 200, 100)
GROUND_TRUTH = GroundTruth("a.jpg", TRANSFORM, np.array([[0.1, 0.2, 0.5, 0.6, 1, 0]]))
CORNERS, CENTER_AND_SIZE = np.array([10.0, 35, 50, 55]), np.array([30.0, 45, 40, 20])

OUTPUTS_BY_LAYOUT = {
    "yolov5": {"y": np.array([[[*CENTER_AND_SIZE, 0.9, 0, 1]] * 8])},
    "yolov8": {"y": np.array([[[*CENTER_AND_SIZE, 0, 0.9]] * 8]).transpose(0, 2, 1)},
    "yolov10": {"y": np.array([[[*CORNERS, 0.9, 1], [0] * 6]])},
    "ssd": {"y": np.array([[[[0, 1, 0.9, *CORNERS / 100], [-1, 1, 1, 0, 0, 1, 1]]]])},
    "rcnn": {"3012": np.array([CORNERS]), "3013": np.array([1]), "3014": np.array([0.9])},
    "tensorflow": {
        "detection_boxes": np.array([[CORNERS[[1, 0, 3, 2]] / 100, [0, 0, 1, 1]]]),
        "detection_classes": np.array([[1.0, 1]]),
        "detection_scores": np.array([[0.9, 1]]),
        "num_detections": np.array([1.0]),
    },
    "detr": {"logits": np.array([[[0.0, 5, 1]]]), "pred_boxes": np.array([[CENTER_AND_SIZE / 100]])},
    "rtdetr": {"pred_boxes": np.array([[CENTER_AND_SIZE / 100]]), "logits": np.array([[[-9.0, 3]]])},
}
MASKS = np.ones((1, 1, 100, 100))
# The proposal is half as wide as the box, and its center is 5 pixels to the left. Background scores highest.
ROI = np.array([15.0, 35, 34, 54])
DELTAS, SCORES = np.array([0, 0, 0, 0, 0.25, 0, np.log(2), 0]), np.array([0.6, 0.4])


def evaluate_outputs(config, outputs, reference=None, ground_truth=GROUND_TRUTH):
    evaluator = DetectionEvaluator(config, example_outputs=reference or outputs)
    return evaluate_sample(evaluator, outputs, reference or outputs, ground_truth)


def select_scores(metrics):
    return {name: metrics[name] for name in ("map", "map50", "box_agreement")}


@pytest.mark.parametrize("layout", OUTPUTS_BY_LAYOUT)
def test_each_layout_decodes_to_true_box(layout):
    result = evaluate_outputs(DetectionConfig(layout), OUTPUTS_BY_LAYOUT[layout])
    assert select_scores(result.metrics) == {"map": 100, "map50": 100, "box_agreement": 100}
    assert result.arrays["detections"][:, [1, 2, 3, 4, 6]] == pytest.approx(GROUND_TRUTH.annotation[:, :5])


@pytest.mark.parametrize(
    ("layout", "outputs"),
    [
        ("rcnn", OUTPUTS_BY_LAYOUT["rcnn"] | {"3015": MASKS}),
        ("rcnn", {"a": CORNERS[None], "b": np.array([1]), "c": MASKS, "d": np.array([0.9])}),
        ("rcnn", {"dets": np.array([[[*CORNERS, 0.9]]]), "labels": np.array([[1]]), "masks": MASKS}),
        ("rcnn", {"bbox_pred": DELTAS[None], "cls_prob": SCORES[None], "rois": np.array([[0, *ROI]])}),
        ("rcnn", {"rois": ROI[None, None, :, None], "bbox_pred": DELTAS[None], "cls_prob": SCORES[None]}),
        (
            "tensorflow",
            {"mrcnn_detection": np.array([[[0.35, 0.1, 0.55, 0.5, 1, 0.9], [0] * 6]]), "mrcnn_mask": MASKS},
        ),
    ],
    ids=["torchvision", "detectron2", "mmdetection", "caffe", "caffe_on_tensorrt", "matterport"],
)
def test_each_rcnn_variant_decodes_to_true_box(layout, outputs):
    (detection,) = evaluate_outputs(DetectionConfig(layout), outputs).arrays["detections"]
    assert detection[[1, 2, 3, 4, 6]] == pytest.approx(GROUND_TRUTH.annotation[0, :5])


def test_map_is_zero_when_outputs_are_empty():
    reference = OUTPUTS_BY_LAYOUT["rcnn"] | {"3015": MASKS}
    empty_outputs = {name: values[:0] for name, values in reference.items()}
    assert evaluate_outputs(DetectionConfig("rcnn"), empty_outputs, reference).metrics["map"] == 0


def test_original_units_are_pixels_of_original_image():
    outputs = {"y": np.array([[[20, 20, 100, 60, 0.9, 1]]])}
    assert evaluate_outputs(DetectionConfig("yolov10", "original"), outputs).metrics["map"] == 100


@pytest.mark.parametrize("layout", sorted(OUTPUTS_BY_LAYOUT.keys() - {"yolov8", "yolov10"}))
def test_outputs_of_other_layout_raise_with_expected_shapes(layout):
    with pytest.raises(ModelError, match=r"expected .*, got 'y' \[1, 6, 8\]"):
        evaluate_outputs(DetectionConfig(layout), OUTPUTS_BY_LAYOUT["yolov8"])


@pytest.mark.parametrize("value", [0, np.nan])
@pytest.mark.parametrize("layout", OUTPUTS_BY_LAYOUT)
def test_metrics_are_zero_when_outputs_are_zero_or_nan(layout, value):
    reference = OUTPUTS_BY_LAYOUT[layout]
    outputs = {
        name: values * (value if values.dtype.kind == "f" else 0) for name, values in reference.items()
    }
    metrics = evaluate_outputs(DetectionConfig(layout), outputs, reference).metrics
    assert select_scores(metrics) == {"map": 0, "map50": 0, "box_agreement": 0}


def test_agreement_raises_when_float_model_has_no_confident_detection():
    config = DetectionConfig("yolov10", confidence=0.95)
    with pytest.raises(DataError, match=r"lower model\.detection\.confidence"):
        evaluate_outputs(config, OUTPUTS_BY_LAYOUT["yolov10"], ground_truth=GroundTruth())


def make_detections(scores, shift=0.0):
    """Return a row of unit squares that do not overlap, one for each of `scores`."""
    left = 2.0 * np.arange(len(scores)) + shift
    return np.column_stack([left, 0 * left, left + 1, 0 * left + 1, scores, 0 * left])


def evaluate_detections(detections, references, annotations=None):
    """Each argument has one array for each image."""
    pairs = [([actual], [expected]) for actual, expected in zip(detections, references, strict=True)]
    return run_evaluation(
        DetectionEvaluator(DetectionConfig("yolov10")),
        pairs,
        lambda index: GroundTruth(annotation=annotations and annotations[index]),
    )


def test_boxes_whose_scores_sink_below_confidence_lower_recall():
    reference = make_detections(np.linspace(0.9, 0.3, 51))
    sunken = reference * [1, 1, 1, 1, 0.6, 1]  # keeps every box and their order
    metrics = evaluate_detections([sunken], [reference]).metrics
    assert [metrics["box_recall"], metrics["box_agreement"]] == pytest.approx([100 * 41 / 51] * 2)
    assert metrics["box_precision"] == 100
    assert "agreement" not in metrics  # the released metric of that name was not thresholded


def test_boxes_whose_scores_rise_above_confidence_lower_precision():
    reference, risen = make_detections([0.9, 0.8, 0.1, 0.1]), make_detections([0.9, 0.8, 0.3, 0.3])
    metrics = evaluate_detections([risen], [reference]).metrics
    assert (metrics["box_recall"], metrics["box_precision"], metrics["box_agreement"]) == (100, 50, 50)


@pytest.mark.parametrize(
    ("detections", "expected"),
    [
        ([[0, 0, 1, 1, 0.9, 0], [0, 0, 1, 1, 0.8, 0]], (100, 50)),
        ([[0, 0, 1, 1, 0.9, 1]], (0, 0)),
        ([[0.4, 0, 1.4, 1, 0.9, 0]], (0, 0)),
    ],
    ids=["duplicate", "other_class", "low_iou"],
)
def test_box_matches_one_float_box_of_its_class(detections, expected):
    metrics = evaluate_detections([np.array(detections)], [make_detections([0.9])]).metrics
    assert (metrics["box_recall"], metrics["box_precision"]) == expected


def test_float_model_agrees_with_itself_on_crowded_image_with_duplicate_boxes():
    reference = make_detections(np.linspace(0.9, 0.3, 150))
    reference[1, :4] = reference[0, :4]
    metrics = evaluate_detections([reference], [reference]).metrics
    assert (metrics["box_agreement"], metrics["fidelity"]) == pytest.approx((100, 100))


def test_fidelity_ranks_wrong_scores_below_slightly_shifted_boxes():
    reference = make_detections([0.9] * 20)
    shifted = evaluate_detections([make_detections([0.9] * 20, shift=0.02)], [reference]).metrics
    sunken = evaluate_detections([make_detections([0.4] * 20)], [reference]).metrics
    assert shifted["box_agreement"] == sunken["box_agreement"] == 100
    assert get_fidelity(shifted | {"sqnr_db": 20}) > get_fidelity(sunken | {"sqnr_db": 25})


def test_intervals_of_flawless_engine_have_width_that_shrinks_with_sample_count():
    detections, annotation = make_detections([0.9]), np.array([[0.0, 0, 1, 1, 0, 0]])
    few, many = (
        evaluate_detections([detections] * count, [detections] * count, [annotation] * count).metrics
        for count in (5, 500)
    )
    assert few["drop"] == many["drop"] == 0
    assert few["drop_high"] > 20 > 1 > many["drop_high"] > 0
    assert few["box_agreement_low"] < 60 < 99 < many["box_agreement_low"] < 100


def test_intervals_are_wider_when_lost_boxes_share_an_image():
    reference = make_detections([0.9] * 10)
    annotations = [reference[:, [0, 1, 2, 3, 5, 5]]] * 20
    spread, clustered = (
        evaluate_detections(detections, [reference] * 20, annotations).metrics
        for detections in ([reference[1:]] * 20, [reference[:0]] * 2 + [reference] * 18)
    )
    for name in ("drop", "box_agreement"):
        assert 0 < spread[name] == pytest.approx(clustered[name])
        assert clustered[f"{name}_low"] < spread[f"{name}_low"] - 5


def test_drop_is_difference_of_map_and_mean_of_stored_losses():
    reference = make_detections([0.9, 0.8])
    annotations = [reference[:, [0, 1, 2, 3, 5, 5]]] + [np.zeros((0, 6))] * 2  # one image has all boxes
    result = evaluate_detections([reference[:1]] * 3, [reference] * 3, annotations)
    metrics = result.metrics
    assert 0 < metrics["drop"] == pytest.approx(metrics["map_float"] - metrics["map"])
    assert metrics["drop_low"] < metrics["drop"] == pytest.approx(result.arrays["drops"].mean())


def test_scores_that_sink_below_confidence_lower_box_f1_but_not_map():
    reference = make_detections([0.9, 0.6, 0.5, 0.4])
    annotations = [reference[:, [0, 1, 2, 3, 5, 5]]] * 20
    metrics = evaluate_detections(
        [reference * [1, 1, 1, 1, 0.3, 1]] * 20, [reference] * 20, annotations
    ).metrics
    names = ("drop", "box_f1", "box_f1_float", "box_f1_drop")
    assert [metrics[name] for name in names] == pytest.approx([0, 40, 100, 60])
    assert 50 < metrics["box_f1_drop_low"] < 60 <= metrics["box_f1_drop_high"]


def test_box_f1_ignores_crowds_and_the_detections_that_match_them():
    detections = make_detections([0.9, 0.8, 0.7])
    annotation = detections[:2, [0, 1, 2, 3, 5, 5]]
    annotation[1, 5] = 1
    metrics = evaluate_detections([detections], [detections], [annotation]).metrics
    assert metrics["box_f1"] == pytest.approx(200 / 3)
