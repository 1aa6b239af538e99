"""Datasets: random access to samples as model inputs, bound by name, validated and cast."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from orchestrator.config.schema import PreprocessConfig
from orchestrator.data import images
from orchestrator.data.arrays import LABELS_KEY, copy_sample, open_arrays, read_array
from orchestrator.data.images import ResizeTransform
from orchestrator.data.index import RECORDS_FILE, WORDS_ARRAY, DatasetIndex, index_arrays
from orchestrator.data.label_arrays import align_word_tags
from orchestrator.data.listing import get_image_root
from orchestrator.data.records import RecordFile, write_records
from orchestrator.data.text import TextEncoder
from orchestrator.errors import DataError
from orchestrator.parallel import map_in_threads
from orchestrator.tensors import Array, TensorDict, TensorSpec, format_shape

_Shape = tuple[int | str, ...]
_MEMORY_SOURCE = Path("<memory>")  # the name of in-memory arrays in error messages


@dataclass(frozen=True)
class Sample:
    """One sample in its smallest lossless form: an image is still uint8."""

    inputs: TensorDict  # a batch of one, in the order of the model's inputs
    transform: ResizeTransform | None = None  # for an image


class Dataset(ABC):
    """Thread-safe random access to samples. `preprocess` is None unless the samples are images."""

    def __init__(self, input_specs: list[TensorSpec], preprocess: PreprocessConfig | None = None) -> None:
        self.input_specs = input_specs
        self.preprocess = preprocess

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def load_sample(self, sample_index: int) -> Sample:
        """Read a sample without normalizing its image."""

    def __getitem__(self, sample_index: int) -> TensorDict:
        """Return the model's inputs for one sample, as a batch of one."""
        inputs, preprocess = self.load_sample(sample_index).inputs, self.preprocess
        if preprocess is None:
            return inputs
        return inputs | {
            spec.name: images.normalize_pixels(inputs[spec.name], preprocess).astype(spec.dtype, copy=False)
            for spec in self.input_specs
            if spec.name not in preprocess.inputs
        }


class DecodedDataset(Dataset):
    """The samples that `write_decoded_samples` wrote to `path`."""

    def __init__(
        self, path: Path, input_specs: list[TensorSpec], preprocess: PreprocessConfig | None
    ) -> None:
        super().__init__(input_specs, preprocess)
        self._records = RecordFile(path)

    def __len__(self) -> int:
        return len(self._records)

    def load_sample(self, sample_index: int) -> Sample:
        record = self._records[sample_index]
        transform = None if self.preprocess is None else ResizeTransform.from_array(record.pop())
        inputs = {spec.name: values for spec, values in zip(self.input_specs, record, strict=True)}
        return Sample(inputs, transform)


def write_decoded_samples(path: Path, dataset: Dataset, sample_indices: Iterable[int]) -> None:
    """Decode `sample_indices` on threads. A record is the sample's inputs, then its transform, if any."""

    def load_record(sample_index: int) -> list[Array]:
        sample = dataset.load_sample(sample_index)
        return [*sample.inputs.values(), *([sample.transform.to_array()] if sample.transform else [])]

    write_records(path, map_in_threads(load_record, sample_indices))


