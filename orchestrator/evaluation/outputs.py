"""Comparison of raw outputs with the float model's by SQNR, for models with no task-specific metric."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from orchestrator.evaluation.evaluator import (
    EvaluationResult,
    Evaluator,
    GroundTruth,
    Prediction,
    summarize_sample_agreement,
)
from orchestrator.evaluation.intervals import DISAGREEMENTS_KEY
from orchestrator.quantization.formats import compute_sqnr_db
from orchestrator.tensors import Array, TensorDict

DEFAULT_MIN_SQNR_DB = 20.0  # of model.min_sqnr_db: an error of a tenth of the output's magnitude
SPLIT_SAMPLE_COUNT = 8  # sufficient to find the output splits

_MAX_SUBSAMPLED_VALUES = 1 << 16
# At this ratio of magnitudes, the smaller part could be all zero while the whole output reaches 20 dB.
_MIN_SPLIT_RATIO = 10


@dataclass(frozen=True)
class OutputSplit:
    """The boundary in an output that concatenates two magnitudes, such as boxes in pixels and scores.

    The field names are stored in reference entries.
    """

    output: int  # index among the model's outputs
    axis: int
    position: int  # the first index of the second part


def find_output_splits(
    samples: Sequence[Sequence[Array]], class_output_index: int | None
) -> list[OutputSplit]:
    """Return at most one split for each output of `samples`, and none for `class_output_index`.

    Splits are found from the values, not from the graph: exporters reshape and transpose after a Concat.
    """
    splits = []
    for output_index, arrays in enumerate(zip(*samples, strict=True)):
        if output_index == class_output_index or arrays[0].dtype.kind != "f":
            continue
        ratios = {
            OutputSplit(output_index, axis, position): ratio
            for axis in range(arrays[0].ndim)
            for position, ratio in _find_magnitude_steps(arrays, axis)
        }
        if ratios and ratios[best_split := max(ratios, key=ratios.__getitem__)] >= _MIN_SPLIT_RATIO:
            splits.append(best_split)
    return splits


def _find_magnitude_steps(arrays: Sequence[Array], axis: int) -> list[tuple[int, float]]:
    """Return the (position, ratio) of the largest downward and the largest upward step along `axis`.

    The ratio is that of the smallest norm on one side of the position to the largest norm on the other.
    """
    if len({array.shape[axis : axis + 1] for array in arrays}) > 1 or arrays[0].shape[axis] < 2:
        return []
    other_axes = tuple(other_axis for other_axis in range(arrays[0].ndim) if other_axis != axis)
    norms = np.sqrt(
        sum(np.square(array, dtype=float).sum(other_axes, where=np.isfinite(array)) for array in arrays)
    )
    steps = []
    for is_reversed, values in ((False, norms), (True, norms[::-1])):
        prefix_min = np.minimum.accumulate(values)[:-1]
        suffix_max = np.maximum.accumulate(values[::-1])[::-1][1:]
        ratios = prefix_min / np.where(suffix_max > 0, suffix_max, np.inf)  # zero padding is not a part
        position = int(ratios.argmax()) + 1
        steps.append((len(norms) - position if is_reversed else position, float(ratios.max())))
    return [max(steps, key=lambda step: step[1])]


def split_outputs(outputs: Sequence[Array], splits: Sequence[OutputSplit]) -> list[Array]:
    """Return `outputs` with each split one truncated to its first part, followed by the second parts."""
    parts = list(outputs)
    for split in splits:
        parts[split.output], second_part = np.split(outputs[split.output], [split.position], split.axis)
        parts.append(second_part)
    return parts


def subsample_values(values: Array) -> Array:
    """Return enough of `values` to estimate an SQNR, spread evenly over every axis."""
    stride = max(1, -(-values.size // _MAX_SUBSAMPLED_VALUES))
    while stride > 1 and math.gcd(stride, values.size) > 1:  # a common factor would skip whole channels
        stride += 1
    return values if stride == 1 else values.ravel()[::stride].copy()


def compute_energies(output: Array, reference: Array) -> tuple[float, float]:
    """Return the energies of `reference` and of the error, without its infinite values, such as masks."""
    is_finite = np.isfinite(reference)
    expected = reference[is_finite].astype(np.float64)
    signal_energy = float(np.square(expected).sum())
    if output.shape != reference.shape:  # for example, a different number of detections
        return signal_energy, signal_energy or 1.0
    return signal_energy, float(np.square(output[is_finite] - expected).sum())


class OutputEvaluator(Evaluator):
    """A sample agrees if each output, or each part of a split output, reaches `min_sqnr_db`.

    Two models that both reach it are still told apart: a sample's loss is its negative SQNR.
    """

    def __init__(
        self,
        splits: Sequence[OutputSplit] = (),
        min_sqnr_db: float = DEFAULT_MIN_SQNR_DB,
        agreement_name: str = "agreement",
    ) -> None:
        self._splits, self._min_sqnr_db, self._agreement_name = splits, min_sqnr_db, agreement_name
        self._energies: list[list[tuple[float, float]]] = []  # by sample and part
        self.float_part_indices: list[int] = []

    def predict(self, outputs: TensorDict, ground_truth: GroundTruth) -> list[Array]:
        return list(outputs.values())

    def update(self, prediction: Prediction, reference: Prediction, ground_truth: GroundTruth) -> None:
        parts, reference_parts = (
            split_outputs(prediction, self._splits),
            split_outputs(reference, self._splits),
        )
        self._energies.append([compute_energies(*pair) for pair in zip(parts, reference_parts, strict=True)])
        self.float_part_indices = [i for i, part in enumerate(reference_parts) if part.dtype.kind == "f"]

    def compute_agreement_matrix(self) -> Array:
        """Return whether each part agrees, as booleans of shape [sample, part]."""
        return self._compute_sqnr_matrix() >= self._min_sqnr_db

    def _compute_sqnr_matrix(self) -> Array:
        signal_energy, noise_energy = np.array(self._energies).transpose(2, 0, 1)
        # A part that is near zero in one sample is compared with its mean energy over all samples.
        signal_energy = np.maximum(signal_energy, signal_energy.mean(axis=0))
        with np.errstate(invalid="ignore"):
            return np.asarray(np.vectorize(compute_sqnr_db, [float])(signal_energy, noise_energy))

    def compute_sqnr_metrics(self) -> dict[str, float]:
        # The worst part counts, so that large box coordinates cannot mask all-zero scores.
        sqnr_db = min(compute_sqnr_db(*totals) for totals in np.sum(self._energies, axis=0))
        return {"sqnr_db": sqnr_db, "eval_samples": len(self._energies)}

    def compute_metrics(self) -> EvaluationResult:
        sqnr_db = self._compute_sqnr_matrix().min(axis=1)
        agrees = sqnr_db >= self._min_sqnr_db
        metrics = self.compute_sqnr_metrics() | summarize_sample_agreement(agrees, self._agreement_name)
        return EvaluationResult(metrics, {"hits": agrees, DISAGREEMENTS_KEY: -sqnr_db})
