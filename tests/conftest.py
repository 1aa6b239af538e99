"""Fixtures that run the real command line in a temporary directory."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from orchestrator.process import ENVIRONMENT_DEFAULTS

# Tests import ONNX Runtime and MLflow directly, and both send telemetry by default.
os.environ |= ENVIRONMENT_DEFAULTS | {"MLFLOW_DISABLE_TELEMETRY": "true"}

REPOSITORY_ROOT = Path(__file__).parents[1]
COMMAND_TIMEOUT_SECONDS = 900


@dataclass
class CommandResult:
    """A finished command. `output` holds stdout and stderr. The properties read the latest sweep."""

    exit_status: int
    output: str
    output_dir: Path

    @property
    def sweep_directory(self):
        return (self.output_dir / "latest").resolve()

    @property
    def results(self):
        return json.loads((self.sweep_directory / "results.json").read_text())

    @property
    def trials(self):
        return self.results["trials"]


class CommandLine:
    """Runs `python -m orchestrator` with `directory` as its working directory."""

    def __init__(self, directory):
        self.directory = directory
        self.output_dir = directory / "outputs"
        (directory / "tmp").mkdir(exist_ok=True)
        inherited_names = (name for name in os.environ if name not in ENVIRONMENT_DEFAULTS)
        self.env = {name: os.environ[name] for name in inherited_names if not name.startswith("MLFLOW_")}
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)
        # Device locks are in TMPDIR: a private one keeps the test from waiting for other sweeps on this host.
        self.env["TMPDIR"] = str(directory / "tmp")
        search_paths = [str(REPOSITORY_ROOT), os.environ.get("PYTHONPATH")]
        self.env["PYTHONPATH"] = os.pathsep.join(filter(None, search_paths))

    def start_process(self, *arguments, **popen_options):
        command = [sys.executable, "-m", "orchestrator", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, cwd=self.directory, env=self.env, **pipes | popen_options)

    def run_command(self, *arguments, expected_status=0):
        """Run to completion and assert the exit status. `expected_status=None` accepts any status."""
        with self.start_process(*arguments) as process:
            try:
                output = process.communicate(timeout=COMMAND_TIMEOUT_SECONDS)[0]
            finally:
                process.kill()
        assert expected_status is None or process.returncode == expected_status, output
        return CommandResult(process.returncode, output, self.output_dir)


@pytest.fixture
def cli(tmp_path):
    return CommandLine(tmp_path)


@pytest.fixture(scope="module")
def shared_cli(tmp_path_factory):
    """One CommandLine for all tests of a module that inspect the same sweep."""
    return CommandLine(tmp_path_factory.mktemp("sweep"))


@pytest.fixture(scope="session")
def reference_data():
    directory = Path(os.environ.get("ORCHESTRATOR_TEST_DATA", "absent"))
    if not directory.is_dir():
        pytest.skip("the reference models and data are absent: set ORCHESTRATOR_TEST_DATA")
    return directory
