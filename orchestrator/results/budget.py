"""The verdict on each run's accuracy budget. docs/results.md states the rule and what it guarantees."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from orchestrator.errors import ConfigError
from orchestrator.results.findings import BudgetCheck, BudgetStatus
from orchestrator.results.losses import Loss, list_losses
from orchestrator.results.schema import Run

# `within` excludes a true loss of this many budgets. Excluding one budget takes thousands of samples.
EXCLUDED_BUDGET_MULTIPLE = 3
_STATUS_ORDER: tuple[BudgetStatus, ...] = ("within", "inconclusive", "over")


@dataclass(frozen=True)
class Assessment:
    """The verdict on one run.

    Attributes:
        status: The run's `budget_status`.
        check: The evidence for `status`.
        excess: The measured loss minus the budget. For a trial with other seeds, their mean if it is larger.
        is_confirmable: Whether the samples suffice to confirm one more trial, if that trial is flawless.
    """

    status: BudgetStatus
    check: BudgetCheck
    excess: float
    is_confirmable: bool

    @property
    def rank(self) -> tuple[int, float]:
        """A sort key, which is lowest for the best run."""
        return _STATUS_ORDER.index(self.status), self.excess

    @property
    def calls_for_repair(self) -> bool:
        """Whether a more accurate engine could change the verdict, rather than only more samples."""
        return self.status == "over" or (
            self.status == "inconclusive" and self.excess > 0 and self.is_confirmable
        )


def assess_runs(runs: Iterable[Run]) -> dict[str, Assessment]:
    """Return the verdict on each scored run, by id. `runs` are those of one comparison group."""
    scored_runs = [(run, losses) for run in runs if (losses := list_losses(run))]
    trial_losses = [(run, losses[0]) for run, losses in scored_runs if run.role == "trial"]
    # A trial that is clearly worse than the excluded loss cannot be selected by chance.
    compared_count = sum(loss.low <= EXCLUDED_BUDGET_MULTIPLE * loss.budget for _, loss in trial_losses)
    seed_means = _compute_seed_means(trial_losses)
    assessments = {}
    for run, (task_loss, *other_losses) in scored_runs:
        count = max(compared_count, 1) if run.role == "trial" else 1
        candidates = [_assess_loss(task_loss, count, seed_means.get(run.id))]
        candidates += [_assess_loss(loss, count, None) for loss in other_losses]
        worst = max(candidates, key=lambda assessment: assessment.rank)
        assessments[run.id] = candidates[0] if worst.status == "within" else worst
    return assessments


def record_budget_statuses(runs: Sequence[Run]) -> None:
    """Set `budget_status`, `within_budget` and `budget` on the scored `runs` of one comparison group.

    Raises:
        ConfigError: if a run's custom metric is a fraction whose drop cannot exceed `max_drop`.
    """
    assessments = assess_runs(runs)
    for run in runs:
        _check_custom_metric_scale(run)
        if assessment := assessments.get(run.id):
            run.set_budget_status(assessment.status, assessment.check)


def _check_custom_metric_scale(run: Run) -> None:
    float_value = run.metrics.get("custom_float", 0)
    if 0 < float_value <= 1 and (max_drop := run.params["max_drop"]) >= float_value:
        raise ConfigError(
            f"model.metric of {run.model} returns {float_value:.4g} for the float model, so even an engine "
            f"that scores 0 would meet max_drop={max_drop:g}. If the metric is a fraction, multiply the "
            "result of compute() by 100, or set max_drop on its scale, such as "
            f"max_drop={float_value / 100:.1g}."
        )


def _compute_seed_means(trial_losses: list[tuple[Run, Loss]]) -> dict[str, float]:
    """Return, by id, each trial's mean loss over the trials that differ from it only in `calib.seed`.

    The best of several seeds is mostly the one that these samples favor, so their mean predicts its loss on
    other samples better than its own value does. Seeds whose intervals lie above the trial's are omitted.
    """
    groups = defaultdict(list)
    for trial, loss in trial_losses:
        groups[trial.get_variant_key("calib.seed")].append((trial, loss))
    means = {}
    for group in groups.values():
        if len({trial.params.get("calib.seed") for trial, _ in group}) > 1:
            lows, values = zip(*sorted((loss.low, loss.value) for _, loss in group), strict=True)
            sums = list(accumulate(values))
            for trial, loss in group:
                count = bisect_right(lows, loss.high)
                means[trial.id] = round(sums[count - 1] / count, 9)
    return means


def _assess_loss(loss: Loss, compared_count: int, seed_mean: float | None) -> Assessment:
    upper_bound = loss.compute_upper_bound(compared_count)
    excluded_loss = EXCLUDED_BUDGET_MULTIPLE * loss.budget
    expected_loss = loss.value if seed_mean is None else max(loss.value, seed_mean)
    sample_text = f"{loss.sample_count:.0f} sample{'' if loss.sample_count == 1 else 's'}"
    status: BudgetStatus = "inconclusive"
    required_samples = None
    if loss.value > loss.budget and loss.low > loss.budget:
        status, conclusion = "over", "misses {budget}."
    elif loss.value > loss.budget:
        conclusion = f"misses {{budget}}, but on {sample_text} that may be chance."
        required_samples = loss.estimate_samples_above_budget()
    elif upper_bound <= loss.budget or (expected_loss <= loss.budget and upper_bound <= excluded_loss):
        status, conclusion = "within", "meets {budget}."
    elif expected_loss > loss.budget:
        conclusion = (
            f"meets {{budget}}, but its mean over seeds, {loss.to_metric(expected_loss):.2f}, does not."
        )
        required_samples = loss.estimate_samples_below(loss.budget, compared_count)
    else:
        selection = f", as one of {compared_count} trials" if compared_count > 1 else ""
        worst_case = loss.to_metric(upper_bound)
        conclusion = f"meets {{budget}}, but {sample_text} cannot rule out {worst_case:.1f}{selection}."
        required_samples = loss.estimate_samples_below(excluded_loss, compared_count)
    if required_samples is not None:
        conclusion += f" About {required_samples:,} evaluation samples would settle it."
    elif status == "inconclusive":
        conclusion += f" More samples cannot confirm a value at the limit: relax {loss.setting}."

    limit, value = loss.to_metric(loss.budget), loss.to_metric(loss.value)
    low, high = sorted((loss.to_metric(loss.low), loss.to_metric(loss.high)))
    interval = f" (95% interval {low:.2f} to {high:.2f})" if low < high else ""
    check = BudgetCheck(
        setting=loss.setting,
        limit=limit,
        metric=loss.metric,
        value=value,
        low=low,
        high=high,
        worst_case=loss.to_metric(upper_bound),
        compared_count=compared_count,
        required_samples=required_samples,
        reason=f"Its {loss.metric} of {value:.2f}{interval} "
        + conclusion.format(budget=f"{loss.setting}={limit:g}"),
    )
    is_confirmable = loss.compute_flawless_bound(compared_count + 1) <= excluded_loss
    return Assessment(status, check, expected_loss - loss.budget, is_confirmable)
