"""A sweep whose latency measurements wait for another process's CPU lock."""

import os
import re
import tempfile

from orchestrator.execution import progress
from orchestrator.storage.locks import CPU, lock_device
from orchestrator.sweep.callbacks import SweepCallback
from tests.harness import LENIENT_OVERRIDES, create_runner, run_to_completion
from tests.models import save_model_and_data


def test_runs_fail_untimed_and_name_the_holder_when_cpu_stays_locked(tmp_path, monkeypatch):
    class ProgressRecorder(SweepCallback):
        def on_step_progress(self, label, message):
            messages.append(message)

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(progress, "WAIT_NOTICE_SECONDS", 0.01)
    overrides = [*save_model_and_data(tmp_path), *LENIENT_OVERRIDES, "backend=onnxruntime", "lock_timeout=3"]
    messages = []
    with create_runner(tmp_path / "outputs", *overrides) as runner, lock_device(CPU, shared=True):
        runs = run_to_completion(runner, ProgressRecorder())
    wait_pattern = rf"waiting for the CPU lock, held by .*pid {os.getpid()} "
    assert len(runs) == 2
    for run in runs.values():
        assert re.match(rf"timed out after 3 s {wait_pattern}.*increase lock_timeout", run.error)
    assert any(re.match(wait_pattern, message) for message in messages)
    assert not (tmp_path / "outputs/store/time").exists()
