"""A long sweep with faults injected into a tenth of its trials, whose parent is killed three times.

python -m benchmarks.soak    # from a checkout, with the test extra
"""

import argparse
import glob
import itertools
import json
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.conftest import CommandLine
from tests.harness import (
    FAST_OVERRIDES,
    FAULT_MESSAGES,
    FaultInjector,
    find_partial_files,
    kill_on_exit,
    load_all_results,
    search_mlflow_runs,
)
from tests.models import make_classifier, save_model_and_data

ALGORITHMS = ["minmax", "entropy2", "percentile", "mse"]
MAX_MEMORY_GROWTH = 1.02  # the ratio of the final resident size to the size in mid-sweep

MemorySamples = list[tuple[int, float]]  # (stored trial count, resident megabytes)


@dataclass
class SoakReport:
    checks: dict[str, bool]
    metrics: dict[str, object]


class SoakBenchmark:
    def __init__(self, directory: Path, model_count: int, size_count: int, timeout: float) -> None:
        self._cli = CommandLine(directory)
        self._injector = FaultInjector(directory, self._cli.env)
        model_names, sizes = [f"net{seed}" for seed in range(model_count)], range(8, 8 + 4 * size_count, 4)
        for seed, name in enumerate(model_names):
            _, *data_overrides = save_model_and_data(directory, make_classifier(seed), name=name)
        self._arguments = [
            "-m",
            *FAST_OVERRIDES,
            *data_overrides,
            f"timeout={timeout}",
            "jobs=3",
            f"model.path={','.join(f'{name}.onnx' for name in model_names)}",
            f"calib.algo={','.join(ALGORITHMS)}",
            f"calib.size={','.join(map(str, sizes))}",
        ]
        self._trial_names = [
            f"{model_name} {algorithm} size={size}"
            for model_name, algorithm, size in itertools.product(model_names, ALGORITHMS, sizes)
        ]
        self._faults = dict(zip(self._trial_names[4::10], itertools.cycle(FAULT_MESSAGES)))
        self._healthy_count = len(self._trial_names) - len(self._faults)
        self._injector.set_faults({f"trial {name}": fault for name, fault in self._faults.items()})

    def run_sweeps(self, kill_count: int) -> SoakReport:
        """Start and kill the sweep `kill_count` times, then run it to completion."""
        start_time = time.monotonic()
        exit_statuses, surviving_processes, interrupted_entries = [], [], Counter[str]()
        # Every kill is in the first half, so that the last parent lives long enough to show a memory leak.
        thresholds = [self._healthy_count / 2 * (index + 1) / kill_count for index in range(kill_count)]
        for kill_threshold in [*thresholds, float("inf")]:
            exit_status, memory_samples = self._run_sweep(kill_threshold)
            exit_statuses.append(exit_status)
            surviving_processes += self._injector.list_surviving_processes()
            partial_files = find_partial_files(self._cli.output_dir)
            interrupted_entries.update(path.name for path in partial_files if path.is_dir())
        report = self._check_output(interrupted_entries)
        expected_statuses = [-signal.SIGKILL] * kill_count + [1]
        report.checks["the parent was killed, then exited with status 1"] = exit_statuses == expected_statuses
        report.checks["no process survived its parent"] = not surviving_processes
        report.metrics["seconds"] = round(time.monotonic() - start_time)
        report.metrics |= summarize_memory(memory_samples)
        return report

    def _count_stored_trials(self) -> int:
        return len(list(self._cli.output_dir.glob("store/trial/*")))

    def _has_trial_in_progress(self) -> bool:
        """Return whether a trial is past the stage where faults are injected, and is therefore healthy."""
        # Unlike Path.glob, glob.glob tolerates directories that are removed during the scan.
        return bool(glob.glob(f"{self._cli.output_dir}/store/work/trial-*/*"))  # noqa: PTH207

    def _run_sweep(self, kill_threshold: float) -> tuple[int, MemorySamples]:
        """Run until `kill_threshold` trials are stored. Return the exit status and the memory samples."""
        memory_samples, initial_count = [], self._count_stored_trials()
        with (
            (self._cli.directory / "output.txt").open("a") as output,
            kill_on_exit(self._cli.start_process(*self._arguments, stdout=output)) as parent,
        ):
            while parent.poll() is None:
                stored_count = self._count_stored_trials()
                if stored_count >= kill_threshold and self._has_trial_in_progress():
                    parent.kill()
                elif initial_count < stored_count < self._healthy_count:
                    memory_samples.append((stored_count, measure_resident_megabytes(parent.pid)))
                time.sleep(0.002 if stored_count >= kill_threshold else 0.1)
        return parent.returncode, memory_samples

    def _check_output(self, interrupted_entries: Counter[str]) -> SoakReport:
        """`interrupted_entries` counts, for each store entry, the kills during its computation."""
        output_dir, read_events = self._cli.output_dir, self._injector.read_events
        results = json.loads((output_dir / "latest/results.json").read_text())
        errors = {trial["name"]: trial["error"] for trial in results["trials"]}
        stored_counts, begun_counts = Counter(read_events("stored")), Counter(read_events("began"))
        mlflow_runs = search_mlflow_runs(output_dir)
        logged_counts = Counter(
            run.info.run_name for run in mlflow_runs if run.data.tags["sweep"] == results["id"]
        )
        restarted_entries = [
            name for name in stored_counts if name.startswith("trial-") and begun_counts[name] > 1
        ]
        checks = {
            "every healthy trial completed": all(
                errors[name] is None for name in self._trial_names if name not in self._faults
            ),
            "every failed trial reports its cause": all(
                FAULT_MESSAGES[fault] in str(errors[name]) for name, fault in self._faults.items()
            ),
            "no entry was stored twice": max(stored_counts.values()) == 1,
            "only trials that a kill interrupted were restarted": all(
                begun_counts[name] <= 1 + interrupted_entries[name] for name in restarted_entries
            ),
            "the last sweep logged each trial once": all(
                logged_counts[name] == 1 for name in self._trial_names
            ),
            "no MLflow run is RUNNING": all(run.info.status != "RUNNING" for run in mlflow_runs),
            "no partial files remain": not find_partial_files(output_dir),
        }
        metrics = {
            "trials": len(self._trial_names),
            "faults": dict(Counter(self._faults.values())),
            "trials completed by each sweep": [
                len(sweep["trials"]) for sweep in load_all_results(output_dir)
            ],
            "trials stored": self._count_stored_trials(),
            "trials restarted": len(restarted_entries),
            "processes started": len(read_events("started")),
            "MLflow runs": dict(Counter(run.info.status for run in mlflow_runs)),
        }
        return SoakReport(checks, metrics)


