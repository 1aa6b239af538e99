"""Regression against array or image targets: PSNR, and the error relative to the targets' magnitude."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from orchestrator.config.schema import PreprocessConfig, RegressionConfig
from orchestrator.data.images import normalize_pixels, to_batch_layout
from orchestrator.data.label_arrays import decode_image_target
from orchestrator.errors import DataError
from orchestrator.evaluation.evaluator import (
    DATA_ERROR_NOTE,
    EvaluationResult,
    Evaluator,
    GroundTruth,
    Prediction,
    format_outputs,
    summarize_drop,
)
from orchestrator.evaluation.intervals import compute_jackknife_values
from orchestrator.evaluation.metrics import get_max_sample_loss
from orchestrator.evaluation.padding import PaddingMasker
from orchestrator.quantization.formats import compute_sqnr_db
from orchestrator.tensors import Array, TensorDict, format_shape

_COMMON_RANGES = ((0, 1), (-1, 1), (0, 255))  # of array targets that hold pixels
_MAX_RELATIVE_ERROR = 1e6  # replaces an infinite or NaN error, in percent
_MIN_VALUES_FOR_CHECK = 8


class RegressionEvaluator(Evaluator):
    """PSNR is the mean over the samples. The relative error is the L2 norm over all samples' values.

    Targets that are not finite mark missing values, and are not scored.
    """

    def __init__(
        self,
        config: RegressionConfig,
        output_names: list[str],
        masker: PaddingMasker,
        image_preprocess: PreprocessConfig | None = None,
    ) -> None:
        """With `image_preprocess`, the input's, the targets are encoded images."""
        self._config, self._output_names, self._masker = config, output_names, masker
        if image_preprocess is not None and config.output_range is not None:
            black, white = config.output_range
            image_preprocess = replace(image_preprocess, divisor=255 / (white - black), mean=-black, std=1.0)
        self._preprocess = image_preprocess
        self._is_image = image_preprocess is not None
        # By sample: the value count, the targets' sum and energy, and both models' error energies.
        self._totals: list[tuple[float, ...]] = []
        self._min_target, self._max_target = np.inf, -np.inf

    def predict(self, outputs: TensorDict, ground_truth: GroundTruth) -> list[Array]:
        return [outputs[name] for name in self._output_names]

    def update(self, prediction: Prediction, reference: Prediction, ground_truth: GroundTruth) -> None:
        output_index, target = self._load_target(reference, ground_truth)
        self._is_image |= target.ndim == 4
        is_scored = np.isfinite(target)
        mask = self._masker.compute_mask(self._output_names[output_index], target.shape, ground_truth)
        if mask is not None:
            is_scored &= mask
        expected = target[is_scored].astype(np.float64)
        if not expected.size:
            raise DataError(f"the target of {ground_truth.name} has no finite value outside its padding.")
        value_range, error_energies = self._get_known_range(target.shape), []
        for values in (prediction[output_index], reference[output_index]):
            if values.shape != target.shape:
                values = np.full(target.shape, np.nan)
            if value_range is not None:  # an image is clipped before it is saved
                values = values.clip(*value_range)
            error_energies.append(float(np.square(values[is_scored] - expected).sum()))
        self._totals.append((expected.size, expected.sum(), np.square(expected).sum(), *error_energies))
        low, high = value_range or (expected, expected)
        self._min_target = min(self._min_target, float(np.min(low)))
        self._max_target = max(self._max_target, float(np.max(high)))

    def compute_metrics(self) -> EvaluationResult:
        value_counts, _, target_energies, *error_energies = np.transpose(self._totals)

        def compute_errors(indices: Array | slice) -> Array:
            """Return the relative errors of the model and of the float model, in percent."""
            with np.errstate(all="ignore"):
                ratios = np.array([values[indices].sum() for values in error_energies])
                errors = 100 * np.sqrt(ratios / target_energies[indices].sum())
            return np.where(ratios == 0, 0.0, np.fmin(errors, _MAX_RELATIVE_ERROR))

        error, float_error = compute_errors(slice(None)).tolist()
        result = EvaluationResult({"relative_error": error, "relative_error_float": float_error})
        if (self._config.metric or ("psnr" if self._is_image else "relative_error")) == "relative_error":
            drops = compute_jackknife_values(
                lambda i: float(np.subtract(*compute_errors(i))), len(value_counts)
            )
            return result | summarize_drop(drops, len(value_counts))
        peak_energy = self._compute_peak() ** 2
        psnrs, float_psnrs = (
            np.array([compute_sqnr_db(peak_energy, mse) for mse in energies / value_counts])
            for energies in error_energies
        )
        result.metrics.update(psnr=float(psnrs.mean()), psnr_float=float(float_psnrs.mean()))
        max_sample_loss = get_max_sample_loss(result.metrics)
        return result | summarize_drop(float_psnrs - psnrs, len(psnrs), max_sample_loss=max_sample_loss)

    def check_float_metrics(self, metrics: Mapping[str, float]) -> None:
        value_count, target_sum, target_energy, _, error_energy = np.sum(self._totals, axis=0)
        if (
            value_count >= _MIN_VALUES_FOR_CHECK
            and error_energy > target_energy - target_sum**2 / value_count > 0
        ):
            hint = "model.regression.output_range" if self._preprocess else "the targets' scale and layout"
            raise DataError(
                f"the float model's relative error is {metrics['relative_error']:.1f}%, worse than that of a "
                f"constant. Check the preprocessing and {hint}. {DATA_ERROR_NOTE}"
            )

    def _load_target(self, outputs: Prediction, ground_truth: GroundTruth) -> tuple[int, Array]:
        """Return the index of the first float output that fits the sample's target, and that in its shape."""
        target = ground_truth.label_array
        assert target is not None
        for output_index, values in enumerate(outputs):
            if values.dtype.kind != "f":
                continue
            if self._preprocess is not None and values.ndim == 4:
                return output_index, decode_image_target(target, self._preprocess, values.shape[1:])[None]
            if self._preprocess is None and values.squeeze().shape == target.squeeze().shape:
                return output_index, target.reshape(values.shape)
        expected = "an image" if self._preprocess else f"the shape {format_shape(target.shape)}"
        raise DataError(
            f"the target of {ground_truth.name} needs a float output with {expected} for each sample, got "
            f"{format_outputs(dict(zip(self._output_names, outputs, strict=True)))}."
        )

    def _get_known_range(self, shape: tuple[int, ...]) -> tuple[Array, Array] | None:
        """Return the output values of black and of white, which broadcast to `shape`, if they are known."""
        if self._preprocess is None:
            output_range = self._config.output_range
            return (np.array(output_range[0]), np.array(output_range[1])) if output_range else None
        channel_count = 1 if self._preprocess.color == "gray" else 3
        black, white = (
            normalize_pixels(
                to_batch_layout(np.full((1, 1, channel_count), level), self._preprocess), self._preprocess
            )
            for level in (0, 255)
        )
        is_per_channel = channel_count == shape[1 if self._preprocess.layout == "nchw" else 3]
        return (black, white) if is_per_channel else (np.asarray(black.mean()), np.asarray(white.mean()))

    def _compute_peak(self) -> float:
        """Return PSNR's peak. It adds a constant to both models' PSNR, so it never changes the drop."""
        low, high = self._min_target, self._max_target
        if self._preprocess is None and self._config.output_range is None:
            low, high = next(((a, b) for a, b in _COMMON_RANGES if a <= low and high <= b), (low, high))
        return high - low or 1.0
