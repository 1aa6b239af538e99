"""The commands that run a sweep: the default command and `deepstream`."""

import argparse
import sys
from contextlib import AbstractContextManager
from pathlib import Path

from orchestrator import api
from orchestrator.config.schema import SweepConfig
from orchestrator.config.serialization import format_yaml, join_command
from orchestrator.process import is_entry_point
from orchestrator.redaction import register_secrets, use_secrets
from orchestrator.reporting.outcome import save_aborted_sweep, save_finished_sweep
from orchestrator.reporting.summary import format_path
from orchestrator.reporting.terminal import Terminal
from orchestrator.results.layout import OutputLayout, is_sweep_logged
from orchestrator.results.schema import SweepResults
from orchestrator.tracking.dashboard import format_ui_instructions


def run_sweep_command(options: argparse.Namespace) -> int:
    if not (options.cfg or options.dry_run):
        with _record_config_errors(options, options.arguments):
            config = _load_config(options, options.overrides, multirun=options.multirun)
        return _run_and_print_sweep(config, options.arguments).exit_status or 0
    config = _load_config(options, options.overrides, multirun=options.multirun)
    if options.cfg:
        print("---\n".join(format_yaml(trial, config) for trial in config.trials), end="")
        return 0
    terminal = Terminal()
    plan = api.plan_sweep(config, callbacks=[terminal])
    terminal.print_plan(plan)
    return plan.exit_status


def _load_config(options: argparse.Namespace, overrides: list[str], *, multirun: bool) -> SweepConfig:
    config = api.load_config(
        overrides, config_dir=options.config_dir, config_name=options.config_name, multirun=multirun
    )
    if is_entry_point():
        register_secrets(config.secrets)  # for what is printed after the sweep, such as a traceback
    return config


def _record_config_errors(options: argparse.Namespace, arguments: list[str]) -> AbstractContextManager[None]:
    return api.record_config_errors(
        options.overrides, options.config_dir, options.config_name, lambda: join_command(arguments)
    )


def _run_and_print_sweep(config: SweepConfig, arguments: list[str]) -> SweepResults:
    terminal = Terminal()
    with use_secrets(config.secrets):
        results = api.run_sweep(config, callbacks=[terminal], command=join_command(arguments))
    if is_sweep_logged(results.directory):
        terminal.print_line("\n".join(format_ui_instructions(results)))
    return results


def run_deepstream_command(options: argparse.Namespace) -> int:
    from orchestrator.export import deepstream  # lazy: the default command does not need it

    # This overrides a sweep file's backend. One on the command line overrides it in turn, and is rejected.
    backend_override = f"backend={deepstream.SWEEP_BACKEND}"
    arguments = ["-m", backend_override, *options.arguments]
    with _record_config_errors(options, arguments):
        config = _load_config(options, [backend_override, *options.overrides], multirun=True)
        deepstream.validate_trials(config.trials)
    original_model = deepstream.hash_model_files(config.trials[0].model.path)
    results = _run_and_print_sweep(config, arguments)
    layout = OutputLayout(Path(config.output_dir))

    recommendation = next((item for item in results.recommendations if item.run), results.recommendations[0])
    run = results.get_run(recommendation.run) if recommendation.run else None
    if run is None or run.role != "trial" or not run.is_deployable:
        is_float = run is not None and run.role == "baseline"
        hint = " Run the model in FP16 (network-mode=2), or increase the budget." if is_float else ""
        if results.models_inconclusive:
            hint = " Add evaluation samples."
        reason = f"{run.name} is {run.verdict}" if run and not is_float else recommendation.reason
        print(f"error: nothing was written for DeepStream, since {reason}.{hint}", file=sys.stderr)
        if not results.exit_status:
            results.exit_status = 3
            save_finished_sweep(results, layout, print)
        return results.exit_status
    try:
        export = deepstream.export_trial(results, run, original_model)
    except BaseException as error:
        save_aborted_sweep(results, layout, error)
        raise
    filenames = f"{deepstream.MODEL_FILE}, {deepstream.CACHE_FILE} and {deepstream.CONFIG_FILE}"
    print(f"\nFor DeepStream, from {run.name} ({run.accuracy_metric} {run.accuracy:.2f}, simulated):")
    print(f"  {format_path(export.directory)}/ contains {filenames}\n\n{export.config_text}")
    if run.repaired:
        print(f"{deepstream.MODEL_FILE} is the repaired model: the cache does not match the original.")
    if config.trials[0].calib.cache_version is None:
        version = run.params["calib.cache_version"]
        print(f"The cache is for TensorRT {version}. For the device's, add calib.cache_version=X.Y.Z.")
    return results.exit_status or 0
