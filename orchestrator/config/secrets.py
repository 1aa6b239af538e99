"""Application of `redaction`'s rules to settings: which values are secrets, and what is saved instead.

A config holds the real values, so that store keys depend on them. Only its public form leaves the process.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import msgspec

from orchestrator import redaction
from orchestrator.config.plugins import TARGET_KEY
from orchestrator.config.schema import PLUGIN_SETTINGS, SweepConfig, TrialConfig
from orchestrator.errors import ConfigError, OrchestratorError
from orchestrator.redaction import MASK, MIN_DISTINCTIVE_LENGTH, Secrets

_PLUGIN_PREFIXES = tuple(f"model.{name}." for name in PLUGIN_SETTINGS)
_JOB_SETTINGS = ("gpu_type", "partition", "account", "qos", "constraint")  # written into a job's script
_MIN_SECRET_LENGTH = 4
_PLAIN_VALUE = re.compile(r"[-+]?\d{1,7}(\.\d*)?(e[-+]?\d+)?|\d*\.\d+|true|false|none|null", re.IGNORECASE)

Leaf = tuple[str, str]  # a dotted key, and its value or one item of it


def iterate_leaves(value: Any, key: str = "") -> Iterator[Leaf]:
    """Yield the strings in `value`, and the integers that a secret's name holds."""
    if isinstance(value, dict):
        for name, child in value.items():
            yield from iterate_leaves(child, f"{key}.{name}" if key else name)
    elif isinstance(value, list | tuple):
        for child in value:
            yield from iterate_leaves(child, key)
    elif isinstance(value, str) or (type(value) is int and _is_plugin_argument(key)):
        yield key, str(value)


def _is_plugin_argument(key: str) -> bool:
    return key.startswith(_PLUGIN_PREFIXES) and not key.endswith(f".{TARGET_KEY}")


def _is_named_secret(key: str, text: str) -> bool:
    is_file = "/" in text and os.path.lexists(text)
    is_secret = redaction.is_secret_key(key) and not key.startswith("model.shapes.")  # an input's name
    return is_secret and not is_file and text not in ("", MASK)


def check_masked_arguments(settings: Mapping[str, Any], environment: Mapping[str, str]) -> None:
    """Raise ConfigError if a plug-in's argument contains a MASK that `environment` did not supply."""
    arguments = {key: value for key, value in settings.items() if key.startswith(_PLUGIN_PREFIXES)}
    masked_keys = {
        key
        for key, text in iterate_leaves(arguments)
        if MASK in text and not any(MASK in value and value in text for value in environment.values())
    }
    if masked_keys:
        raise ConfigError(
            f"{', '.join(sorted(masked_keys))}: {MASK} replaces a secret that was not saved. Set the "
            f"argument again, preferably with ${{oc.env:NAME}}, which can also pass a literal {MASK}."
        )


def find_secrets(
    leaves: Iterable[Leaf], environment: Mapping[str, str], user_variables: Iterable[Leaf] = ()
) -> Secrets:
    """Return the secrets among the settings' `leaves`.

    Args:
        leaves: The resolved settings.
        environment: The environment variables that interpolations read.
        user_variables: The resolved top-level keys that are not settings, such as `password`.
    """
    leaves, user_variables = set(leaves), set(user_variables)
    arguments = {leaf for leaf in leaves if _is_plugin_argument(leaf[0])}
    credentials = {
        value for _, text in leaves | user_variables for value in redaction.list_uri_credentials(text)
    }
    passwords = {value.partition(":")[2] for value in credentials}
    passwords |= {text for key, text in arguments | user_variables if _is_named_secret(key, text)}
    passwords |= {
        value for _, text in arguments | user_variables for value in redaction.list_embedded_secrets(text)
    }
    public_text = "\n".join(redaction.redact_uris(text) for _, text in leaves - arguments)
    credential_text, argument_text = "\n".join(credentials), "\n".join(text for _, text in arguments)

    literals = passwords | {text for _, text in leaves if redaction.list_uri_credentials(text)}
    literals |= {text for _, text in user_variables if text in credential_text and text not in public_text}
    literals |= {
        value for value in credentials if len(value) >= MIN_DISTINCTIVE_LENGTH and value not in public_text
    }
    secrets = {value: "" for value in literals if len(value.strip()) >= _MIN_SECRET_LENGTH}
    for name, value in environment.items():
        # Any name can hold a plug-in's secret. Paths, numbers and what other settings show are not one.
        is_private = (
            (value in argument_text or value in credential_text)
            and len(value) >= _MIN_SECRET_LENGTH
            and not (value in public_text or _PLAIN_VALUE.fullmatch(value) or os.path.lexists(value))
        )
        is_secret = redaction.is_secret_variable(name, value) or redaction.list_uri_credentials(value)
        if value.strip() and (is_secret or is_private or value in passwords):
            secrets[value] = name if os.environ.get(name) == value else ""  # otherwise oc.env's default
    return secrets


