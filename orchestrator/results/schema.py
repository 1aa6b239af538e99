"""The schema of results.json. A field may be added, with a default; an existing field never changes."""

from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, Literal

import msgspec

from orchestrator.data.summary import DataSummary
from orchestrator.errors import OrchestratorError
from orchestrator.evaluation.metrics import compute_drop
from orchestrator.results.findings import BudgetStatus, Findings
from orchestrator.results.findings import ComparisonGroup as ComparisonGroup
from orchestrator.results.run import IDENTITY_PARAMS as IDENTITY_PARAMS
from orchestrator.results.run import Run as Run
from orchestrator.results.run import RunRole as RunRole
from orchestrator.storage.files import verify_file
from orchestrator.storage.store import write_atomically

FORMAT_VERSION = 1
RESULTS_FILENAME = "results.json"


@dataclass
class Recommendation:
    """The engine to deploy for one model, backend and batch size.

    Attributes:
        run: The id of a trial or a baseline. None if no run can be recommended.
        reason: Why that run was selected, or why none was.
        notes: What the evaluation set is too small to establish.
        withheld: The id of the run that was selected, if it is not recommended because it regressed.
        next_step: What to do if no INT8 engine is within budget.
    """

    model: str
    backend: str
    batch_size: int | None
    run: str | None
    reason: str
    notes: list[str] = field(default_factory=list)
    withheld: str | None = None
    next_step: str | None = None

    @property
    def group(self) -> ComparisonGroup:
        return ComparisonGroup(self.model, self.backend, self.batch_size)


@dataclass
class MetricChange:
    """One metric of one run, compared with an earlier sweep.

    Attributes:
        run: The run's id.
        metric: The metric's name.
        before: The value in the earlier sweep.
        after: The value in this sweep.
        since: The earlier sweep's id.
        regression: Whether the change exceeds a gate's tolerance.
        predecessor: The name of the run that had the value `before`, if that was a different run.
        subject: `recommendation` if `before` is that of the engine that was recommended, `model` if both
            values are the FP32 model's, `baseline` if the change is that of the trial's baseline, otherwise
            `run`.
    """

    run: str
    metric: str
    before: float
    after: float
    since: str
    regression: bool = False
    predecessor: str | None = None
    subject: Literal["run", "recommendation", "model", "baseline"] = "run"

    @property
    def is_latency(self) -> bool:
        return self.metric.endswith("_ms")

    @property
    def delta(self) -> float:
        """The change, in percent for a latency and in points for an accuracy."""
        return round(100 * (self.after / self.before - 1) if self.is_latency else self.after - self.before, 9)

    @property
    def is_worse(self) -> bool:
        return self.delta > 0 if self.is_latency else compute_drop(self.metric, self.before, self.after) > 0


@dataclass
class TrackingInfo:
    """Where a sweep is logged in MLflow.

    Attributes:
        tracking_uri: The tracking URI, with credentials redacted.
        experiment: The experiment's name.
        experiment_id: The experiment's id. None until MLflow has responded.
        runs: MLflow's run id for each `Run.id` that is logged, and for the sweep's own id.
    """

    tracking_uri: str
    experiment: str
    experiment_id: str | None = None
    runs: dict[str, str] = field(default_factory=dict)


