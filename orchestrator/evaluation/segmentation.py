"""Mean intersection over union, from pixel counts that are summed over all images."""

from collections.abc import Mapping

import numpy as np
from PIL import Image

from orchestrator.errors import DataError
from orchestrator.evaluation.average_precision import stack_images
from orchestrator.evaluation.classification import NO_CLASS, is_near_chance
from orchestrator.evaluation.evaluator import (
    DATA_ERROR_NOTE,
    EvaluationResult,
    Evaluator,
    GroundTruth,
    Prediction,
    find_output_name,
    summarize_agreement,
    summarize_drop,
)
from orchestrator.evaluation.intervals import compute_jackknife_values
from orchestrator.tensors import Array, TensorDict

_WHITE = 255
# Of the pixels outside the most frequent class. A class with fewer has less weight in `mask_agreement`.
_FULL_WEIGHT_PIXEL_FRACTION = 0.001


def _count_pixels(predicted: Array, true: Array) -> Array:
    """Return, for each class in one image, its id and its true, predicted and correctly predicted pixels."""
    length = 1 + max(0, int(predicted.max(initial=0)), int(true.max(initial=0)))
    counts = np.column_stack(
        [
            np.bincount(classes[classes >= 0], minlength=length)
            for classes in (true, predicted, true[predicted == true])
        ]
    )
    class_ids = np.flatnonzero(counts.any(axis=1))
    return np.column_stack([class_ids, counts[class_ids]])


class _PixelCounts:
    """The results of `_count_pixels` for all images, from which any subset of the images is scored."""

    def __init__(self, counts_by_image: list[Array]) -> None:
        self._images, self._classes, self._true, self._predicted, self._correct = stack_images(
            counts_by_image
        ).T

    @property
    def region_count(self) -> int:
        """The number of (image, true class) pairs. Neighbouring pixels are not independent units."""
        return int(np.count_nonzero(self._true))

    def compute_pixel_accuracy(self) -> float:
        return float(100 * self._correct.sum() / self._true.sum())

    def compute_class_ious(self, image_indices: Array | None = None) -> dict[int, float]:
        """Return the IoU, in percent, of the true classes only, so that every model has the same ones."""
        weights = 1 if image_indices is None else np.isin(self._images, image_indices)
        true, predicted, correct = (
            np.bincount(self._classes, counts * weights)
            for counts in (self._true, self._predicted, self._correct)
        )
        unions = true + predicted - correct
        return {int(index): float(100 * correct[index] / unions[index]) for index in np.flatnonzero(true)}

    def compute_miou(self, image_indices: Array | None = None) -> float:
        """Return the mean IoU of `image_indices` (default: all), or NaN if they have no labelled pixel."""
        class_ious = self.compute_class_ious(image_indices)
        return float(np.mean(list(class_ious.values()))) if class_ious else np.nan

    def compute_weighted_miou(self, image_indices: Array) -> float:
        """Return the mean IoU of `image_indices`, with very small classes weighted by their pixel count.

        A float model's classes, unlike a mask's, include isolated pixels of otherwise absent classes, each
        of which would count as much as a whole class.
        """
        class_ious = self.compute_class_ious(image_indices)
        if not class_ious:
            return np.nan
        is_selected = np.isin(self._images, image_indices)
        pixel_counts = np.bincount(self._classes, self._true * is_selected)[list(class_ious)]
        foreground_count = pixel_counts.sum() - pixel_counts.max()
        full_weight_count = max(_FULL_WEIGHT_PIXEL_FRACTION * foreground_count, len(image_indices))
        weights = np.minimum(pixel_counts / full_weight_count, 1)
        return float(np.average(list(class_ious.values()), weights=weights))


