"""The adapter from a user's `model.metric` plug-in to the Evaluator protocol."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from orchestrator.errors import ConfigError
from orchestrator.evaluation.evaluator import (
    EvaluationResult,
    Evaluator,
    GroundTruth,
    Prediction,
    summarize_drop,
)
from orchestrator.evaluation.intervals import compute_pseudo_values
from orchestrator.evaluation.metrics import get_max_sample_loss
from orchestrator.tensors import Array, TensorDict

# Each group costs one more instance of the user's metric, so there are fewer than for the built-in metrics.
JACKKNIFE_GROUP_COUNT = 10


class CustomMetricEvaluator(Evaluator):
    """Reports a user's metric as `custom`.

    The metric is opaque, so its interval is a jackknife's: each further instance omits a group of samples.
    """

    def __init__(
        self,
        create_metric: Callable[[], Any],
        output_names: list[str],
        float_values: Sequence[float | None] = (),
        group_count: int = JACKKNIFE_GROUP_COUNT,
    ) -> None:
        """`float_values` is the float model's `compute_values()`. If empty, this model is the float model."""
        self._metric, self._output_names, self._float_values = create_metric(), output_names, float_values
        if not all(callable(getattr(self._metric, method, None)) for method in ("update", "compute")):
            raise ConfigError("model.metric needs update(outputs, reference, label) and compute().")
        self._partial_metrics = [create_metric() for _ in range(group_count)]
        self._takes_mask = "mask" in inspect.signature(self._metric.update).parameters
        self._sample_count = 0
        self._values: list[float | None] = []

    def predict(self, outputs: TensorDict, ground_truth: GroundTruth) -> list[Array]:
        return [outputs[name] for name in self._output_names]

    def update(self, prediction: Prediction, reference: Prediction, ground_truth: GroundTruth) -> None:
        omitting_group = self._sample_count % max(1, len(self._partial_metrics))
        metrics = [metric for group, metric in enumerate(self._partial_metrics) if group != omitting_group]
        token_mask, label_array = ground_truth.token_mask, ground_truth.label_array
        for metric in (self._metric, *metrics):
            # Copies, since a metric may edit its arguments in place.
            outputs, reference_outputs = (
                {name: values.copy() for name, values in zip(self._output_names, arrays, strict=True)}
                for arrays in (prediction, reference)
            )
            label: str | Array | None = ground_truth.label
            if label is None and label_array is not None:
                label = label_array.copy()
            options = {"mask": None if token_mask is None else token_mask != 0} if self._takes_mask else {}
            metric.update(outputs, reference_outputs, label, **options)
        self._sample_count += 1

    def compute_values(self) -> list[float | None]:
        """Return the metric on all samples, then without each group: None where it is then undefined."""
        if not self._values:
            if not math.isfinite(value := float(self._metric.compute())):
                raise ConfigError(f"model.metric: expected a finite number from compute(), got {value}.")
            metrics = self._partial_metrics[: self._sample_count] if self._sample_count > 1 else []
            self._values = [value, *map(_compute_partial_value, metrics)]
        return self._values

    def compute_metrics(self) -> EvaluationResult:
        values = np.array(self.compute_values(), float)
        float_values = np.array(self._float_values, float) if self._float_values else values
        drop, *partial_drops = (float_values - values).tolist()
        drops = compute_pseudo_values(drop, partial_drops)
        # Equal values indicate a metric that counts errors, of which these samples may hold too few.
        is_discrete = len(np.unique(drops.round(9))) < len(drops)
        metrics = {
            "custom": float(values[0]),
            "custom_float": float(float_values[0]),
            "fidelity": float(values[0]),
        }
        max_sample_loss = get_max_sample_loss(metrics)
        unit_count = self._sample_count * 100 / max_sample_loss if is_discrete else None
        summary = summarize_drop(drops, self._sample_count, unit_count, max_sample_loss)
        return EvaluationResult(metrics) | summary


def _compute_partial_value(metric: Any) -> float | None:
    try:
        value = float(metric.compute())
    except Exception:  # a metric such as AUC is undefined once a class's only samples are omitted
        return None
    return value if math.isfinite(value) else None
