"""A run in results.json: one engine, its measurements and its verdict."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from orchestrator.evaluation.metrics import find_agreement_metric, find_primary_metric
from orchestrator.results.findings import BudgetCheck, BudgetStatus, ComparisonGroup

# These identify a trial across sweeps. A change to any other setting is a change to the same trial.
IDENTITY_PARAMS = (
    "backend",
    "batch_size",
    "calib.algo",
    "calib.native",
    "calib.seed",
    "calib.size",
    "tensorrt.mode",
)
_BASELINE_PRECISIONS = ("fp32", "fp16")

RunRole = Literal["trial", "baseline"]
Verdict = Literal["ok", "over budget", "inconclusive", "not scored", "failed", "regressed"]
_VERDICTS: dict[BudgetStatus, Verdict] = {
    "within": "ok",
    "over": "over budget",
    "inconclusive": "inconclusive",
    "not_scored": "not scored",
}


def select_param_values(params: dict[str, Any], keys: Iterable[str]) -> Hashable:
    """Return the values of `keys` in `params`, in a form that can be a dictionary key."""
    values = (params.get(key) for key in keys)
    return tuple(msgspec.json.encode(value) if isinstance(value, list | dict) else value for value in values)


@dataclass
class Run:
    """One engine and its measurements: a quantized trial or a float baseline.

    Attributes:
        id: Unique within the sweep, such as `003` for a trial or `f01` for a baseline.
        name: The display name, such as `resnet18 minmax size=512`.
        status: `ok`, or `failed` if a stage failed.
        params: The settings, under their command-line keys.
        precision: `int8` for a trial; `fp16` or `fp32` for a baseline. Use `role` to distinguish them.
        error: The cause of the failure.
        failed_stage: The stage that failed.
        within_budget: Whether `budget_status` is `within`. None without evaluation data.
        repaired: Whether the model was repaired before quantization.
        reused: Whether the engine and its scores came from the store.
        computed: The stages that ran in this sweep.
        metrics: The measurements by name. A metric that does not apply is absent.
        artifacts: File paths by artifact name (`engine`, `cache`, `qdq`, ...), relative to the sweep
            directory. `SweepResults.get_artifact_path` resolves them.
        notes: Warnings and remarks for the user.
        baseline: The id of this trial's baseline.
        identity: A key that is the same for this trial in every sweep.
        swept: The params that distinguish this trial from others with the same `identity`.
        device: The hardware on which latency was measured.
        command: A command line that repeats this run alone.
        budget_status: `within`, `over`, `inconclusive` or `not_scored`. It depends on the other trials, so
            it is provisional while the sweep runs.
        budget: The evidence for `budget_status`.
        regressed: Whether a gate found a regression in this run.
        digests: The digest of each file that came from the store, by file name.
    """

    id: str
    name: str
    status: Literal["ok", "failed"]
    params: dict[str, Any]
    precision: str = "int8"
    error: str | None = None
    failed_stage: str | None = None
    within_budget: bool | None = None
    repaired: bool = False
    reused: bool = False
    computed: list[str] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    artifacts: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    baseline: str | None = None
    identity: str = ""
    swept: list[str] = field(default_factory=list)
    device: str = ""
    command: str = ""
    budget_status: BudgetStatus = "not_scored"
    budget: BudgetCheck | None = None
    regressed: bool = False
    digests: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Earlier releases stored only `within_budget`.
        if self.status == "ok" and self.budget_status == "not_scored" and self.within_budget is not None:
            self.budget_status = "within" if self.within_budget else "over"

    @property
    def role(self) -> RunRole:
        """`baseline` for a float engine, `trial` for a quantized one."""
        return "baseline" if self.precision in _BASELINE_PRECISIONS else "trial"

    @property
    def model(self) -> str:
        """The model's name."""
        return str(self.params["model"])

    @property
    def group(self) -> ComparisonGroup:
        """The model, backend and batch size."""
        return ComparisonGroup.from_params(self.params)

    @property
    def method(self) -> str:
        """The source of a trial's dynamic ranges, or a baseline's precision."""
        if self.role == "baseline":
            return self.precision.upper()
        if self.params.get("calib.cache"):
            return "given cache"
        return f"{self.params['calib.algo']}{' (native)' if self.params.get('calib.native') else ''}"

    @property
    def accuracy_metric(self) -> str:
        """The name of the task's primary metric, or of its label-free measure if the run has none."""
        return find_primary_metric(self.metrics) or find_agreement_metric(self.metrics) or "agreement"

    @property
    def accuracy(self) -> float | None:
        """The value of `accuracy_metric`."""
        return self.metrics.get(self.accuracy_metric)

    @property
    def float_accuracy(self) -> float | None:
        """The FP32 model's value of `accuracy_metric`. None if that metric is label-free."""
        return self.metrics.get(f"{self.accuracy_metric}_float")

    @property
    def latency(self) -> float | None:
        """The median latency of one batch, in milliseconds."""
        return self.metrics.get("latency_p50_ms")

    @property
    def verdict(self) -> Verdict:
        """`status`, `regressed` and `budget_status` as one label."""
        if self.status == "failed":
            return "failed"
        return "regressed" if self.regressed else _VERDICTS[self.budget_status]

    @property
    def is_deployable(self) -> bool:
        """Whether the run is within budget and did not regress."""
        return self.verdict == "ok"

    def set_budget_status(self, status: BudgetStatus, check: BudgetCheck | None = None) -> None:
        """Set `budget_status`, its evidence, and `within_budget` to match."""
        self.budget_status, self.budget = status, check
        self.within_budget = None if status == "not_scored" else status == "within"

    def get_variant_key(self, *varied_keys: str) -> Hashable:
        """Return a key that is equal for the trials that differ only in the params `varied_keys`."""
        keys = [key for key in ("model", *IDENTITY_PARAMS, *self.swept) if key not in varied_keys]
        return select_param_values(self.params, keys)