class IndexedDataset(Dataset):
    """A user's source, validated sample by sample. Error messages name `setting` and `source`."""

    def __init__(
        self, setting: str, source: Path, index: DatasetIndex, input_specs: list[TensorSpec]
    ) -> None:
        super().__init__(input_specs)
        self.setting, self.source, self.index = setting, source, index
        self.unused_arrays: list[str] = []  # the source's arrays that are neither an input nor the labels

    def __len__(self) -> int:
        return len(self.index.ids)

    def _bind_inputs(self, array_names: list[str]) -> dict[str, str]:
        """Return the array name for each input name, and set `unused_arrays`."""
        input_names = [spec.name for spec in self.input_specs]
        # The one array of a .npy file is an input, even if the file is called labels.npy.
        candidates = [name for name in array_names if name.lower() != LABELS_KEY or not self.index.arrays]
        if len(input_names) == len(candidates) == 1:
            bindings = {input_names[0]: candidates[0]}
        elif missing := [name for name in input_names if name not in array_names]:
            raise DataError(
                f"{self.setting}: {self.source} holds {candidates}, but no array for the input "
                f"'{missing[0]}'. Save a .npz file with the arrays {input_names}, and any labels under "
                f"'{LABELS_KEY}'."
            )
        else:
            bindings = {name: name for name in input_names}
        used_names = {*bindings.values(), LABELS_KEY}
        self.unused_arrays = [name for name in self.index.arrays if not {name, name.lower()} & used_names]
        return bindings

    def _create_sample(self, inputs: TensorDict, sample_index: int) -> Sample:
        return Sample(
            {
                spec.name: self._convert_input(inputs[spec.name], spec, sample_index)
                for spec in self.input_specs
            }
        )

    def _convert_input(self, values: Array, spec: TensorSpec, sample_index: int) -> Array:
        """Validate the shape of `values`, and cast them to the dtype of `spec`."""
        values = self._validate_shape(values, spec, sample_index)
        if values.dtype.kind not in "biuf":
            raise self._create_error(
                sample_index, f"gives input '{spec.name}' values of type {values.dtype}, not numbers."
            )
        with np.errstate(all="ignore"):
            converted = np.ascontiguousarray(values, dtype=spec.dtype)
        if not np.isfinite(converted).all():
            raise self._create_error(sample_index, f"has a NaN or an infinity in input '{spec.name}'.")
        if converted.dtype.kind != "f" and not np.array_equal(converted, values):
            raise self._create_error(
                sample_index, f"has values that input '{spec.name}' cannot hold as {spec.dtype}."
            )
        return converted

    def _validate_shape(self, values: Array, spec: TensorSpec, sample_index: int) -> Array:
        actual, expected = values.shape[1:], spec.shape[1:]
        if actual[:1] == (1,) and _is_compatible_shape(actual[1:], expected):
            return values.reshape(actual)  # the sample was saved as a batch of one
        if not _is_compatible_shape(actual, expected):
            hint = self._suggest_shape_fix(actual, expected) if len(actual) == len(expected) == 3 else ""
            raise self._create_error(
                sample_index,
                f"gives input '{spec.name}' the shape {format_shape(actual)}, but the model expects "
                f"{format_shape(expected)}.{hint}",
            )
        return values

    def _suggest_shape_fix(self, actual: tuple[int, ...], expected: _Shape) -> str:
        """Return a hint for two sample shapes of rank 3, or an empty string."""
        for order in ((2, 0, 1), (1, 2, 0)):
            if _is_compatible_shape(tuple(actual[axis] for axis in order), expected):
                return f" Move the channels: save array.transpose{(0, *(axis + 1 for axis in order))}."
        return ""

    def _describe_sample(self, sample_index: int) -> str:
        return f"sample {sample_index} of {self.source}"

    def _create_error(self, sample_index: int, problem: str) -> DataError:
        return DataError(f"{self.setting}: {self._describe_sample(sample_index)} {problem}")


class ArrayDataset(IndexedDataset):
    """Arrays whose first axis is the sample axis, such as those of a memory-mapped .npy or .npz file."""

    def __init__(
        self,
        setting: str,
        source: Path,
        index: DatasetIndex,
        input_specs: list[TensorSpec],
        arrays: TensorDict,
    ) -> None:
        super().__init__(setting, source, index, input_specs)
        bindings = self._bind_inputs(list(arrays))
        self._arrays = {input_name: arrays[array_name] for input_name, array_name in bindings.items()}

    def load_sample(self, sample_index: int) -> Sample:
        inputs = {name: copy_sample(array, sample_index) for name, array in self._arrays.items()}
        return self._create_sample(inputs, sample_index)


class MemoryDataset(ArrayDataset):
    """In-memory `arrays`: one array as in a .npy file, or a mapping by input name as in a .npz file."""

    def __init__(
        self, setting: str, arrays: Array | Mapping[str, Array], input_specs: list[TensorSpec]
    ) -> None:
        array_names = list(arrays) if isinstance(arrays, Mapping) else []
        by_name = arrays if isinstance(arrays, Mapping) else {"input": arrays}
        plain_arrays = {name: _to_array(values, setting) for name, values in by_name.items()}
        index = index_arrays(_MEMORY_SOURCE, plain_arrays, array_names)
        super().__init__(setting, _MEMORY_SOURCE, index, input_specs, plain_arrays)


