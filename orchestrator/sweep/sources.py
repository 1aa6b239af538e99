"""Plans the index step of each data source, and summarizes what the sweep read from it.

Lists and tables are read here too, so that an ambiguous file stops a sweep whatever the store holds.
"""

from dataclasses import dataclass, field
from pathlib import Path

from msgspec import UNSET, Struct, structs

from orchestrator.config.schema import ModelConfig, TableConfig, TokenizerConfig
from orchestrator.data.arrays import LABELS_KEY
from orchestrator.data.index import DatasetIndex, is_list_file, list_target_files
from orchestrator.data.labels import count_classes
from orchestrator.data.listing import ImageList, read_image_list
from orchestrator.data.summary import DataSummary
from orchestrator.data.text_tables import TextTable
from orchestrator.errors import DataError
from orchestrator.redaction import redact_text
from orchestrator.steps.entries import LoadResult
from orchestrator.steps.registry import compute_step_key
from orchestrator.steps.specs import IndexSpec
from orchestrator.storage.hashing import compute_digest
from orchestrator.storage.store import Store, StoreKey
from orchestrator.sweep.inputs import InputHasher

# In the key of a list or table unless it `is_plain`. A plain one keeps its key of store format 1, and so does
# everything that was computed from it.
_TABLE_REVISION = 2
_CLASS_TASKS = ("auto", "classification")
_ARRAY_LABEL_TASKS = ("token_classification", "ctc", "regression")


class _AnnotationCounts(Struct):
    """The part of a reference step's value that the summary shows."""

    annotation_counts: dict[str, int] = {}


@dataclass
class _PlannedSource:
    model: ModelConfig
    summary: DataSummary  # without the counts
    index_key: StoreKey
    load_key: StoreKey | None = None
    reference_key: StoreKey | None = None


@dataclass
class SourcePlanner:
    """Creates index specs. Each list or table is read once, however many trials use it."""

    hasher: InputHasher
    _tables: dict[str, ImageList | TextTable | DataError] = field(default_factory=dict)
    _specs: dict[str, IndexSpec] = field(default_factory=dict)
    _sources: dict[str, _PlannedSource] = field(default_factory=dict)

    def create_index_spec(
        self,
        model: ModelConfig,
        setting: str,
        path: str,
        text: TokenizerConfig | None,
        *,
        for_evaluation: bool,
    ) -> IndexSpec:
        """Return the spec that indexes `path`, the value of `setting`. `text` is set for texts."""
        if (
            spec := self._specs.get(spec_key := compute_digest(repr(model), setting, for_evaluation))
        ) is None:
            table = self._read_table(model, setting, path, text)
            if table is not None and table.label_error and for_evaluation and _uses_source_labels(model):
                raise DataError(
                    f"{setting}: {table.label_error} To evaluate without labels, set model.labels=false."
                )
            spec = self._specs[spec_key] = self._create_spec(model, setting, path, text, table)
            text_columns = table.text_column_names if isinstance(table, TextTable) else []
            summary = DataSummary(
                redact_text(model.name or ""),
                setting,
                redact_text(path),
                sample_count=0,
                text_columns=list(map(redact_text, text_columns)),
                label_source=redact_text(table.label_source) if table and table.label_source else None,
                skipped_lines=table.skipped_lines if table else [],
            )
            source = _PlannedSource(model, summary, compute_step_key(spec))
            self._sources.setdefault(compute_digest(repr(model), setting), source)
        return spec

    def add_evaluation(
        self, model: ModelConfig, setting: str, load_key: StoreKey, reference_key: StoreKey
    ) -> None:
        """Record the steps that evaluate `model` on the source of `setting`."""
        source = self._sources[compute_digest(repr(model), setting)]
        source.load_key, source.reference_key = load_key, reference_key

    def summarize(self, store: Store) -> list[DataSummary]:
        """Return the distinct summaries of the sources whose index is in `store`."""
        summaries = (_summarize_source(source, store) for source in self._sources.values())
        return list({compute_digest(summary): summary for summary in summaries if summary}.values())

    def _read_table(
        self, model: ModelConfig, setting: str, path: str, text: TokenizerConfig | None
    ) -> ImageList | TextTable | None:
        """Return None if `path` is not a list or a table."""
        file = Path(path)
        if model.reader or not (file.is_file() if text else is_list_file(file)):
            return None
        if (key := compute_digest(path, text and text.columns, model.table)) not in self._tables:
            try:
                self._tables[key] = (
                    TextTable(file, text.columns, model.table) if text else read_image_list(file, model.table)
                )
            except OSError as error:
                self._tables[key] = DataError(f"{error.filename}: {error.strerror}.")
            except DataError as error:
                self._tables[key] = error
        if isinstance(table := self._tables[key], DataError):
            raise DataError(f"{setting}: {table}")
        return table

    def _create_spec(
        self,
        model: ModelConfig,
        setting: str,
        path: str,
        text: TokenizerConfig | None,
        table: ImageList | TextTable | None,
    ) -> IndexSpec:
        hasher, file = self.hasher, Path(path)
        keeps_label_arrays = model.labels and bool(model.metric or model.task in _ARRAY_LABEL_TASKS)
        target_files = []
        if isinstance(table, ImageList):
            source = hasher.hash_data(
                setting, path, [file, *(file.parent / image.name for image in table.images)]
            )
            if keeps_label_arrays:
                target_files = list_target_files(file, table)
        else:
            source = (hasher.hash_tree if text or model.reader else hasher.hash_data)(setting, path)
        return IndexSpec(
            source,
            text.columns if text else None,
            hasher.hash_plugin("model.reader", model.reader),
            table=model.table if table and model.table and model.table != TableConfig() else UNSET,
            table_revision=_TABLE_REVISION if table and not table.is_plain else UNSET,
            keeps_label_arrays=keeps_label_arrays or UNSET,
            label_files=hasher.hash_listed_files(setting, path, target_files) if target_files else UNSET,
        )


def _uses_source_labels(model: ModelConfig) -> bool:
    if model.metric:
        return model.labels
    has_labelled_task = model.task in _CLASS_TASKS + _ARRAY_LABEL_TASKS and not model.is_detector
    return model.labels and has_labelled_task and not model.annotations


def _summarize_source(source: _PlannedSource, store: Store) -> DataSummary | None:
    if (index_entry := store.find_entry(source.index_key)) is None:
        return None
    index, model = index_entry.decode_value(DatasetIndex), source.model
    summary = structs.replace(source.summary, sample_count=len(index.ids), label_source=None)
    if source.load_key is None or (load_entry := store.find_entry(source.load_key)) is None:
        return summary
    samples = load_entry.decode_value(LoadResult)
    summary = structs.replace(summary, evaluated_count=len(samples.ids))
    if _uses_source_labels(model) and (index.labels or index.label_arrays):
        has_classes = samples.labels and model.task in _CLASS_TASKS and not model.metric
        summary = structs.replace(
            summary,
            label_source=source.summary.label_source or _describe_label_source(model, index),
            class_count=count_classes(samples.labels or []) if has_classes else None,
        )
    elif model.labels and model.annotations:
        reference_entry = source.reference_key and store.find_entry(source.reference_key)
        counts = reference_entry.decode_value(_AnnotationCounts).annotation_counts if reference_entry else {}
        summary = structs.replace(summary, label_source="model.annotations", **counts)
    return summary


def _describe_label_source(model: ModelConfig, index: DatasetIndex) -> str:
    if model.reader:
        return "model.reader"
    return "directory names" if index.images else f"array '{LABELS_KEY}'"