def measure_resident_megabytes(parent_pid: int) -> float:
    """Return the resident size of the parent and its MLflow writer, which both live as long as the sweep."""
    parent = psutil.Process(parent_pid)
    resident_bytes = parent.memory_info().rss
    for child in parent.children():
        with suppress(psutil.Error):  # a step may exit at any moment
            if any(argument.startswith("orchestrator.tracking") for argument in child.cmdline()):
                resident_bytes += child.memory_info().rss
    return resident_bytes / 1e6


def summarize_memory(samples: MemorySamples) -> dict[str, object]:
    """Return a subsample of `samples`, and the ratio of the medians of their last and middle thirds."""
    count = len(samples)
    subsample = samples[:: max(1, count // 8)] + samples[-1:]
    metrics: dict[str, object] = {
        "last sweep's MB by stored trial count": {
            stored_count: round(megabytes, 1) for stored_count, megabytes in subsample
        }
    }
    # The first third is excluded because it includes the import of MLflow.
    thirds = samples[count // 3 : 2 * count // 3], samples[2 * count // 3 :]
    if thirds[0]:
        middle, final = (statistics.median(megabytes for _, megabytes in third) for third in thirds)
        metrics["memory growth"] = round(final / middle, 4)
    return metrics


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=5, help="number of models, with 40 trials each")
    parser.add_argument(
        "--timeout", type=float, default=30, help="seconds after which a hung trial is killed"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        benchmark = SoakBenchmark(Path(directory), options.models, size_count=10, timeout=options.timeout)
        report = benchmark.run_sweeps(kill_count=3)
    report.checks["memory does not grow"] = report.metrics["memory growth"] <= MAX_MEMORY_GROWTH
    for name, value in report.metrics.items():
        print(f"{name}: {value}")
    for name, passed in report.checks.items():
        print(f"{'ok    ' if passed else 'FAILED'} {name}")
    return 0 if all(report.checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