class ReaderDataset(IndexedDataset):
    """The `records` copied from a sequential source: `model.reader`, batch files or per-sample files."""

    def __init__(
        self,
        setting: str,
        source: Path,
        index: DatasetIndex,
        input_specs: list[TensorSpec],
        records: RecordFile,
    ) -> None:
        super().__init__(setting, source, index, input_specs)
        self._records = records
        self._bindings = self._bind_inputs(index.arrays)

    def load_sample(self, sample_index: int) -> Sample:
        arrays = dict(zip(self.index.arrays, self._records[sample_index], strict=True))
        inputs = {input_name: arrays[array_name] for input_name, array_name in self._bindings.items()}
        return self._create_sample(inputs, sample_index)


class TextDataset(IndexedDataset):
    """Texts or text pairs, stored in `records` as UTF-8 and tokenized by `text_encoder`."""

    def __init__(
        self,
        setting: str,
        source: Path,
        index: DatasetIndex,
        input_specs: list[TensorSpec],
        records: RecordFile,
        text_encoder: TextEncoder,
    ) -> None:
        super().__init__(setting, source, index, input_specs)
        self._records, self._text_encoder = records, text_encoder

    def load_sample(self, sample_index: int) -> Sample:
        texts = self._read_texts(sample_index)
        return self._create_sample(
            self._text_encoder([" ".join(texts)] if self.has_words else texts), sample_index
        )

    @property
    def has_words(self) -> bool:
        """Whether each text is a list of words."""
        return self.index.arrays == [WORDS_ARRAY]

    def align_tags(self, tags: Array, sample_index: int) -> Array:
        """Return the `tags` of a sample's words by token: each on its word's first token."""
        words = self._read_texts(sample_index)
        if tags.shape != (len(words),):
            raise self._create_error(sample_index, f"has {len(words)} words, but {tags.size} tags.")
        return align_word_tags(tags, self._text_encoder.find_word_starts(words))

    def _read_texts(self, sample_index: int) -> list[str]:
        texts = [encoded.tobytes().decode() for encoded in self._records[sample_index]]
        return list(json.loads(texts[0])) if self.has_words else texts


