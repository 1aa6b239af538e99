"""Confidence intervals for the difference between two models that are scored on the same samples.

Every metric is reduced to a vector of losses whose mean is the metric's loss: one for each sample, or one for
each jackknife group if the metric is defined only on a set of samples. The vectors of two models subtract
element-wise, which makes every interval paired.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import NormalDist

import numpy as np

from orchestrator.evaluation.metrics import find_agreement_metric
from orchestrator.tensors import Array

CONFIDENCE = 0.95  # of the intervals in a run's metrics
DROPS_KEY, DISAGREEMENTS_KEY = "drops", "disagreements"  # the loss vectors in predictions.npz

_JACKKNIFE_GROUP_COUNT = 20
_SINGLE_SAMPLE_MARGIN = 100.0  # one sample has no variance estimate, and stored metrics must be finite

Interval = tuple[float, float]


def _compute_normal_quantile(confidence: float) -> float:
    # 1.96 exactly, as in the intervals that store format 1 holds.
    return 1.96 if confidence == CONFIDENCE else NormalDist().inv_cdf((1 + confidence) / 2)


def compute_paired_interval(first: Array, second: Array, confidence: float = CONFIDENCE) -> Interval:
    """Return an interval, in percentage points, for the accuracy of `first` minus that of `second`.

    Both are boolean arrays that are true where the model is correct on a sample.
    Agresti and Min, "Simple improved confidence intervals for comparing matched proportions", 2005.
    """
    sample_count = len(first) + 2
    only_first, only_second = int((first & ~second).sum()) + 0.5, int((second & ~first).sum()) + 0.5
    difference = only_first - only_second
    variance = only_first + only_second - difference**2 / sample_count
    margin = _compute_normal_quantile(confidence) * math.sqrt(variance)
    return 100 * (difference - margin) / sample_count, 100 * (difference + margin) / sample_count


def compute_proportion_interval(
    percent: float, sample_count: float, confidence: float = CONFIDENCE
) -> Interval:
    """Return Wilson's score interval for a `percent` that was observed on `sample_count` samples."""
    pseudo_count, fraction = _compute_normal_quantile(confidence) ** 2, percent / 100
    center = sample_count * fraction + pseudo_count / 2
    margin = math.sqrt(pseudo_count * (sample_count * fraction * (1 - fraction) + pseudo_count / 4))
    low, high = (100 * (center + sign * margin) / (sample_count + pseudo_count) for sign in (-1, 1))
    return min(percent, max(0.0, low)), max(percent, min(100.0, high))


def compute_mean_interval(
    values: Array, unit_count: float | None = None, confidence: float = CONFIDENCE
) -> Interval:
    """Return Student's t interval for the mean of `values`.

    Args:
        values: independent losses, one for each sample or jackknife group.
        unit_count: for a percentage of boxes, tokens or characters, their number. Errors can be too rare to
            occur in the samples, so the variance of one error is added to the observed variance.
        confidence: the interval's coverage.
    """
    mean = float(np.mean(values))
    if len(values) < 2:
        return mean - _SINGLE_SAMPLE_MARGIN, mean + _SINGLE_SAMPLE_MARGIN
    from scipy.special import stdtrit

    variance = float(np.var(values, ddof=1)) / len(values)
    if unit_count is not None:
        variance += (100 / max(1.0, unit_count)) ** 2
    margin = float(stdtrit(len(values) - 1, (1 + confidence) / 2)) * math.sqrt(variance)
    return mean - margin, mean + margin


def compute_score_margin(mean: float, variance: float, sample_count: float, z_score: float) -> float:
    """Return the distance from the `mean` of losses to the upper end of its score interval.

    A loss of 1 is a sample that fails completely. `variance` is 0 when few samples show no error, so the
    interval uses the variance that holds if such failures raise the true mean to the bound. For losses of 0
    or 1, this is Wilson's interval.
    """
    weight = z_score**2 / sample_count
    linear = weight * (1 - 2 * mean)
    return (linear + math.sqrt(linear**2 + 4 * (1 + weight) * weight * variance)) / (2 + 2 * weight)


def compute_score_variance(mean: float, margin: float, sample_count: float) -> float:
    """Return the `variance` at which the 95% result of `compute_score_margin` is `margin`."""
    weight = _compute_normal_quantile(CONFIDENCE) ** 2 / sample_count
    return max(margin**2 * (1 + weight) / weight - margin * (1 - 2 * mean), 0)


