import tempfile

import pytest

from orchestrator.results.layout import OutputLayout
from tests.results.factories import finalize_sweep, make_baseline, make_results, make_trial


@pytest.fixture(autouse=True)
def _isolate_environment(monkeypatch, tmp_path_factory):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    # The CPU lock is in this directory, so that a test does not wait for other sweeps on the host.
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("locks")))


@pytest.fixture
def sweep_directory(tmp_path):
    """A small synthetic sweep in the output directory `tmp_path`. It is neither logged nor the latest."""
    results = make_results(make_baseline(), make_trial("001"), make_trial("002", 70))
    results.mlflow.experiment = tmp_path.name
    return finalize_sweep(results, OutputLayout(tmp_path).sweeps_directory / "night-1").directory