class ImageDataset(IndexedDataset):
    """Image files. `constant_files` are the .npy files that `preprocess.inputs` names, by input name."""

    preprocess: PreprocessConfig

    def __init__(
        self,
        setting: str,
        source: Path,
        index: DatasetIndex,
        input_specs: list[TensorSpec],
        preprocess: PreprocessConfig,
        constant_files: Mapping[str, Path],
    ) -> None:
        super().__init__(setting, source, index, input_specs)
        self.preprocess = preprocess
        self._root, self._image_names = get_image_root(source), index.images or []
        image_spec = self._find_image_input()
        self._image_size = images.resolve_image_size(preprocess, image_spec.name, image_spec.shape)
        self._auxiliary_inputs = {
            name: value if isinstance(value, str) else np.array(value)
            for name, value in preprocess.inputs.items()
        } | {name: read_array(path) for name, path in constant_files.items()}

    def load_sample(self, sample_index: int) -> Sample:
        path = self._root / self._image_names[sample_index]
        try:
            pixels, transform = images.decode_image(path, self.preprocess, *self._image_size)
        except DataError as error:
            raise DataError(f"{self.setting}: {error}") from None
        inputs = {}
        for spec in self.input_specs:
            if spec.name in self._auxiliary_inputs:
                values = images.create_auxiliary_input(self._auxiliary_inputs[spec.name], spec, transform)
                inputs[spec.name] = self._convert_input(values, spec, sample_index)
            else:
                values = images.to_batch_layout(pixels, self.preprocess)
                inputs[spec.name] = self._validate_shape(values, spec, sample_index)
        return Sample(inputs, transform)

    def _find_image_input(self) -> TensorSpec:
        preprocess, input_names = self.preprocess, [spec.name for spec in self.input_specs]
        if unknown := [name for name in preprocess.inputs if name not in input_names]:
            raise DataError(
                f"model.preprocess.inputs names '{unknown[0]}', but the model takes {input_names}."
            )
        candidates = [spec for spec in self.input_specs if spec.name not in preprocess.inputs]
        if len(candidates) != 1 or len(candidates[0].shape) != 4:
            inputs = ", ".join(f"'{spec.name}' {format_shape(spec.shape)}" for spec in self.input_specs)
            raise DataError(
                f"{self.setting} holds images, but the model takes {inputs}. Use a .npz file, or give each "
                "input but the image a value, as in preprocess.inputs.NAME=im_info."
            )
        (image_spec,) = candidates
        is_identity = (
            preprocess.divisor == 1 and np.all(np.equal(preprocess.std, 1)) and not np.any(preprocess.mean)
        )
        if np.dtype(image_spec.dtype).kind != "f" and not is_identity:
            raise DataError(
                f"input '{image_spec.name}' is {image_spec.dtype}, which cannot hold scaled pixels. "
                "Set model.preprocess.divisor=1, with a mean of 0 and a std of 1."
            )
        return image_spec

    def _suggest_shape_fix(self, actual: tuple[int, ...], expected: _Shape) -> str:
        is_channels_first = self.preprocess.layout == "nchw"
        channels, height, width = expected if is_channels_first else (expected[2], *expected[:2])
        if channels not in (1, 3) and {1, 3} & {expected[0], expected[2]}:
            return f" Set model.preprocess.layout={'nhwc' if is_channels_first else 'nchw'}."
        if channels != actual[0 if is_channels_first else 2]:
            return f" Set model.preprocess.color={'gray' if channels == 1 else 'rgb'}."
        return f" Set model.preprocess.size={height if height == width else f'[{height},{width}]'}."

    def _describe_sample(self, sample_index: int) -> str:
        return str(self._root / self._image_names[sample_index])


def open_dataset(
    setting: str,
    source: Path,
    index: DatasetIndex,
    index_directory: Path,
    input_specs: list[TensorSpec],
    preprocess: PreprocessConfig | None = None,
    constant_files: Mapping[str, Path] | None = None,
    text_encoder: TextEncoder | None = None,
) -> IndexedDataset:
    """Open `source` with the dataset class that its `index` calls for.

    Args:
        setting: The configuration key that named `source`, for error messages.
        source: The user's file or directory.
        index: The result of `build_index`, `index_samples` or `index_texts`.
        index_directory: The directory that was passed to that function.
        input_specs: The model's inputs.
        preprocess: Required for images, and ignored for other sources.
        constant_files: The .npy files that `preprocess.inputs` names, by input name.
        text_encoder: Tokenizes a source of texts.
    """
    if index.records is not None:
        records = RecordFile(index_directory / RECORDS_FILE)
        if text_encoder is not None:
            return TextDataset(setting, source, index, input_specs, records, text_encoder)
        return ReaderDataset(setting, source, index, input_specs, records)
    if index.images is None:
        arrays = open_arrays(source, index_directory, index.arrays)
        return ArrayDataset(setting, source, index, input_specs, arrays)
    if preprocess is None:
        raise DataError(f"{setting} holds images, which need preprocessing. Add preprocess=imagenet.")
    return ImageDataset(setting, source, index, input_specs, preprocess, constant_files or {})


def _to_array(values: object, setting: str) -> Array:
    problem = (
        f"{setting}: expected a path, an array or a mapping of arrays by input name, "
        f"got {type(values).__name__}"
    )
    try:
        # This also strips np.memmap: releasing the pages of a copy-on-write map would discard its edits.
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:  # such as a ragged list or a CUDA tensor
        raise DataError(f"{problem}: {error}") from None
    if array.dtype == object:
        raise DataError(f"{problem}.")
    return array


def _is_compatible_shape(actual: tuple[int, ...], expected: _Shape) -> bool:
    return len(actual) == len(expected) and all(
        isinstance(expected_size, str) or expected_size == actual_size
        for actual_size, expected_size in zip(actual, expected, strict=True)
    )
