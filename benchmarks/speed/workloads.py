"""The timed workloads. Each runs its variants once, and yields their names and measurements."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from benchmarks.speed.context import BenchmarkContext
from benchmarks.speed.measurement import Measurement
from benchmarks.speed.scaling import measure_night_scaling, measure_node_scaling, measure_trial_scaling

Measurements = Iterator[tuple[str, Measurement]]
ALGORITHMS = ["minmax", "entropy2", "percentile", "mse"]
CPU_OVERRIDES = ["backend=onnxruntime", "repair=never"]
# The least work that the CLI can do besides calibration: no latency measurement, one evaluation sample.
CALIBRATION_ONLY_OVERRIDES = ["backend=simulate", "repair=never", "model.eval_size=1", "model.labels=false"]


@dataclass(frozen=True)
class Workload:
    title: str
    run: Callable[[BenchmarkContext], Measurements]
    repeat_count: int = 1
    comparisons: dict[str, list[str]] = field(default_factory=dict)  # variant -> its baseline variants


def _format_sweep_override(key: str, values: list[str] | list[int]) -> str:
    return f"{key}={','.join(map(str, values))}"


def _create_imagenet_overrides(
    context: BenchmarkContext, model_name: str, calib_data: Path | None = None
) -> list[str]:
    return [
        f"model.path={context.model_directory / model_name}.onnx",
        f"model.calib_data={calib_data or context.image_directory / 'calib.tsv'}",
        f"model.eval_data={context.image_directory / 'eval.tsv'}",
        "preprocess=imagenet",
    ]


def measure_calibration(model_name: str, context: BenchmarkContext) -> Measurements:
    model_path, size = context.model_directory / f"{model_name}.onnx", context.scale_count(512)
    list_path = context.image_directory / "calib.tsv"
    arguments = [model_path, list_path, ".", "--sizes", size]
    yield "FP32 forward pass", context.run_script("onnxruntime", "inference", list_path, size, model_path)
    yield "ours", context.run_script(None, "orchestrator_calibration", *arguments)
    overrides = [*_create_imagenet_overrides(context, model_name), *CALIBRATION_ONLY_OVERRIDES]
    yield "our whole command", context.run_cli(*overrides, "calib.algo=entropy2", f"calib.size={size}")
    yield (
        "ONNX Runtime",
        context.run_script("onnxruntime", "onnxruntime_quantizer", *arguments, "--algorithms", "percentile"),
    )
    yield "Model Optimizer", context.run_script("modelopt", "model_optimizer", *arguments)


def measure_sweep(context: BenchmarkContext) -> Measurements:
    sizes, eval_size = [context.scale_count(size) for size in (128, 256, 512)], context.scale_count(768)
    model_path = context.model_directory / "resnet18.onnx"
    arguments = [model_path, context.image_directory / "calib.tsv", "."]
    arguments += ["--sizes", *sizes, "--algorithms", *ALGORITHMS]
    yield "ours, calibration", context.run_script(None, "orchestrator_calibration", *arguments)
    loop_directory = context.create_directory()
    loop = context.run_script("onnxruntime", "onnxruntime_quantizer", *arguments, directory=loop_directory)
    yield "loop, calibration", loop
    shared_passes = context.run_script("onnxruntime", "onnxruntime_quantizer", *arguments, "--share-passes")
    yield "shared passes, calibration", shared_passes

    model_paths = [model_path, *sorted(loop_directory.glob("*.int8.onnx"))]
    assert len(model_paths) == 1 + len(ALGORITHMS) * len(sizes)
    evaluation = context.run_script(
        "onnxruntime", "inference", context.image_directory / "eval.tsv", eval_size, *model_paths
    )
    overrides = [
        "-m",
        *_create_imagenet_overrides(context, "resnet18"),
        *CPU_OVERRIDES,
        f"model.eval_size={eval_size}",
        _format_sweep_override("calib.algo", ALGORITHMS),
        _format_sweep_override("calib.size", sizes),
    ]
    directory = context.create_directory()
    yield "ours, whole sweep", context.run_cli(*overrides, directory=directory)
    yield "loop, with evaluation", loop + evaluation
    yield "shared passes, with evaluation", shared_passes + evaluation
    yield "ours, unchanged sweep again", context.run_cli(*overrides, directory=directory)


def measure_memory(context: BenchmarkContext) -> Measurements:
    image_directory = context.generate_inputs("images", context.scale_count(5120)) / "images"
    overrides = [
        *_create_imagenet_overrides(context, "resnet18", image_directory),
        *CALIBRATION_ONLY_OVERRIDES,
    ]
    for size in (512, 5120):
        yield f"{size:,} samples", context.run_cli(*overrides, f"calib.size={context.scale_count(size)}")


def measure_overhead(context: BenchmarkContext) -> Measurements:
    directory = context.create_directory()
    yield (
        "the README's sweep",
        context.run_cli("-m", "calib.algo=entropy2,minmax", *CPU_OVERRIDES, directory=directory),
    )
    overrides = ["-m", _format_sweep_override("calib.algo", ALGORITHMS), "calib.size=32,64,128"]
    overrides += ["jobs=1", *CPU_OVERRIDES]
    total = context.run_cli(*overrides, directory=directory)
    trials = json.loads((directory / "outputs/latest/results.json").read_text())["trials"]
    timing_seconds = sum(trial["metrics"]["seconds_time"] for trial in trials if "time" in trial["computed"])
    per_trial = replace(
        total,
        wall=(total.wall - timing_seconds) / len(trials),
        cpu=(total.cpu - timing_seconds) / len(trials),
    )
    yield "each of 12 more trials, less its latency measurement", per_trial
    yield "those 12 trials again", context.run_cli(*overrides, directory=directory)


def measure_many_trials(context: BenchmarkContext) -> Measurements:
    directory, size_override = (
        context.create_directory(),
        f"calib.size=range(8,{8 + context.scale_count(250)})",
    )
    overrides = ["-m", _format_sweep_override("calib.algo", ALGORITHMS), size_override]
    overrides += CALIBRATION_ONLY_OVERRIDES
    yield "first run", context.run_cli(*overrides, directory=directory)
    yield "again, with report and logging", context.run_cli(*overrides, directory=directory)
    yield "`--dry-run`", context.run_cli(*overrides, "--dry-run", directory=directory)
    yield (
        "`log` to a new database",
        context.run_cli("log", "--tracking-uri", "sqlite:///new.db", directory=directory),
    )


def _measure_single_trial(
    context: BenchmarkContext, input_directory: Path, data_name: str, *extra_overrides: str
) -> Measurements:
    """Run one trial of the generated model in `input_directory`, with an empty and then a full store."""
    overrides = [
        f"model.path={input_directory / 'model.onnx'}",
        f"model.calib_data={input_directory / data_name}",
        *CPU_OVERRIDES,
        *extra_overrides,
    ]
    directory = context.create_directory()
    yield "first run", context.run_cli(*overrides, directory=directory)
    yield "again", context.run_cli(*overrides, directory=directory)


def measure_transformer(model_name: str, context: BenchmarkContext) -> Measurements:
    sample_count = max(4, context.scale_count(32))
    input_directory = context.generate_inputs(model_name, sample_count, environment="export")
    return _measure_single_trial(context, input_directory, "samples.npz")


def measure_large_directory(context: BenchmarkContext) -> Measurements:
    input_directory = context.generate_inputs("small_classifier", context.scale_count(50_000))
    return _measure_single_trial(context, input_directory, "images", "preprocess=unit")


def measure_deep_graph(context: BenchmarkContext) -> Measurements:
    input_directory = context.generate_inputs(
        "deep_graph", context.scale_count(5000), context.scale_count(128)
    )
    return _measure_single_trial(context, input_directory, "samples.npy")


def measure_detector(context: BenchmarkContext) -> Measurements:
    input_directory = context.generate_inputs("detector", context.scale_count(64))
    return _measure_single_trial(context, input_directory, "images", "preprocess=yolo", "model.task=outputs")


_CALIBRATION_BASELINES = ["FP32 forward pass", "ONNX Runtime", "Model Optimizer"]
_CALIBRATION_COMPARISONS = {"ours": _CALIBRATION_BASELINES, "our whole command": _CALIBRATION_BASELINES}
_SWEEP_COMPARISONS = {
    "ours, calibration": ["loop, calibration", "shared passes, calibration"],
    "ours, whole sweep": ["loop, with evaluation", "shared passes, with evaluation"],
}
WORKLOADS = {
    "resnet18": Workload(
        "One calibration, ResNet-18",
        partial(measure_calibration, "resnet18"),
        comparisons=_CALIBRATION_COMPARISONS,
    ),
    "resnet50": Workload(
        "One calibration, ResNet-50",
        partial(measure_calibration, "resnet50"),
        comparisons=_CALIBRATION_COMPARISONS,
    ),
    "sweep": Workload("4 algorithms x 3 sizes, ResNet-18", measure_sweep, comparisons=_SWEEP_COMPARISONS),
    "memory": Workload("Memory, ResNet-18", measure_memory),
    "overhead": Workload("Overhead, the demo model", measure_overhead, repeat_count=3),
    "trials": Workload("1,000 trials", measure_many_trials),
    "vit": Workload("ViT-base", partial(measure_transformer, "vit")),
    "bert": Workload("BERT-base, 384 tokens", partial(measure_transformer, "bert")),
    "folder": Workload("50,000 images", measure_large_directory),
    "graph": Workload("5,000 nodes", measure_deep_graph),
    "detector": Workload("1,000 x 600 images", measure_detector),
    "scale-trials": Workload(
        "Stored trials, gated",
        measure_trial_scaling,
        comparisons={
            f"1,000, {variant}": [f"100, {variant}"]
            for variant in ("`--dry-run`", "first night", "second night")
        },
    ),
    "scale-nodes": Workload("Nodes", measure_node_scaling, comparisons={"5,000": ["500"]}),
    "scale-nights": Workload("Stored nights", measure_night_scaling, comparisons={"300": ["30"]}),
}
