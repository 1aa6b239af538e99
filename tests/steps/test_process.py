"""The start-up of a step's process."""

import os
import subprocess
import sys

import pytest

from orchestrator.execution.probing import create_probe_request
from orchestrator.execution.supervisor import supervise_step
from orchestrator.steps.specs import ProbeSpec
from orchestrator.storage.store import Store
from tests.conftest import REPOSITORY_ROOT

SETTINGS = {"OPENBLAS_THREAD_TIMEOUT": "20", "ORT_DISABLE_TELEMETRY": "1"}
IMPORT_HOOK = f"""
import os, sys

def record_settings(event, arguments):
    if event == "import" and arguments[0] == "numpy":
        with open(os.environ["SETTINGS_FILE"], "a") as file:
            print(*map(os.environ.get, {list(SETTINGS)}), file=file)

sys.addaudithook(record_settings)
"""
HEAVY_MODULES = {"hydra", "mlflow", "numba", "onnx", "onnxruntime", "torch"}


def test_step_configures_environment_before_importing_numpy_when_parent_has_not(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(IMPORT_HOOK)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(REPOSITORY_ROOT)]))
    monkeypatch.setenv("SETTINGS_FILE", str(tmp_path / "settings"))
    for name in SETTINGS:
        monkeypatch.delenv(name, raising=False)
    with create_probe_request(ProbeSpec("none"), Store(tmp_path / "store"), 60) as request:
        assert supervise_step(request).error is None
    assert (tmp_path / "settings").read_text().splitlines()[0].split() == list(SETTINGS.values())
    assert not SETTINGS.keys() & os.environ.keys()


@pytest.mark.parametrize(
    ("module", "expected_imports"),
    [
        ("registry", set()),
        ("context", set()),
        ("convert", set()),
        ("data", set()),
        ("trial", {"onnx"}),
        ("reference", {"onnx", "onnxruntime"}),
    ],
)
def test_step_module_imports_only_the_libraries_it_needs(module, expected_imports):
    script = f"import sys, orchestrator.steps.{module}; print(*sys.modules)"
    imports = subprocess.check_output([sys.executable, "-c", script], cwd=REPOSITORY_ROOT, text=True).split()
    assert HEAVY_MODULES.intersection(imports) == expected_imports
