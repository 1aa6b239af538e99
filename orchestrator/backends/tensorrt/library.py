"""The TensorRT library in this process: its log, its plugins and its features."""

import ctypes
from collections import deque
from collections.abc import Callable
from pathlib import Path

import tensorrt as trt

from orchestrator.backends.tensorrt.features import Features
from orchestrator.errors import BackendError

FEATURES = Features.of(trt)


class _Log(trt.ILogger):
    """TensorRT's calls return None or False when they fail, and say why only here."""

    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self.errors: deque[str] = deque(maxlen=3)
        self.listener: Callable[[str], None] | None = None

    def log(self, severity: "trt.ILogger.Severity", message: str) -> None:
        if int(severity) <= int(trt.ILogger.Severity.ERROR):
            self.errors.append(message.strip())
        if int(severity) <= int(trt.ILogger.Severity.INFO):
            print(f"[TensorRT {severity.name}] {message}", flush=True)
            if self.listener:
                self.listener(message)

    def failure(self, what: str) -> BackendError:
        return BackendError(f"TensorRT {what}: {' '.join(self.errors) or 'it gave no reason.'}")


LOG = _Log()


def dla_cores() -> int:
    try:
        runtime = trt.Runtime(LOG)
    except TypeError:  # pybind11's report of a null pointer, as when the driver is too old
        raise BackendError(
            f"{LOG.failure('does not start')} If the driver is older than TensorRT's CUDA version (see "
            "nvidia-smi), upgrade it, or install TensorRT for the driver's CUDA version."
        ) from None
    return int(runtime.num_DLA_cores)


def load_plugins(libraries: list[Path]) -> None:
    """Register TensorRT's own plugins, then the user's, which register themselves as they load."""
    trt.init_libnvinfer_plugins(LOG, "")
    for library in libraries:
        try:
            ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise BackendError(f"model.plugins: {error}") from None
