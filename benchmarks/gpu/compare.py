"""Time one cold TensorRT sweep by the orchestrator and by a Polygraphy loop, then time all their engines.

python -m benchmarks.gpu.compare MODEL.onnx IMAGENET_DIRECTORY OUTPUT_DIRECTORY [--peer-python PYTHON]

A variant that has already completed in OUTPUT_DIRECTORY is not run again.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import numpy as np

from orchestrator.backends import open_backend
from orchestrator.backends.benchmark import measure_latency
from orchestrator.backends.protocol import BackendConfig
from orchestrator.results.schema import SweepResults

SWEEP_ARGUMENTS = [
    *["-m", "calib.algo=entropy2,minmax", "calib.size=64,128,256", "calib.seed=0,1", "batch_size=32"],
    *["backend=tensorrt", "repair=never", "preprocess=imagenet", "model.preprocess.resize=stretch"],
]
_OVER_BUDGET_STATUS = 3  # every trial ran, but none is within the accuracy budget


def measure_wall_seconds(directory: Path, command: list[str | Path]) -> float:
    """Run `command`, unless `directory` already records its wall time, and return that time."""
    seconds_path = directory / "seconds"
    if not seconds_path.exists():
        directory.mkdir(parents=True, exist_ok=True)
        # With a common CUDA cache, the first variant would compile kernels for the second.
        env = os.environ | {"CUDA_CACHE_PATH": str(directory / "cuda")}
        with (directory / "log.txt").open("w") as log_file:
            start_time = time.perf_counter()
            process = subprocess.run(command, stdout=log_file, stderr=subprocess.STDOUT, env=env, check=False)
            if process.returncode != _OVER_BUDGET_STATUS:
                process.check_returncode()
            seconds_path.write_text(str(time.perf_counter() - start_time))
    return float(seconds_path.read_text())


def benchmark_engines(
    variant: str, wall_seconds: float, top1_by_engine: dict[Path, float], input_name: str
) -> str:
    """Measure the latency of each INT8 engine of `top1_by_engine`, and return the table row of `variant`."""
    backend, latencies = open_backend(BackendConfig("tensorrt", ""), []), []
    inputs = {input_name: np.random.default_rng(0).standard_normal((32, 3, 224, 224), np.float32)}
    for engine_path in top1_by_engine:
        timer = backend.load_engine(engine_path).create_timers(inputs, cuda_graph=True)["cuda_graph"]
        latencies.append(measure_latency(timer, 0.1)["latency_p50_ms"])
    return (
        f"| {variant} | {wall_seconds:.0f} "
        f"| {median(latencies):.3f} ({min(latencies):.3f} to {max(latencies):.3f}) "
        f"| {min(top1_by_engine.values()):.1f} to {max(top1_by_engine.values()):.1f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "imagenet", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--input", default="input", help="the name of the model's input")
    parser.add_argument(
        "--peer-python", default=sys.executable, help="an interpreter with Polygraphy and the same TensorRT"
    )
    arguments = parser.parse_args()
    output_directory, loop_directory = arguments.output / "orchestrator", arguments.output / "polygraphy"
    overrides = [
        f"model.path={arguments.model}",
        *(f"model.{split}_data={arguments.imagenet / split}.tsv" for split in ("calib", "eval")),
        f"output_dir={output_directory}",
    ]
    sweep_seconds = measure_wall_seconds(
        output_directory, [sys.executable, "-m", "orchestrator", *SWEEP_ARGUMENTS, *overrides]
    )
    results = SweepResults.load(output_directory / "latest")
    refitted_count = sum(trial.metrics["refitted"] for trial in results.trials)
    print(f"{refitted_count:.0f} of the orchestrator's engines were refitted.\n")
    loop_script = Path(__file__).with_name("polygraphy_loop.py")
    loop_seconds = measure_wall_seconds(
        loop_directory,
        [arguments.peer_python, loop_script, arguments.model, arguments.imagenet, loop_directory],
    )

    sweep_top1 = {
        results.get_artifact_path(trial, "engine"): trial.metrics["top1"] for trial in results.trials
    }
    _, *int8_records = map(json.loads, (loop_directory / "results.jsonl").read_text().splitlines())
    loop_top1 = {loop_directory / f"{record['name']}.engine": record["top1"] for record in int8_records}
    rows = [  # printed together, because TensorRT logs while it loads each engine
        "| variant | seconds | INT8 latency in ms, median (range) | top-1 |\n|---|---|---|---|",
        benchmark_engines("orchestrator", sweep_seconds, sweep_top1, arguments.input),
        benchmark_engines("Polygraphy loop", loop_seconds, loop_top1, arguments.input),
    ]
    print(*rows, f"\n{loop_seconds / sweep_seconds:.2f} times as fast", sep="\n")


if __name__ == "__main__":
    main()
