"""A trial's config as run parameters, and as a command line or YAML file that reproduces the trial."""

import json
import re
import shlex
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, get_args

from orchestrator.config.model_source import parse_model_source
from orchestrator.config.schema import BackendName, ModelConfig, PreprocessConfig, SweepConfig, TrialConfig
from orchestrator.config.secrets import escape_interpolations, redact_argument
from orchestrator.config.settings import PREPROCESS_KEY, get_default_settings, nest_settings, to_settings
from orchestrator.redaction import use_secrets

PROGRAM = "python -m orchestrator"
_DEFAULTS = get_default_settings(ModelConfig("", preprocess=PreprocessConfig()))
_GRAMMAR_KEYWORDS = ("null", "true", "false", "inf", "nan")


def to_parameters(trial: TrialConfig, *, as_templates: bool = False) -> dict[str, Any]:
    """Return the settings of `trial` without other backends' groups, with model.name as `model`."""
    unused_groups = set(get_args(BackendName)) - {trial.backend}
    settings = {
        key: value
        for key, value in to_settings(trial, as_templates=as_templates).items()
        if key.partition(".")[0] not in unused_groups
    }
    return {"model": settings.pop("model.name"), **settings}


def join_command(arguments: Iterable[str]) -> str:
    """Return the shell command that runs the CLI with `arguments`, with secrets redacted."""
    return f"{PROGRAM} {shlex.join(map(redact_argument, arguments))}"


def format_command(trial: TrialConfig) -> str:
    """Return a command that reproduces `trial` from any directory, with default sweep-wide settings."""
    settings = to_parameters(trial, as_templates=True)
    settings["model.name"] = settings.pop("model")
    overrides = {key: value for key, value in settings.items() if value not in (None, _DEFAULTS.get(key))}
    if parse_model_source(trial.model.path).is_pytorch:  # an omitted value would be the model's own
        overrides |= {
            key: value
            for key, value in settings.items()
            if key.startswith(f"{PREPROCESS_KEY}.") and value is not None
        }
    elif trial.model.preprocess is not None:  # at least one key, so that the group exists
        overrides[f"{PREPROCESS_KEY}.layout"] = trial.model.preprocess.layout
    arguments = [
        f"{key}={format_override_value(value, is_template=True)}" for key, value in overrides.items()
    ]
    return f"{PROGRAM} {shlex.join(['model=custom', *arguments])}"


def format_yaml(trial: TrialConfig, sweep_config: SweepConfig) -> str:
    """Return a root config file that reproduces `trial`, with an interpolation for each secret."""
    with use_secrets(sweep_config.secrets):
        tree = nest_settings(
            to_settings(trial, as_templates=True) | to_settings(sweep_config, as_templates=True)
        )
    return "".join(_convert_json_to_yaml(json.dumps({key: value})) for key, value in tree.items())


@lru_cache(maxsize=256)  # OmegaConf is slow, and most sections are equal in all trials
def _convert_json_to_yaml(section: str) -> str:
    from omegaconf import OmegaConf  # lazy: most importers need only PROGRAM

    return OmegaConf.to_yaml(json.loads(section))


def format_override_value(value: Any, *, is_template: bool = False) -> str:
    """Format `value` in Hydra's override grammar. Unless `is_template`, ${ is escaped."""

    def format_item(item: Any) -> str:
        return format_override_value(item, is_template=is_template)

    if isinstance(value, list):
        return f"[{','.join(map(format_item, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{format_item(item)}" for key, item in value.items()) + "}"
    if not isinstance(value, str):
        return json.dumps(value)
    if re.fullmatch(r"[A-Za-z/][A-Za-z0-9_./-]*", value) and value.lower() not in _GRAMMAR_KEYWORDS:
        return value
    text = value if is_template else escape_interpolations(value)
    # In a quoted value, backslashes are doubled only before a quotation mark.
    return '"' + re.sub(r'(\\*)("|$)', lambda match: 2 * match[1] + (match[2] and '\\"'), text) + '"'
