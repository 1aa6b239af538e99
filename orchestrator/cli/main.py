"""Command dispatch, signal handling and exit statuses."""

import errno
import importlib
import signal
import sys
import traceback
from contextlib import suppress
from types import FrameType

from orchestrator.cli.parser import parse_arguments
from orchestrator.errors import OrchestratorError
from orchestrator.process import SignalInterrupt, pause_garbage_collection, to_exit_status
from orchestrator.redaction import redact_text

_RESUME_HINT = "Finished work is kept: run the same command to resume."


def _raise_interrupt(signal_number: int, _: FrameType | None) -> None:
    raise SignalInterrupt(signal_number)


def install_signal_handlers() -> None:
    """Make SIGINT, SIGTERM and SIGHUP interrupt `main`, unless they are ignored, as under nohup."""
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, _raise_interrupt)


def run_command(arguments: list[str]) -> int:
    """Run the command that `arguments` select, and return its exit status."""
    options = parse_arguments(arguments)
    module_name, function_name = options.handler.split(":")
    with pause_garbage_collection():  # imported only now, so that --help is fast
        module = importlib.import_module(f"orchestrator.cli.{module_name}")
    return int(getattr(module, function_name)(options))


def main(arguments: list[str]) -> int:
    """Call `run_command`, and convert an exception to a message on stderr and an exit status."""
    try:
        return run_command(arguments)
    except SignalInterrupt as interrupt:
        message, exit_status = f"Stopped. {_RESUME_HINT}", to_exit_status(interrupt)
    except Exception as error:
        message, exit_status = _describe_error(error), to_exit_status(error)
    with suppress(OSError):  # stderr may be a file on a full disk
        print(redact_text(message), file=sys.stderr)
    return exit_status


def _describe_error(error: Exception) -> str:
    if not isinstance(error, OrchestratorError | OSError):
        return traceback.format_exc().rstrip()
    is_disk_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    return f"error: {error}" + (f"\n{_RESUME_HINT}" if is_disk_full else "")
