"""The Evaluator protocol, its inputs and its result, and the evaluation loop."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TypeAlias

import numpy as np

from orchestrator.data.images import ResizeTransform
from orchestrator.errors import ModelError
from orchestrator.evaluation.intervals import (
    DISAGREEMENTS_KEY,
    DROPS_KEY,
    compute_loss_interval,
    compute_proportion_interval,
)
from orchestrator.tensors import Array, TensorDict, format_shape

Prediction: TypeAlias = Sequence[Array]  # the result of Evaluator.predict for one sample

DATA_ERROR_NOTE = "This is a data error, not a quantization error."


@dataclass(frozen=True)
class GroundTruth:
    """The annotations and the metadata of one sample."""

    name: str = ""
    transform: ResizeTransform | None = None
    annotation: Array | None = None  # boxes, or a segmentation mask
    token_mask: Array | None = None  # [1, sequence]; 0 at padding
    label: str | None = None
    label_array: Array | None = None  # a target, a class for each token, or each token's word index


@dataclass(frozen=True)
class EvaluationResult:
    metrics: dict[str, float]
    arrays: TensorDict = field(default_factory=dict)  # per-sample or per-class results, for predictions.npz

    def __or__(self, other: "EvaluationResult") -> "EvaluationResult":
        return EvaluationResult(self.metrics | other.metrics, self.arrays | other.arrays)

    def save_predictions(self, path: Path) -> None:
        """Write `arrays` to `path`. `hits` and `classes` are always present, empty if the task has none."""
        arrays = {"hits": np.zeros(0, bool), "classes": np.zeros(0, int)} | self.arrays
        np.savez_compressed(path, **arrays)  # type: ignore[arg-type]


class Evaluator(Protocol):
    """Accumulates a task's metrics for one model, one sample at a time."""

    def predict(self, outputs: TensorDict, ground_truth: GroundTruth) -> list[Array]:
        """Reduce one sample's `outputs` to the arrays that `update` needs. Must not change any state."""

    def update(self, prediction: Prediction, reference: Prediction, ground_truth: GroundTruth) -> None:
        """Accumulate one sample. `reference` is the float model's prediction for it."""

    def compute_metrics(self) -> EvaluationResult:
        """Return the metrics of all samples: a label-free measure and, with labels, the drop."""

    def list_notes(self) -> list[str]:
        """Return what the user should know about how the outputs were interpreted."""
        return []

    def check_float_metrics(self, metrics: Mapping[str, float]) -> None:
        """Raise DataError if `metrics`, which are the float model's, indicate wrong data or settings."""
        return


def run_evaluation(
    evaluator: Evaluator,
    pairs: Iterable[tuple[Prediction, Prediction]],
    load_ground_truth: Callable[[int], GroundTruth] = lambda _: GroundTruth(),
) -> EvaluationResult:
    """Feed `pairs` of (prediction, float reference) to a new `evaluator`, in sample order."""
    for sample_index, (prediction, reference) in enumerate(pairs):
        evaluator.update(prediction, reference, load_ground_truth(sample_index))
    return evaluator.compute_metrics()


def summarize_drop(
    drops: Array, sample_count: int, unit_count: float | None = None, max_sample_loss: float = 100.0
) -> EvaluationResult:
    """Return `drop` and its interval. The arguments are those of `compute_loss_interval`."""
    low, high = compute_loss_interval(drops, sample_count, unit_count, max_sample_loss)
    metrics = {"drop": float(np.mean(drops)), "drop_low": low, "drop_high": high}
    return EvaluationResult(_round_metrics(metrics), {DROPS_KEY: drops})


def summarize_agreement(
    name: str, disagreements: Array, sample_count: int, unit_count: float
) -> EvaluationResult:
    """Return the label-free measure `name`, which is 100 minus the mean of `disagreements`, and its interval.

    `unit_count` is the number of boxes, tokens or characters that were compared.
    """
    low, high = compute_loss_interval(disagreements, sample_count, unit_count)
    losses = {name: np.mean(disagreements), f"{name}_low": high, f"{name}_high": low}
    metrics = {key: float(np.clip(100 - loss, 0, 100)) for key, loss in losses.items()}
    return EvaluationResult(_round_metrics(metrics), {DISAGREEMENTS_KEY: disagreements})


def summarize_sample_agreement(agrees: Array, name: str = "agreement") -> dict[str, float]:
    """Return the percentage of true values in `agrees`, one for each sample, and its interval."""
    percent = compute_percent(agrees)
    low, high = compute_proportion_interval(percent, len(agrees))
    return {name: percent, f"{name}_low": low, f"{name}_high": high}


def _round_metrics(metrics: dict[str, float]) -> dict[str, float]:
    """Remove floating-point residue, which would put a drop that equals its budget over it."""
    return {name: round(value, 9) + 0.0 for name, value in metrics.items()}


def compute_percent(flags: Array) -> float:
    """Return the percentage of true values in the boolean vector `flags`."""
    return 100 * int(flags.sum()) / len(flags)


def format_outputs(outputs: TensorDict) -> str:
    return ", ".join(f"'{name}' {format_shape(values.shape)}" for name, values in outputs.items())


def find_output_name(outputs: TensorDict, description: str, predicate: Callable[[Array], bool]) -> str:
    """Return the name of the first output that satisfies `predicate`. `description` is for the error."""
    for name, values in outputs.items():
        if predicate(values):
            return name
    raise ModelError(f"expected an output with {description}, got {format_outputs(outputs)}.")
