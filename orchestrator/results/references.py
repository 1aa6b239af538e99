"""The contents of gates.json: the accepted metrics of each trial, float baseline and recommendation."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Literal

from orchestrator.config.schema import GatesConfig
from orchestrator.evaluation.metrics import compute_drop, find_agreement_metric, find_primary_metric
from orchestrator.results.definitions import list_changed_settings
from orchestrator.results.findings import ComparisonGroup
from orchestrator.results.losses import list_losses
from orchestrator.results.run import IDENTITY_PARAMS, Run, select_param_values
from orchestrator.results.schema import SweepResults
from orchestrator.storage.hashing import compute_digest

# A latency reference improves after this many successive faster measurements, to the slowest of them.
_CONFIRMING_MEASUREMENT_COUNT = 3
# The most that noise adds to gates.latency_percent, so that no measurement disables the latency gate.
_MAX_NOISE_PERCENT = 50.0


@dataclass(frozen=True)
class MetricRecord:
    """A metric's value, and the id of the sweep that measured it."""

    value: float
    sweep: str
    noise_percent: float = 0.0


@dataclass
class GateBaseline:
    """The accepted metrics of one trial, float baseline or recommendation.

    Attributes:
        within_budget: Whether the measured loss met the budget. If False, the metrics are not enforced.
        accuracy: By metric name.
        latency: By device.
        faster_latencies: By device, the successive measurements that were clearly faster than `latency`.
    """

    name: str
    within_budget: bool | None = None
    params: dict[str, Any] = field(default_factory=dict)
    swept: list[str] = field(default_factory=list)
    accuracy: dict[str, MetricRecord] = field(default_factory=dict)
    latency: dict[str, MetricRecord] = field(default_factory=dict)
    role: Literal["trial", "baseline", "recommendation"] = "trial"
    faster_latencies: dict[str, list[MetricRecord]] = field(default_factory=dict)

    @property
    def is_enforced(self) -> bool:
        """A run that missed its budget was never a candidate, and its metrics may vary widely."""
        return self.within_budget is not False

    def describes_run(self, run: Run) -> bool:
        keys = {"model", *IDENTITY_PARAMS, *self.swept, *run.swept}
        return all(self.params.get(key) == run.params.get(key) for key in keys)

    def list_comparable_metrics(self, run: Run) -> list[str]:
        """Return the accuracy metrics of `run` that have a reference with the same meaning."""
        return [name for name in _list_accuracy_metrics(run) if self._has_comparable_record(name, run)]

    def describe_ungated_metric(self, run: Run) -> str | None:
        """Return a note for the user if the reference's main metric cannot be compared with `run`."""
        values = {name: record.value for name, record in self.accuracy.items()}
        name = find_primary_metric(values) or find_agreement_metric(values)
        if name is None or run.accuracy is None or name in self.list_comparable_metrics(run):
            return None
        if keys := list_changed_settings(name, self.params, run.params):
            return (
                f"The gates did not compare {name} with its reference, because {', '.join(keys)} changed "
                "its definition. The new definition gets a new reference."
            )
        return (
            f"The gates did not compare {name} with its reference, because this sweep measures "
            f"{run.accuracy_metric} instead."
        )

    def accept_run(self, run: Run, sweep_id: str) -> None:
        """Replace the metrics with those of `run`, even if they are worse."""
        if run.accuracy is not None:
            self.accuracy = {}
        self.latency.pop(run.device, None)
        self.faster_latencies.pop(run.device, None)
        self.record_first_values(run, sweep_id)

    def record_first_values(self, run: Run, sweep_id: str) -> None:
        """Record the metrics of `run` that have no reference yet."""
        if run.accuracy is not None and not self.list_comparable_metrics(run):
            self.within_budget = meets_budget_as_measured(run)
            self._adopt_settings(run)
        elif any(
            list_changed_settings(name, self.params, run.params) for name in _list_accuracy_metrics(run)
        ):
            self._adopt_settings(run)
        for name in _list_accuracy_metrics(run):
            self.accuracy.setdefault(name, MetricRecord(run.metrics[name], sweep_id))
        if run.latency is not None:
            record = MetricRecord(run.latency, sweep_id, compute_noise_percent(run))
            self.latency.setdefault(run.device, record)

    def reduce_noise(self, run: Run) -> None:
        """Move the latency's stored noise halfway to that of `run`, if that is lower.

        Only halfway, so that one quiet measurement does not remove the allowance of a noisy machine.
        """
        if run.latency is None or (record := self.latency.get(run.device)) is None:
            return
        stored_percent = min(record.noise_percent, _MAX_NOISE_PERCENT)
        if (noise_percent := compute_noise_percent(run)) < stored_percent:
            self.latency[run.device] = replace(record, noise_percent=(stored_percent + noise_percent) / 2)

    def record_improvements(self, run: Run, sweep_id: str, gates: GatesConfig) -> None:
        """Record the metrics of `run` that are better by more than both the tolerance and their noise.

        Recording every better value would raise the reference to the maximum of the noise, which ordinary
        sweeps would then miss.
        """
        if not self.is_enforced and meets_budget_as_measured(run):
            self.accept_run(run, sweep_id)
            return
        if names := self.list_comparable_metrics(run):
            interval_width = next((loss.high - loss.low for loss in list_losses(run)), 0)
            gain = -compute_drop(names[0], self.accuracy[names[0]].value, run.metrics[names[0]])
            is_better = gain > gates.accuracy_points + interval_width
            if is_better or self.role != "recommendation":
                self._adopt_settings(run)
            for name in names if is_better else ():
                if compute_drop(name, self.accuracy[name].value, run.metrics[name]) < 0:
                    self.accuracy[name] = MetricRecord(run.metrics[name], sweep_id)
        if run.latency is not None and run.device in self.latency:
            record = MetricRecord(run.latency, sweep_id, compute_noise_percent(run))
            self._record_faster_latency(run.device, record, gates)

    def _record_faster_latency(self, device: str, record: MetricRecord, gates: GatesConfig) -> None:
        streak = self.faster_latencies.pop(device, [])
        if not is_slower(self.latency[device], record, gates):
            return
        if not streak or streak[-1].value != record.value:  # an equal value is a reused measurement
            streak.append(record)
        if len(streak) < _CONFIRMING_MEASUREMENT_COUNT:
            self.faster_latencies[device] = streak
        else:
            self.latency[device] = max(streak, key=lambda measurement: measurement.value)

    def _adopt_settings(self, run: Run) -> None:
        self.accuracy = {
            name: record for name, record in self.accuracy.items() if self._has_comparable_record(name, run)
        }
        self.name, self.params, self.swept = run.name, run.params, run.swept

    def _has_comparable_record(self, name: str, run: Run) -> bool:
        if name not in self.accuracy or (name == "agreement" and "custom" in self.accuracy):
            return False
        return not list_changed_settings(name, self.params, run.params)


