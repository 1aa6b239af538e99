"""The MLflow server or database that a sweep is logged to."""

import os
import re
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from urllib.parse import quote, unquote

import yaml

from orchestrator.config.schema import MlflowConfig
from orchestrator.errors import ConfigError
from orchestrator.redaction import redact_error, redact_uris
from orchestrator.results.schema import SweepResults

DATABASE_SCHEMES = ("sqlite", "postgresql", "mysql", "mssql")
_SQLITE_PREFIX = "sqlite:///"
_DEFAULT_DATABASE_FILENAME = "mlflow.db"
_MAX_ERROR_LENGTH = 300


@dataclass(frozen=True)
class TrackingTarget:
    """A tracking `uri`, which may contain credentials, as used by the sweeps of `output_directory`."""

    uri: str
    output_directory: Path
    is_default: bool = False  # the database in output_directory, which the user did not specify
    original_uri: str | None = None  # of the database that this one is a temporary copy of

    @classmethod
    def from_config(cls, config: MlflowConfig, output_directory: Path) -> "TrackingTarget":
        """Use `config.tracking_uri`, else MLFLOW_TRACKING_URI, else a database in `output_directory`."""
        explicit_uri = config.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        uri = explicit_uri or to_sqlite_uri(output_directory / _DEFAULT_DATABASE_FILENAME)
        _validate_uri(uri)
        if (path := cls(uri, output_directory).database_path) is not None:
            uri = to_sqlite_uri(path.expanduser().absolute()) + "".join(uri.partition("?")[1:])
        return cls(uri, output_directory, is_default=not explicit_uri)

    @classmethod
    def from_results(cls, results: SweepResults, output_directory: Path) -> "TrackingTarget":
        """Use the URI recorded in `results`. Credentials are not saved, so MLFLOW_TRACKING_URI has them."""
        uri, environment_uri = results.mlflow.tracking_uri, os.environ.get("MLFLOW_TRACKING_URI", "")
        if redact_uris(environment_uri) == uri:
            return cls(environment_uri, output_directory)
        if "***" in uri:
            raise ConfigError(f"the credentials of {uri} were not saved. Set MLFLOW_TRACKING_URI.")
        path = cls(uri, output_directory).database_path
        default_path = output_directory / _DEFAULT_DATABASE_FILENAME
        if path and path.name == default_path.name and not path.exists() and default_path.exists():
            path, uri = default_path, to_sqlite_uri(default_path)  # output_dir has moved
        return cls(uri, output_directory, is_default=path == default_path and not _has_explicit_uri(results))

    def qualify_experiment_name(self, name: str) -> str:
        """Return `name` as the target accepts it. Databricks requires an absolute workspace path."""
        is_relative = self.uri.startswith("databricks") and not name.startswith("/")
        return f"/Shared/{name}" if is_relative else name

    @property
    def public_uri(self) -> str:
        """`uri` with its credentials redacted."""
        return redact_uris(self.original_uri or self.uri)

    @property
    def database_path(self) -> Path | None:
        """The SQLite file, or None for any other kind of URI."""
        path = self.uri.removeprefix(_SQLITE_PREFIX).partition("?")[0]
        return Path(unquote(path)) if self.uri.startswith(_SQLITE_PREFIX) else None

    @property
    def artifact_root(self) -> Path | None:
        """None for a server, which chooses its own. A database would default to the working directory."""
        if not self.uri.startswith(DATABASE_SCHEMES):
            return None
        return (self.database_path.parent if self.database_path else self.output_directory) / "mlartifacts"


def to_sqlite_uri(path: Path) -> str:
    """Escape only what SQLAlchemy would misparse, so that the printed command stays legible."""
    return _SQLITE_PREFIX + re.sub(r"\?|%(?=[0-9A-Fa-f]{2})", lambda match: quote(match[0]), str(path))


def summarize_error(error: Exception, uri: str) -> str:
    """Return the first line of `error`, without any part of the credentials in `uri`."""
    return redact_error(str(error), uri).strip().partition("\n")[0][:_MAX_ERROR_LENGTH]


def _has_explicit_uri(results: SweepResults) -> bool:
    """Whether the sweep ran with mlflow.tracking_uri set. Only its runs' config.yaml record that."""
    path = next(filter(Path.exists, (results.get_artifact_path(run, "config") for run in results.runs)), None)
    return path is not None and yaml.safe_load(path.read_bytes())["mlflow"]["tracking_uri"] is not None


def _validate_uri(uri: str) -> None:
    """The error does not quote `uri`: without a scheme, a password in it could not be redacted."""
    scheme = re.split(r"[:+]", uri.lower())[0]
    if scheme.startswith("databricks") or scheme == "arn":
        return
    if scheme == "file" or "://" not in uri:
        cause = "MLflow no longer stores runs in a plain directory."
    elif scheme == "sqlite" and ":///" not in uri:
        cause = "Expected three slashes before the path of a SQLite file."
    elif scheme in ("http", "https") and "/#/" in uri:
        cause = "This is a page of the dashboard: remove /#/ and what follows."
    elif scheme in ("http", "https", *DATABASE_SCHEMES) or entry_points(
        group="mlflow.tracking_store", name=scheme
    ):
        return
    else:
        cause = "Neither MLflow nor an installed plugin supports its scheme."
    raise ConfigError(
        "mlflow.tracking_uri (or MLFLOW_TRACKING_URI) needs a server or a database, such as "
        f"http://HOST:5000 or sqlite:///mlflow.db. {cause}"
    )
