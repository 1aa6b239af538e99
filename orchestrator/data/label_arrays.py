"""Labels that are arrays: regression targets, per-token classes, and whatever a custom metric takes."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from orchestrator.config.schema import PreprocessConfig
from orchestrator.data import images
from orchestrator.data.annotations import find_annotation_files
from orchestrator.data.arrays import read_array
from orchestrator.data.labels import match_class_names
from orchestrator.data.listing import IMAGE_SUFFIXES, has_image_suffix
from orchestrator.data.records import RecordFile, write_records
from orchestrator.errors import DataError
from orchestrator.limits import check_file_size
from orchestrator.tensors import Array, format_shape

IGNORED_TOKEN = -100  # as in PyTorch's cross_entropy, and in Hugging Face's data sets
TARGET_SUFFIXES = (*IMAGE_SUFFIXES, ".npy")

_FILE_NAMES = {False: "labels.bin", True: "label-images.bin"}  # by LabelArrays.are_images


@dataclass(frozen=True)
class LabelArrays:
    """Thread-safe random access to one array for each sample, without a batch axis.

    If `are_images`, an array is the bytes of an image file, which `decode_image_target` decodes.
    """

    sample_count: int
    load_array: Callable[[int], Array]
    are_images: bool = False

    def __len__(self) -> int:
        return self.sample_count

    def __getitem__(self, sample_index: int) -> Array:
        if sample_index >= self.sample_count:
            raise IndexError(sample_index)
        return self.load_array(sample_index)

    def save(self, directory: Path, sample_indices: Sequence[int]) -> None:
        """Write the arrays of `sample_indices` to `directory`, for `load_label_arrays`."""
        write_records(
            get_labels_path(directory, self.are_images), ([self[index]] for index in sample_indices)
        )


def get_labels_path(directory: Path, are_images: bool = False) -> Path:
    return directory / _FILE_NAMES[are_images]


def load_label_arrays(directory: Path) -> LabelArrays | None:
    """Open the label arrays that were saved in `directory`, if any."""
    are_images = get_labels_path(directory, True).exists()
    if not (path := get_labels_path(directory, are_images)).exists():
        return None
    records = RecordFile(path)
    return LabelArrays(len(records), lambda sample_index: records[sample_index][0], are_images)


def open_target_files(paths: Sequence[Path]) -> LabelArrays:
    """Return the content of `paths`, which are all images or all .npy files."""
    are_images = has_image_suffix(paths[0].name)
    if other_paths := [path for path in paths if has_image_suffix(path.name) != are_images]:
        raise DataError(
            f"the targets must be all images or all .npy files, unlike {paths[0]} and {other_paths[0]}."
        )

    def read_target(sample_index: int) -> Array:
        path = paths[sample_index]
        if not are_images:
            return read_array(path)
        with images.open_image(path):  # so that an error names the file
            return np.fromfile(check_file_size(path), np.uint8)

    return LabelArrays(len(paths), read_target, are_images)


def read_target_directory(directory: Path, image_names: list[str]) -> LabelArrays:
    """Return for each of `image_names` the image or .npy file in `directory` that has the same stem."""
    if not directory.is_dir():
        raise DataError(
            f"model.annotations: {directory} is not a directory. Targets are images or .npy files, "
            "each named like its input."
        )
    paths = find_annotation_files(directory, TARGET_SUFFIXES, image_names)
    if None in paths:
        raise DataError(f"model.annotations: {directory} has no target for {image_names[paths.index(None)]}.")
    return open_target_files([path for path in paths if path is not None])


def decode_image_target(content: Array, preprocess: PreprocessConfig, output_shape: Sequence[int]) -> Array:
    """Decode the image file `content` as `preprocess` decodes an input, to one sample's `output_shape`."""
    is_channels_first = preprocess.layout == "nchw"
    if len(output_shape) != 3 or output_shape[0 if is_channels_first else 2] not in (1, 3):
        raise DataError(
            f"the targets are images, but the output has the shape {format_shape(tuple(output_shape))}, "
            f"which is not an image of 1 or 3 channels in the layout {preprocess.layout}. Save the targets "
            "as .npy files."
        )
    channel_count, height, width = output_shape if is_channels_first else (output_shape[2], *output_shape[:2])
    if channel_count == 1:
        mean, std = float(np.mean(preprocess.mean)), float(np.mean(preprocess.std))
        preprocess = replace(preprocess, color="gray", mean=mean, std=std)
    elif preprocess.color == "gray":
        preprocess = replace(preprocess, color="rgb")
    pixels, _ = images.decode_image(io.BytesIO(content.tobytes()), preprocess, height, width)
    return np.asarray(images.normalize_pixels(images.to_batch_layout(pixels, preprocess), preprocess)[0])


def align_word_tags(tags: Array, word_indices: Array) -> Array:
    """Return `tags` by token. `word_indices` has the word that each token starts, or -1."""
    ignored = np.array([""] if tags.dtype.kind == "U" else [IGNORED_TOKEN])
    return np.asarray(np.concatenate([tags if tags.size else ignored[:0], ignored])[word_indices])


def resolve_token_labels(arrays: LabelArrays, class_count: int, class_names: list[str] | None) -> list[Array]:
    """Return each sample's class index for each token, or IGNORED_TOKEN. Tag names need `class_names`."""
    labels = [arrays[sample_index].reshape(-1) for sample_index in range(len(arrays))]
    names = sorted({name for tags in labels if tags.dtype.kind == "U" for name in tags.tolist()} - {""})
    if names and class_names is None:
        raise DataError(
            f"the tags are names ({', '.join(map(repr, names[:3]))}, ...). List the model's {class_count} "
            "tags in output order in model.tags, or in the file model.classes."
        )
    index_by_name = {"": IGNORED_TOKEN} | match_class_names(names, class_names or [])

    def resolve_tags(sample_index: int, tags: Array) -> Array:
        indices = (
            np.array([index_by_name[name] for name in tags.tolist()]) if tags.dtype.kind == "U" else tags
        )
        is_valid = np.isin(indices, [*range(class_count), IGNORED_TOKEN])
        if not is_valid.all():
            raise DataError(
                f"evaluation sample {sample_index} has the token label {indices[~is_valid][0]}, but the "
                f"model's classes run from 0 to {class_count - 1}. {IGNORED_TOKEN} ignores a token."
            )
        return indices.astype(np.int64)

    return [resolve_tags(sample_index, tags) for sample_index, tags in enumerate(labels)]