GateBaselines = dict[str, list[GateBaseline]]  # by Run.identity, or by role and comparison group or model


class _SweptParamIndex:
    """Finds the first reference that equals a run in every param that either of them swept.

    Comparing values lets a run keep its reference when the sweep gains or loses an axis.
    """

    def __init__(self) -> None:
        self._references: list[GateBaseline] = []
        # For each run's swept keys: the number of indexed references, and their indices by keys and values.
        self._counts: dict[tuple[str, ...], int] = defaultdict(int)
        self._tables: dict[tuple[str, ...], dict[tuple[str, ...], dict[Hashable, int]]] = defaultdict(dict)

    def add_reference(self, reference: GateBaseline) -> None:
        self._references.append(reference)

    def find_reference(self, run: Run) -> GateBaseline | None:
        swept = tuple(run.swept)
        tables = self._tables[swept]
        for index in range(self._counts[swept], len(self._references)):
            reference = self._references[index]
            keys = tuple(sorted({*swept, *reference.swept}))
            tables.setdefault(keys, {}).setdefault(select_param_values(reference.params, keys), index)
        self._counts[swept] = len(self._references)
        matches = (table.get(select_param_values(run.params, keys)) for keys, table in tables.items())
        first_index = min((match for match in matches if match is not None), default=None)
        return None if first_index is None else self._references[first_index]


