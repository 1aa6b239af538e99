"""Each comparison group's accuracy and latency over the sweeps of an output directory."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from orchestrator.errors import OrchestratorError
from orchestrator.evaluation.metrics import compute_drop
from orchestrator.results.layout import OutputLayout
from orchestrator.results.schema import ComparisonGroup, Run, SweepResults

INT8_SERIES, FLOAT_SERIES = "INT8", "float"
MAX_SWEEPS = 365


@dataclass(frozen=True)
class HistoryPoint:
    sweep_id: str
    started: str
    run: Run


@dataclass
class History:
    """Points by comparison group and series, and the start times of the sweeps that an error ended."""

    points: dict[ComparisonGroup, dict[str, list[HistoryPoint]]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(list))
    )
    failure_times: list[str] = field(default_factory=list)


def select_tracked_runs(results: SweepResults) -> dict[ComparisonGroup, dict[str, Run]]:
    """Return the runs that represent each group, by series: the selected or best trial, and its baseline."""
    runs_by_group, tracked_runs = results.group_runs(), {}
    for recommendation in results.recommendations:
        selected_id = recommendation.run or recommendation.withheld
        runs = [run for run in runs_by_group[recommendation.group] if run.accuracy is not None or run.latency]
        # In ascending order, so that the last run of each role remains.
        runs.sort(key=lambda run: (run.id == selected_id, bool(run.within_budget), get_score(run)))
        runs_by_role = {run.role: run for run in runs}
        series = {INT8_SERIES: runs_by_role.get("trial"), FLOAT_SERIES: runs_by_role.get("baseline")}
        if runs:
            tracked_runs[recommendation.group] = {label: run for label, run in series.items() if run}
    return tracked_runs


def get_score(run: Run) -> float:
    """Return the accuracy of `run`, negated if lower is better."""
    return compute_drop(run.accuracy_metric, run.accuracy or 0.0, 0.0)


def load_history(results: SweepResults) -> History:
    """Return the history that ends with `results`. Each earlier results.json is read once."""
    history = History()
    for sweep in _iterate_sweeps(results):
        if sweep.status == "failed":
            history.failure_times.append(sweep.started)
        for group, runs_by_series in select_tracked_runs(sweep).items():
            for label, run in runs_by_series.items():
                history.points[group][label].append(HistoryPoint(sweep.id, sweep.started, run))
    return history


def _iterate_sweeps(results: SweepResults) -> Iterator[SweepResults]:
    """Yield up to MAX_SWEEPS sweeps, oldest first. A sweep's id starts with its start time."""
    parent = results.directory.parent
    if parent == OutputLayout(parent.parent).sweeps_directory:
        directories = sorted(path for path in parent.iterdir() if path.name < results.directory.name)
        for directory in directories[1 - MAX_SWEEPS :]:
            with suppress(OrchestratorError, OSError):  # it is not a sweep, or is unreadable
                yield SweepResults.load(directory)
    yield results