def compute_loss_interval(
    losses: Array, sample_count: int, unit_count: float | None = None, max_sample_loss: float = 100.0
) -> Interval:
    """Return the 95% interval for the mean of `losses`, which are of samples or of jackknife groups.

    Errors cluster within samples, so the upper end allows for unobserved samples that each lose
    `max_sample_loss`. `unit_count` is that of `compute_mean_interval`, and affects only the lower end.
    """
    mean, z_score = float(np.mean(losses)), _compute_normal_quantile(CONFIDENCE)
    observed_margin = compute_mean_interval(losses)[1] - mean if len(losses) > 1 else 0.0
    variance = sample_count * (observed_margin / max_sample_loss / z_score) ** 2
    margin = compute_score_margin(mean / max_sample_loss, variance, sample_count, z_score)
    return compute_mean_interval(losses, unit_count)[0], mean + max_sample_loss * margin


def rescale_interval(estimate: float, low: float, high: float, confidence: float) -> Interval:
    """Convert the 95% interval from `low` to `high` around `estimate` to the level `confidence`."""
    factor = _compute_normal_quantile(confidence) / _compute_normal_quantile(CONFIDENCE)
    return estimate - factor * (estimate - low), estimate + factor * (high - estimate)


def compute_ratio_values(numerators: Sequence[float] | Array, denominators: Sequence[float] | Array) -> Array:
    """Return one loss for each sample, with the mean and the variance of 100 * sum / sum (delta method)."""
    numerators, denominators = np.asarray(numerators, float), np.asarray(denominators, float)
    mean_denominator = max(1.0, denominators.sum()) / len(denominators)
    ratio = numerators.mean() / mean_denominator
    return np.asarray(100 * (ratio + (numerators - ratio * denominators) / mean_denominator))


def compute_jackknife_values(compute_loss: Callable[[Array], float], sample_count: int) -> Array:
    """Return the pseudo-values of a loss that is defined on a set of samples, such as the drop of mAP.

    `compute_loss` receives sample indices: all of them, then all but each of at most 20 groups.
    """
    indices, group_count = np.arange(sample_count), min(sample_count, _JACKKNIFE_GROUP_COUNT)
    groups = range(group_count) if group_count > 1 else ()
    partial_losses = [compute_loss(indices[indices % group_count != group]) for group in groups]
    return compute_pseudo_values(compute_loss(indices), partial_losses)


def compute_pseudo_values(loss: float, partial_losses: Sequence[float]) -> Array:
    """Return values whose mean is `loss`, and whose standard error is the delete-a-group jackknife's.

    Each of `partial_losses` is the loss without one group of samples, or NaN where that is undefined.
    Kott, "The delete-a-group jackknife", 2001.
    """
    if not partial_losses:
        return np.array([loss], float)
    losses = np.where(np.isfinite(partial_losses), partial_losses, loss)
    return np.asarray(loss + (len(losses) - 1) * (losses.mean() - losses))


def get_agreement_interval(metrics: Mapping[str, float]) -> Interval | None:
    """Return the 95% interval of a run's label-free measure, or None if it has no such measure."""
    if (name := find_agreement_metric(metrics)) is None:
        return None
    if f"{name}_low" in metrics:
        return metrics[f"{name}_low"], metrics[f"{name}_high"]
    return compute_proportion_interval(metrics[name], metrics["eval_samples"])  # an entry of store format 1


def get_losses(predictions: Mapping[str, Array]) -> Array:
    """Return the loss vector in a run's predictions.npz: lower is better. It is empty if there is none."""
    for key in (DROPS_KEY, DISAGREEMENTS_KEY):
        if key in predictions:
            return np.asarray(predictions[key])
    return np.asarray(100.0 * ~predictions["hits"])


def compare_predictions(
    first: Mapping[str, Array], second: Mapping[str, Array], confidence: float = CONFIDENCE
) -> Interval | None:
    """Return an interval for the loss of `first` minus that of `second`, or None if they are not paired.

    Both are the contents of predictions.npz, of two runs that were evaluated on the same samples.
    """
    first_losses, second_losses = get_losses(first), get_losses(second)
    if not first_losses.size or first_losses.shape != second_losses.shape:
        return None
    if DROPS_KEY in first or DISAGREEMENTS_KEY in first:
        return compute_mean_interval(first_losses - second_losses, confidence=confidence)
    return compute_paired_interval(second["hits"], first["hits"], confidence)
