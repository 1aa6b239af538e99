"""The commands that act on earlier sweeps: `accept`, `log` and `prune`."""

import argparse
from functools import partial

from rich.filesize import decimal

from orchestrator.reporting.summary import format_count
from orchestrator.reporting.terminal import Terminal
from orchestrator.results.gates import accept_sweep, describe_change
from orchestrator.results.selection import list_budget_violations
from orchestrator.sweep.pruning import prune_output_directory
from orchestrator.tracking.commands import log_sweep, open_sweep_checker
from orchestrator.tracking.dashboard import format_ui_instructions

_MAX_LISTED_PATHS = 5


def run_accept_command(options: argparse.Namespace) -> int:
    results, trials = accept_sweep(options.sweep_directory, options.model, print)
    models = {trial.model for trial in trials}
    print(f"Sweep {results.id} is now the reference for {format_count(len(trials), 'trial')}.")
    for change in results.regressions:
        if results.get_run(change.run).model in models:
            print(f"  Accepted: {describe_change(change, results)}")
    for model, message in list_budget_violations(results).items():
        if model in models:
            print(f"  {message} Accepting does not change that.")
    return 0


def run_log_command(options: argparse.Namespace) -> int:
    terminal = Terminal()
    results, error = log_sweep(
        options.sweep_directory, options.tracking_uri, options.experiment, on_notice=terminal.on_notice
    )
    if error is not None:
        terminal.print_line(error, "red")
        return 1
    terminal.print_line(f"All runs of sweep {results.id} are logged to MLflow.")
    terminal.print_line("\n".join(format_ui_instructions(results)))
    return 0


def run_prune_command(options: argparse.Namespace) -> int:
    if {options.days, options.max_gb, options.sweep_days} == {None} and not options.timing_caches:
        options.parser.error("expected --days, --max-gb, --sweep-days or --timing-caches")
    summary = prune_output_directory(
        options.output_dir.expanduser().absolute(),
        max_age_days=options.days,
        max_gigabytes=options.max_gb,
        max_sweep_age_days=options.sweep_days,
        dry_run=options.dry_run,
        open_sweep_checker=partial(open_sweep_checker, dry_run=options.dry_run),
        remove_timing_caches=options.timing_caches,
        on_notice=print,
    )
    for path in summary.foreign_paths[:_MAX_LISTED_PATHS]:
        print(f"Keeping {path}: no sweep created it.")
    if (unlisted_count := len(summary.foreign_paths) - _MAX_LISTED_PATHS) > 0:
        print(f"Keeping {format_count(unlisted_count, 'more such path')}.")
    for directory, reason in summary.skipped_sweeps.items():
        print(f"Keeping sweep {directory.name}: {reason}")
    sweep_count = summary.pruned_sweep_count
    print(
        f"{'Would remove' if options.dry_run else 'Removed'} {summary.removed_entry_count} of the store's "
        f"{summary.entry_count} entries "
        f"({decimal(summary.store_bytes_before)} to {decimal(summary.store_bytes_after)})"
        + (f" and the runs' files of {format_count(sweep_count, 'sweep')}" if sweep_count else "")
        + f", which frees {decimal(summary.freed_bytes)}."
    )
    if summary.linked_bytes:
        print(f"Another {decimal(summary.linked_bytes)} stays, as sweeps link to it: see --sweep-days.")
    return 0
