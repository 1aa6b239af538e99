"""Process-wide settings.

Only the entry points (the CLI, the step process and the MLflow writer) call `configure_process`. In any other
process the orchestrator is a library, and changes none of them.
"""

import errno
import gc
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from orchestrator.errors import OrchestratorError

ENVIRONMENT_DEFAULTS = {
    # These libraries send telemetry by default, and read the variable on import.
    "ORT_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # By default, each OpenBLAS thread spins for 2^28 cycles after it starts, in every step process.
    "OPENBLAS_THREAD_TIMEOUT": "20",
}

_is_entry_point = False


class SignalInterrupt(KeyboardInterrupt):
    """Raised by the CLI's signal handlers."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


def is_entry_point() -> bool:
    return _is_entry_point


def to_exit_status(error: BaseException) -> int:
    """Return the CLI's exit status for an uncaught `error`."""
    if isinstance(error, SignalInterrupt):
        return 128 + error.signal_number
    return 2 if isinstance(error, OrchestratorError) else 1


class _OutputFile(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):  # a closed pipe, or a closed terminal
                raise
            return len(data)


def _reopen_stream(stream: TextIO | None) -> TextIO:
    if stream is None:  # closed before the process started
        return Path(os.devnull).open("w")
    return io.TextIOWrapper(
        io.BufferedWriter(_OutputFile(stream.fileno(), "w", closefd=False)),
        encoding=stream.encoding,
        errors="backslashreplace",
        line_buffering=True,
    )


def ignore_closed_output() -> None:
    """Discard what is printed once its reader has exited, as `head` does, so that the command finishes."""
    sys.stdout, sys.stderr = _reopen_stream(sys.stdout), _reopen_stream(sys.stderr)


def configure_process() -> None:
    """Set the environment of an entry point. Call it before importing NumPy or ONNX Runtime."""
    global _is_entry_point
    _is_entry_point = True
    for name, value in ENVIRONMENT_DEFAULTS.items():
        os.environ.setdefault(name, value)


def configure_step_process() -> None:
    """Call `configure_process`, and disable Pillow's pixel limit in favor of `limits.MAX_PIXELS`."""
    configure_process()
    from PIL import Image

    Image.MAX_IMAGE_PIXELS = None  # the default rejects a phone's largest photos


@contextmanager
def apply_environment_defaults() -> Iterator[None]:
    """Set the missing ENVIRONMENT_DEFAULTS until exit, for an import that reads them in any process."""
    missing_defaults = {name: value for name, value in ENVIRONMENT_DEFAULTS.items() if name not in os.environ}
    os.environ.update(missing_defaults)
    try:
        yield
    finally:
        for name in missing_defaults:
            os.environ.pop(name, None)


def create_subprocess_environment() -> dict[str, str]:
    """Return a copy of os.environ in which `python -m orchestrator...` imports this copy of the package.

    A notebook or script can have the package on sys.path only, which a subprocess does not inherit.
    """
    environment, import_root = dict(os.environ), Path(__file__).parents[1]
    if import_root.name not in ("site-packages", "dist-packages"):  # which must not precede the stdlib
        search_paths = [environment.get("PYTHONPATH"), str(import_root)]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, search_paths))
    return environment


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Speed up large imports: they allocate long-lived objects, and rescanning those costs up to a second."""
    if not _is_entry_point:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
