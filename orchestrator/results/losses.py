"""The loss that a budget limits, with its confidence bounds and the sample counts that they imply."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from statistics import NormalDist

from orchestrator.evaluation.intervals import (
    compute_proportion_interval,
    compute_score_margin,
    compute_score_variance,
    get_agreement_interval,
)
from orchestrator.evaluation.metrics import (
    BOX_F1_DROP_METRIC,
    find_agreement_metric,
    find_primary_metric,
    get_max_sample_loss,
)
from orchestrator.results.schema import Run

OTHER_OUTPUTS_METRIC = "other_outputs_agreement"
_DROP_METRICS = ("drop", BOX_F1_DROP_METRIC)
_SAMPLE_PERCENT_METRICS = ("agreement", "unpadded_agreement", OTHER_OUTPUTS_METRIC)
_ERROR_RATE = 0.05


@cache
def compute_z_score(comparison_count: int = 1) -> float:
    """Return the normal quantile at which `comparison_count` intervals hold together at 95% (Bonferroni)."""
    return NormalDist().inv_cdf(1 - _ERROR_RATE / 2 / comparison_count)


@dataclass(frozen=True)
class Loss:
    """How much worse than the float model a run is: its `drop`, or 100 minus a label-free metric.

    Attributes:
        metric: The name of the metric that the loss is derived from.
        value: The measured loss.
        low: The lower end of its 95% interval.
        high: The upper end of its 95% interval.
        budget: The largest acceptable loss.
        sample_count: The number of evaluation samples.
        flip_rate: The mean square of the samples' losses, in units of `max_sample_loss`. If `is_binary`, this
            is the fraction of samples that differ from the float model's, in either direction. None if the
            interval does not determine it.
        max_sample_loss: The loss of a sample on which the run fails completely.
        is_binary: Whether each sample is either correct or wrong, with no partial loss.
    """

    metric: str
    value: float
    low: float
    high: float
    budget: float
    sample_count: float
    flip_rate: float | None = None
    max_sample_loss: float = 100
    is_binary: bool = True

    @property
    def setting(self) -> str:
        return "max_drop" if self.metric in _DROP_METRICS else "min_agreement"

    def to_metric(self, loss: float) -> float:
        """Convert `loss` to the scale of `metric`."""
        return loss if self.metric in _DROP_METRICS else round(100 - loss, 9)

    def compute_upper_bound(self, comparison_count: int = 1) -> float:
        """Return the upper end of an interval that holds for `comparison_count` runs together."""
        z_score = compute_z_score(comparison_count)
        if self.flip_rate is None:
            return self.value + (self.high - self.value) * z_score / compute_z_score()
        rate = self.value / self.max_sample_loss
        margin = compute_score_margin(rate, max(self.flip_rate - rate**2, 0), self.sample_count, z_score)
        return self.max_sample_loss * min(rate + margin, max(rate, 1))

    def compute_flawless_bound(self, comparison_count: int) -> float:
        """Return the upper bound that a run with the float model's outputs would have on these samples."""
        if self.flip_rate is None:
            return 0
        return replace(self, value=0, flip_rate=0).compute_upper_bound(comparison_count)

    def estimate_samples_below(self, limit: float, comparison_count: int) -> int | None:
        """Return about how many samples put the upper bound below `limit`. None if no number does."""
        gap = limit - max(self.value, 0)  # a measured gain is not expected to persist
        if gap <= 0:
            return None
        if self.flip_rate is None:
            return self._scale_sample_count(
                ((self.compute_upper_bound(comparison_count) - self.value) / gap) ** 2
            )
        # One more flip, because samples that show none do not imply that further samples will show none.
        flip_rate = self.flip_rate + (1 / self.sample_count if self.is_binary else 0)
        gap_rate, limit_rate = gap / self.max_sample_loss, limit / self.max_sample_loss
        count = (flip_rate + gap_rate - limit_rate**2) * (compute_z_score(comparison_count) / gap_rate) ** 2
        return self._scale_sample_count(count / self.sample_count)

    def estimate_samples_above_budget(self) -> int | None:
        """Return about how many samples put the interval above `budget`, which `value` must exceed."""
        margin = (self.high - self.low) / 2 if self.is_binary else self.value - self.low
        return self._scale_sample_count((margin / (self.value - self.budget)) ** 2)

    def _scale_sample_count(self, factor: float) -> int | None:
        """Return `factor` times `sample_count`, rounded up to two significant digits."""
        if not math.isfinite(factor):
            return None
        count = max(factor * self.sample_count, self.sample_count + 1)
        step = int(10 ** max(math.floor(math.log10(count)) - 1, 0))
        return math.ceil(count / step) * step


