"""The entry point of a step's process: `python -m orchestrator.steps STATUS_FD LABEL`.

Standard input supplies the path of a temporary directory that contains the request.
"""

import faulthandler
import gc
import os
import pkgutil
import select
import signal
import sys
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path

import msgspec

from orchestrator.errors import OrchestratorError
from orchestrator.process import configure_step_process, pause_garbage_collection
from orchestrator.redaction import restore_secrets
from orchestrator.storage.locks import LockTimeoutError

_GC_THRESHOLD = 200_000  # a deep graph allocates many objects and no cycles


def main() -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, chain=True)
    configure_step_process()
    gc.set_threshold(_GC_THRESHOLD)
    # These may import NumPy, which reads the environment that was just configured.
    with pause_garbage_collection():
        from orchestrator.steps.context import StepContext
        from orchestrator.steps.messages import REQUEST_FILE, StepRequest, StepStatus
        from orchestrator.steps.registry import STEPS

    # One read, since the path is written at once. EOF may never come if the sweep's process has forked.
    temp_directory = os.fsdecode(os.read(sys.stdin.fileno(), select.PIPE_BUF))
    if not temp_directory:
        return  # the supervisor died before it started the watchdog of this process
    request_data = restore_secrets(Path(temp_directory, REQUEST_FILE).read_bytes())
    request = msgspec.json.decode(request_data, type=StepRequest)
    status_descriptor = int(sys.argv[1])
    os.set_inheritable(status_descriptor, False)
    status_pipe, status = os.fdopen(status_descriptor, "wb", buffering=0), StepStatus(request.kind)
    try:
        context = StepContext(request, status_pipe, tempfile.gettempdir(), os.dup(sys.stdout.fileno()))
        status = context.status
        tempfile.tempdir = temp_directory  # the supervisor removes it however this process ends
        step = STEPS[request.kind]
        with pause_garbage_collection():
            run_step = pkgutil.resolve_name(f"orchestrator.steps.{step.function}")
        run_step(context, *(msgspec.convert(spec, step.spec_type) for spec in request.specs))
    except Exception as error:
        is_expected = isinstance(error, OrchestratorError | OSError)
        status.error = str(error) if is_expected else f"{type(error).__name__}: {error}".rstrip(": ")
        status.timed_out_lock = error.description if isinstance(error, LockTimeoutError) else None
        with suppress(OSError):  # the output may be on a full disk
            print(status.error if isinstance(error, OrchestratorError) else traceback.format_exc())
    status.done = True
    status_pipe.write(msgspec.json.encode(status) + b"\n")
    # Skip teardown: it is slow for the runtimes, and aborts after a CUDA fault.
    os._exit(0)


if __name__ == "__main__":
    main()
