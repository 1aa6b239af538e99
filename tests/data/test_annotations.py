import json

import numpy as np
import pytest
from PIL import Image

from orchestrator.config.schema import DetectionConfig
from orchestrator.data.annotations import count_annotations, read_boxes, read_masks
from orchestrator.data.images import ResizeTransform
from orchestrator.data.listing import list_images
from orchestrator.errors import DataError


def test_yolo_labels_may_be_boxes_polygons_or_absent(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbf11 0.5 0.5 0.2 0.4\r\n\r\n0 0.1 0.2 0.3 0.2 0.2 0.6\r\n")
    first, second = read_boxes(tmp_path, ["val/a.jpg", "b.jpg"], DetectionConfig(class_ids="coco91"), None)
    assert first == pytest.approx(np.array([[0.4, 0.3, 0.6, 0.7, 13, 0], [0.1, 0.2, 0.3, 0.6, 1, 0]]))
    assert second.shape == (0, 6)


@pytest.mark.parametrize("line", ["0 320 240 10 10", "cat 0.5 0.5 0.1 0.1", "0 0.5 0.5 0.1", "0 nan 0 0 0"])
def test_invalid_yolo_line_error_names_file_and_line(tmp_path, line):
    (tmp_path / "a.txt").write_text(f"0 0.5 0.5 0.1 0.1\n{line}")
    with pytest.raises(DataError, match=r"a\.txt, line 2"):
        read_boxes(tmp_path, ["a.jpg"], DetectionConfig(), None)


def test_parent_directories_disambiguate_images_with_same_stem(tmp_path):
    for label, name in enumerate(["day", "night"]):
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.txt").write_text(f"{label} 0.5 0.5 1 1")
    boxes = read_boxes(tmp_path, ["night/1.jpg", "day/1.jpg", "dusk/1.jpg"], DetectionConfig(), None)
    assert [image_boxes[:, 4].tolist() for image_boxes in boxes] == [[1], [0], []]
    with pytest.raises(DataError, match=r"no \.txt file named like an image"):
        read_boxes(tmp_path, ["2.jpg"], DetectionConfig(), None)


@pytest.mark.parametrize(
    ("detection", "class_names", "expected"),
    [
        (DetectionConfig("detr"), None, 7),
        (DetectionConfig("yolov8"), None, 1),
        (DetectionConfig("rcnn", class_ids="from_1"), None, 2),
        (DetectionConfig("rcnn", class_ids=[9, 4]), None, 4),
        (DetectionConfig("yolov8"), ["Dog", "cat"], 0),
    ],
)
def test_coco_categories_map_to_model_class_ids(tmp_path, detection, class_names, expected):
    coco = {
        "images": [{"id": 5, "file_name": "a.jpg ", "width": 200, "height": 100}],
        "annotations": [{"image_id": 5, "category_id": 7, "bbox": [20, 20, 80, 30], "iscrowd": 1}],
        "categories": [{"id": 7, "name": "dog"}, {"id": 3, "name": "cat"}],
    }
    (path := tmp_path / "coco.json").write_text(json.dumps(coco))
    assert read_boxes(path, ["a.jpg"], detection, class_names)[0].tolist() == [
        [0.1, 0.2, 0.5, 0.5, expected, 1]
    ]
    with pytest.raises(DataError, match=r"does not list the image b\.jpg"):
        read_boxes(path, ["b.jpg"], detection, class_names)


def test_coco_file_as_image_source_error_names_annotations_setting(tmp_path):
    (tmp_path / "coco.json").write_text("{}")
    with pytest.raises(DataError, match=r"goes in model\.annotations"):
        list_images(tmp_path / "coco.json")


def test_read_masks_crops_like_the_image_and_rejects_colour_masks(tmp_path):
    mask = Image.fromarray(np.uint8([[1, 2, 3, 4]] * 2))
    mask.putpalette(list(range(30)))
    mask.save(tmp_path / "a.png")
    mask.convert("RGB").save(tmp_path / "b.png")
    masks = read_masks(tmp_path, ["a.jpg", "b.jpg"], [ResizeTransform(-4, 0, 16, 8, 8, 8, 4, 2)] * 2)
    assert next(masks).tolist() == [[2, 3]] * 2
    with pytest.raises(DataError, match=r"b\.png holds colours"):
        next(masks)


def test_yolo_labels_with_one_stem_in_sibling_trees_match_their_images(tmp_path):
    for label, camera in enumerate(["cam1", "cam2"]):
        (tmp_path / camera / "labels").mkdir(parents=True)
        (tmp_path / camera / "labels/cafe\u0301.txt").write_text(f"{label} 0.5 0.5 1 1\n" * (label + 1))
    names = ["cam2/images/caf\u00e9.jpg", "cam1/images/caf\u00e9.jpg", "cam1/images/empty.jpg"]
    boxes = read_boxes(tmp_path, names, DetectionConfig(), None)
    assert [image_boxes[:, 4].tolist() for image_boxes in boxes] == [[1, 1], [0], []]
    assert count_annotations(boxes, are_boxes=True) == {"box_count": 3, "annotated_count": 2}


def read_coco_box_counts(tmp_path, image_ids, box_image_ids, categories=((1, "cat"),), **box_fields):
    """Write a COCO file whose images are 0.jpg, 1.jpg and so on, and return the box count of each."""
    names = [f"{index}.jpg" for index in range(len(image_ids))]
    coco = {
        "images": [
            {"id": image_id, "file_name": name, "width": 8, "height": 8}
            for image_id, name in zip(image_ids, names, strict=True)
        ],
        "annotations": [
            {"image_id": image_id, "category_id": 1, "bbox": [0, 0, 4, 4]} | box_fields
            for image_id in box_image_ids
        ],
        "categories": [{"id": category_id, "name": name} for category_id, name in categories],
    }
    (path := tmp_path / "coco.json").write_text(json.dumps(coco))
    return [len(boxes) for boxes in read_boxes(path, names, DetectionConfig("yolov8"), None)]


@pytest.mark.parametrize(
    ("image_ids", "box_image_ids"),
    [([1, 2], [1, "2", 2]), (["1", "002"], [1, 2, 2.0]), (["a", "b"], ["a", "b", "b", "removed"])],
)
def test_coco_image_ids_match_as_numbers_or_strings(tmp_path, image_ids, box_image_ids):
    assert read_coco_box_counts(tmp_path, image_ids, box_image_ids) == [1, 2]


@pytest.mark.parametrize("is_crowd", [None, 0.0, "0", False])
def test_coco_numbers_may_be_strings_and_categories_may_repeat(tmp_path, is_crowd):
    fields = {"category_id": "1", "bbox": ["0", "0", "4.5", "4"], "iscrowd": is_crowd}
    assert read_coco_box_counts(tmp_path, [1], [1], [(1, "cat"), ("1", "cat")], **fields) == [1]


@pytest.mark.parametrize(
    ("image_ids", "options", "message"),
    [
        ([2, "2"], {}, r"the images 0\.jpg and 1\.jpg both have the id '2'"),
        ([2], {"categories": [(1, "cat"), (1, "dog")]}, "the categories cat and dog both have the id 1"),
        (["img_2"], {}, r"image_id '2', .* while 0\.jpg has no box"),
        ([2], {"bbox": [4, 4, -2, 2]}, r"annotations\[0\]: expected a bbox"),
    ],
)
def test_inconsistent_coco_file_raises_with_the_values(tmp_path, image_ids, options, message):
    with pytest.raises(DataError, match=message):
        read_coco_box_counts(tmp_path, image_ids, [2], **options)
