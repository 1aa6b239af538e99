"""Image loading that is equivalent to `preprocess=imagenet`, and needs only NumPy and Pillow."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

CORE_COUNT = len(os.sched_getaffinity(0))
_MEAN = np.array([0.485, 0.456, 0.406], np.float32).reshape(3, 1, 1)
_STD = np.array([0.229, 0.224, 0.225], np.float32).reshape(3, 1, 1)


def read_image_list(list_path: Path, image_count: int | None = None) -> tuple[list[Path], np.ndarray]:
    """Return the paths and labels of the first `image_count` lines of the TSV file `list_path`."""
    rows = [line.split("\t") for line in list_path.read_text().splitlines()][:image_count]
    return [list_path.parent / name for name, _ in rows], np.array([int(label) for _, label in rows])


def load_image(path: Path) -> np.ndarray:
    with Image.open(path) as file:
        image = file.convert("RGB")
    width, height = (256 * side // min(image.size) for side in image.size)
    left, top = round((width - 224) / 2), round((height - 224) / 2)
    image = image.resize((width, height), Image.Resampling.BILINEAR).crop((left, top, left + 224, top + 224))
    pixels = np.ascontiguousarray(np.asarray(image).transpose(2, 0, 1), np.float32)
    return ((pixels / 255 - _MEAN) / _STD)[None]


def load_images(paths: list[Path]) -> list[np.ndarray]:
    with ThreadPoolExecutor(CORE_COUNT) as pool:
        return list(pool.map(load_image, paths))
