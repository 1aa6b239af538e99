"""The CUDA context, device enumeration, device memory and CUDA graphs."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any
from uuid import UUID

import numpy as np
from pycuda import driver

from orchestrator.errors import BackendError
from orchestrator.tensors import Array

_DRIVER_LIBRARY = "libcuda.so.1"  # for the calls that PyCUDA does not wrap
_CAPTURE_MODE_THREAD_LOCAL = 1


@cache
def _get_context() -> Any:
    try:
        driver.init()
        # TensorRT uses the primary context. Memory from any other context would be an illegal address in it.
        return driver.Device(0).retain_primary_context()
    except driver.Error as error:
        raise BackendError(f"CUDA failed to initialize: {error}. Check the driver with nvidia-smi.") from None


@contextmanager
def activate_context() -> Iterator[None]:
    """Make the first visible GPU current on this thread. A process never uses any other GPU."""
    _get_context().push()
    try:
        yield
    except driver.Error as error:
        raise BackendError(f"CUDA failed: {error}") from None
    finally:
        driver.Context.pop()


def query_device() -> tuple[str, dict[str, str]]:
    """Return the PCI bus id and the hardware properties of the current context's GPU."""
    device, version = driver.Context.get_device(), driver.get_driver_version()
    hardware = {
        "gpu": device.name(),
        "compute_capability": "{}.{}".format(*device.compute_capability()),
        "cuda_driver": f"{version // 1000}.{version % 1000 // 10}",
    }
    return device.pci_bus_id(), hardware


def list_device_uuids() -> list[str]:
    """Return the UUIDs of the visible GPUs, omitting any that the driver cannot identify."""
    with suppress(BackendError):  # the other GPUs can work although the first does not
        _get_context()
    try:
        device_count = driver.Device.count()
    except driver.Error:
        return []
    uuids = []
    for ordinal in range(device_count):
        with suppress(BackendError):
            uuids.append(query_device_uuid(ordinal))
    return uuids


def query_device_uuid(ordinal: int) -> str:
    """Return the UUID of a visible GPU or MIG instance, in the form that CUDA_VISIBLE_DEVICES accepts."""
    libcuda = ctypes.CDLL(_DRIVER_LIBRARY)
    device, gpu_uuid, instance_uuid = ctypes.c_int(), (ctypes.c_ubyte * 16)(), (ctypes.c_ubyte * 16)()
    # The two functions differ only under MIG, where _v2 (CUDA 11.4 and later) identifies the instance.
    get_instance_uuid = getattr(libcuda, "cuDeviceGetUuid_v2", libcuda.cuDeviceGetUuid)
    if error_code := (
        libcuda.cuDeviceGet(ctypes.byref(device), ordinal)
        or libcuda.cuDeviceGetUuid(gpu_uuid, device)
        or get_instance_uuid(instance_uuid, device)
    ):
        raise BackendError(f"CUDA error {error_code} when querying the UUID of device {ordinal}.")
    prefix = "GPU" if bytes(instance_uuid) == bytes(gpu_uuid) else "MIG"
    return f"{prefix}-{UUID(bytes=bytes(instance_uuid))}"


class DeviceBuffer:
    """One tensor's device memory, with a page-locked host buffer of the same size."""

    def __init__(self, name: str, byte_count: int) -> None:
        self.name, self.byte_count = name, byte_count
        self._device_memory = driver.mem_alloc(max(byte_count, 1))
        self._host_memory = driver.pagelocked_empty(max(byte_count, 1), np.uint8)
        self.address = int(self._device_memory)

    def write_host_array(self, values: Array) -> None:
        if values.nbytes != self.byte_count:
            raise BackendError(f"input '{self.name}': expected {self.byte_count} bytes, got {values.nbytes}.")
        self.view_host_array(values.dtype, values.shape)[...] = values

    def view_host_array(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
        return np.ndarray(shape, dtype, self._host_memory)

    def copy_to_device(self, stream: Any) -> None:
        driver.memcpy_htod_async(self._device_memory, self._host_memory, stream)

    def copy_to_host(self, stream: Any) -> None:
        driver.memcpy_dtoh_async(self._host_memory, self._device_memory, stream)


def capture_graph(enqueue: Callable[[], bool], stream: Any) -> Callable[[], object] | None:
    """Capture `enqueue` as a CUDA graph. Return a function that launches it, or None if capture fails."""
    libcuda = ctypes.CDLL(_DRIVER_LIBRARY)
    stream_handle, graph, executable = ctypes.c_void_p(stream.handle), ctypes.c_void_p(), ctypes.c_void_p()
    if libcuda.cuStreamBeginCapture_v2(stream_handle, _CAPTURE_MODE_THREAD_LOCAL):
        return None
    is_enqueued = enqueue()
    if libcuda.cuStreamEndCapture(stream_handle, ctypes.byref(graph)) or not is_enqueued:
        return None
    if libcuda.cuGraphInstantiateWithFlags(ctypes.byref(executable), graph, ctypes.c_ulonglong(0)):
        return None

    def launch_graph() -> None:
        if error_code := libcuda.cuGraphLaunch(executable, stream_handle):
            raise BackendError(f"CUDA error {error_code} when launching the engine as a graph.")

    return launch_graph


def cast_input(values: Array, dtype: np.dtype[Any], name: str) -> Array:
    """Cast the input `name` to the engine's `dtype`. Before version 10, TensorRT takes int64 as int32."""
    converted = values.astype(dtype, copy=False)
    if converted.dtype != values.dtype and dtype.kind == "i" and not np.array_equal(converted, values):
        raise BackendError(f"input '{name}' has values that do not fit the engine's {dtype}.")
    return converted
