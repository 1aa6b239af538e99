"""Repair the exported models with default settings, and evaluate them as backend=simulate does.

python benchmarks/repair/table.py DIRECTORY --imagenet IMAGENET_DIRECTORY [MODEL ...]
"""

# ruff: noqa: E402
from orchestrator.process import configure_process

configure_process()  # as in a step process; it must precede the import of NumPy and ONNX Runtime

import argparse
import logging
import resource
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx

from orchestrator.config.schema import PreprocessConfig, TrialConfig
from orchestrator.data.dataset import Dataset, IndexedDataset, open_dataset
from orchestrator.data.index import DEFAULT_CALIBRATION_SIZE, build_index, shuffle_samples
from orchestrator.data.loader import BatchLoader
from orchestrator.evaluation.classification import ClassificationEvaluator, OutputSemantics
from orchestrator.evaluation.evaluator import run_evaluation
from orchestrator.graph.files import load_model
from orchestrator.graph.graph import Graph
from orchestrator.graph.layers import count_macs
from orchestrator.graph.signature import read_signature
from orchestrator.quantization.placement import find_qdq_insertion_points
from orchestrator.quantization.prepare import prepare_model
from orchestrator.quantization.qdq import compute_quant_params, insert_qdq
from orchestrator.repair.budget import ErrorBudget
from orchestrator.repair.pipeline import repair_model
from orchestrator.runners.onnxruntime import OnnxRuntimeRunner
from orchestrator.tensors import Array, ModelSignature

IMAGENET_PREPROCESS = PreprocessConfig(divisor=255, mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])
COLUMNS = ["model", "float top-1", "drop (95% interval)", "agreement", "layers in float", "Div nodes",
           "INT8 MACs", "seconds", "CPU seconds"]  # fmt: skip


def index_dataset(source: Path, index_directory: Path, signature: ModelSignature) -> IndexedDataset:
    index_directory.mkdir()
    index = build_index(source, index_directory)
    return open_dataset(source.name, source, index, index_directory, signature.inputs, IMAGENET_PREPROCESS)


def compute_outputs(model: onnx.ModelProto, dataset: Dataset) -> list[list[Array]]:
    runner, loader = OnnxRuntimeRunner.from_model(model), BatchLoader(dataset, range(len(dataset)))
    return [list(outputs.values()) for outputs in loader.run_by_sample(runner.run)]


def count_div_nodes(model: onnx.ModelProto) -> int:
    return sum(node.op_type == "Div" for node in model.graph.node)


def measure_repair(model_path: Path, imagenet_directory: Path, temp_directory: Path) -> list[str]:
    """Repair and evaluate the model at `model_path`, and return its value for each of COLUMNS."""
    model = prepare_model(load_model(model_path))
    signature = read_signature(model)
    sources = [imagenet_directory / "calib.tsv", imagenet_directory / "eval.tsv"]
    if signature.inputs[0].dtype == "int64":
        sources = [model_path.with_name("calib.npz"), model_path.with_name("dev.npz")]
    calib_dataset, eval_dataset = (
        index_dataset(source, temp_directory / source.stem, signature) for source in sources
    )
    sample_indices = shuffle_samples(calib_dataset.index.ids, range(len(calib_dataset)), 0)
    budget = ErrorBudget.from_agreement(TrialConfig.min_agreement, TrialConfig.max_drop)

    wall_start, cpu_start = time.perf_counter(), time.process_time()
    repaired = repair_model(
        model, calib_dataset, sample_indices[:DEFAULT_CALIBRATION_SIZE], signature, 0, [], budget
    )
    wall_seconds, cpu_seconds = time.perf_counter() - wall_start, time.process_time() - cpu_start
    logging.info("peak memory so far: %.1f GB", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)

    graph, added_div_count = Graph(repaired.model), count_div_nodes(repaired.model) - count_div_nodes(model)
    inputs = calib_dataset[0]
    activations = OnnxRuntimeRunner.from_model(graph.model, graph.list_activations()).run(inputs)
    macs, points = count_macs(graph, inputs | activations), find_qdq_insertion_points(graph, repaired.plan)
    int8_percent = 100 * sum(macs[layer.node.name] for layer in points.layers) / sum(macs.values())
    qdq_model = insert_qdq(graph, compute_quant_params(graph, points, repaired.dynamic_ranges))
    labels = [int(label) for label in eval_dataset.index.labels or []]
    output_pairs = zip(
        compute_outputs(qdq_model, eval_dataset), compute_outputs(model, eval_dataset), strict=True
    )
    metrics = run_evaluation(ClassificationEvaluator(OutputSemantics(0, labels)), output_pairs).metrics
    return [
        model_path.stem,
        f"{metrics['top1_float']:.1f}",
        f"{metrics['drop']:.2f} ({metrics['drop_low']:.1f} to {metrics['drop_high']:.1f})",
        f"{metrics['agreement']:.1f}%",
        f"{len(macs) - len(points.layers)} of {len(macs)}",
        str(added_div_count),
        f"{int8_percent:.1f}%",
        f"{wall_seconds:.0f}",
        f"{cpu_seconds:.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="the output directory of export.py")
    parser.add_argument("models", nargs="*", help="file names without .onnx (default: all)")
    parser.add_argument(
        "--imagenet", type=Path, required=True, help="a directory with calib.tsv and eval.tsv"
    )
    arguments = parser.parse_intermixed_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    model_paths = [arguments.directory / f"{name}.onnx" for name in arguments.models]
    print(f"| {' | '.join(COLUMNS)} |\n|{'---|' * len(COLUMNS)}")
    for model_path in model_paths or sorted(arguments.directory.glob("*.onnx")):
        with TemporaryDirectory() as temp_directory:
            cells = measure_repair(model_path, arguments.imagenet, Path(temp_directory))
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
