"""Running one step in a new process, so that a crash or a hang affects only that step."""

import os
import re
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import msgspec

from orchestrator.execution.logs import StepLog
from orchestrator.process import create_subprocess_environment
from orchestrator.redaction import extract_secrets, redact_text
from orchestrator.steps.messages import REQUEST_FILE, StepRequest, StepStatus
from orchestrator.storage.store import Store

StatusCallback = Callable[[StepStatus], None]

# The watchdog's stdin closes when this process exits, even by SIGKILL. It then kills the step's group.
# It must survive the SIGTERM that Slurm and systemd send to all processes at once, which a hung step ignores.
_WATCHDOG_SCRIPT = 'trap "" TERM; read _; kill -s KILL -- "-$0"'
_POLL_SECONDS = 0.2
# A longer poll means that this process was stopped, which must not count against the step's timeout.
_MAX_POLL_SECONDS = 5.0
_READ_BYTES = 1 << 16
# With small pages, page faults take half of the time that a step spends on a large model's weights.
_HUGE_PAGES_ENVIRONMENT = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_SIGNAL_DESCRIPTIONS: dict[int, str] = {
    signal.SIGSEGV: "segmentation fault (SIGSEGV)",
    signal.SIGABRT: "aborted (SIGABRT)",
    signal.SIGKILL: "killed, most likely for lack of memory (SIGKILL)",
    signal.SIGBUS: "bus error (SIGBUS)",
}
_CUDA_FAULT_PATTERNS = {
    "CUDA illegal address": r"illegal memory access|illegal address|CUDA error 700",
    "CUDA misaligned address": r"misaligned address",
    "CUDA launch failure": r"unspecified launch failure|device-side assert",
    "CUDA out of memory": r"cuMemAlloc failed: out of memory|Cuda Runtime \(out of memory",
}


def supervise_step(
    request: StepRequest,
    on_status: StatusCallback = lambda _: None,
    cancelled: threading.Event | None = None,
) -> StepStatus:
    """Run `request` until it exits, times out or `cancelled` is set, passing each status to `on_status`.

    Returns the last status. Any kind of failure is described by its `error`. An exception from `on_status`
    kills the step, and propagates.
    """
    store = Store(Path(request.store_directory))
    with ExitStack() as stack:
        try:
            temp_directory = stack.enter_context(store.create_temp_directory())
            log = stack.enter_context(closing(StepLog(Path(request.log_path))))
            process, status_pipe = _start_process(request, temp_directory, log, stack)
        except OSError as error:
            return StepStatus(request.kind, error=redact_text(f"could not start: {error}"))
        status = _monitor_process(process, status_pipe, log, request, on_status, cancelled)
    if not status.done:
        store.remove_stale_entries()
        status.error = status.error or _describe_exit(process.returncode)
    if status.error is not None:
        output = status.error + log.tail
        faults = (name for name, pattern in _CUDA_FAULT_PATTERNS.items() if re.search(pattern, output))
        if fault := next(faults, None):
            status.error = f"{fault} ({status.error})"
    return status


def _start_process(
    request: StepRequest, temp_directory: Path, log: StepLog, stack: ExitStack
) -> tuple[subprocess.Popen[bytes], BinaryIO]:
    """Return the step's process and its status pipe. Closing `stack` kills and reaps it and its watchdog."""
    # Use a file: writing a long request to a pipe would block if the process hung during start-up.
    request_data, secret_environment = extract_secrets(msgspec.json.encode(request))
    (temp_directory / REQUEST_FILE).write_bytes(request_data)
    environment = _HUGE_PAGES_ENVIRONMENT | create_subprocess_environment() | secret_environment
    if request.cuda_visible_devices is not None:
        environment["CUDA_VISIBLE_DEVICES"] = request.cuda_visible_devices
    read_descriptor, write_descriptor = os.pipe()
    status_pipe = stack.enter_context(os.fdopen(read_descriptor, "rb", buffering=0))
    with os.fdopen(write_descriptor, "wb"):
        process = subprocess.Popen(
            # The label only identifies the step in the process list.
            [sys.executable, "-u", "-m", "orchestrator.steps", str(write_descriptor), request.label],
            stdin=subprocess.PIPE,
            stdout=log.output_file,
            stderr=log.output_file,
            pass_fds=[write_descriptor],
            start_new_session=True,
            env=environment,
        )
    stack.enter_context(process)
    stack.callback(process.kill)  # in case the watchdog was killed
    command = ["sh", "-c", _WATCHDOG_SCRIPT, str(process.pid)]
    watchdog = stack.enter_context(
        subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True)
    )
    stack.callback(_trigger_watchdog, watchdog)
    # The process receives its request only once the watchdog is running.
    assert process.stdin is not None
    with suppress(BrokenPipeError), process.stdin:
        process.stdin.write(bytes(temp_directory))
    return process, status_pipe


def _trigger_watchdog(watchdog: subprocess.Popen[bytes]) -> None:
    """Send a line. Closing the pipe is not enough if a fork of this process has inherited it."""
    assert watchdog.stdin is not None
    with suppress(BrokenPipeError):
        os.write(watchdog.stdin.fileno(), b"\n")


def _monitor_process(
    process: subprocess.Popen[bytes],
    status_pipe: BinaryIO,
    log: StepLog,
    request: StepRequest,
    on_status: StatusCallback,
    cancelled: threading.Event | None,
) -> StepStatus:
    status, partial_line, remaining_seconds = StepStatus(request.kind), b"", request.timeout
    poller = select.poll()  # select.select fails for descriptors above 1023
    poller.register(status_pipe, select.POLLIN)
    while not status.done:
        if cancelled is not None and cancelled.is_set():
            return replace(status, error="cancelled")
        if remaining_seconds <= 0:
            _dump_stacks(process)
            return replace(status, error=f"timed out after {request.timeout:g} s (the setting is timeout)")
        # Poll before reading, or the last status of a process that exits in between would be lost.
        start_time, has_exited = time.monotonic(), process.poll() is not None
        is_readable = bool(poller.poll(1000 * _POLL_SECONDS))
        remaining_seconds -= 0 if status.waiting else min(time.monotonic() - start_time, _MAX_POLL_SECONDS)
        log.copy_new_output()
        received = status_pipe.read(_READ_BYTES) if is_readable else b""
        if not received and (is_readable or has_exited):
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)  # record its own exit status, not the watchdog's SIGKILL
            break
        *lines, partial_line = (partial_line + received).split(b"\n")
        for line in lines:
            status = msgspec.json.decode(line, type=StepStatus)
            status.error = status.error and redact_text(status.error)
            status.progress = status.progress and redact_text(status.progress)
            on_status(status)
    return status


def _dump_stacks(process: subprocess.Popen[bytes]) -> None:
    """Make a hung step write its Python stacks to its log."""
    process.send_signal(signal.SIGUSR1)
    with suppress(subprocess.TimeoutExpired):
        process.wait(0.5)


def _describe_exit(return_code: int) -> str:
    if return_code >= 0:
        return f"exited with status {return_code} before it had finished"
    number = -return_code
    return _SIGNAL_DESCRIPTIONS.get(number, f"ended by signal {number} ({signal.strsignal(number)})")
