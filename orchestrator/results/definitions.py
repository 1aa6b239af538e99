"""Whether two runs' values of a metric have the same definition, judged from their stored params."""

from collections.abc import Mapping
from typing import Any

from orchestrator.config.schema import DetectionConfig, ModelConfig
from orchestrator.redaction import MASK, is_secret_name, redact_uris

_METRIC_PREFIX = "model.metric."
_AGREEMENT_KEYS = ("model.task", "model.outputs", "model.min_sqnr_db")
# The settings that define each metric. A change to any other setting is a change to what is measured.
_DEFINING_KEYS = {
    "agreement": _AGREEMENT_KEYS,
    "unpadded_agreement": _AGREEMENT_KEYS,
    "box_agreement": ("model.detection.confidence",),
    "cosine": ("model.outputs",),
    "custom": ("model.outputs", "model.metric._target_"),
    "miou": ("model.ignore_index",),
}
_DEFAULTS: dict[str, Any] = {
    "model.task": ModelConfig.task,
    "model.outputs": [],
    "model.min_sqnr_db": ModelConfig.min_sqnr_db,
    "model.ignore_index": ModelConfig.ignore_index,
    "model.detection.confidence": DetectionConfig.confidence,
}
# Maps a value of model.task to the task whose agreement it reports.
_EQUIVALENT_TASKS = {"auto": "classification", "regression": "outputs"}


def list_changed_settings(metric: str, before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """Return the keys of the settings that define `metric` and differ between two runs' params."""
    keys = [
        key for key in _DEFINING_KEYS.get(metric, ()) if _get_value(before, key) != _get_value(after, key)
    ]
    if metric == "custom" and not keys:
        # Params omit a plug-in's defaults, so an argument that only one run has is assumed to be its default.
        shared_keys = (key for key in after if key.startswith(_METRIC_PREFIX) and key in before)
        return [key for key in shared_keys if _is_argument_changed(key, before[key], after[key])]
    return keys


def _get_value(params: Mapping[str, Any], key: str) -> Any:
    value = params.get(key, _DEFAULTS.get(key))
    return _EQUIVALENT_TASKS.get(value, value) if key == "model.task" else value


def _is_argument_changed(key: str, before: Any, after: Any) -> bool:
    """A secret never counts as changed. Params hold it masked, interpolated or, in older files, verbatim."""
    if before == after or is_secret_name(key.rpartition(".")[2]):
        return False
    texts = (redact_uris(str(value)) for value in (before, after))
    return not any(MASK in text or "${oc.env:" in text for text in texts)
