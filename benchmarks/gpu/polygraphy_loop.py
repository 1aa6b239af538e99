"""The reference for compare.py: an optimized Polygraphy loop that builds an FP16 and 12 INT8 engines.

It runs in one process, decodes each image once, and reuses one builder and one timing cache.

python benchmarks/gpu/polygraphy_loop.py MODEL.onnx IMAGENET_DIRECTORY OUTPUT_DIRECTORY
"""

import itertools
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tensorrt as trt
from PIL import Image
from polygraphy.backend.trt import (
    Calibrator,
    CreateConfig,
    Profile,
    TrtRunner,
    engine_bytes_from_network,
    engine_from_bytes,
    get_trt_logger,
)

BATCH_SIZE, SIZES, SEEDS, TIMING_SECONDS = 32, (64, 128, 256), (0, 1), 0.7
ALGORITHMS = {"entropy2": trt.IInt8EntropyCalibrator2, "minmax": trt.IInt8MinMaxCalibrator}
MEAN, STD = np.array([0.485, 0.456, 0.406], "f"), np.array([0.229, 0.224, 0.225], "f")


def load_dataset(list_path: Path) -> tuple[Any, Any]:
    def load_image(name: str) -> Any:
        image = (
            Image.open(list_path.parent / name).convert("RGB").resize((224, 224), Image.Resampling.BILINEAR)
        )
        return ((np.asarray(image, "f") / 255 - MEAN) / STD).transpose(2, 0, 1)

    names, labels = zip(*(line.split("\t") for line in list_path.read_text().splitlines()), strict=True)
    with ThreadPoolExecutor() as pool:
        return np.ascontiguousarray(np.stack(list(pool.map(load_image, names)))), np.array(labels, int)


def main(model_path: Path, data_directory: Path, output_directory: Path) -> None:
    calibration_images, _ = load_dataset(data_directory / "calib.tsv")
    images, labels = load_dataset(data_directory / "eval.tsv")
    builder, timing_cache_path = trt.Builder(get_trt_logger()), str(output_directory / "timing.cache")

    def run_trial(name: str, samples: Any = None, calibrator_class: Any = None) -> None:
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH))
        parser = trt.OnnxParser(network, get_trt_logger())
        parser.parse_from_file(str(model_path))
        input_name, shape, calibrator = network.get_input(0).name, (BATCH_SIZE, 3, 224, 224), None
        if samples is not None:
            batches = [{input_name: batch} for batch in samples.reshape(-1, *shape)]
            calibrator = Calibrator(
                batches, cache=str(output_directory / f"{name}.cache"), BaseClass=calibrator_class
            )
        config = CreateConfig(
            fp16=True,
            tf32=True,
            int8=calibrator is not None,
            calibrator=calibrator,
            profiles=[Profile().add(input_name, shape, shape, shape)],
            load_timing_cache=timing_cache_path,
            tactic_sources=[trt.TacticSource.EDGE_MASK_CONVOLUTIONS, trt.TacticSource.JIT_CONVOLUTIONS],
        )
        plan = bytes(
            engine_bytes_from_network((builder, network, parser), config, save_timing_cache=timing_cache_path)
        )
        (output_directory / f"{name}.engine").write_bytes(plan)
        with TrtRunner(engine_from_bytes(plan)) as runner:
            outputs = (runner.infer({input_name: batch}) for batch in images.reshape(-1, *shape))
            predictions = np.concatenate(
                [next(iter(batch_outputs.values())).argmax(axis=1) for batch_outputs in outputs]
            )
            latencies, deadline = [], time.perf_counter() + TIMING_SECONDS
            while time.perf_counter() < deadline:
                runner.infer({input_name: images[:BATCH_SIZE]})
                latencies.append(1000 * runner.last_inference_time())
        with (output_directory / "results.jsonl").open("a") as file:
            record = {"name": name, "top1": 100 * np.mean(predictions == labels), "ms": np.median(latencies)}
            print(json.dumps(record), file=file)

    run_trial("fp16")
    for (name, calibrator_class), size, seed in itertools.product(ALGORITHMS.items(), SIZES, SEEDS):
        sample_indices = np.random.default_rng(seed).permutation(len(calibration_images))[:size]
        run_trial(f"{name}-{size}-{seed}", calibration_images[sample_indices], calibrator_class)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
