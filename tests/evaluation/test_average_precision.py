import numpy as np
import pytest

from orchestrator.evaluation.average_precision import MatchRecords

COCO = pytest.importorskip("pycocotools.coco").COCO
COCOeval = pytest.importorskip("pycocotools.cocoeval").COCOeval

IMAGE_COUNT, BOX_COUNT = 12, 90


@pytest.mark.parametrize("image_indices", [None, [1, 4, 5, 10]], ids=["all_images", "subset"])
@pytest.mark.parametrize("detection_count", [90, 900])
@pytest.mark.parametrize("seed", range(3))
def test_average_precision_of_normalized_boxes_matches_pycocotools(seed, detection_count, image_indices):
    """With crowds, duplicates, tied scores, and for 900 detections more than 100 in one image and class."""
    generator = np.random.default_rng(seed)
    image_sizes = np.tile(generator.integers(200, 600, (IMAGE_COUNT, 2)), 2)
    true_images, true_classes = (generator.integers(0, count, BOX_COUNT) for count in (IMAGE_COUNT, 4))
    true_boxes = generator.uniform([0, 0, 40, 40], 100, (BOX_COUNT, 4))
    is_crowd = generator.random(BOX_COUNT) < 0.1
    true_images[:6], true_classes[:6] = 4, 0
    sources = generator.integers(0, BOX_COUNT, detection_count)
    sources[300:] %= 6
    boxes = true_boxes[sources] + generator.normal(0, 4, (detection_count, 4))
    images, scores = true_images[sources], generator.random(detection_count).round(2)
    is_misclassified = generator.random(detection_count) < 0.2
    classes = np.where(is_misclassified, generator.integers(0, 5, detection_count), true_classes[sources])

    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": [{"id": i} for i in range(IMAGE_COUNT)],
        "categories": [{"id": i} for i in range(5)],
        "annotations": [
            {"id": i + 1, "image_id": true_images[i], "category_id": true_classes[i], "iscrowd": is_crowd[i]}
            | {"bbox": list(true_boxes[i]), "area": true_boxes[i, 2:].prod()}
            for i in range(BOX_COUNT)
        ],
    }
    coco.createIndex()
    expected = COCOeval(coco, coco.loadRes(np.column_stack([images, boxes, scores, classes])), "bbox")
    expected.params.imgIds = image_indices or expected.params.imgIds
    expected.evaluate(), expected.accumulate(), expected.summarize()

    def split_normalized_rows(image_ids, coco_boxes, *columns):
        corners = np.hstack([coco_boxes[:, :2], coco_boxes[:, :2] + coco_boxes[:, 2:]])
        rows = np.column_stack([corners / image_sizes[image_ids], *columns])
        return [rows[image_ids == image_id] for image_id in range(IMAGE_COUNT)]

    detections = split_normalized_rows(images, boxes, scores, classes)
    records = MatchRecords(
        [rows[np.argsort(-rows[:, 4], kind="stable")] for rows in detections],
        split_normalized_rows(true_images, true_boxes, true_classes, is_crowd),
    )
    actual = records.compute_average_precision(image_indices)
    assert 5 < actual.mean() < 90
    assert [actual.mean(), actual[0], actual[5]] == pytest.approx(100 * expected.stats[:3], abs=1e-9)
