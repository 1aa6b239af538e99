"""Names, params and identities of runs. Gates match trials across sweeps by these, so they must be stable."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from orchestrator.config.serialization import format_override_value, to_parameters
from orchestrator.config.settings import to_settings
from orchestrator.redaction import redact_text
from orchestrator.results.schema import IDENTITY_PARAMS
from orchestrator.storage.hashing import compute_digest
from orchestrator.sweep.plan import PlannedRun
from orchestrator.sweep.resolution import ResolvedTrialConfig

# Prefixes of the settings that do not affect a baseline.
_TRIAL_ONLY_PREFIXES = ("calib.", "tensorrt.mode", "model.keep_float", "repair", "rank_layers")
# Shown in place of calib.algo, since repair chooses an algorithm for each tensor.
_REPAIRED_METHOD = "repaired"
_MAX_SLUG_LENGTH = 80


def to_slug(text: str) -> str:
    """Convert `text` to a string that is safe in a file name."""
    return re.sub(r"[^A-Za-z0-9._]+", "-", text).strip("-.")[:_MAX_SLUG_LENGTH]


def find_swept_keys(configs: Iterable[ResolvedTrialConfig]) -> dict[str, list[str]]:
    """Return, for each model name, the keys of the settings that differ between its trials."""
    settings_by_model = defaultdict(list)
    for config in configs:
        settings_by_model[config.model_name].append(to_settings(config))
    return {
        model_name: [
            key
            for key in dict.fromkeys(key for settings in trial_settings for key in settings)
            if any(settings.get(key) != trial_settings[0].get(key) for settings in trial_settings)
        ]
        for model_name, trial_settings in settings_by_model.items()
    }


def format_trial_name(config: ResolvedTrialConfig, swept_keys: list[str], *, repaired: bool) -> str:
    """Join the model's name, the method, and the values of `swept_keys` that the method does not imply."""
    if repaired:
        keys = [key for key in swept_keys if not key.startswith("calib.")]
        return _format_run_name(config, _REPAIRED_METHOD, keys)
    calib = config.calib
    implied_keys = {"calib.cache", "calib.native"} | ({"tensorrt.mode"} if calib.native else set())
    if calib.cache:
        method = redact_text(Path(calib.cache).name)
    else:
        method = f"native {calib.algo}" if calib.native else calib.algo
        implied_keys.add("calib.algo")
    return _format_run_name(config, method, [key for key in swept_keys if key not in implied_keys])


def format_baseline_name(config: ResolvedTrialConfig, swept_keys: list[str], precision: str) -> str:
    keys = [key for key in swept_keys if not key.startswith(_TRIAL_ONLY_PREFIXES)]
    return _format_run_name(config, precision, keys)


def _format_run_name(config: ResolvedTrialConfig, method: str, keys: list[str]) -> str:
    settings = to_settings(config)
    # calib.batch_size keeps its prefix to differ from batch_size.
    labels = {key: key if key == "calib.batch_size" else key.removeprefix("calib.") for key in keys}
    assignments = (f"{label}={_abbreviate_value(settings.get(key))}" for key, label in labels.items())
    return " ".join([config.model_name, method, *assignments])


def _abbreviate_value(value: Any) -> str:
    """Format `value` as in an override, with absolute paths reduced to their file names."""
    if isinstance(value, list):
        return f"[{','.join(map(_abbreviate_value, value))}]"
    is_path = isinstance(value, str) and value.startswith("/")
    return Path(value).name if is_path else format_override_value(value)


def compute_identity(config: ResolvedTrialConfig, *, repaired: bool) -> str:
    """Return the digest of the model's name, `repaired` and the values of IDENTITY_PARAMS."""
    settings = to_settings(config)
    return compute_digest(config.model_name, repaired, {key: settings.get(key) for key in IDENTITY_PARAMS})


def get_run_params(planned_run: PlannedRun) -> dict[str, Any]:
    """Return the settings that affect `planned_run`, as results.json and MLflow record them."""
    params = to_parameters(planned_run.config)
    if planned_run.role == "baseline":
        return {key: value for key, value in params.items() if not key.startswith(_TRIAL_ONLY_PREFIXES)}
    return params | {"calib.algo": _REPAIRED_METHOD} if planned_run.repaired else params
