"""Ground-truth boxes (COCO, YOLO) and segmentation masks, matched to images by file name."""

import math
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import msgspec
import numpy as np

from orchestrator.config.schema import DetectionConfig
from orchestrator.data.images import ResizeTransform, open_image
from orchestrator.data.labels import match_class_names
from orchestrator.data.listing import list_visible_files
from orchestrator.data.matching import match_annotations
from orchestrator.data.yolo import read_yolo_labels
from orchestrator.errors import DataError
from orchestrator.limits import check_file_size
from orchestrator.tensors import Array

_ImageId: TypeAlias = int | str

# COCO numbers its 80 classes from 1 to 90, with these gaps.
_COCO91_IDS = [number for number in range(1, 91) if number not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]


@dataclass
class _CocoImage:
    id: _ImageId
    file_name: str
    width: float
    height: float


@dataclass
class _CocoBox:
    image_id: _ImageId
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: float | bool | None = None


@dataclass
class _CocoCategory:
    id: int
    name: str


@dataclass
class _CocoFile:
    images: list[_CocoImage]
    annotations: list[_CocoBox]
    categories: list[_CocoCategory]


def read_boxes(
    path: Path, image_names: list[str], detection: DetectionConfig, class_names: list[str] | None
) -> list[Array]:
    """Read a COCO file or a directory of YOLO labels.

    Return an array [boxes, 6] for each image: left, top, right and bottom as fractions of the image, the
    model's class id, and the crowd flag.
    """
    if not path.is_dir():
        return _read_coco_boxes(path, image_names, detection, class_names)
    # By YOLO's convention, an image without a label file has no objects.
    label_paths = find_annotation_files(path, ".txt", image_names)
    boxes_by_image = read_yolo_labels(label_paths, detection.label_format or None)
    class_count = 1 + int(max(boxes[:, 4].max(initial=0) for boxes in boxes_by_image))
    class_ids = np.array(_resolve_class_ids(detection, class_count))
    for boxes in boxes_by_image:
        boxes[:, 4] = class_ids[boxes[:, 4].astype(int)]
    return boxes_by_image


def read_masks(directory: Path, image_names: list[str], transforms: list[ResizeTransform]) -> Iterator[Array]:
    """Yield each image's mask of class ids, cropped to the visible region of its transform."""
    if not directory.is_dir():
        raise _create_error(
            f"{directory} is not a directory. Masks are PNG files, each named like its image."
        )
    mask_paths = find_annotation_files(directory, ".png", image_names)
    for image_name, mask_path, transform in zip(image_names, mask_paths, transforms, strict=True):
        if mask_path is None:
            raise _create_error(f"{directory} has no mask for {image_name}.")
        try:
            with open_image(mask_path) as image:
                mask = np.atleast_3d(np.asarray(image))[..., : 3 if image.mode.startswith("RGB") else 1]
        except DataError as error:
            raise _create_error(str(error)) from None
        if (mask != mask[..., :1]).any():
            raise _create_error(
                f"{mask_path} holds colours. Save class numbers, as a grey or a palette image."
            )
        left, top, right, bottom = np.rint(transform.visible_region * (mask.shape[1::-1] * 2)).astype(int)
        yield mask[top:bottom, left:right, 0]


def count_annotations(annotations: Iterable[Array], *, are_boxes: bool) -> dict[str, int]:
    """Return the number of boxes or masks, and of images that have any, from each image's annotation."""
    counts = [len(annotation) if are_boxes else 1 for annotation in annotations]
    return {
        "box_count" if are_boxes else "mask_count": sum(counts),
        "annotated_count": sum(map(bool, counts)),
    }


def find_annotation_files(
    directory: Path, suffix: str | tuple[str, ...], image_names: list[str]
) -> list[Path | None]:
    """Return for each image the file under `directory` that is named like it and ends with `suffix`."""
    suffixes = (suffix,) if isinstance(suffix, str) else suffix
    file_names = [name for name in list_visible_files(directory) if name.lower().endswith(suffixes)]
    indices = match_annotations(image_names, file_names)
    if all(index is None for index in indices):
        raise _create_error(
            f"{directory} has no {' or '.join(suffixes)} file named like an image, as "
            f"{Path(image_names[0]).stem}{suffixes[0]}."
        )
    return [None if index is None else directory / file_names[index] for index in indices]


def _create_error(problem: str) -> DataError:
    return DataError(f"model.annotations: {problem}")


def _resolve_class_ids(detection: DetectionConfig, class_count: int) -> list[int]:
    """Return the model's id for each of the annotations' `class_count` classes."""
    presets = {
        "from_0": list(range(class_count)),
        "from_1": list(range(1, class_count + 1)),
        "coco91": _COCO91_IDS,
    }
    setting = detection.class_ids or "from_0"
    class_ids = presets[setting] if isinstance(setting, str) else setting
    if len(class_ids) < class_count:
        raise _create_error(
            f"there are {class_count} classes, but model.detection.class_ids covers {len(class_ids)}."
        )
    return class_ids


