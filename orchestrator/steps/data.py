"""The index and load steps, and the functions that open the dataset of a spec."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator.config.plugins import instantiate_plugin
from orchestrator.config.schema import PreprocessConfig
from orchestrator.data.arrays import LABELS_KEY, copy_sample, open_arrays
from orchestrator.data.columns import get_label_priority
from orchestrator.data.dataset import IndexedDataset, TextDataset, open_dataset, write_decoded_samples
from orchestrator.data.index import (
    DatasetIndex,
    build_index,
    find_labels_name,
    index_samples,
    index_texts,
    shuffle_samples,
    split_holdout,
)
from orchestrator.data.label_arrays import LabelArrays, load_label_arrays
from orchestrator.data.text import TextEncoder
from orchestrator.errors import DataError
from orchestrator.importing.converters import TOKENIZER_FILE, ConversionResult
from orchestrator.steps.context import StepContext
from orchestrator.steps.entries import SAMPLES_FILE, LoadResult, load_signature
from orchestrator.steps.registry import compute_key, compute_step_key
from orchestrator.steps.specs import CalibrationDataSpec, DatasetSpec, IndexSpec, LoadSpec, PluginSpec
from orchestrator.storage.store import StoreEntry
from orchestrator.tensors import ModelSignature


def run_index_step(context: StepContext, spec: IndexSpec) -> None:
    """Identify the samples of a data source."""

    def compute_entry(directory: Path) -> DatasetIndex:
        source = context.resolve_path(spec.source)
        table, keeps_arrays = spec.table or None, bool(spec.keeps_label_arrays)
        if spec.label_files:
            context.resolve_path(spec.label_files)  # so that the step detects a change to the targets
        if spec.reader is not None:
            samples = load_plugin(context, spec.reader, _partial_=True)(source)
            return index_samples(source, samples, directory, keeps_label_arrays=keeps_arrays)
        if spec.text_columns is not None:
            return index_texts(source, spec.text_columns, directory, table, keeps_label_arrays=keeps_arrays)
        return build_index(source, directory, table, keeps_label_arrays=keeps_arrays)

    context.run_cached_stage(compute_step_key(spec), compute_entry)


def run_load_step(context: StepContext, spec: LoadSpec) -> None:
    """Decode the evaluation samples once, for all runs."""

    def compute_entry(directory: Path) -> LoadResult:
        dataset = open_dataset_spec(context, spec.data, load_signature(context, spec.prepared))
        sample_indices, notes = _select_evaluation_samples(dataset, spec)
        # Keyed by the input specs, not the model, so that models with the same inputs share the arrays.
        inputs = [(tensor.name, tensor.dtype, tensor.shape[1:]) for tensor in dataset.input_specs]
        context.run_cached_stage(
            compute_key("decode", spec.data, spec.size, inputs),
            lambda stage_directory: write_decoded_samples(
                stage_directory / SAMPLES_FILE, dataset, sample_indices
            ),
        ).link_into(directory)
        if label_arrays := open_source_label_arrays(context, spec.data, dataset):
            label_arrays.save(directory, sample_indices)

        def select_items(items: list[str]) -> list[str]:
            return [items[sample_index] for sample_index in sample_indices]

        index = dataset.index
        return LoadResult(
            select_items(index.ids),
            index.labels and select_items(index.labels),
            dataset.preprocess,
            notes,
            index.images and select_items(index.images),
            index.labels_fault or _describe_misnamed_labels(dataset),
        )

    context.run_cached_stage(compute_step_key(spec), compute_entry)


def open_label_arrays(load_entry: StoreEntry) -> LabelArrays | None:
    """Return the label arrays of the evaluation samples that a load step stored, if they have any."""
    return load_label_arrays(load_entry.directory)


def open_source_label_arrays(
    context: StepContext, spec: DatasetSpec, dataset: IndexedDataset | None = None
) -> LabelArrays | None:
    """Return the label arrays of all samples of `spec`. With `dataset`, word tags are aligned to tokens."""
    entry = context.get_entry(spec.index)
    index = dataset.index if dataset is not None else entry.decode_value(DatasetIndex)
    if not index.label_arrays:
        return None
    if (arrays := load_label_arrays(entry.directory)) is None:  # they are in the unpacked .npz file
        source_arrays = open_arrays(context.resolve_path(spec.source), entry.directory, index.arrays)
        labels = source_arrays[str(find_labels_name(index.arrays))]
        return LabelArrays(len(labels), lambda sample_index: copy_sample(labels, sample_index)[0, ...])
    if isinstance(dataset, TextDataset) and dataset.has_words and arrays[0].ndim:
        return LabelArrays(
            len(arrays), lambda sample_index: dataset.align_tags(arrays[sample_index], sample_index)
        )
    return arrays


def _describe_misnamed_labels(dataset: IndexedDataset) -> str | None:
    """Return an error if the source has no labels, but an unused array is named like them."""
    names = [name for name in dataset.unused_arrays if get_label_priority(name)]
    if not names or dataset.index.labels or dataset.index.label_arrays:
        return None
    return f"{dataset.source}: the array '{names[0]}' is not an input. Save labels under '{LABELS_KEY}'."


def _select_evaluation_samples(dataset: IndexedDataset, spec: LoadSpec) -> tuple[list[int], list[str]]:
    """Return the sample indices to evaluate on, and notes for the user."""
    ids = dataset.index.ids
    sample_indices, notes = list(range(len(ids))), []
    if spec.data.holdout is not None:
        sample_indices = split_holdout(ids, spec.data.holdout)[1]
        notes.append(
            f"There is no model.eval_data, so {len(sample_indices)} of the {len(ids)} samples are held out."
        )
    if dataset.index.labels is None and not dataset.index.label_arrays and dataset.unused_arrays:
        notes.append(f"The arrays {dataset.unused_arrays} are not used. Labels belong under '{LABELS_KEY}'.")
    if spec.size is not None:
        if spec.size > len(sample_indices):
            raise DataError(
                f"model.eval_size={spec.size}, but there are only {len(sample_indices)} such samples."
            )
        sample_indices = sorted(shuffle_samples(ids, sample_indices, seed=0)[: spec.size])
    return sample_indices, notes


def open_calibration_pool(
    context: StepContext, spec: CalibrationDataSpec, signature: ModelSignature
) -> tuple[IndexedDataset, list[int]]:
    """Return the dataset, and all sample indices that calibration may use, shuffled by `spec.seed`."""
    dataset = open_dataset_spec(context, spec.data, signature)
    return dataset, shuffle_calibration_pool(dataset, spec.seed, spec.data.holdout)


def shuffle_calibration_pool(dataset: IndexedDataset, seed: int, holdout: float | None = None) -> list[int]:
    """Return the sample indices outside the `holdout` fraction, in the order that `seed` selects."""
    ids = dataset.index.ids
    if len(ids) > 1 and len(set(ids)) == 1:
        raise DataError(f"{dataset.setting}: {dataset.source} is one sample repeated, which is dummy data.")
    sample_indices = range(len(ids)) if holdout is None else split_holdout(ids, holdout)[0]
    return shuffle_samples(ids, sample_indices, seed)


def open_calibration_data(
    context: StepContext, spec: CalibrationDataSpec, signature: ModelSignature
) -> tuple[IndexedDataset, list[int]]:
    """Return the dataset, and the first `spec.size` sample indices of its calibration pool."""
    dataset, sample_indices = open_calibration_pool(context, spec, signature)
    return dataset, sample_indices[: spec.size]


def load_plugin(context: StepContext, spec: PluginSpec, **arguments: Any) -> Any:
    """Instantiate a user's `_target_`, with `arguments` in addition to those in its config."""
    for file in spec.files:
        context.resolve_path(file)  # so that the step detects a change to the file
    package_paths = [context.resolve_path(package) for package in spec.code]
    return instantiate_plugin(spec.setting, spec.config, package_paths, **arguments)


