import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator.storage import locks
from orchestrator.storage.locks import CPU, LockTimeoutError, WaitPolicy, is_locked, lock_device, lock_file
from tests.harness import kill_on_exit, wait_until

HOLD_LOCK = """
import fcntl, sys
fcntl.flock(file := open(sys.argv[1], "w"), fcntl.LOCK_SH)
print(flush=True)
input()
"""


@pytest.fixture
def cpu_holder(tmp_path, monkeypatch):
    """Another process that shares the CPU lock in `tmp_path`, and has a credential in its command line."""
    monkeypatch.setattr(locks, "_CHECK_INTERVAL_SECONDS", 0.05)
    command = [sys.executable, "-c", HOLD_LOCK, tmp_path / "orchestrator-cpu.lock", "password=hunter2"]
    with kill_on_exit(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)) as process:
        process.stdout.readline()
        yield process


def lock_cpu(directory, policy, *, shared=False):
    with lock_device(CPU, shared=shared, lock_directory=str(directory), policy=policy):
        pass


def test_wait_names_the_holder_and_times_out_without_keeping_any_lock(tmp_path, cpu_holder):
    messages = []
    with pytest.raises(LockTimeoutError) as raised:
        lock_cpu(tmp_path, WaitPolicy(0.2, messages.append))
    (message,) = messages
    assert message.startswith(f"waiting for the CPU lock, held by pid {cpu_holder.pid} (python")
    assert str(raised.value).startswith(f"timed out after 0.2 s {message}")
    assert "hunter2" not in str(raised.value)
    cpu_holder.kill()
    lock_cpu(tmp_path, WaitPolicy(10))


def test_wait_for_stopped_holder_has_a_shorter_limit(tmp_path, cpu_holder, monkeypatch):
    monkeypatch.setattr(locks, "_STOPPED_HOLDER_TIMEOUT_SECONDS", 0.2)
    cpu_holder.send_signal(signal.SIGSTOP)
    with pytest.raises(LockTimeoutError, match=rf"stopped\).*kill -CONT {cpu_holder.pid}"):
        lock_cpu(tmp_path, WaitPolicy(3600, is_timeout_paused=lambda: True))


def test_wait_at_the_gate_names_the_holder_of_the_device(tmp_path, cpu_holder):
    with (
        lock_file(tmp_path / "orchestrator-cpu.gate"),
        pytest.raises(LockTimeoutError, match=f"held by pid {cpu_holder.pid} "),
    ):
        lock_cpu(tmp_path, WaitPolicy(0.1), shared=True)


def test_skip_gate_passes_a_queued_measurement_but_not_one_in_progress(tmp_path):
    def share_cpu():
        with lock_device(
            CPU, shared=True, lock_directory=str(tmp_path), policy=WaitPolicy(0.05), skip_gate=True
        ):
            pass

    with lock_file(tmp_path / "orchestrator-cpu.gate"):
        share_cpu()
    with lock_file(tmp_path / "orchestrator-cpu.lock"), pytest.raises(LockTimeoutError):
        share_cpu()


@pytest.mark.usefixtures("cpu_holder")
def test_timeout_override_applies_to_lock_with_that_description(tmp_path):
    with pytest.raises(LockTimeoutError, match=r"after 0\.1 s"):
        lock_cpu(tmp_path, WaitPolicy(3600, timeout_overrides={"the CPU lock": 0.1}))


def test_lock_is_exclusive_when_holders_delete_its_file(tmp_path):
    def run_critical_section(_):
        with lock_file(tmp_path / "lock"):
            (tmp_path / "marker").mkdir()  # raises if another thread holds the lock too
            time.sleep(0.001)
            (tmp_path / "marker").rmdir()
            (tmp_path / "lock").unlink()
        return 1

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(run_critical_section, range(200))) == 200


def test_lock_is_released_while_a_fork_has_its_descriptor(tmp_path, monkeypatch):
    descriptor = os.open(tmp_path / "lock", os.O_RDWR | os.O_CREAT)
    with monkeypatch.context() as patch:
        patch.setattr(locks, "_open_lock_file", lambda _: os.dup(descriptor))
        with lock_file(tmp_path / "lock"):
            pass
    assert not is_locked(tmp_path / "lock")
    os.close(descriptor)


def test_lock_is_released_on_exception(tmp_path):
    with pytest.raises(FileNotFoundError), lock_file(tmp_path / "lock"):
        raise FileNotFoundError
    assert not is_locked(tmp_path / "lock")


def test_exclusive_device_request_precedes_later_shared_requests(tmp_path):
    order = []

    def use_device(name, shared):
        with lock_device("gpu", shared=shared, lock_directory=str(tmp_path)):
            order.append(name)

    with ThreadPoolExecutor(2) as pool, lock_device("gpu", shared=True, lock_directory=str(tmp_path)):
        use_device("shared", True)
        pool.submit(use_device, "exclusive", False)
        wait_until(lambda: is_locked(tmp_path / "orchestrator-gpu.gate"))
        pool.submit(use_device, "later shared", True)
        time.sleep(0.1)
        assert order == ["shared"]
    assert order == ["shared", "exclusive", "later shared"]


def test_lock_file_is_world_readable_under_strict_umask(tmp_path):
    previous_umask = os.umask(0o077)
    try:
        assert not is_locked(tmp_path / "lock")
    finally:
        os.umask(previous_umask)
    assert (tmp_path / "lock").stat().st_mode & 0o777 == 0o644
