"""NVIDIA Model Optimizer's entropy calibration."""

import numpy as np
import onnx
from modelopt.onnx.quantization import quantize

from benchmarks.speed.scripts.arguments import create_parser
from benchmarks.speed.scripts.images import load_images, read_image_list

BATCH_SIZE = 8  # the fastest of the batch sizes that were measured

if __name__ == "__main__":
    arguments = create_parser(__doc__).parse_args()
    image_paths, _ = read_image_list(arguments.list_path, arguments.sizes[-1])
    images = np.concatenate(load_images(image_paths))
    input_name = onnx.load(arguments.model_path).graph.input[0].name
    quantize(
        str(arguments.model_path),
        calibration_data=images,
        calibration_method="entropy",
        calibration_shapes=f"{input_name}:{BATCH_SIZE}x3x224x224",
        calibration_eps=["cpu"],
        high_precision_dtype="fp32",  # skips the conversion to FP16
        output_path=str(arguments.output_directory / "entropy.onnx"),
    )
