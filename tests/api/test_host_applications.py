"""Each test imports and calls the API in a fresh interpreter, whose process-wide state must not change."""

import subprocess
import sys
from pathlib import Path

import pytest

HOST_APPLICATION = Path(__file__).with_name("host_application.py")


@pytest.mark.parametrize("context", ["script", "threads", "asyncio", "hydra"])
def test_api_leaves_process_state_unchanged_and_prints_nothing(shared_cli, context):
    process = subprocess.run(
        [sys.executable, "-W", "error", HOST_APPLICATION],
        cwd=shared_cli.directory,
        env=shared_cli.env | {"HOST_CONTEXT": context},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert (process.returncode, process.stderr, process.stdout) == (0, "", "{}\n")


def test_onnxruntime_is_imported_with_telemetry_disabled_in_host_process(cli):
    script = """
import os, sys

def check_import(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ["ORT_DISABLE_TELEMETRY"])  # a KeyError prevents the import

sys.addaudithook(check_import)
import orchestrator.runners.onnxruntime
print(os.environ.get("ORT_DISABLE_TELEMETRY"))
"""
    assert subprocess.check_output([sys.executable, "-c", script], env=cli.env, text=True) == "1\nNone\n"