def open_dataset_spec(context: StepContext, spec: DatasetSpec, signature: ModelSignature) -> IndexedDataset:
    index_entry = context.get_entry(spec.index)
    index = index_entry.decode_value(DatasetIndex)
    preprocess, tokenizer_path = _resolve_preprocess(context, spec, index), _resolve_tokenizer(context, spec)
    return open_dataset(
        spec.setting,
        context.resolve_path(spec.source),
        index,
        index_entry.directory,
        signature.inputs,
        preprocess,
        {name: context.resolve_path(file) for name, file in spec.constants.items()},
        TextEncoder(tokenizer_path, spec.text, signature.inputs) if spec.text and tokenizer_path else None,
    )


def _resolve_preprocess(
    context: StepContext, spec: DatasetSpec, index: DatasetIndex
) -> PreprocessConfig | None:
    """Return `spec.preprocess`, with its inherited fields taken from the converted model."""
    if spec.converted is None or spec.text is not None:
        return spec.preprocess
    model_preprocess = context.get_entry(spec.converted).decode_value(ConversionResult).preprocess
    if model_preprocess is not None:
        inherited = {name: getattr(model_preprocess, name) for name in spec.inherited}
        return replace(spec.preprocess or PreprocessConfig(), **inherited)
    if index.images is not None:
        raise DataError(
            "the model's own preprocessing cannot be reproduced. Choose the nearest preset, such as "
            "preprocess=imagenet, with the model's preprocess.mean and preprocess.std."
        )
    return spec.preprocess


def _resolve_tokenizer(context: StepContext, spec: DatasetSpec) -> Path | None:
    """Return the path of the converted model's tokenizer, or else of the user's."""
    if spec.converted is None or spec.text is None:
        return context.resolve_path(spec.tokenizer) if spec.tokenizer else None
    conversion = context.get_entry(spec.converted)
    if TOKENIZER_FILE not in conversion.manifest.files:
        raise DataError(f"the model has no {TOKENIZER_FILE}. Add model.text.tokenizer=FILE.")
    return conversion.directory / TOKENIZER_FILE
