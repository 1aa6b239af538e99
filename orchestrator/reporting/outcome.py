"""Saving how a sweep ended, so that results.json, the reports and `latest` agree with its exit status."""

from collections.abc import Callable
from contextlib import suppress

from orchestrator.errors import OrchestratorError
from orchestrator.process import is_entry_point, to_exit_status
from orchestrator.redaction import redact_text
from orchestrator.reporting.files import write_reports
from orchestrator.results.layout import OutputLayout
from orchestrator.results.schema import SweepResults
from orchestrator.results.selection import abort_results


def save_finished_sweep(
    results: SweepResults, layout: OutputLayout, on_notice: Callable[[str], None]
) -> None:
    """Save the finalized `results` and their reports. A report that cannot be written sets exit status 1."""
    results.save()
    layout.set_latest_sweep(results.directory)
    try:
        write_reports(results)
    except OSError as error:
        message = redact_text(f"The results are saved, but a report could not be written: {error}")
        on_notice(message)
        saved_exit_status = results.exit_status
        results.exit_status, results.error = 1, message
        try:
            results.save()
        except OSError:  # results.json keeps its exit status, so the process must too
            results.exit_status, results.error = saved_exit_status, None
        with suppress(OSError):
            write_reports(results)  # those that fit state the new exit status


def save_aborted_sweep(results: SweepResults, layout: OutputLayout, error: BaseException) -> None:
    """Record that `error` ended the sweep. Write errors are ignored, since the caller raises `error`."""
    if isinstance(error, OrchestratorError | OSError):
        abort_results(results, "failed", to_exit_status(error), redact_text(str(error)))
    else:
        # The caller of the Python API may catch the exception, so it has no exit status.
        exit_status = to_exit_status(error) if is_entry_point() else None
        message = redact_text(f"{type(error).__name__}: {error}") if isinstance(error, Exception) else None
        abort_results(results, "interrupted", exit_status, message)
    with suppress(OSError, OrchestratorError):
        results.save()
        layout.set_latest_sweep(results.directory)
    with suppress(Exception):  # including the one that a report has just raised
        write_reports(results)
