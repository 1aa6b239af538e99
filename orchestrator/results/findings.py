"""The records of results.json that hold statistical conclusions: a run's budget check, a group's findings."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import msgspec

BudgetStatus = Literal["within", "over", "inconclusive", "not_scored"]


class ComparisonGroup(NamedTuple):
    """The key shared by the runs that compete for one recommendation."""

    model: str
    backend: str
    batch_size: int | None

    @classmethod
    def from_params(cls, params: dict[str, Any]) -> "ComparisonGroup":
        return cls(str(params["model"]), params["backend"], params.get("batch_size"))


@dataclass(frozen=True)
class BudgetCheck:
    """The evidence for a run's `budget_status`.

    Attributes:
        setting: `max_drop` or `min_agreement`.
        limit: The value of `setting`.
        metric: The name of the metric that `setting` limits.
        value: The measured value of `metric`.
        low: The lower end of its 95% interval.
        high: The upper end of its 95% interval.
        worst_case: The worse end of the interval, after widening it for `compared_count`.
        compared_count: The number of trials from which this one could be selected.
        required_samples: About how many evaluation samples would settle an inconclusive check. None if the
            check is conclusive, or if no number would.
        reason: The conclusion as a sentence.
    """

    setting: str
    limit: float
    metric: str
    value: float
    low: float
    high: float
    worst_case: float
    compared_count: int
    required_samples: int | None
    reason: str

    @property
    def excess(self) -> float:
        """By how much `value` misses `limit`. Negative if it meets it."""
        return self.value - self.limit if self.setting == "max_drop" else self.limit - self.value


@dataclass(frozen=True)
class SeedSummary:
    """The distribution of `Findings.metric` over the trials `runs`, which differ only in `calib.seed`."""

    name: str
    runs: list[str]
    mean: float
    std: float
    min: float
    max: float


@dataclass(frozen=True)
class AlgorithmComparison:
    """A paired comparison of two algorithms, over the sizes and seeds that both have.

    Attributes:
        better: The algorithm with the lower measured loss.
        worse: The other algorithm.
        difference: The difference of their losses, in `unit`.
        low: The lower end of its interval. All intervals of a group hold together with 95% confidence.
        high: The upper end of its interval.
        differs: Whether the interval excludes 0.
        unit: `points`, or `dB` for PSNR and for outputs that are compared by their SQNR.
    """

    better: str
    worse: str
    difference: float
    low: float
    high: float
    differs: bool
    unit: str = "points"


@dataclass(frozen=True)
class SufficientSize:
    """The smallest of `sizes` that is enough for the algorithm `name`. `size` is None if none is."""

    name: str
    size: int | None
    sizes: list[int]


@dataclass
class Findings:
    """What the trials of one model, backend and batch size show about seeds, algorithms and sizes.

    Attributes:
        metric: `drop`, or the label-free metric.
        conclusions: The findings as sentences.
    """

    model: str
    backend: str
    batch_size: int | None
    metric: str
    seeds: list[SeedSummary] = field(default_factory=list)
    algorithms: list[AlgorithmComparison] = field(default_factory=list)
    sizes: list[SufficientSize] = field(default_factory=list)
    conclusions: list[str] = field(default_factory=list)

    @property
    def group(self) -> ComparisonGroup:
        return ComparisonGroup(self.model, self.backend, self.batch_size)


class RankedLayer(msgspec.Struct, frozen=True):
    """An entry of ranking.json."""

    name: str
    operator: str
    noise_percent: float
    sqnr_db: float | None  # null if it is not finite
    macs_percent: float = msgspec.field(name="multiply_adds_percent")
