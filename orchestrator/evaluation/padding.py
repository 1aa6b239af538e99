"""Finding the output values that belong to padded tokens, padded frames or a letterbox's border."""

import numpy as np

from orchestrator.data.dataset import Dataset
from orchestrator.data.images import ResizeTransform
from orchestrator.data.loader import SampleSource
from orchestrator.evaluation.evaluator import GroundTruth
from orchestrator.tensors import Array, ModelSignature, TensorDict

# In a static model, only its name tells [batch, sequence] from [batch, features] of the same size.
_SEQUENCE_OUTPUT_KEYWORDS = ("start", "end_", "token", "tag")


def find_token_mask(inputs: TensorDict) -> Array | None:
    """Return one sample's mask of shape [1, sequence], 0 at padding, from its attention mask or length."""
    for name, values in inputs.items():
        # A 2-D mask of another kind, such as global_attention_mask, does not mark one contiguous span.
        if "mask" in name.lower() and values.ndim == 2 and np.isin(values, (0, 1)).all():
            is_valid = values == 0 if "pad" in name.lower() else values != 0
            positions = np.flatnonzero(is_valid)
            if len(positions) and positions[-1] - positions[0] < len(positions):
                return np.asarray(is_valid)
    length = find_length(inputs)
    sequence_size = max((size for values in inputs.values() for size in values.shape[1:]), default=0)
    if length is not None and 0 < length <= sequence_size and sequence_size > 1:
        return np.arange(sequence_size)[None] < length
    return None


def find_length(tensors: TensorDict) -> int | None:
    """Return the value of one sample's integer tensor such as `length` or `encoded_lens`, if it has one."""
    for name, values in tensors.items():
        if "len" in name.lower() and values.size == 1 and values.dtype.kind in "iu":
            return int(values.item())
    return None


def resample_mask(token_mask: Array, frame_count: int) -> Array:
    """Return whether each of `frame_count` frames, which evenly divide `token_mask`, ends inside the data."""
    last_positions = -(-np.arange(1, frame_count + 1) * token_mask.size // frame_count) - 1
    return np.asarray(token_mask.ravel()[last_positions] != 0)


def read_padding(dataset: SampleSource, sample_index: int) -> GroundTruth:
    """Return the resize transform and the token mask of a sample."""
    if not isinstance(dataset, Dataset):
        return GroundTruth(token_mask=find_token_mask(dataset[sample_index]))
    sample = dataset.load_sample(sample_index)
    token_mask = None if sample.transform else find_token_mask(sample.inputs)
    return GroundTruth(transform=sample.transform, token_mask=token_mask)


def is_nhwc(signature: ModelSignature) -> bool:
    """Return whether the first image input has its channels last. The outputs are assumed to match."""
    shapes = [spec.shape for spec in signature.inputs if len(spec.shape) == 4]
    return bool(shapes) and shapes[0][3] in (1, 3) and shapes[0][1] not in (1, 3)


class PaddingMasker:
    """Maps a sample's input padding to the axes of a model's outputs."""

    def __init__(self, signature: ModelSignature, *, has_frames: bool = False) -> None:
        """With `has_frames`, a 3-D output is known to have one vector for each few input positions."""
        self._declared_shapes = {spec.name: spec.shape for spec in signature.outputs}
        self._channels_last = is_nhwc(signature)
        sequence_sizes = {
            size for spec in signature.inputs for size in spec.shape[1:] if isinstance(size, str)
        }
        self._is_dynamic = bool(sequence_sizes)
        # With two dynamic input axes, as in an encoder-decoder, a shorter output axis may be the other one.
        self._may_downsample, self._has_frames = len(sequence_sizes) == 1, has_frames

    def compute_mask(self, name: str, shape: tuple[int, ...], sample: GroundTruth) -> Array | None:
        """Return booleans that broadcast to `shape`, false at padding, or None if the tensor has none."""
        if sample.token_mask is not None and not sample.token_mask.all():
            masks_by_axis = self._map_token_mask(name, shape, sample.token_mask)
        elif sample.transform is not None:
            masks_by_axis = self._map_letterbox(shape, sample.transform)
        else:
            return None
        mask = np.ones((1,) * len(shape), bool)
        for axis, axis_mask in masks_by_axis.items():
            mask = mask & axis_mask.reshape(-1, *(1,) * (len(shape) - axis - 1))
        return None if mask.all() else mask

    def mask_tensors(self, tensors: TensorDict, sample: GroundTruth) -> TensorDict:
        """Return `tensors` with -inf at padding, which no SQNR and no argmax counts; integers get 0."""
        masked = dict(tensors)
        for name, values in tensors.items():
            if (mask := self.compute_mask(name, values.shape, sample)) is not None:
                fill_value = values.dtype.type(-np.inf if values.dtype.kind == "f" else 0)
                masked[name] = np.where(mask, values, fill_value)
        return masked

    def _map_token_mask(self, name: str, shape: tuple[int, ...], token_mask: Array) -> dict[int, Array]:
        declared_shape = self._declared_shapes.get(name, ())
        axes = [axis for axis in range(1, len(shape)) if shape[axis] == token_mask.size]
        if self._is_dynamic and len(declared_shape) == len(shape):
            dynamic_axes = [axis for axis in range(1, len(shape)) if isinstance(declared_shape[axis], str)]
            axes = [axis for axis in axes if axis in dynamic_axes]
            is_downsampled = len(shape) == 3 and len(dynamic_axes) == 1 and self._may_downsample
            if not axes and is_downsampled:
                axes = dynamic_axes
        elif len(shape) == 2:
            axes = axes if any(keyword in name.lower() for keyword in _SEQUENCE_OUTPUT_KEYWORDS) else []
        else:  # an attention map has two sequence axes, whereas hidden states of equal size have one
            axes = axes[-2:] if len(shape) == 4 else axes[:1]
        if not axes and self._has_frames and len(shape) == 3:
            axes = [1]
        return {axis: resample_mask(token_mask, shape[axis]) for axis in axes}

    def _map_letterbox(self, shape: tuple[int, ...], transform: ResizeTransform) -> dict[int, Array]:
        if len(shape) not in (3, 4):
            return {}
        row_axis = 2 if len(shape) == 4 and not self._channels_last else 1
        height, width = shape[row_axis : row_axis + 2]
        if (
            min(height, width) < 2
            or abs(height * transform.input_width / transform.input_height - width) >= 1
        ):
            return {}  # not a map of the image
        left, top, right, bottom = transform.input_region
        rows, columns = ((np.arange(size) + 0.5) / size for size in (height, width))
        return {
            row_axis: (top <= rows) & (rows <= bottom),
            row_axis + 1: (left <= columns) & (columns <= right),
        }
