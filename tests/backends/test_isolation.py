import errno
import os
import signal
from contextlib import closing
from functools import partial
from multiprocessing.context import SpawnProcess

import psutil
import pytest

from orchestrator.backends.tensorrt.isolation import IsolatedProcess
from orchestrator.errors import BackendError


@pytest.fixture
def process():
    with closing(IsolatedProcess()) as process:
        yield process


def test_call_runs_in_warmed_up_process_and_then_ends_it(process, tmp_path):
    process.run_warm_up(partial(os.chdir, tmp_path))
    assert process.call_function(os.getcwd, "crashed") == str(tmp_path)
    assert not psutil.pid_exists(process.call_function(os.getpid, "crashed"))


def test_call_raises_only_when_process_dies_during_call(process):
    existing_children = set(psutil.Process().children())
    process.run_warm_up(int)
    new_children = set(psutil.Process().children()) - existing_children
    (idle_child,) = (child for child in new_children if "spawn_main" in str(child.cmdline()))
    idle_child.kill()
    assert process.call_function(os.getpid, "crashed") != idle_child.pid
    with pytest.raises(BackendError, match="crashed"):
        process.call_function(partial(signal.raise_signal, signal.SIGKILL), "crashed")


def test_call_starts_process_when_warm_up_could_not(process, monkeypatch):
    def fail_to_start(_):
        raise OSError(errno.EAGAIN, "too many processes")

    with monkeypatch.context() as patch:
        patch.setattr(SpawnProcess, "start", fail_to_start)
        process.run_warm_up(int)
    assert process.call_function(os.getpid, "crashed") != os.getpid()