def _read_coco_boxes(
    path: Path, image_names: list[str], detection: DetectionConfig, class_names: list[str] | None
) -> list[Array]:
    coco = _read_coco_file(path)
    boxes_by_image_id = _group_coco_boxes(path, coco, _map_coco_categories(coco, detection, class_names))
    indices = match_annotations(image_names, [image.file_name.strip() for image in coco.images])
    boxes_by_image = []
    for name, index in zip(image_names, indices, strict=True):
        image = None if index is None else coco.images[index]
        if image is None or not (0 < image.width < math.inf and 0 < image.height < math.inf):
            raise _create_error(f"{path} does not list the image {name} with its size.")
        divisors = [image.width, image.height, image.width, image.height, 1, 1]
        boxes_by_image.append(np.reshape(boxes_by_image_id.get(image.id, []), (-1, 6)) / divisors)

    # A file may keep the boxes of images that were removed from it. That is unambiguous only if they
    # cannot be those of an evaluation image.
    listed_ids = {image.id for image in coco.images}
    unlisted_ids = [image_id for image_id in boxes_by_image_id if image_id not in listed_ids]
    empty_names = [name for name, boxes in zip(image_names, boxes_by_image, strict=True) if not len(boxes)]
    if unlisted_ids and empty_names:
        raise _create_error(
            f"{path} has boxes with the image_id {unlisted_ids[0]!r}, which is not the id of any of its "
            f"images, while {empty_names[0]} has no box. Correct that image_id, or remove those boxes."
        )
    return boxes_by_image


def _read_coco_file(path: Path) -> _CocoFile:
    """Decode `path`, in which numbers may be strings, and check that its ids are unique."""
    content = check_file_size(path).read_bytes().removeprefix(BOM_UTF8)
    try:
        coco = msgspec.json.decode(content, type=_CocoFile, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _create_error(
            f"{path} is neither a directory of YOLO labels nor a COCO JSON file in UTF-8: {error}"
        ) from None
    for image in coco.images:
        image.id = _normalize_image_id(image.id)
    for box in coco.annotations:
        box.image_id = _normalize_image_id(box.image_id)
    # Concatenated files repeat a category with its name, which loses nothing.
    coco.categories = list({(category.id, category.name): category for category in coco.categories}.values())
    names_and_ids_by_key: dict[str, list[tuple[str, _ImageId]]] = {
        "images": [(image.file_name, image.id) for image in coco.images],
        "categories": [(category.name, category.id) for category in coco.categories],
    }
    for key, names_and_ids in names_and_ids_by_key.items():
        for repeated_id, count in Counter(item_id for _, item_id in names_and_ids).most_common(1):
            if count > 1:
                first, second, *_ = (name for name, item_id in names_and_ids if item_id == repeated_id)
                raise _create_error(
                    f"{path}: the {key} {first} and {second} both have the id {repeated_id!r}, so their "
                    "boxes cannot be told apart. Give each its own id."
                )
    return coco


def _normalize_image_id(image_id: _ImageId) -> str:
    """Return one value for 2, "2" and "002"."""
    text = str(image_id).strip()
    return (text.lstrip("0") or "0") if text.isdecimal() else text


def _group_coco_boxes(
    path: Path, coco: _CocoFile, class_ids: dict[int, int]
) -> dict[_ImageId, list[list[float]]]:
    """Return, by image id, rows of corners in pixels, the model's class id and the crowd flag."""
    boxes_by_image_id: dict[_ImageId, list[list[float]]] = {}
    for index, box in enumerate(coco.annotations):
        if box.category_id not in class_ids:
            raise _create_error(f"{path} has a box of category {box.category_id}, which it does not list.")
        left, top, width, height = box.bbox
        if min(width, height) < 0 or not math.isfinite(sum(box.bbox)):
            raise _create_error(
                f"{path}, annotations[{index}]: expected a bbox of left, top, width and height, got "
                f"{list(box.bbox)}."
            )
        boxes_by_image_id.setdefault(box.image_id, []).append(
            [left, top, left + width, top + height, class_ids[box.category_id], bool(box.iscrowd)]
        )
    return boxes_by_image_id


def _map_coco_categories(
    coco: _CocoFile, detection: DetectionConfig, class_names: list[str] | None
) -> dict[int, int]:
    """Return the model's class id for each category id."""
    if detection.class_ids is None and class_names is not None:
        used_ids = {box.category_id for box in coco.annotations}
        names = {category.id: category.name for category in coco.categories if category.id in used_ids}
        index_by_name = match_class_names(list(names.values()), class_names)
        return {category_id: index_by_name[name] for category_id, name in names.items()}
    category_ids = sorted(category.id for category in coco.categories)
    if detection.class_ids is not None or str(detection.layout).startswith("yolo"):
        return dict(zip(category_ids, _resolve_class_ids(detection, len(category_ids)), strict=False))
    return {category_id: category_id for category_id in category_ids}
