"""A child process for one call that can crash."""

import atexit
import faulthandler
import os
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from multiprocessing import get_context
from typing import TypeVar

from orchestrator.errors import BackendError

Result = TypeVar("Result")


class IsolatedProcess:
    """Started on first use, so it can be warmed up before the arguments of the call are known."""

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None

    def run_warm_up(self, function: Callable[[], object]) -> None:
        """Run `function` in the process. After a failure or a crash, `call_function` starts another."""
        try:
            self._run_function(function)
        except Exception:
            self.close()

    def call_function(self, function: Callable[[], Result], crash_message: str) -> Result:
        """Return the result of `function`, after the process has exited and so released its memory."""
        self.run_warm_up(int)  # a no-op that detects a process which died while idle
        try:
            return self._run_function(function)
        except BrokenProcessPool:
            raise BackendError(crash_message) from None
        finally:
            self.close()

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown()
            self._pool = None

    def _run_function(self, function: Callable[[], Result]) -> Result:
        self._pool = self._pool or ProcessPoolExecutor(1, get_context("spawn"), _initialize_process)
        return self._pool.submit(function).result()


def _initialize_process() -> None:
    faulthandler.enable()
    atexit.register(os._exit, 0)  # skips TensorRT's slow teardown