def protect_secrets(
    config: SweepConfig, environment: Mapping[str, str] | None = None, user_variables: Iterable[Leaf] = ()
) -> SweepConfig:
    """Return `config` with its `secrets`, and with none in the names that are published as they are."""
    # Only these groups hold free text, and most trials share them.
    sections = {
        msgspec.json.encode({"model": t.model, "calib": {"cache": t.calib.cache}}) for t in config.trials
    }
    sections.add(msgspec.json.encode(replace(config, trials=[], secrets={})))
    leaves = [leaf for section in sections for leaf in iterate_leaves(msgspec.json.decode(section))]
    found = find_secrets(leaves, environment or {}, user_variables)
    secrets = redaction.find_environment_secrets()
    for value, name in [*found.items(), *config.secrets.items()]:
        secrets = secrets | {value: name or secrets.get(value, "")}
    _check_published_settings(config, {value: name for value, name in found.items() if name})

    def protect_name(trial: TrialConfig) -> TrialConfig:
        name = to_public_value("model.name", trial.model.name, secrets)
        return trial if name == trial.model.name else replace(trial, model=replace(trial.model, name=name))

    experiment = to_public_value("mlflow.experiment", config.mlflow.experiment, secrets)
    tracking_uri, environment_uri = config.mlflow.tracking_uri, os.environ.get("MLFLOW_TRACKING_URI")
    if environment_uri and redaction.redact_uris(environment_uri) == tracking_uri:
        tracking_uri = environment_uri  # a saved config.yaml lacks the credentials
    return replace(
        config,
        trials=[protect_name(trial) for trial in config.trials],
        mlflow=replace(config.mlflow, experiment=experiment, tracking_uri=tracking_uri),
        secrets=secrets,
    )


def _check_published_settings(config: SweepConfig, secrets: Secrets) -> None:
    """Raise ConfigError for a secret in a setting that takes effect only by being written out."""
    settings = {"output_dir": config.output_dir}
    if config.executor != "local":
        settings |= {f"cluster.{name}": getattr(config.cluster, name) for name in _JOB_SETTINGS}
    for key, value in settings.items():
        if (public_value := to_public_value(key, value, secrets)) != value:
            raise ConfigError(
                f"{key}={public_value} contains a secret, but is written to files as it is. "
                "If the value is no secret, use a variable whose name does not say so."
            )


@contextmanager
def redact_errors(secrets: Secrets) -> Iterator[None]:
    """Redact `secrets` within the block, and in the message of an OrchestratorError that leaves it."""
    with redaction.use_secrets(secrets):
        try:
            yield
        except OrchestratorError as error:
            error.args = (redaction.redact_text(str(error)),)
            raise


def escape_interpolations(text: str) -> str:
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def to_public_value(key: str, value: Any, secrets: Secrets, *, as_template: bool = False) -> Any:
    """Return the setting's `value` with `${oc.env:NAME}` for each secret, or MASK for a literal one.

    With `as_template`, the rest is escaped, so that OmegaConf resolves the result to `value`.
    """
    if isinstance(value, list):
        return [to_public_value(key, item, secrets, as_template=as_template) for item in value]
    if isinstance(value, dict):
        return {
            name: to_public_value(f"{key}.{name}", item, secrets, as_template=as_template)
            for name, item in value.items()
        }
    if type(value) is int and str(value) in secrets and _is_plugin_argument(key):
        value = str(value)
    if not isinstance(value, str):
        return value
    is_argument = _is_plugin_argument(key)
    if not (is_argument or as_template or "://" in value or any(secret in value for secret in secrets)):
        return value
    # A short secret can equal a word of a path or a name by chance.
    min_length = 1 if is_argument or "://" in value else min(len(value), MIN_DISTINCTIVE_LENGTH)
    candidates = {secret: name for secret, name in secrets.items() if len(secret) >= min_length}
    parts = redaction.split_at_secrets(value, {secret: name for secret, name in candidates.items() if name})
    if is_argument and len(parts) == 1 and _is_named_secret(key, value):
        return MASK
    literals = {
        secret: ""
        for secret, name in candidates.items()
        if not (name or redaction.list_uri_credentials(secret))
        and (is_argument or len(secret) >= MIN_DISTINCTIVE_LENGTH)
    }
    for index in range(0, len(parts), 2):
        text = MASK.join(redaction.split_at_secrets(parts[index], literals)[::2])
        parts[index] = escape_interpolations(text) if as_template else text
        if index + 1 < len(parts):
            parts[index + 1] = f"${{oc.env:{secrets[parts[index + 1]]}}}"
            if as_template:  # a backslash before an interpolation would escape it
                parts[index] = re.sub(r"(\\+)$", r"\1\1", parts[index])
    return (redaction.redact_credentials if is_argument else redaction.redact_uris)("".join(parts))


def redact_argument(argument: str) -> str:
    """Return a command-line argument without its secrets. An interpolation in it is kept."""
    name, separator, text = argument.partition("=")
    key = name.lstrip("+")
    if not separator:
        return redaction.redact_text(argument)
    if _is_named_secret(key, text) and "${" not in text:
        return argument if text.lower() in ("true", "false", "null") else f"{name}={MASK}"
    if _is_plugin_argument(key) or text.startswith(
        "{"
    ):  # a group in braces can contain a plug-in's arguments
        key = _PLUGIN_PREFIXES[0]  # an argument with no name, so that an interpolation in it is kept
    if re.search("uri|url|address", key) and "://" not in text and "@" in text:  # a URI without its scheme
        return f"{name}={MASK}@{text.rpartition('@')[2]}"
    text = to_public_value(key, text, redaction.get_secrets())
    if text in redaction.get_secrets():  # too short to be matched inside a value
        return f"{name}={MASK}"
    return f"{name}={text}"