def list_losses(run: Run) -> list[Loss]:
    """Return the losses of `run` that a budget limits, the task's own first. Empty if it was not scored."""
    metrics, losses = run.metrics, []
    if "drop" in metrics:
        losses.append(_read_drop(metrics, run.params["max_drop"]))
    elif (name := find_agreement_metric(metrics)) and (interval := get_agreement_interval(metrics)):
        losses.append(_read_disagreement(run, name, interval))
    if OTHER_OUTPUTS_METRIC in metrics:
        interval = compute_proportion_interval(metrics[OTHER_OUTPUTS_METRIC], int(metrics["eval_samples"]))
        losses.append(_read_disagreement(run, OTHER_OUTPUTS_METRIC, interval))
    # mAP does not depend on the scale of the scores, but the deployed boxes do. F1 at one threshold varies
    # more than mAP, so it can reject a run but is not required to confirm one.
    if metrics.get(f"{BOX_F1_DROP_METRIC}_low", -math.inf) > run.params.get("max_drop", math.inf):
        losses.append(_read_drop(metrics, run.params["max_drop"], BOX_F1_DROP_METRIC))
    # An FP32 baseline is the reference itself, so its loss has no sampling error.
    if run.precision == "fp32":
        return [replace(loss, low=loss.value, high=loss.value, flip_rate=None) for loss in losses]
    return losses


def _read_drop(metrics: Mapping[str, float], max_drop: float, name: str = "drop") -> Loss:
    sample_count = metrics["eval_samples"]
    loss = Loss(name, metrics[name], metrics[f"{name}_low"], metrics[f"{name}_high"], max_drop, sample_count)
    if find_primary_metric(metrics) != "top1":
        return _recover_flip_rate(replace(loss, max_sample_loss=get_max_sample_loss(metrics)))
    # Stored results have no flip count, so it is recovered by inverting compute_paired_interval.
    net_count, padded_count = loss.value / 100 * sample_count, sample_count + 2
    variance = ((loss.high - loss.low) / 200 * padded_count / compute_z_score()) ** 2
    flip_count = max(variance + net_count**2 / padded_count - 1, abs(net_count))
    return replace(loss, flip_rate=flip_count / sample_count)


def _read_disagreement(run: Run, name: str, interval: tuple[float, float]) -> Loss:
    value, high, low, budget = (
        round(100 - percent, 9) for percent in (run.metrics[name], *interval, run.params["min_agreement"])
    )
    loss = Loss(name, value, low, high, budget, run.metrics["eval_samples"])
    if name not in _SAMPLE_PERCENT_METRICS:
        return _recover_flip_rate(loss)
    return replace(loss, flip_rate=value / 100) if 0 <= value < high < 100 else loss


def _recover_flip_rate(loss: Loss) -> Loss:
    """Return `loss` with the `flip_rate` for which `compute_loss_interval` gives its upper end."""
    rate, margin = loss.value / loss.max_sample_loss, (loss.high - loss.value) / loss.max_sample_loss
    variance = compute_score_variance(rate, margin, loss.sample_count)
    return replace(loss, flip_rate=variance + rate**2, is_binary=False)
