import numpy as np
import pytest

from orchestrator.data.images import ResizeTransform
from orchestrator.errors import DataError
from orchestrator.evaluation.evaluator import GroundTruth, run_evaluation
from orchestrator.evaluation.segmentation import SegmentationEvaluator
from tests.evaluation.samples import evaluate_sample

CLASSES = np.array([[0, 1, 1], [1, 0, 0]])
MASK = np.uint8([[0, 0, 1], [1, 255, 0]])
SCORES = np.eye(2)[CLASSES][None]


def evaluate_output(output, mask=MASK, ignore_index=255, transform=None):
    outputs = {"y": output}
    evaluator = SegmentationEvaluator(outputs, ignore_index, channels_last=output is SCORES)
    return evaluate_sample(evaluator, outputs, outputs, GroundTruth("a.png", transform, mask)).metrics


@pytest.mark.parametrize(
    "output",
    [
        SCORES,
        SCORES.transpose(0, 3, 1, 2),
        CLASSES[None],
        CLASSES[None, None] - 0.7,
        0.1 + 0.8 * CLASSES[None],
    ],
    ids=["nhwc", "nchw", "classes", "logit", "probability"],
)
def test_metrics_exclude_ignored_pixels(output):
    metrics = evaluate_output(output)
    assert [metrics[name] for name in ("miou", "pixel_accuracy", "mask_agreement")] == pytest.approx(
        [200 / 3, 80, 100]
    )


def test_miou_excludes_letterbox_padding():
    padded = np.pad(CLASSES, [(1, 1), (0, 0)], constant_values=1)[None]
    assert evaluate_output(padded, CLASSES, transform=ResizeTransform(0, 1, 3, 2, 3, 4, 3, 2))["miou"] == 100


def test_black_and_white_mask_raises_when_white_is_ignored():
    with pytest.raises(DataError, match="ignore_index=-1"):
        evaluate_output(SCORES, 255 * CLASSES)
    assert evaluate_output(SCORES, 255 * CLASSES, ignore_index=-1)["miou"] == 100


def test_mask_class_out_of_range_raises_with_image_name():
    with pytest.raises(DataError, match=r"a\.png contains 7"):
        evaluate_output(SCORES, 7 * CLASSES)


def evaluate_class_maps(class_maps):
    """Compare each of `class_maps` with a float model that predicts CLASSES, which is also every mask."""
    evaluator = SegmentationEvaluator({"y": CLASSES[None]}, 255, channels_last=False)
    pairs = [([class_map] * 2, [CLASSES] * 2) for class_map in class_maps]
    return run_evaluation(evaluator, pairs, lambda _: GroundTruth(annotation=CLASSES)).metrics


def test_intervals_of_flawless_engine_have_width_that_shrinks_with_sample_count():
    few, many = evaluate_class_maps([CLASSES] * 5), evaluate_class_maps([CLASSES] * 400)
    assert few["drop_high"] > 10 > 1 > many["drop_high"] > many["drop"] == 0
    assert few["mask_agreement_low"] < 80 < 98 < many["mask_agreement_low"] < 100


def test_intervals_are_wider_when_wrong_pixels_share_an_image():
    one_error = np.array([[0, 0, 1], [1, 0, 0]])
    spread = evaluate_class_maps([one_error] * 18 + [CLASSES] * 42)
    clustered = evaluate_class_maps([0 * CLASSES] * 6 + [CLASSES] * 54)
    assert spread["drop"] == pytest.approx(100 - (100 * 162 / 180 + 100 * 180 / 198) / 2)
    assert spread["fidelity"] == pytest.approx(100 - spread["drop"])
    for name in ("drop", "mask_agreement"):
        assert spread[name] == pytest.approx(clustered[name])
        assert clustered[f"{name}_low"] < spread[f"{name}_low"] < spread[name]


def compute_mask_agreement(class_maps, float_class_maps):
    evaluator = SegmentationEvaluator({"y": CLASSES[None]}, 255, channels_last=False)
    metrics = run_evaluation(
        evaluator, zip(class_maps[:, None], float_class_maps[:, None], strict=True)
    ).metrics
    assert "agreement" not in metrics  # the released metric of that name was not weighted
    return metrics["mask_agreement"]


@pytest.mark.parametrize("foreground_height", [0, 32])
def test_isolated_pixels_of_absent_classes_barely_lower_mask_agreement(foreground_height):
    class_maps = np.zeros((200, 64, 64), int)
    class_maps[:, :foreground_height] = 1
    float_class_maps = class_maps.copy()
    float_class_maps[:3, 0, 0] = [10, 11, 12]
    assert 98 < compute_mask_agreement(class_maps, float_class_maps) < 100


def test_losing_a_small_foreground_class_halves_mask_agreement():
    float_class_maps = np.zeros((20, 256, 256), int)
    float_class_maps[::4, :3, :3] = 1
    assert compute_mask_agreement(0 * float_class_maps, float_class_maps) == pytest.approx(50, abs=0.01)
