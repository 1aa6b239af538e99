"""The cosine similarity between a model's embeddings and the float model's."""

import numpy as np

from orchestrator.evaluation.evaluator import (
    EvaluationResult,
    Evaluator,
    GroundTruth,
    Prediction,
    find_output_name,
    summarize_drop,
    summarize_sample_agreement,
)
from orchestrator.evaluation.padding import PaddingMasker
from orchestrator.tensors import Array, TensorDict

_AGREEMENT_COSINE_PERCENT = 99.0


class EmbeddingEvaluator(Evaluator):
    """A sample agrees if its cosine similarity is at least 0.99."""

    def __init__(self, example_outputs: TensorDict, masker: PaddingMasker | None = None) -> None:
        self._masker = masker
        pooled_outputs = {
            name: values for name, values in example_outputs.items() if "embed" in name and values.ndim == 2
        }
        self._output_name = find_output_name(
            pooled_outputs or example_outputs,
            "an embedding",
            lambda output: output.dtype.kind == "f" and output.size > 1,
        )
        self._cosine_percents: list[float] = []

    def predict(self, outputs: TensorDict, ground_truth: GroundTruth) -> list[Array]:
        values, token_mask = outputs[self._output_name].astype(np.float64), ground_truth.token_mask
        if token_mask is not None and values.ndim == 3 and values.shape[:2] == token_mask.shape:
            # Sentence Transformers' mean pooling, without the division, which changes no cosine.
            return [values[token_mask != 0].sum(axis=0)]
        mask = (
            self._masker.compute_mask(self._output_name, values.shape, ground_truth) if self._masker else None
        )
        return [(values if mask is None else np.where(mask, values, 0)).ravel()]

    def update(self, prediction: Prediction, reference: Prediction, ground_truth: GroundTruth) -> None:
        (actual,), (expected,) = prediction, reference
        with np.errstate(all="ignore"):
            cosine = actual @ expected / (np.linalg.norm(actual) * np.linalg.norm(expected))
        cosine = 1.0 if np.array_equal(actual, expected) else float(np.nan_to_num(cosine))
        self._cosine_percents.append(100 * cosine)

    def compute_metrics(self) -> EvaluationResult:
        cosines = np.array(self._cosine_percents)
        metrics = {
            "cosine": float(cosines.mean()),
            "cosine_min": float(cosines.min()),
            "cosine_float": 100.0,
            "cosine_min_float": 100.0,
            "fidelity": float(cosines.mean()),
        } | summarize_sample_agreement(cosines >= _AGREEMENT_COSINE_PERCENT)
        return EvaluationResult(metrics, {"cosine": cosines}) | summarize_drop(100 - cosines, len(cosines))
