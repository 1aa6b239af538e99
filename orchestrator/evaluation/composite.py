"""Evaluators that combine a task's metrics with a comparison of the unpadded outputs."""

from collections.abc import Mapping, Sequence
from itertools import chain

from orchestrator.evaluation.evaluator import EvaluationResult, Evaluator, GroundTruth, Prediction
from orchestrator.evaluation.outputs import OutputEvaluator, subsample_values
from orchestrator.evaluation.padding import PaddingMasker
from orchestrator.tensors import Array, TensorDict


class RawOutputEvaluator(Evaluator):
    """For tasks whose prediction is all of the outputs. Agreement is the same with and without a scorer."""

    def __init__(
        self,
        output_evaluator: Evaluator,
        output_names: Sequence[str],
        masker: PaddingMasker,
        scorer: Evaluator | None = None,
    ) -> None:
        """`output_evaluator` compares classes or values. `scorer` measures a regression or model.metric."""
        self._output_evaluator, self._output_names = output_evaluator, output_names
        self._masker, self.scorer = masker, scorer

    def predict(self, outputs: TensorDict, ground_truth: GroundTruth) -> list[Array]:
        return list(outputs.values())

    def update(self, prediction: Prediction, reference: Prediction, ground_truth: GroundTruth) -> None:
        pair = [dict(zip(self._output_names, arrays, strict=True)) for arrays in (prediction, reference)]
        actual, expected = (
            list(self._masker.mask_tensors(outputs, ground_truth).values()) for outputs in pair
        )
        self._output_evaluator.update(actual, expected, ground_truth)
        if self.scorer is not None:
            actual, expected = (self.scorer.predict(outputs, ground_truth) for outputs in pair)
            self.scorer.update(actual, expected, ground_truth)

    def compute_metrics(self) -> EvaluationResult:
        result = self._output_evaluator.compute_metrics()
        if self.scorer is None:
            return result
        for suffix in ("", "_low", "_high"):  # it is a budget, which the scorer's replaces
            result.metrics.pop(f"other_outputs_agreement{suffix}", None)
        return result | self.scorer.compute_metrics()

    def check_float_metrics(self, metrics: Mapping[str, float]) -> None:
        if self.scorer is not None:
            self.scorer.check_float_metrics(metrics)


class ReducedOutputEvaluator(Evaluator):
    """Adds the SQNR of the outputs to a task evaluator's metrics.

    A prediction is a subsample of each output, then the task's prediction: whole masks would fill the disk.
    """

    def __init__(
        self,
        task_evaluator: Evaluator,
        selected_names: Sequence[str],
        output_count: int,
        masker: PaddingMasker,
    ) -> None:
        self._task_evaluator, self._output_evaluator = task_evaluator, OutputEvaluator()
        self._selected_names, self._output_count, self._masker = selected_names, output_count, masker

    def predict(self, outputs: TensorDict, ground_truth: GroundTruth) -> list[Array]:
        selected_outputs = {name: outputs[name] for name in self._selected_names}
        subsamples = map(subsample_values, self._masker.mask_tensors(outputs, ground_truth).values())
        return list(chain(subsamples, self._task_evaluator.predict(selected_outputs, ground_truth)))

    def update(self, prediction: Prediction, reference: Prediction, ground_truth: GroundTruth) -> None:
        count = self._output_count
        self._task_evaluator.update(prediction[count:], reference[count:], ground_truth)
        self._output_evaluator.update(prediction[:count], reference[:count], ground_truth)

    def compute_metrics(self) -> EvaluationResult:
        return (
            EvaluationResult(self._output_evaluator.compute_sqnr_metrics())
            | self._task_evaluator.compute_metrics()
        )

    def list_notes(self) -> list[str]:
        return self._task_evaluator.list_notes()

    def check_float_metrics(self, metrics: Mapping[str, float]) -> None:
        self._task_evaluator.check_float_metrics(metrics)