class ReferenceIndex:
    """Looks up and adds references in `baselines`, in constant time for each run."""

    def __init__(self, baselines: GateBaselines) -> None:
        self._baselines = baselines
        self._by_identity: dict[str, _SweptParamIndex] = defaultdict(_SweptParamIndex)
        # A default calib.size and the same size set explicitly differ in identity, but not in value.
        self._by_values: dict[Hashable, _SweptParamIndex] = defaultdict(_SweptParamIndex)
        for identity, references in reversed(baselines.items()):
            for reference in references:
                self._by_identity[identity].add_reference(reference)
                if reference.role == "trial":
                    self._by_values[_select_identity_values(reference.params)].add_reference(reference)

    def find_reference(self, run: Run) -> GateBaseline | None:
        return self._by_identity[run.identity].find_reference(run) or self._find_equivalent_reference(run)

    def get_or_create_reference(self, run: Run) -> GateBaseline:
        if (reference := self._by_identity[run.identity].find_reference(run)) is None:
            reference = deepcopy(self._find_equivalent_reference(run)) or _create_reference(run, run.role)
            self._baselines.setdefault(run.identity, []).append(reference)
            self._by_identity[run.identity].add_reference(reference)
        return reference

    def find_recommendation_reference(self, group: ComparisonGroup) -> GateBaseline | None:
        return next(iter(self._baselines.get(_get_group_key("recommendation", group), [])), None)

    def get_or_create_recommendation_reference(self, run: Run) -> GateBaseline:
        key = _get_group_key("recommendation", run.group)
        return self._baselines.setdefault(key, [_create_reference(run, "recommendation")])[0]

    def find_repaired_references(self) -> dict[ComparisonGroup, GateBaseline]:
        """Return each comparison group's last repaired trial that met its budget."""
        return {
            ComparisonGroup.from_params(reference.params): reference
            for reference in chain.from_iterable(self._baselines.values())
            if reference.role == "trial"
            and reference.within_budget
            and reference.params.get("calib.algo") == "repaired"
        }

    def _find_equivalent_reference(self, run: Run) -> GateBaseline | None:
        if run.role != "trial":
            return None
        return self._by_values[_select_identity_values(run.params)].find_reference(run)


def list_gated_runs(results: SweepResults) -> list[Run]:
    """Return the successful trials, then copies of the successful baselines with `identity` and `swept`."""
    swept_keys = {trial.model: trial.swept for trial in results.trials}
    baselines: Iterable[Run] = (
        replace(
            baseline,
            identity=_get_group_key(f"baseline-{baseline.precision}", baseline.group),
            swept=[key for key in swept_keys.get(baseline.model, []) if key in baseline.params],
        )
        for baseline in results.baselines
    )
    return [run for run in chain(results.trials, baselines) if run.status == "ok"]


def list_float_runs(runs: Iterable[Run]) -> list[Run]:
    """Return a copy of each labelled baseline in `runs` that has only the FP32 model's accuracy.

    That accuracy depends on neither backend nor batch size, so all groups of a model share its reference.
    """
    return [
        replace(
            run,
            name=f"{run.model} in float",
            precision="fp32",
            identity=f"float-{compute_digest(run.model)}",
            swept=[key for key in run.swept if key.startswith("model.")],
            metrics={run.accuracy_metric: run.float_accuracy},
            budget_status="within",
            within_budget=True,
        )
        for run in runs
        if run.role == "baseline" and run.float_accuracy is not None
    ]


def meets_budget_as_measured(run: Run) -> bool | None:
    """Whether the measured losses of `run` are within budget, confirmed or not. None if it was not scored."""
    if run.budget_status == "inconclusive":
        return all(loss.value <= loss.budget for loss in list_losses(run))
    return run.within_budget


def is_slower(record: MetricRecord, other: MetricRecord, gates: GatesConfig) -> bool:
    """Whether the latency `record` exceeds `other` by more than the tolerance plus the noise allowance."""
    noise_percent = min(max(record.noise_percent, other.noise_percent), _MAX_NOISE_PERCENT)
    return 100 * (record.value / other.value - 1) - noise_percent > gates.latency_percent


def compute_noise_percent(run: Run) -> float:
    """Return the latency's measurement noise: its p90 over its p50, or its drift if that is larger."""
    spread_percent = 100 * (run.metrics["latency_p90_ms"] / run.metrics["latency_p50_ms"] - 1)
    return max(spread_percent, run.metrics["latency_drift_percent"])


def _create_reference(run: Run, role: Literal["trial", "baseline", "recommendation"]) -> GateBaseline:
    return GateBaseline(run.name, meets_budget_as_measured(run), run.params, run.swept, role=role)


def _get_group_key(prefix: str, group: ComparisonGroup) -> str:
    return f"{prefix}-{compute_digest(*group)}"


def _select_identity_values(params: dict[str, Any]) -> Hashable:
    return select_param_values(params, ("model", *IDENTITY_PARAMS))


def _list_accuracy_metrics(run: Run) -> list[str]:
    names = [find_primary_metric(run.metrics), find_agreement_metric(run.metrics)]
    if names == ["custom", "agreement"]:  # stored references with these two have another `agreement`
        return ["custom"]
    return [name for name in names if name]
