"""A label-free estimate of quantization error that needs few samples, and the budget for it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from orchestrator.evaluation.metrics import find_primary_metric
from orchestrator.evaluation.outputs import (
    DEFAULT_MIN_SQNR_DB,
    SPLIT_SAMPLE_COUNT,
    compute_energies,
    find_output_splits,
    split_outputs,
)
from orchestrator.evaluation.reference import ReferenceResult
from orchestrator.graph.graph import Graph
from orchestrator.graph.layers import find_comparable_outputs
from orchestrator.quantization.formats import compute_sqnr_db
from orchestrator.tensors import Array

_AGREEMENT_SQNR = 10 ** (DEFAULT_MIN_SQNR_DB / 10)  # as a ratio of energies
_TOP_LOGIT_COUNT = 16
_MARGIN_COUNT = 4  # the runner-up classes whose margin to the top class is measured
_MAX_RELATIVE_ERROR = 1e6  # replaces an infinite or NaN error
# Flipped samples lie near a decision boundary, where the float model is often wrong too, so it takes
# several points of disagreement to lose one point of accuracy.
_TARGET_DISAGREEMENT_PER_DROP, _MAX_DISAGREEMENT_PER_DROP = 2.5, 5.0


@dataclass(frozen=True)
class QuantizationError:
    """The error of a quantized model's outputs relative to the float model's.

    Attributes:
        noise: The ratio of error energy to signal energy, averaged over the outputs.
        relative_errors: Each sample's errors, divided by the errors at which it would stop agreeing.
        relative_margin_error: For a classifier, the mean error of the top-1 margin over the mean margin.
        task_disagreement: 100 minus the agreement that the task's Evaluator measured, if one did.
        task_drop: The measured drop of a cosine or of model.metric, if there is one.
    """

    noise: float
    relative_errors: Array
    relative_margin_error: float | None
    task_disagreement: float | None = None
    task_drop: float | None = None

    @property
    def sqnr_db(self) -> float:
        return compute_sqnr_db(1, self.noise)

    def estimate_disagreement(self, noise_factor: float = 1.0) -> float:
        """Return the percentage of samples expected to disagree if the noise were times `noise_factor`.

        A count of flipped classes is too coarse to optimize. So each error is modeled as a normal
        distribution with that mean magnitude, and each sample contributes its probability of flipping.
        """
        amplitude_factor = math.sqrt(noise_factor)
        if self.task_disagreement is not None:
            return self.task_disagreement * amplitude_factor
        errors = np.maximum(self.relative_errors * amplitude_factor, 1e-9)
        if self.relative_margin_error is None:
            return 100 * float((errors.max(axis=1) > 1).mean())
        flip_probabilities = np.vectorize(math.erfc)(1 / (errors * math.sqrt(math.pi))) / 2
        # Small margins are underrepresented in a model's training data, so the flip rate of normally
        # distributed margins and errors serves as a lower bound.
        min_flip_rate = math.atan(self.relative_margin_error * amplitude_factor) / math.pi
        return 100 * max(min_flip_rate, float((1 - (1 - flip_probabilities).prod(axis=1)).mean()))

    def estimate_cosine_drop(self, noise_factor: float = 1.0) -> float:
        """Return the worst output's mean loss of cosine similarity in percent, for orthogonal errors."""
        if self.task_drop is not None:
            return self.task_drop * noise_factor
        assert self.relative_margin_error is None
        noise = noise_factor * np.square(self.relative_errors.max(axis=1)) / _AGREEMENT_SQNR
        return 100 * float((1 - (1 + noise) ** -0.5).mean())


def list_compared_tensors(graph: Graph, logits_output_index: int | None) -> list[str]:
    """Return the tensors whose values `measure_error` expects for each sample."""
    return find_comparable_outputs(graph) if logits_output_index is None else graph.outputs


def measure_error(
    outputs: Sequence[Sequence[Array]], references: Sequence[Sequence[Array]], logits_output_index: int | None
) -> QuantizationError:
    """Compare `outputs` with the float model's `references`. Both are indexed by sample, then by tensor."""
    splits = find_output_splits(references[:SPLIT_SAMPLE_COUNT], logits_output_index)
    pairs = [
        (split_outputs(actual, splits), split_outputs(expected, splits))
        for actual, expected in zip(outputs, references, strict=True)
    ]
    with np.errstate(all="ignore"):
        energies = np.array([list(map(compute_energies, actual, expected)) for actual, expected in pairs])
        if logits_output_index is None:
            relative_errors = np.sqrt(_divide_error(energies[..., 1], energies[..., 0]) * _AGREEMENT_SQNR)
            relative_margin_error = None
        else:
            top_logits = np.array(
                [
                    _select_top_logits(actual[logits_output_index], expected[logits_output_index])
                    for actual, expected in pairs
                ]
            )
            energies[:, logits_output_index] = [compute_energies(*pair) for pair in top_logits]
            margins = top_logits[..., :1] - top_logits[..., 1 : _MARGIN_COUNT + 1]
            margin_errors, float_margins = np.abs(margins[:, 0] - margins[:, 1]), margins[:, 1]
            relative_errors = _divide_error(margin_errors, float_margins)
            relative_margin_error = float(_divide_error(margin_errors[:, 0].sum(), float_margins[:, 0].sum()))
        # The flip rate grows with the error's magnitude, not its square, so average before squaring.
        signal_energy, noise_energy = np.square(np.sqrt(energies).mean(axis=0)).T
        # Each output is normalized separately, so that large box coordinates cannot mask all-zero scores.
        noise = float(_divide_error(noise_energy, signal_energy).mean())
    return QuantizationError(noise, relative_errors, relative_margin_error)