class SegmentationEvaluator(Evaluator):
    """`mask_agreement` is the weighted mIoU with the float model's classes as the ground truth."""

    def __init__(self, example_outputs: TensorDict, ignore_index: int, *, channels_last: bool) -> None:
        """`example_outputs`, the float model's for one sample, show whether it gives scores or classes."""
        self._output_name = find_output_name(
            example_outputs, "a map of classes or of class scores", lambda output: output.ndim in (3, 4)
        )
        self._ignore_index, self._channels_last = ignore_index, channels_last
        channels = self._get_channels(example_outputs)
        self._has_scores = channels.dtype.kind == "f" and (len(channels) > 1 or bool((channels % 1).any()))
        self._class_count = max(2, len(channels)) if self._has_scores else None
        # A single channel is the probability or the logit of the foreground.
        self._threshold = 0.5 if channels.min() >= 0 and channels.max() <= 1 else 0.0
        # By image: against the float model's classes, against the mask, and the float model against the mask.
        self._reference_counts: list[Array] = []
        self._mask_counts: list[Array] = []
        self._float_mask_counts: list[Array] = []

    def predict(self, outputs: TensorDict, ground_truth: GroundTruth) -> list[Array]:
        """Return the class map at the output's resolution, then at the mask's if there is a mask."""
        region = ground_truth.transform.input_region if ground_truth.transform else np.array([0, 0, 1, 1])
        sizes = [None] if ground_truth.annotation is None else [None, ground_truth.annotation.shape]
        return [self._classify_pixels(outputs, region, size).astype(np.int16) for size in sizes]

    def update(self, prediction: Prediction, reference: Prediction, ground_truth: GroundTruth) -> None:
        self._reference_counts.append(_count_pixels(prediction[0], reference[0]))
        if (mask := ground_truth.annotation) is None:
            return
        is_labeled = mask != self._ignore_index
        true_classes = mask[is_labeled].astype(np.int64)
        if self._class_count == 2:
            true_classes[true_classes == _WHITE] = 1
        if self._class_count is not None and true_classes.max(initial=0) >= self._class_count:
            raise DataError(
                f"model.annotations: the mask of {ground_truth.name} contains {true_classes.max()}, but the "
                f"model's classes are 0 to {self._class_count - 1}. If that value means unlabeled, set "
                "model.ignore_index to it."
            )
        self._mask_counts.append(_count_pixels(prediction[1][is_labeled], true_classes))
        self._float_mask_counts.append(_count_pixels(reference[1][is_labeled], true_classes))

    def compute_metrics(self) -> EvaluationResult:
        counts, image_count = _PixelCounts(self._reference_counts), len(self._reference_counts)
        disagreements = compute_jackknife_values(
            lambda image_indices: 100 - counts.compute_weighted_miou(image_indices), image_count
        )
        result = summarize_agreement("mask_agreement", disagreements, image_count, counts.region_count)
        result |= EvaluationResult({"fidelity": result.metrics["mask_agreement"]})
        if self._mask_counts:
            counts = _PixelCounts(self._mask_counts)
            result |= self._compute_mask_metrics(counts)
        return result | EvaluationResult(
            {}, {"class_iou": np.array(list(counts.compute_class_ious().items()))}
        )

    def check_float_metrics(self, metrics: Mapping[str, float]) -> None:
        if "miou" not in metrics:
            return
        class_count = self._class_count or len(_PixelCounts(self._mask_counts).compute_class_ious())
        if is_near_chance(metrics["pixel_accuracy"] / 100, class_count):
            raise DataError(
                f"the float model is correct on only {metrics['pixel_accuracy']:.1f}% of the pixels, near "
                f"chance for {class_count} classes. Check the preprocessing, and that the masks number the "
                f"classes as the model does. {DATA_ERROR_NOTE}"
            )

    def _compute_mask_metrics(self, counts: _PixelCounts) -> EvaluationResult:
        if len(counts.compute_class_ious()) < 2:
            raise DataError(
                "model.annotations: the masks contain fewer than two classes other than the ignored "
                f"value {self._ignore_index}. For black and white masks, set model.ignore_index=-1."
            )
        float_counts = _PixelCounts(self._float_mask_counts)
        metrics = {}
        for suffix, model_counts in (("", counts), ("_float", float_counts)):
            metrics[f"miou{suffix}"] = model_counts.compute_miou()
            metrics[f"pixel_accuracy{suffix}"] = model_counts.compute_pixel_accuracy()
        drops = compute_jackknife_values(
            lambda image_indices: (
                float_counts.compute_miou(image_indices) - counts.compute_miou(image_indices)
            ),
            len(self._mask_counts),
        )
        return EvaluationResult(metrics) | summarize_drop(drops, len(self._mask_counts), counts.region_count)

    def _get_channels(self, outputs: TensorDict) -> Array:
        """Return the segmentation output with the shape [channel, height, width]."""
        values = outputs[self._output_name]
        if values.ndim == 3:
            return values
        return np.asarray(values[0].transpose(2, 0, 1) if self._channels_last else values[0])

    def _classify_pixels(self, outputs: TensorDict, region: Array, size: tuple[int, ...] | None) -> Array:
        """Return the class map of `region` (fractions of the output), resized to `size` before the argmax."""
        channels = self._get_channels(outputs)
        left, top, right, bottom = region * (channels.shape[:0:-1] * 2)
        height, width = size or (max(1, round(bottom - top)), max(1, round(right - left)))
        resampling = Image.Resampling.BILINEAR if self._has_scores else Image.Resampling.NEAREST

        def resize_channel(channel: Array) -> Array:
            image = Image.fromarray(np.ascontiguousarray(channel, np.float32))
            return np.asarray(image.resize((width, height), resampling, (left, top, right, bottom)))

        if not self._has_scores:
            return np.asarray(np.nan_to_num(resize_channel(channels[0]), nan=NO_CLASS).round(), np.int64)
        if len(channels) == 1:
            return (resize_channel(channels[0]) > self._threshold).astype(np.int64)
        max_scores, classes = (
            np.full((height, width), -np.inf, np.float32),
            np.full((height, width), NO_CLASS),
        )
        for class_id, scores in enumerate(map(resize_channel, channels)):
            classes[scores > max_scores] = class_id
            np.fmax(max_scores, scores, out=max_scores)
        return classes
