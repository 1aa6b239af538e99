"""Time the orchestrator and other tools on the same workloads. docs/speed.md describes the workloads."""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from dataclasses import asdict, replace
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path

from benchmarks.speed.context import BenchmarkContext
from benchmarks.speed.measurement import REPOSITORY_ROOT
from benchmarks.speed.table import RepeatRecord, render_markdown
from benchmarks.speed.workloads import WORKLOADS


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"default: all of {', '.join(WORKLOADS)}")
    parser.add_argument(
        "--models", type=Path, default="models", help="a directory with resnet18.onnx and resnet50.onnx"
    )
    parser.add_argument(
        "--images", type=Path, default="imagenet", help="a directory with calib.tsv and eval.tsv"
    )
    parser.add_argument(
        "--work",
        type=Path,
        default="outputs/speed",
        help="the directory for virtual environments, generated inputs and readings.json",
    )
    parser.add_argument("--repeats", type=int, help="default: set by each workload. 0 only prints the table")
    parser.add_argument(
        "--shrink",
        type=int,
        default=1,
        choices=[1, 2, 4, 8, 16],
        help="divide every count by this factor, for a smoke test",
    )
    arguments = parser.parse_intermixed_args()
    if unknown_names := [name for name in arguments.workloads if name not in WORKLOADS]:
        parser.error(f"workloads: expected one of {', '.join(WORKLOADS)}, got '{unknown_names[0]}'.")
    return arguments


def _collect_conditions(shrink_factor: int) -> dict[str, object]:
    """Return the properties that two repeats must have in common to be aggregated."""
    cpu_match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    git_process = subprocess.run(
        ["git", "describe", "--always", "--dirty"], cwd=REPOSITORY_ROOT, capture_output=True, text=True
    )
    return {
        "commit": git_process.stdout.strip(),
        "shrink": shrink_factor,
        "cpu": cpu_match[1] if cpu_match else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
    } | {name: metadata.version(name) for name in ("onnxruntime", "mlflow", "numba")}


def _run_workload(name: str, context: BenchmarkContext) -> RepeatRecord:
    record = {"row": name, "taken": f"{datetime.now(timezone.utc):%FT%TZ}", "load": os.getloadavg()[0]}
    measurements = {}
    with tempfile.TemporaryDirectory(dir=context.work_directory) as temp_directory:
        for variant, measurement in WORKLOADS[name].run(
            replace(context, temp_directory=Path(temp_directory))
        ):
            print(
                f"{name}: {variant}: {measurement.wall:.2f} s, {measurement.cpu:.2f} CPU s, "
                f"{measurement.peak_mb:.0f} MB",
                flush=True,
            )
            measurements[variant] = asdict(measurement)
    return record | {"readings": measurements}


def _warm_up_compilation(context: BenchmarkContext) -> None:
    """Run a small sweep, so that no measurement includes compiling bytecode or Numba kernels."""
    with tempfile.TemporaryDirectory(dir=context.work_directory) as temp_directory:
        replace(context, temp_directory=Path(temp_directory)).run_cli("backend=onnxruntime", "calib.size=8")


def main() -> int:
    arguments, exit_status = _parse_arguments(), 0
    work_directory = arguments.work.absolute()
    work_directory.mkdir(parents=True, exist_ok=True)
    context = BenchmarkContext(
        model_directory=arguments.models.absolute(),
        image_directory=arguments.images.absolute(),
        work_directory=work_directory,
        temp_directory=work_directory,
        shrink_factor=arguments.shrink,
    )
    records_path, conditions = work_directory / "readings.json", _collect_conditions(arguments.shrink)
    records = json.loads(records_path.read_text()) if records_path.exists() else []
    if arguments.repeats != 0:
        _warm_up_compilation(context)
    for name in arguments.workloads or WORKLOADS:
        repeat_count = WORKLOADS[name].repeat_count if arguments.repeats is None else arguments.repeats
        try:
            for _ in range(repeat_count):
                records.append(_run_workload(name, context) | {"conditions": conditions})
                records_path.write_text(json.dumps(records, indent=1))
        except (ChildProcessError, subprocess.CalledProcessError) as error:
            print(f"{name} failed: {error}", file=sys.stderr)
            exit_status = 1
    print(f"\n{render_markdown(records)}")
    return exit_status


if __name__ == "__main__":
    sys.exit(main())
