"""The orchestrator's calibration in one process: the functions that its steps call, without the store.

The public `calibrate_model` is not used, because it takes one size, and a sweep serves all in one pass.
"""

# ruff: noqa: E402
from orchestrator.process import configure_process

configure_process()  # as in a step process; it must precede the import of NumPy

from itertools import product
from pathlib import Path

from benchmarks.speed.scripts.arguments import create_parser
from orchestrator.config.schema import Algorithm, CalibrationConfig, PreprocessConfig
from orchestrator.data.dataset import open_dataset
from orchestrator.data.index import build_index
from orchestrator.data.loader import BatchLoader
from orchestrator.graph.files import load_model, save_model
from orchestrator.graph.graph import Graph
from orchestrator.graph.layers import find_layers, get_input_channel_axes
from orchestrator.graph.signature import read_signature
from orchestrator.parallel import map_in_threads
from orchestrator.quantization.plan import resolve_precision_plan
from orchestrator.quantization.prepare import prepare_model
from orchestrator.quantization.quantize import quantize_model
from orchestrator.quantization.statistics import (
    collect_histograms,
    find_tensor_aliases,
    list_tensors_to_fetch,
)
from orchestrator.runners.onnxruntime import OnnxRuntimeRunner

IMAGENET_PREPROCESS = PreprocessConfig(
    resize="crop", crop_fraction=0.875, divisor=255, mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225]
)


def main(
    model_path: Path, list_path: Path, output_directory: Path, algorithms: list[Algorithm], sizes: list[int]
) -> None:
    model = prepare_model(load_model(model_path))
    prepared_path, graph = save_model(model, output_directory / "model.onnx"), Graph(model)
    index, input_specs = build_index(list_path, output_directory), read_signature(model).inputs
    dataset = open_dataset("images", list_path, index, output_directory, input_specs, IMAGENET_PREPROCESS)
    histograms_by_size = dict(
        collect_histograms(
            OnnxRuntimeRunner.from_model(model, list_tensors_to_fetch(graph)),
            BatchLoader(dataset, range(sizes[-1])),
            sizes,
            channel_axes=get_input_channel_axes(find_layers(graph)),
            aliases=find_tensor_aliases(graph),
        )
    )

    def run_trial(trial: tuple[Algorithm, int]) -> None:
        algorithm, size = trial
        (trial_directory := output_directory / f"{algorithm}-{size}").mkdir()
        trial_graph = Graph(load_model(prepared_path))
        plan, config = resolve_precision_plan(trial_graph), CalibrationConfig(algorithm)
        quantize_model(trial_graph, plan, histograms_by_size[size], config).save_artifacts(trial_directory)

    list(map_in_threads(run_trial, list(product(algorithms, sizes))))


if __name__ == "__main__":
    main(**vars(create_parser(__doc__).parse_args()))
