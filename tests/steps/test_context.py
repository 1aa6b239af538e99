"""Which device locks a step holds, and when."""

import io
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator.steps.context import StepContext
from orchestrator.steps.messages import LockLimits, StepRequest
from orchestrator.storage.locks import CPU, LockTimeoutError, is_locked
from orchestrator.storage.store import StoreKey
from tests.harness import wait_until

LOCK_TIMEOUT = 0.1


def create_context(directory, sweep_name, devices):
    limits = LockLimits(LOCK_TIMEOUT, activity_path=str(directory / sweep_name))
    request = StepRequest("trial", "trial", [], {}, devices, str(directory), "", 60, lock_limits=limits)
    return StepContext(request, io.BytesIO(), str(directory))


def wait_for_device(context):
    with context.lock_device_exclusive():
        pass


def wait_for_entry(context):
    context.run_cached_stage(StoreKey("repair", "a" * 32), lambda _: None)


@pytest.mark.parametrize(
    ("wait_for_resource", "description"),
    [(wait_for_device, "the CPU lock"), (wait_for_entry, "the store entry repair-aaaaaaaa")],
)
@pytest.mark.parametrize("holder_sweep", ["own", "other"])
def test_lock_timeout_applies_only_behind_another_sweep(
    tmp_path, holder_sweep, wait_for_resource, description
):
    holder, waiter = create_context(tmp_path, holder_sweep, [CPU]), create_context(tmp_path, "own", [CPU])
    futures = []

    def compute_slowly(_):
        futures.append(pool.submit(wait_for_resource, waiter))
        wait_until(lambda: waiter.status.waiting_for, 10)
        assert waiter.status.describe_activity().startswith(f"waiting for {description}, held by pid")
        time.sleep(4 * LOCK_TIMEOUT)

    with ThreadPoolExecutor(1) as pool:
        holder.run_cached_stage(StoreKey("repair", "a" * 32), compute_slowly)
        holder._device_locks.close()  # as when its process exits
    assert isinstance(futures[0].exception(), LockTimeoutError if holder_sweep == "other" else type(None))


def test_gpu_lock_is_held_only_from_first_use_to_last(tmp_path):
    def list_locked_devices():
        return [device for device in ("gpu-a", CPU) if is_locked(tmp_path / f"orchestrator-{device}.lock")]

    request = StepRequest("trial", "trial", [], {}, ["gpu-a", CPU], str(tmp_path), str(tmp_path / "log"), 60)
    context = StepContext(request, io.BytesIO(), str(tmp_path))
    assert list_locked_devices() == [CPU]
    with context.lock_device_exclusive():
        assert list_locked_devices() == ["gpu-a", CPU]
    assert list_locked_devices() == [CPU]
    context.lock_gpu_shared()
    assert list_locked_devices() == ["gpu-a", CPU]
    with context.release_locks_while_waiting():
        assert list_locked_devices() == []
    assert list_locked_devices() == ["gpu-a", CPU]
    with context.lock_device_exclusive():
        pass
    assert list_locked_devices() == ["gpu-a", CPU]
    with context.lock_device_exclusive(release_gpu=True):
        assert list_locked_devices() == ["gpu-a", CPU]
    assert list_locked_devices() == [CPU]
