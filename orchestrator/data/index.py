"""Identifying the samples of a source by content, and selecting among them.

Every selection depends on the content digests alone, never on the order of the files.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from orchestrator.config.schema import TableConfig
from orchestrator.data.arrays import (
    ARRAY_SUFFIXES,
    LABELS_KEY,
    RawSample,
    copy_sample,
    list_sample_files,
    open_arrays,
    read_sample_files,
    unpack_npz,
)
from orchestrator.data.label_arrays import TARGET_SUFFIXES, LabelArrays, get_labels_path, open_target_files
from orchestrator.data.listing import (
    ImageList,
    get_image_root,
    list_visible_files,
    read_image_list,
    resolve_file_name,
)
from orchestrator.data.records import open_record_writer, write_records
from orchestrator.data.text_tables import TextTable
from orchestrator.errors import DataError
from orchestrator.limits import check_sample_count, check_sample_size
from orchestrator.storage.hashing import compute_digest, hash_bytes, hash_file
from orchestrator.tensors import Array, TensorDict

RECORDS_FILE = "records.bin"
WORDS_ARRAY = "words"  # the one array of a text that is split into words: their list, as JSON
DEFAULT_CALIBRATION_SIZE = 512
MAX_HOLDOUT_SIZE = 1000

RecordKind = Literal["arrays", "texts"]


@dataclass(frozen=True)
class DatasetIndex:
    """The samples of a source. This is a stored value, so the field names are fixed."""

    ids: list[str]  # a content digest for each sample
    labels: list[str] | None
    images: list[str] | None  # file names, for a source of images
    arrays: list[str]  # array names, for a .npz file or for records
    records: RecordKind | None = None  # the content of RECORDS_FILE, if the samples were copied there
    labels_fault: str | None = None  # why the labels are not classes; an error only if they are used
    label_arrays: bool = False  # whether the labels are also kept as arrays


def is_array_file(source: Path) -> bool:
    return source.suffix.lower() in ARRAY_SUFFIXES and not source.is_dir()


def is_list_file(source: Path) -> bool:
    return source.is_file() and not has_model_inputs(source)


def has_model_inputs(source: Path) -> bool:
    """Return whether the samples of `source` are model inputs, to which no preprocessing applies."""
    return is_array_file(source) or bool(list_sample_files(source))


def list_source_files(source: Path) -> list[Path]:
    """Return every file whose content or name determines the samples of `source`."""
    if is_array_file(source):
        return [source]
    if sample_files := list_sample_files(source):
        return sample_files
    root, images = get_image_root(source), read_image_list(source).images
    return ([] if source.is_dir() else [source]) + [root / image.name for image in images]


def list_target_files(source: Path, image_list: ImageList) -> list[Path]:
    """Return the image or .npy file that each label of the list `source` names. Empty if they name none."""
    labels = [str(image.label) for image in image_list.images]
    if source.is_dir() or not all(label.lower().endswith(TARGET_SUFFIXES) for label in labels):
        return []
    names = [resolve_file_name(source, label) for label in labels]
    if None in names:
        raise DataError(f"{source} names the target {labels[names.index(None)]}, but there is no such file.")
    return [source.parent / str(name) for name in names]


def list_all_files(path: Path) -> list[Path]:
    """Return the visible files below the directory `path`, or the file `path` itself."""
    return [path / name for name in list_visible_files(path)] if path.is_dir() else [path]


def build_index(
    source: Path, directory: Path, table: TableConfig | None = None, *, keeps_label_arrays: bool = False
) -> DatasetIndex:
    """Index a source of images or arrays. Samples that lack random access are copied into `directory`.

    `table` is model.table. With `keeps_label_arrays`, labels that are not text are kept as arrays too.
    """
    if sample_files := list_sample_files(source):
        samples = read_sample_files(sample_files)
        return index_samples(source, samples, directory, keeps_label_arrays=keeps_label_arrays)
    if not is_array_file(source):
        return _index_images(source, read_image_list(source, table), directory, keeps_label_arrays)
    array_names = unpack_npz(source, directory) if source.suffix.lower() == ".npz" else []
    arrays = open_arrays(source, directory, array_names)
    index, labels_name = index_arrays(source, arrays, array_names), find_labels_name(array_names)
    if keeps_label_arrays and labels_name is not None:
        return replace(index, label_arrays=not _is_text(arrays[labels_name][0]))
    return index


def _index_images(
    source: Path, image_list: ImageList, directory: Path, keeps_label_arrays: bool
) -> DatasetIndex:
    root, images = get_image_root(source), image_list.images
    ids, names = [hash_file(root / image.name) for image in images], [image.name for image in images]
    index = DatasetIndex(ids, labels=None, images=names, arrays=[], labels_fault=image_list.label_error)
    if keeps_label_arrays and (target_files := list_target_files(source, image_list)):
        open_target_files(target_files).save(directory, range(len(ids)))
        return replace(index, label_arrays=True)
    if images[0].label is None:
        return index
    if all(isinstance(image.label, str) for image in images):
        return replace(index, labels=[str(image.label) for image in images])
    collector = _LabelCollector(source)
    arrays = [collector.add_label(image.label) for image in images]
    if keeps_label_arrays:
        LabelArrays(len(arrays), arrays.__getitem__).save(directory, range(len(ids)))
    return collector.update_index(index, keeps_label_arrays)


def find_labels_name(array_names: list[str]) -> str | None:
    return next((name for name in array_names if name.lower() == LABELS_KEY), None)


def index_arrays(source: Path, arrays: TensorDict, array_names: list[str]) -> DatasetIndex:
    """Index `arrays`, whose first axis is the sample axis. `array_names` is empty for one unnamed array."""
    if scalars := [name for name, array in arrays.items() if array.ndim == 0]:
        raise DataError(f"{source}: '{scalars[0]}' is a scalar, but needs one row for each sample.")
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise DataError(
            f"{source}: every array needs one row for each sample, but their lengths are {lengths}."
        )
    labels_name = find_labels_name(array_names)
    input_arrays = [arrays[name] for name in sorted(arrays) if name != labels_name]
    if not input_arrays or not (sample_count := len(input_arrays[0])):
        raise _create_empty_source_error(source)
    check_sample_count(source, sample_count)
    check_sample_size(source, sum(array.nbytes for array in arrays.values()) // sample_count)
    ids = [
        _hash_sample(copy_sample(array, sample_index) for array in input_arrays)
        for sample_index in range(sample_count)
    ]
    try:
        labels = None if labels_name is None else _format_labels(arrays[labels_name], source)
    except DataError as error:
        return DatasetIndex(ids, labels=None, images=None, arrays=array_names, labels_fault=str(error))
    return DatasetIndex(ids, labels, images=None, arrays=array_names)


def index_texts(
    source: Path,
    columns: list[str | int],
    directory: Path,
    table: TableConfig | None = None,
    *,
    keeps_label_arrays: bool = False,
) -> DatasetIndex:
    """Index the texts in `columns` of `source`, and copy them into `directory` as UTF-8."""
    text_table = TextTable(source, columns, table)

    def encode_samples() -> Iterator[RawSample]:
        for texts, label in text_table.read_samples():
            by_name = {str(index): text for index, text in enumerate(texts)}
            if text_table.has_words:
                by_name = {WORDS_ARRAY: json.dumps(texts)}
            # JSON may hold half of a surrogate pair, which no tokenizer accepts.
            encoded = {
                name: np.frombuffer(text.encode(errors="replace"), np.uint8) for name, text in by_name.items()
            }
            yield encoded | {LABELS_KEY: label}

    index = index_samples(source, encode_samples(), directory, "texts", keeps_label_arrays=keeps_label_arrays)
    return replace(index, labels_fault=text_table.label_error or index.labels_fault)


class _LabelCollector:
    """Converts one label at a time to text, as long as every label is a single value or one-hot."""

    def __init__(self, source: Path) -> None:
        self.label_count = 0
        self.has_arrays = False  # whether any label is other than one string
        self._source = source
        self._texts: list[str] = []
        self._error: str | None = None

    def add_label(self, label: Any) -> Array:
        """Record `label`, and return it as an array."""
        try:
            array = np.asarray(label)
        except ValueError:  # a ragged list
            array = np.empty(0, object)
        if array.dtype.kind not in "biufUS":
            raise DataError(
                f"{self._source}: the label of sample {self.label_count} is not a text, a number or an array."
            )
        self.label_count += 1
        self.has_arrays |= not _is_text(array)
        try:
            self._texts += [] if self._error else _format_labels(array[None], self._source)
        except DataError as error:
            self._error = str(error)
        return array

    def update_index(self, index: DatasetIndex, keeps_label_arrays: bool) -> DatasetIndex:
        labels = None if self._error else self._texts or None
        has_arrays = keeps_label_arrays and self.has_arrays
        return replace(index, labels=labels, labels_fault=self._error, label_arrays=has_arrays)


def index_samples(
    source: Path,
    samples: Iterable[RawSample],
    directory: Path,
    record_kind: RecordKind = "arrays",
    *,
    keeps_label_arrays: bool = False,
) -> DatasetIndex:
    """Index `samples`, which may differ in shape, and copy them into `directory` one at a time."""
    ids: list[str] = []
    array_names: list[str] = []
    collector = _LabelCollector(source)

    def generate_records(write_label: Callable[[list[Array]], None]) -> Iterator[Iterable[Array]]:
        for index, sample in enumerate(samples):
            check_sample_count(source, index + 1)
            if not isinstance(sample, Mapping):
                raise DataError(f"{source}: sample {index} is not a dictionary of arrays by input name.")
            arrays = {name: np.asarray(sample[name])[None] for name in sorted(sample) if name != LABELS_KEY}
            if index == 0:
                array_names.extend(arrays)
            if list(arrays) != array_names:
                raise DataError(
                    f"{source}: sample {index} has {list(arrays)}, but the first has {array_names}."
                )
            if non_numeric := [name for name, values in arrays.items() if values.dtype.kind not in "biuf"]:
                raise DataError(f"{source}: '{non_numeric[0]}' of sample {index} is not an array of numbers.")
            if sample.get(LABELS_KEY) is not None:
                write_label([collector.add_label(sample[LABELS_KEY])])
            if collector.label_count not in (0, index + 1):
                raise DataError(f"{source}: some samples have a label and others none, as at sample {index}.")
            ids.append(_hash_sample(arrays.values()))
            yield arrays.values()

    with (
        open_record_writer(get_labels_path(directory)) if keeps_label_arrays else nullcontext() as write_label
    ):
        write_records(directory / RECORDS_FILE, generate_records(write_label or (lambda _: None)))
    if not ids or not array_names:
        raise _create_empty_source_error(source)
    index = DatasetIndex(ids, labels=None, images=None, arrays=array_names, records=record_kind)
    return collector.update_index(index, keeps_label_arrays)


def _create_empty_source_error(source: Path) -> DataError:
    return DataError(f"{source} holds 0 samples, and at least 1 is needed.")


def _hash_sample(arrays: Iterable[Array]) -> str:
    # Floats are hashed as float32, so that a sample has the same id when it is saved as float64.
    with np.errstate(over="ignore"):
        normalized = (array.astype(np.float32) if array.dtype.kind == "f" else array for array in arrays)
        return compute_digest([hash_bytes(array.tobytes()) for array in normalized])


def _is_text(label: Any) -> bool:
    return bool(np.ndim(label) == 0 and np.asarray(label).dtype.kind in "US")


def _format_labels(labels: Array, source: Path) -> list[str]:
    """Convert scalar or one-hot `labels` to one string for each sample."""
    if labels.size == len(labels):
        column = np.asarray(labels.astype(int) if labels.dtype == bool else labels).reshape(-1)
        if column.dtype.kind == "S":
            return [label.decode(errors="replace") for label in column]
        return [str(label) for label in column.astype(str)]
    classes = []
    for row in labels:  # one at a time, since regression targets may be larger than memory
        if labels.dtype.kind not in "biuf" or np.count_nonzero(row) != 1 or row.max() != 1:
            raise DataError(
                f"{source}: '{LABELS_KEY}' has shape {list(labels.shape)}, but needs one class a sample."
            )
        classes.append(str(row.argmax()))
    return classes


def split_holdout(ids: list[str], fraction: float) -> tuple[list[int], list[int]]:
    """Return the sample indices for calibration and for evaluation. Duplicates stay in the same split."""
    distinct_ids = sorted(set(ids))
    holdout_ids = set(distinct_ids[: max(1, min(MAX_HOLDOUT_SIZE, round(fraction * len(distinct_ids))))])
    if len(holdout_ids) == len(distinct_ids):
        raise DataError(
            f"{len(ids)} samples, {len(distinct_ids)} of them distinct, are too few to split between "
            "calibration and evaluation. Calibration needs real inputs, not dummy data."
        )
    calibration_indices = [index for index, sample_id in enumerate(ids) if sample_id not in holdout_ids]
    evaluation_indices = [index for index, sample_id in enumerate(ids) if sample_id in holdout_ids]
    return calibration_indices, evaluation_indices


def shuffle_samples(ids: list[str], sample_indices: Iterable[int], seed: int) -> list[int]:
    """Order `sample_indices` by `seed`. A calibration set is a prefix, so smaller sets nest in larger."""
    occurrence_counts: Counter[str] = Counter()

    def compute_sort_key(sample_index: int) -> str:
        sample_id = ids[sample_index]
        occurrence_counts[sample_id] += 1
        return compute_digest(seed, sample_id, occurrence_counts[sample_id])

    return sorted(sample_indices, key=compute_sort_key)
