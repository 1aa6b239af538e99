"""The plan of a sweep as data: what `plan_sweep` returns and `--dry-run` prints."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from orchestrator.results.schema import RunRole
    from orchestrator.steps.messages import SystemInfo
    from orchestrator.storage.store import StoreKey
    from orchestrator.sweep.resolution import ResolvedTrialConfig

# The subdirectory of a sweep that holds the runs of each role.
RUN_DIRECTORY_NAMES = {"trial": "trials", "baseline": "baselines"}


@dataclass(eq=False)
class PlannedRun:
    """A trial or a float baseline, before it runs.

    Attributes:
        id: The run's id in results.json: "001" for the first trial, "f01" for the first baseline.
        name: The model, the method and the values of the swept settings.
        role: "trial" or "baseline".
        config: The run's settings.
        precision: The engine's precision, such as "int8" or "fp16".
        device: The hardware on which latency is measured. Empty if the backend measures none.
        identity: A digest that identifies a trial across sweeps. Empty for a baseline.
        swept_keys: The settings that distinguish this trial from others with the same `identity`.
        repaired: Whether the trial's model and dynamic ranges come from a repair step.
        state: "stored" if the store has the result, "pending" if a step must compute it, and "invalid" if
            the run could not be planned.
        error: Why the run could not be planned, if `state` is "invalid".
        store_key: The key of the result. None if `state` is "invalid".
        inspection_key: The key of the inspect step, whose failure fails the run even if it is stored. None
            for a model that needs no inspection.
        baseline: The baseline with which a trial is compared.
    """

    id: str
    name: str
    role: RunRole
    config: ResolvedTrialConfig = field(repr=False)
    precision: str
    device: str
    identity: str = ""
    swept_keys: list[str] = field(default_factory=list)
    repaired: bool = False
    state: Literal["pending", "stored", "invalid"] = "invalid"
    error: str | None = None
    store_key: StoreKey | None = None
    inspection_key: StoreKey | None = None
    baseline: PlannedRun | None = field(default=None, repr=False)


@dataclass(frozen=True)
class PlannedStep:
    """A step on which runs depend.

    Attributes:
        store_key: The key of the step's result.
        description: The step's kind and subject, such as "observe resnet50 seed=0: 256 samples".
        state: "pending" if the step will run, "stored" if the store has its result, and "unused" if the
            result is absent but every run that depends on it is stored.
    """

    store_key: StoreKey
    description: str
    state: Literal["pending", "stored", "unused"]

    @property
    def kind(self) -> str:
        return self.store_key.kind


@dataclass(frozen=True)
class SweepPlan:
    """What a sweep will compute and what it will reuse, as of the time of planning.

    The plan does not include the trials that a search strategy proposes from results, such as repaired ones.

    Attributes:
        sweep_id: The name of the sweep's directory under `output_dir/sweeps`.
        hardware: A description of the hardware that the executor will use, such as "2 x NVIDIA H100".
        system: The hardware and library versions that the probe step reported.
        uses_auto_backend: Whether a trial has `backend=auto`, which `backends` shows resolved.
        runs: The trials and baselines in execution order: a baseline precedes its first trial.
        shared_steps: The steps on which `runs` depend.
        process_counts: The number of processes that will start, by step kind. One process computes the
            statistics for all values of `calib.size`.
    """

    sweep_id: str
    hardware: str
    system: SystemInfo
    uses_auto_backend: bool
    runs: list[PlannedRun]
    shared_steps: list[PlannedStep]
    process_counts: dict[str, int]

    @property
    def trials(self) -> list[PlannedRun]:
        return [run for run in self.runs if run.role == "trial"]

    @property
    def baselines(self) -> list[PlannedRun]:
        return [run for run in self.runs if run.role == "baseline"]

    @property
    def backends(self) -> list[str]:
        """The distinct backends of the trials."""
        return list(dict.fromkeys(trial.config.backend for trial in self.trials))

    @property
    def always_repairs(self) -> bool:
        """Whether a trial has `repair=always`, so that a repaired trial follows the planned ones."""
        return any(trial.config.repair == "always" for trial in self.trials)

    @property
    def exit_status(self) -> int:
        """The exit status of `--dry-run`: 1 if a run is invalid, otherwise 0."""
        return int(any(run.state == "invalid" for run in self.runs))
