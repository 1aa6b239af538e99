"""The spec of a reference step, which decides the keys of every run that is scored against it."""

from functools import cache
from importlib import metadata

from msgspec import UNSET, structs

from orchestrator.config.schema import DetectionConfig, ModelConfig
from orchestrator.evaluation.outputs import DEFAULT_MIN_SQNR_DB
from orchestrator.evaluation.reference import EVALUATION_REVISION, ReferenceResult, is_reference_outdated
from orchestrator.steps import specs
from orchestrator.steps.registry import LAYOUT_REVISIONS, compute_step_key
from orchestrator.storage.store import Store, StoreKey
from orchestrator.sweep.inputs import InputHasher

_LIBRARIES_BY_TASK = {"detection": "pycocotools", "token_classification": "seqeval", "ctc": "jiwer"}


def create_reference_spec(
    model: ModelConfig,
    float_model: specs.FloatModelSpec,
    samples: StoreKey,
    hasher: InputHasher,
    store: Store,
) -> specs.ReferenceSpec:
    """Return the spec of the float outputs of `model` on the load step's `samples`."""
    classes = hasher.hash_file("model.classes", model.classes) if model.classes else None
    spec = specs.ReferenceSpec(
        float_model,
        samples,
        model.task,
        model.outputs,
        model.labels,
        classes,
        _create_evaluation_spec(model, hasher),
        min_sqnr_db=UNSET if model.min_sqnr_db == DEFAULT_MIN_SQNR_DB else model.min_sqnr_db,
    )
    # Only running a model shows whether it is a classifier, whose format 1 entries are still right. So the
    # key changes only if the entry that it would reuse says otherwise.
    entry = store.find_entry(compute_step_key(spec))
    if entry is not None and is_reference_outdated(entry.directory, entry.decode_value(ReferenceResult)):
        return structs.replace(spec, revision=EVALUATION_REVISION)
    return spec


def _create_evaluation_spec(model: ModelConfig, hasher: InputHasher) -> specs.EvaluationSpec | None:
    """Return None for classification and plain outputs, which need no settings beyond ReferenceSpec's."""
    task = "detection" if model.is_detector else model.task
    if task in ("auto", "classification", "outputs") and not model.metric:
        return None
    annotations = model.annotations if model.labels else None
    libraries = format_installed_version(_LIBRARIES_BY_TASK[task]) if task in _LIBRARIES_BY_TASK else ""
    if model.detection and (revision := LAYOUT_REVISIONS.get(model.detection.layout or "")):
        libraries += f" {model.detection.layout} {revision}"
    return specs.EvaluationSpec(
        task=task,
        outputs=model.outputs,
        use_labels=model.labels,
        annotations=hasher.hash_tree("model.annotations", annotations) if annotations else None,
        detection=(model.detection or DetectionConfig()) if model.is_detector else None,
        ignore_index=model.ignore_index,
        decoder=hasher.hash_plugin("model.decoder", model.decoder),
        metric=hasher.hash_plugin("model.metric", model.metric),
        libraries=libraries,
        revision=EVALUATION_REVISION,
        tags=model.tags or UNSET,
        blank_index=UNSET if model.blank_index is None else model.blank_index,
        regression=model.regression or UNSET,
    )


@cache
def format_installed_version(package: str) -> str:
    return f"{package} {metadata.version(package)}"