@dataclass
class SweepResults:
    """The contents of a sweep's results.json. Construct it with `load` or `create`.

    Attributes:
        format: The schema version.
        id: The sweep's id, which is also the name of its directory.
        command: The command line, with credentials redacted.
        started: The start time, in ISO 8601 and UTC.
        mlflow: Where the sweep is logged.
        status: `running`, `finished`, `interrupted`, or `failed` if an error ended the sweep.
        exit_status: The process's: 0 on success, 1 if a run failed, 2 for invalid settings, 3 if a model
            has no trial within budget or a gate failed. None while it is unknown.
        seconds: The sweep's wall time.
        gated: Whether regression gates were enabled.
        hardware: The CPU and GPU that ran the sweep.
        versions: Library versions by name.
        trials: The quantized runs.
        baselines: The float runs.
        recommendations: One for each model, backend and batch size.
        changes: Accuracy and latency compared with the gates' baselines, or else with earlier sweeps.
        error: The error that ended the sweep, if `status` is `failed`.
        findings: What each comparison group shows about seeds, algorithms and calibration sizes.
        data: What was read from each model's data sources.
    """

    format: int
    id: str
    command: str
    started: str
    mlflow: TrackingInfo
    status: Literal["running", "finished", "interrupted", "failed"] = "running"
    exit_status: int | None = None
    seconds: float | None = None
    gated: bool = False
    hardware: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    trials: list[Run] = field(default_factory=list)
    baselines: list[Run] = field(default_factory=list)
    recommendations: list[Recommendation] = field(default_factory=list)
    changes: list[MetricChange] = field(default_factory=list)
    error: str | None = None
    findings: list[Findings] = field(default_factory=list)
    data: list[DataSummary] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._directory: Path | None = None  # not a field: results.json stays valid when it is moved
        self._run_indices: dict[str, int] = {}  # by id; validated on each use, since callers edit the lists

    @classmethod
    def create(cls, directory: Path, command: str, mlflow: TrackingInfo, **fields: Any) -> "SweepResults":
        """Return the empty, unsaved results of a sweep that starts now in `directory`."""
        started = datetime.now(timezone.utc).isoformat(timespec="seconds")
        results = cls(FORMAT_VERSION, directory.name, command, started, mlflow, **fields)
        results.directory = directory
        return results

    @classmethod
    def load(cls, directory: Path) -> "SweepResults":
        """Read results.json from a sweep directory. Raises OrchestratorError if it is missing or invalid."""
        path = directory / RESULTS_FILENAME
        try:
            results = msgspec.json.decode(path.read_bytes(), type=cls)
        except (FileNotFoundError, NotADirectoryError):
            raise OrchestratorError(
                f"there is no {RESULTS_FILENAME} in {directory}. Specify an output_dir or a sweep directory."
            ) from None
        except msgspec.DecodeError as error:
            raise OrchestratorError(f"cannot parse {path}: {error}") from None
        if results.format > FORMAT_VERSION:
            raise OrchestratorError(
                f"{path} comes from a newer release: expected format {FORMAT_VERSION}, got {results.format}. "
                "Upgrade to read it."
            )
        results.directory = directory
        return results

    def save(self) -> None:
        """Write results.json to `directory` atomically."""
        content = msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n"
        write_atomically(self.directory / RESULTS_FILENAME, content)

    @property
    def directory(self) -> Path:
        """The sweep directory, which contains results.json and the runs' artifacts."""
        if self._directory is None:
            raise OrchestratorError(f"the results of sweep {self.id} have no directory. Set `directory`.")
        return self._directory

    @directory.setter
    def directory(self, directory: Path) -> None:
        self._directory = directory

    @property
    def runs(self) -> list[Run]:
        """The baselines, then the trials."""
        return [*self.baselines, *self.trials]

    @property
    def recommended_ids(self) -> set[str]:
        """The ids of the recommended runs."""
        return {recommendation.run for recommendation in self.recommendations if recommendation.run}

    @property
    def selected_ids(self) -> set[str]:
        """`recommended_ids`, and the ids of the runs that are withheld because they regressed."""
        return self.recommended_ids | {entry.withheld for entry in self.recommendations if entry.withheld}

    @property
    def regressions(self) -> list[MetricChange]:
        """The changes that exceed a gate's tolerance."""
        return [change for change in self.changes if change.regression]

    @property
    def models_over_budget(self) -> list[str]:
        """The models whose scored trials are all over budget."""
        return self._list_models("over", excluded=("within", "inconclusive"))

    @property
    def models_inconclusive(self) -> list[str]:
        """The models that have an inconclusive trial, and none within budget."""
        return self._list_models("inconclusive", excluded=("within",))

    @property
    def models_not_scored(self) -> list[str]:
        """The models of a gated sweep whose trials ran, but had no evaluation data."""
        excluded: tuple[BudgetStatus, ...] = ("within", "inconclusive", "over")
        return self._list_models("not_scored", excluded=excluded) if self.gated else []

    def _list_models(self, status: BudgetStatus, excluded: tuple[BudgetStatus, ...]) -> list[str]:
        trials = [trial for trial in self.trials if trial.status == "ok"]
        excluded_models = {trial.model for trial in trials if trial.budget_status in excluded}
        models = dict.fromkeys(trial.model for trial in trials if trial.budget_status == status)
        return [model for model in models if model not in excluded_models]

    def add_run(self, run: Run) -> None:
        """Append `run` to `trials` or `baselines`, according to its role."""
        (self.trials if run.role == "trial" else self.baselines).append(run)

    def get_run(self, run_id: str) -> Run:
        """Return the trial or baseline with the id `run_id`. Raises OrchestratorError if there is none."""
        for runs in (self.trials, self.baselines):
            index = self._run_indices.get(run_id, len(runs))
            if index < len(runs) and runs[index].id == run_id:
                return runs[index]
        self._run_indices = {
            run.id: index for runs in (self.trials, self.baselines) for index, run in enumerate(runs)
        }
        for run in self.runs:
            if run.id == run_id:
                return run
        raise OrchestratorError(f"sweep {self.id} has no run with the id {run_id!r}.")

    def get_artifact_path(self, run: Run, name: str) -> Path:
        """Return the path of the artifact `name` of `run`. Raises OrchestratorError if it has none."""
        if name not in run.artifacts:
            raise OrchestratorError(
                f"run {run.id} has no artifact {name!r}: expected one of {', '.join(run.artifacts)}."
            )
        return self.directory / run.artifacts[name]

    def get_run_directory(self, run: Run) -> Path:
        """Return the directory that contains the artifacts of `run`."""
        return self.get_artifact_path(run, "config").parent

    def verify_artifacts(self, run: Run) -> None:
        """Raise OrchestratorError if a file of `run` differs from the one that was scored."""
        for name, digest in run.digests.items():
            verify_file(self.get_run_directory(run) / name, digest)

    def group_runs(self) -> dict[ComparisonGroup, list[Run]]:
        """Return the baselines and trials of each comparison group, with groups in trial order."""
        groups: dict[ComparisonGroup, list[Run]] = {trial.group: [] for trial in self.trials}
        for run in self.runs:
            groups.setdefault(run.group, []).append(run)
        return groups
