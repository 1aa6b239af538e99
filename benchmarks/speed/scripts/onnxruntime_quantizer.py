"""ONNX Runtime's quantizer. The images are decoded once, and trials run concurrently, one on each core."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization import CalibrationMethod, QuantType
from onnxruntime.quantization.calibrate import save_tensors_data

from benchmarks.speed.scripts.arguments import create_parser
from benchmarks.speed.scripts.images import CORE_COUNT, load_images, read_image_list

# algorithm -> (method, percentile). ONNX Runtime has no MSE method, so a second percentile replaces it.
METHODS = {
    "minmax": (CalibrationMethod.MinMax, None),
    "entropy2": (CalibrationMethod.Entropy, None),
    "percentile": (CalibrationMethod.Percentile, 99.99),
    "mse": (CalibrationMethod.Percentile, 99.999),
}
# The fastest of the settings that were measured. Without a stride, every activation is kept in memory.
STRIDE = 4
OP_TYPES = ["Conv", "Gemm", "MatMul"]
SYMMETRIC = False


class ImageReader(quantization.CalibrationDataReader):
    def __init__(self, input_name: str, images: list[np.ndarray]) -> None:
        self._input_name, self._images = input_name, images
        self.set_range(0, len(self))

    def __len__(self) -> int:
        return len(self._images)

    def set_range(self, start_index: int, end_index: int) -> None:
        self._remaining_images = iter(self._images[start_index:end_index])

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(({self._input_name: image} for image in self._remaining_images), None)


def create_model_link(model_path: Path, output_path: Path) -> Path:
    """Link to `model_path` under a unique name: the quantizer names a temporary file after its input."""
    (link_path := output_path.with_suffix(".float")).symlink_to(model_path)
    return link_path


def quantize_model(model_path: Path, output_path: Path, algorithm: str, reader: ImageReader | None) -> None:
    """If `reader` is None, use the ranges in the JSON file beside `output_path`."""
    method, percentile = METHODS[algorithm]
    quantization.quantize_static(
        create_model_link(model_path, output_path),
        output_path,
        reader,
        op_types_to_quantize=OP_TYPES,
        per_channel=True,
        reduce_range=True,  # otherwise the integer kernels saturate on a CPU without VNNI
        activation_type=QuantType.QUInt8,  # selects the fastest kernels
        calibrate_method=method,
        extra_options={"CalibStridedMinMax": STRIDE, "CalibTensorRangeSymmetric": SYMMETRIC}
        | ({"CalibPercentile": percentile} if percentile else {}),
        calibration_cache_path=output_path.with_suffix(".json"),
    )


def quantize_in_one_pass(
    model_path: Path, output_directory: Path, algorithms: list[str], sizes: list[int], reader: ImageReader
) -> None:
    """Call one calibrator directly, so that one pass serves all `sizes` and `algorithms` of its method."""
    augmented_path, method = output_directory / algorithms[0], METHODS[algorithms[0]][0]
    calibrator = quantization.create_calibrator(
        create_model_link(model_path, augmented_path),
        OP_TYPES,
        augmented_path,
        method,
        extra_options={"symmetric": SYMMETRIC},
    )
    for previous_size, size in pairwise([0, *sizes]):
        for start_index in range(previous_size, size, STRIDE):
            reader.set_range(start_index, start_index + STRIDE)
            calibrator.collect_data(reader)
        for algorithm in algorithms:
            if percentile := METHODS[algorithm][1]:
                calibrator.collector.percentile = percentile
            output_path = output_directory / f"{algorithm}-{size}.int8.onnx"
            save_tensors_data(calibrator.compute_data(), output_path.with_suffix(".json"))
            quantize_model(model_path, output_path, algorithm, None)


def main(
    model_path: Path,
    list_path: Path,
    output_directory: Path,
    algorithms: list[str],
    sizes: list[int],
    share_passes: bool,
) -> None:
    images = load_images(read_image_list(list_path, sizes[-1])[0])
    input_name = onnx.load(model_path).graph.input[0].name

    def run_trial(trial: tuple[int, str]) -> None:
        size, algorithm = trial
        output_path = output_directory / f"{algorithm}-{size}.int8.onnx"
        quantize_model(model_path, output_path, algorithm, ImageReader(input_name, images[:size]))

    def run_method_trials(method: CalibrationMethod) -> None:
        method_algorithms = [algorithm for algorithm in algorithms if METHODS[algorithm][0] == method]
        reader = ImageReader(input_name, images)
        quantize_in_one_pass(model_path, output_directory, method_algorithms, sizes, reader)

    slowest_first = algorithms[::-1]
    with ThreadPoolExecutor(CORE_COUNT) as pool:
        if share_passes:
            methods = dict.fromkeys(METHODS[algorithm][0] for algorithm in slowest_first)
            list(pool.map(run_method_trials, methods))
        else:
            list(pool.map(run_trial, product(sizes[::-1], slowest_first)))


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--share-passes", action="store_true", help="run one pass for each method")
    main(**vars(parser.parse_args()))
