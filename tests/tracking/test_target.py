import pytest

from orchestrator.config.schema import MlflowConfig
from orchestrator.errors import ConfigError
from orchestrator.tracking.target import TrackingTarget
from tests.results.factories import make_results


def test_from_results_takes_credentials_from_the_environment(tmp_path, monkeypatch):
    results = make_results()
    results.mlflow.tracking_uri = "http://***@127.0.0.1:1"
    with pytest.raises(ConfigError, match="Set MLFLOW_TRACKING_URI"):
        TrackingTarget.from_results(results, tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://me:secret@127.0.0.1:1")
    assert TrackingTarget.from_results(results, tmp_path).uri == "http://me:secret@127.0.0.1:1"


def test_database_path_excludes_the_query_of_a_sqlite_uri(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    target = TrackingTarget.from_config(MlflowConfig("sqlite:///runs.db?timeout=30"), tmp_path)
    assert target.database_path == tmp_path / "runs.db"
    assert target.uri == f"sqlite:///{tmp_path}/runs.db?timeout=30"


@pytest.mark.parametrize(
    ("uri", "cause"),
    [
        ("./mlruns", "plain directory"),
        ("sqlite://mlflow.db", "three slashes"),
        ("htp://me:secret@127.0.0.1:1", "nor an installed plugin"),
        ("http://127.0.0.1:1/#/experiments/1", "page of the dashboard"),
    ],
)
def test_from_config_rejects_an_unusable_uri_without_quoting_it(tmp_path, uri, cause):
    with pytest.raises(ConfigError, match=cause) as raised:
        TrackingTarget.from_config(MlflowConfig(uri), tmp_path)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    "uri", ["databricks", "databricks://profile", "postgresql+psycopg2://127.0.0.1/runs"]
)
def test_from_config_accepts_other_supported_schemes(tmp_path, uri):
    assert TrackingTarget.from_config(MlflowConfig(uri), tmp_path).uri == uri