def _select_top_logits(logits: Array, float_logits: Array) -> list[Array]:
    """Return both arrays at the float model's top classes, centered: an offset changes no prediction."""
    top_classes = np.argsort(-float_logits.ravel(), kind="stable")[:_TOP_LOGIT_COUNT]
    selections = [values.ravel()[top_classes].astype(np.float64) for values in (logits, float_logits)]
    return [values - values[np.isfinite(selections[1])].mean() for values in selections]


def _divide_error(error: Array, magnitude: Array) -> Array:
    return np.where(error == 0, 0.0, np.fmin(error / magnitude, _MAX_RELATIVE_ERROR))


@dataclass(frozen=True)
class ErrorBudget:
    """Limits on a loss, which repair can estimate on calibration data.

    Attributes:
        target_loss: Repair stops at this loss.
        max_loss: Above this loss, repair may go below its minimum INT8 fraction.
        measure: The loss: the disagreement, the drop of the cosine or of model.metric, or the noise energy in
            percent of the outputs' energy.
        min_sqnr_db: The SQNR below which a sample's output disagrees.
        fallback: The budget to use if model.metric cannot be computed on the calibration data.
    """

    target_loss: float
    max_loss: float
    measure: Literal["disagreement", "cosine", "custom", "noise"] = "disagreement"
    min_sqnr_db: float = DEFAULT_MIN_SQNR_DB
    fallback: "ErrorBudget | None" = None

    @classmethod
    def from_agreement(cls, min_agreement: float, max_drop: float = math.inf) -> "ErrorBudget":
        """`max_drop` is in points of top-1, mAP, mIoU, entity F1 or token accuracy."""
        max_disagreement = 100 - min_agreement
        return cls(
            min(max_disagreement / 2, max_drop * _TARGET_DISAGREEMENT_PER_DROP),
            min(max_disagreement, max_drop * _MAX_DISAGREEMENT_PER_DROP),
        )

    @classmethod
    def from_cosine(cls, max_drop: float) -> "ErrorBudget":
        return cls(max_drop / 2, max_drop, "cosine")

    @classmethod
    def from_regression(cls, float_error: float, max_drop: float, *, is_psnr: bool) -> "ErrorBudget":
        """`float_error` is the float model's relative error in percent. Independent errors add in energy."""
        errors = (
            float_error * 10 ** (drop / 20) if is_psnr else float_error + drop
            for drop in (max_drop / 2, max_drop)
        )
        target_noise, max_noise = ((error**2 - float_error**2) / 100 for error in errors)
        return cls(target_noise, max_noise, "noise")

    @classmethod
    def from_reference(
        cls, reference: ReferenceResult, output_count: int, max_drop: float, min_agreement: float
    ) -> "ErrorBudget":
        """Use only those of `max_drop` and `min_agreement` that apply to trials with this `reference`."""
        label_free_budget = replace(cls.from_agreement(min_agreement), min_sqnr_db=reference.min_sqnr_db)
        match metric := find_primary_metric(reference.metrics):
            case "custom":
                return cls(max_drop / 2, max_drop, "custom", fallback=label_free_budget)
            case "cosine":
                return cls.from_cosine(max_drop)
            case "psnr" | "relative_error":
                return cls.from_regression(
                    reference.metrics["relative_error"], max_drop, is_psnr=metric == "psnr"
                )
            case "cer":  # edit distance is a metric, so the drop is at most about the disagreement
                return cls(max_drop, 2 * max_drop)
            case str():
                return cls.from_agreement(0.0, max_drop)
        if not reference.semantics.labels or reference.semantics.logits_output_index is None:
            return label_free_budget
        return cls.from_agreement(min_agreement if output_count > 1 else 0.0, max_drop)

    def estimate_loss(self, error: QuantizationError, noise_factor: float = 1.0) -> float:
        """Return the loss if the noise of `error` were multiplied by `noise_factor`."""
        match self.measure:
            case "cosine":
                return error.estimate_cosine_drop(noise_factor)
            case "noise":
                return 100 * error.noise * noise_factor
            case "custom":
                return (
                    math.inf
                    if error.task_drop is None
                    else max(0.0, error.task_drop) * math.sqrt(noise_factor)
                )
        if error.relative_margin_error is None and error.task_disagreement is None:
            noise_factor *= 10 ** ((self.min_sqnr_db - DEFAULT_MIN_SQNR_DB) / 10)
        return error.estimate_disagreement(noise_factor)

    def compute_sort_key(self, error: QuantizationError) -> tuple[float, float]:
        """Order candidates by the task's measured loss until it meets the target, then by output noise."""
        is_measured = (
            self.measure == "custom" or error.task_disagreement is not None or error.task_drop is not None
        )
        return max(self.estimate_loss(error), self.target_loss) if is_measured else 0.0, error.noise

    def is_significantly_exceeded(self, error: QuantizationError) -> bool:
        """Return whether the loss exceeds `max_loss`; for a count of samples, by over one standard error."""
        is_count = self.measure == "disagreement" and error.task_disagreement is None
        variance = is_count * self.max_loss * (100 - self.max_loss) / len(error.relative_errors)
        return not self.estimate_loss(error) <= self.max_loss + math.sqrt(variance)

    def find_noise_factor(self, error: QuantizationError, loss_limit: float) -> float:
        """Return the largest factor on the noise of `error` at which the loss is at most `loss_limit`."""
        factors = np.geomspace(1, 1e-6, 121)
        return next(
            (float(factor) for factor in factors if self.estimate_loss(error, factor) <= loss_limit), 0.0
        )
