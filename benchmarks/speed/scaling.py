"""Workloads at the usual size and at ten times that size, which show whether a cost is linear."""

import json
import shutil
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path

from benchmarks.speed.context import BenchmarkContext
from benchmarks.speed.measurement import Measurement

TRIAL_COUNTS, NODE_COUNTS, NIGHT_COUNTS = (100, 1000), (500, 5000), (30, 300)
_NIGHTLY_OVERRIDES = [
    "-m",
    "backend=simulate",
    "repair=never",
    "gates.enabled=true",
    "calib.algo=minmax,entropy2,percentile,mse",
]
_CALIBRATION_SIZES = "calib.size=8,16,32,64,128"
_ENGINE_COUNT = 20  # algorithms x sizes


def measure_trial_scaling(context: BenchmarkContext) -> Iterator[tuple[str, Measurement]]:
    """Measure the sweep's own process. Trials that differ in budget share stored engines, so no step runs."""
    overrides, seed_directory = [*_NIGHTLY_OVERRIDES, _CALIBRATION_SIZES], context.create_directory()
    context.run_cli(*overrides, directory=seed_directory)
    for trial_count in TRIAL_COUNTS:
        directory = context.create_directory()
        shutil.copytree(seed_directory / "outputs/store", directory / "outputs/store")
        budget_count = max(1, context.scale_count(trial_count) // _ENGINE_COUNT)
        arguments = [*overrides, f"max_drop=range(1,{1 + budget_count})"]
        yield f"{trial_count:,}, `--dry-run`", context.run_cli(*arguments, "--dry-run", directory=directory)
        yield f"{trial_count:,}, first night", context.run_cli(*arguments, directory=directory)
        yield f"{trial_count:,}, second night", context.run_cli(*arguments, directory=directory)


def measure_node_scaling(context: BenchmarkContext) -> Iterator[tuple[str, Measurement]]:
    for node_count in NODE_COUNTS:
        inputs = context.generate_inputs("deep_graph", *map(context.scale_count, (node_count, 128)))
        overrides = [f"model.path={inputs / 'model.onnx'}", f"model.calib_data={inputs / 'samples.npy'}"]
        # Within budget at every size, so that neither sweep adds a ranking of its layers.
        overrides += ["backend=onnxruntime", "repair=never", "min_agreement=0"]
        yield f"{node_count:,}", context.run_cli(*overrides)


def measure_night_scaling(context: BenchmarkContext) -> Iterator[tuple[str, Measurement]]:
    """Measure a gated sweep of stored trials after many nights, which are copies of the first one."""
    overrides, directory = [*_NIGHTLY_OVERRIDES, "calib.size=32,64,128"], context.create_directory()
    context.run_cli(*overrides, directory=directory)
    first_sweep, stored_count = (directory / "outputs/latest").resolve(), 1
    for night_count in NIGHT_COUNTS:
        for age_days in range(stored_count, stored_count := context.scale_count(night_count)):
            _copy_sweep(first_sweep, age_days)
        yield f"{night_count:,}", context.run_cli(*overrides, directory=directory)


def _copy_sweep(sweep_directory: Path, age_days: int) -> None:
    """Store a copy of the sweep's results.json as if it had run `age_days` earlier."""
    results = json.loads((sweep_directory / "results.json").read_text())
    start_time = datetime.fromisoformat(results["started"].replace("Z", "+00:00")) - timedelta(days=age_days)
    results |= {"id": f"{start_time:%Y%m%d-%H%M%S}-0000", "started": start_time.isoformat()}
    (copy_directory := sweep_directory.with_name(results["id"])).mkdir()
    (copy_directory / "results.json").write_text(json.dumps(results))
