"""Run models over a list of images, and print each model's top-1 accuracy."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.speed.scripts.images import CORE_COUNT, load_image, load_images, read_image_list


def classify_images(model_path: Path, images: list[Path] | list[np.ndarray]) -> list[int]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # one image for each core is faster than all cores on one batch
    session = onnxruntime.InferenceSession(model_path, options, providers=["CPUExecutionProvider"])
    input_name = session.get_inputs()[0].name

    def predict_class(image: Path | np.ndarray) -> int:
        pixels = load_image(image) if isinstance(image, Path) else image
        return session.run(None, {input_name: pixels})[0].argmax()

    with ThreadPoolExecutor(CORE_COUNT) as pool:
        return list(pool.map(predict_class, images))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("list_path", type=Path)
    parser.add_argument("image_count", type=int)
    parser.add_argument("model_paths", type=Path, nargs="+")
    arguments = parser.parse_args()
    image_paths, labels = read_image_list(arguments.list_path, arguments.image_count)
    images = load_images(image_paths) if len(arguments.model_paths) > 1 else image_paths
    for model_path in arguments.model_paths:
        print(model_path.name, f"{100 * np.mean(classify_images(model_path, images) == labels):.1f}")
