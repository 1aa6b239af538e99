"""The public Python API for sweeps. Import its functions from the `orchestrator` package.

They print nothing, can be called from any thread, and leave the process's signal handlers, environment,
logging and Hydra state unchanged.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from orchestrator.config.compose import compose_sweep, salvage_sweep_settings
from orchestrator.config.overrides import to_arguments
from orchestrator.config.schema import SweepConfig
from orchestrator.config.secrets import protect_secrets, redact_errors
from orchestrator.config.serialization import join_command
from orchestrator.config.validation import validate_sweep
from orchestrator.errors import ConfigError, OrchestratorError
from orchestrator.execution.base import Executor
from orchestrator.execution.factory import create_executor
from orchestrator.process import is_entry_point, to_exit_status
from orchestrator.redaction import redact_text, use_secrets
from orchestrator.reporting.outcome import save_aborted_sweep, save_finished_sweep
from orchestrator.results.gates import load_gate_baselines
from orchestrator.results.layout import OutputLayout, generate_sweep_id, load_sweep
from orchestrator.results.schema import SweepResults, TrackingInfo
from orchestrator.results.selection import finalize_results
from orchestrator.storage.locks import WaitPolicy
from orchestrator.sweep.callbacks import CallbackList, SweepCallback
from orchestrator.sweep.plan import SweepPlan
from orchestrator.sweep.runner import SweepRunner
from orchestrator.tracking.logger import MlflowLogger
from orchestrator.tracking.target import TrackingTarget

PathLike: TypeAlias = str | os.PathLike[str]
Overrides: TypeAlias = Sequence[str] | Mapping[str, Any]


class _RedactingCallbackList(CallbackList):
    def on_notice(self, message: str) -> None:
        super().on_notice(redact_text(message))


def load_config(
    overrides: Overrides = (),
    *,
    config_dir: PathLike | None = None,
    config_name: str = "config",
    multirun: bool = True,
) -> SweepConfig:
    """Compose and validate a sweep's settings. No model or dataset is read, and nothing is written.

    Args:
        overrides: Command-line arguments such as `["calib.algo=entropy2,minmax"]`, or a mapping with dotted
            or nested keys such as `{"calib.algo": ["entropy2", "minmax"]}`. As in a sweep file, a list in a
            mapping is swept, unless the setting itself is a list. The default is one trial of the demo model.
        config_dir: A directory of YAML files that extend or shadow the built-in ones, as with `--config-dir`.
        config_name: The root YAML file, as with `--config-name`.
        multirun: Whether an override may have several values, as with `-m`.

    Raises:
        ConfigError: A setting or a YAML file is invalid.
    """
    directory = None if config_dir is None else Path(config_dir)
    config = compose_sweep(overrides, multirun=multirun, config_dir=directory, config_name=config_name)
    TrackingTarget.from_config(config.mlflow, Path(config.output_dir))  # rejects an unredactable URI
    return config


def plan_sweep(
    overrides: Overrides | SweepConfig = (),
    *,
    config_dir: PathLike | None = None,
    config_name: str = "config",
    callbacks: Iterable[SweepCallback] = (),
) -> SweepPlan:
    """Return what `run_sweep` would compute and what it would reuse, as `--dry-run` does.

    This probes the hardware and hashes the inputs. It creates `output_dir`, but no sweep in it.

    Args:
        overrides: The settings, as for `load_config`, or the config that it returned.
        config_dir: As for `load_config`.
        config_name: As for `load_config`.
        callbacks: Receive `on_notice` and `on_sweep_planned`.

    Raises:
        ConfigError: A setting is invalid, or no trial can be planned.
        BackendError: The executor or a requested backend is unusable.
    """
    config = _to_sweep_config(overrides, config_dir, config_name)
    with (
        redact_errors(config.secrets),
        _open_sweep_runner(config, _RedactingCallbackList(callbacks)) as (runner, _),
    ):
        return runner.plan


def run_sweep(
    overrides: Overrides | SweepConfig = (),
    *,
    config_dir: PathLike | None = None,
    config_name: str = "config",
    callbacks: Iterable[SweepCallback] = (),
    command: str | None = None,
) -> SweepResults:
    """Run a sweep, write its results and reports under `output_dir`, and log it to MLflow.

    Each step runs in a subprocess, and only what the store lacks is computed. A failed trial or a failed
    gate does not raise: see `Run.error` and `SweepResults.exit_status`. Nor does an MLflow failure, which is
    passed to `on_notice`. On any exception the steps are killed, and the sweep is saved with its completed
    runs and its `error`: with the status "failed" for the exceptions below, and otherwise "interrupted".

    Args:
        overrides: The settings, as for `load_config`, or the config that it returned.
        config_dir: As for `load_config`.
        config_name: As for `load_config`.
        callbacks: Observers of the sweep's progress. `reporting.terminal.Terminal()` prints it like the CLI.
        command: The text of `SweepResults.command`. Defaults to the equivalent command line.

    Raises:
        ConfigError: A setting is invalid, or no trial can be planned.
        BackendError: The executor or a requested backend is unusable.
        OSError: Writing to `output_dir` failed during the sweep, for example because the disk is full.
    """
    start_time = time.monotonic()

    def format_command() -> str:
        return command or _format_sweep_command(overrides, config_dir, config_name)

    with record_config_errors(overrides, config_dir, config_name, format_command):
        config = _to_sweep_config(overrides, config_dir, config_name)
    layout, callback = OutputLayout(Path(config.output_dir)), _RedactingCallbackList(callbacks)
    with redact_errors(config.secrets), ExitStack() as stack:
        try:
            target = TrackingTarget.from_config(config.mlflow, layout.root)
            runner, executor = stack.enter_context(_open_sweep_runner(config, callback))
        except Exception as error:
            _record_unstarted_sweep(config, format_command(), error)
            raise
        # Blocking, because another sweep may briefly hold the lock while it looks for unlogged sweeps.
        policy = WaitPolicy(on_wait=callback.on_notice)
        stack.enter_context(layout.lock_sweep(runner.sweep_directory, blocking=True, policy=policy))
        results = SweepResults.create(
            runner.sweep_directory,
            format_command(),
            TrackingInfo(target.public_uri, config.mlflow.experiment),
            gated=bool(config.gates.enabled),
            hardware=runner.system.hardware,
            versions=runner.system.versions,
        )
        previous_directory = layout.find_latest_sweep()
        results.save()
        layout.set_latest_sweep(results.directory)
        logger = stack.enter_context(closing(MlflowLogger(target, layout, callback.on_notice)))
        all_callbacks = CallbackList([logger, callback])
        try:
            all_callbacks.on_sweep_start(results)
            runner.run(results, all_callbacks)
            finalize_results(results, config.gates, previous_directory, callback.on_notice)
            results.seconds = time.monotonic() - start_time
            save_finished_sweep(results, layout, callback.on_notice)
        except BaseException as error:
            executor.close()
            save_aborted_sweep(results, layout, error)
            raise
        finally:
            _end_sweep(results, callback, logger)
    return results


def _end_sweep(results: SweepResults, callback: SweepCallback, logger: MlflowLogger) -> None:
    """Report the saved `results`, and then wait for MLflow."""
    try:
        with ExitStack() as stack:
            stack.callback(logger.on_sweep_end, results)
            CallbackList([logger, callback]).on_results_saved(results)
            callback.on_sweep_end(results)
    except BaseException as error:
        if is_entry_point():  # such as Ctrl-C during the wait. The sweep's own status is unchanged.
            results.exit_status = to_exit_status(error)
            with suppress(OSError):
                results.save()
        raise


@contextmanager
def record_config_errors(
    overrides: Overrides | SweepConfig,
    config_dir: PathLike | None,
    config_name: str,
    format_command: Callable[[], str],
) -> Iterator[None]:
    """If the block raises ConfigError, record a failed sweep in an `output_dir` that has earlier sweeps.

    Otherwise a reader of `latest` would take the sweep before for this one. `format_command` is called
    once the sweep's secrets are known. The other parameters are those of `run_sweep`.
    """
    try:
        yield
    except ConfigError as error:
        directory = None if config_dir is None else Path(config_dir)
        config = (
            overrides
            if isinstance(overrides, SweepConfig)
            else salvage_sweep_settings(overrides, directory, config_name)
        )
        with suppress(OSError, OrchestratorError):
            if config is not None and OutputLayout(Path(config.output_dir)).find_latest_sweep():
                with use_secrets(config.secrets):
                    _record_unstarted_sweep(config, format_command(), error)
        raise


def _record_unstarted_sweep(config: SweepConfig, command: str, error: Exception) -> None:
    """Save a sweep that has only its `error`. MLflow gets a gated one now, and any other with the next."""
    layout = OutputLayout(Path(config.output_dir).absolute())
    try:
        target = TrackingTarget.from_config(config.mlflow, layout.root)
    except ConfigError:
        target = None
    with suppress(OSError, OrchestratorError):
        layout.check_latest_link()
        tracking = TrackingInfo(target.public_uri if target else "", config.mlflow.experiment)
        directory = layout.sweeps_directory / generate_sweep_id()
        with layout.lock_sweep(directory, blocking=True):
            results = SweepResults.create(directory, command, tracking, gated=bool(config.gates.enabled))
            save_aborted_sweep(results, layout, error)
            if target is not None and results.gated:
                with closing(MlflowLogger(target, layout)) as logger:
                    logger.on_sweep_start(results)
                    logger.on_sweep_end(results)


def load_results(path: PathLike) -> SweepResults:
    """Load the results of a finished, interrupted or running sweep.

    Args:
        path: A sweep directory, such as "outputs/latest", or an `output_dir` for its latest sweep.

    Raises:
        OrchestratorError: `path` has no readable results.json.
    """
    return load_sweep(Path(path))


def _to_sweep_config(
    overrides: Overrides | SweepConfig, config_dir: PathLike | None, config_name: str
) -> SweepConfig:
    if not isinstance(overrides, SweepConfig):
        return load_config(overrides, config_dir=config_dir, config_name=config_name)
    if config_dir is not None or config_name != "config":
        raise ConfigError(
            "config_dir and config_name do not apply to a SweepConfig. Pass them to load_config."
        )
    # The caller may have modified it.
    config = protect_secrets(replace(overrides, output_dir=str(Path(overrides.output_dir).absolute())))
    with redact_errors(config.secrets):
        validate_sweep(config)
    return config


def _format_sweep_command(
    overrides: Overrides | SweepConfig, config_dir: PathLike | None, config_name: str
) -> str:
    if isinstance(overrides, SweepConfig):
        return "orchestrator.run_sweep(config)"
    options = [] if config_dir is None else ["--config-dir", os.fspath(config_dir)]
    options += [] if config_name == "config" else ["--config-name", config_name]
    return join_command(["-m", *options, *to_arguments(overrides)])


@contextmanager
def _open_sweep_runner(
    config: SweepConfig, callback: SweepCallback
) -> Iterator[tuple[SweepRunner, Executor]]:
    """Lock the store, start the executor and plan the sweep."""
    layout = OutputLayout(Path(config.output_dir))
    if config.gates.enabled:
        load_gate_baselines(layout.root)  # report a corrupt gates.json before any work
    layout.check_latest_link()
    with ExitStack() as stack:
        try:
            stack.enter_context(layout.store.lock_store(policy=WaitPolicy(on_wait=callback.on_notice)))
        except OSError as error:
            raise ConfigError(f"output_dir: cannot write to {layout.root}: {error.strerror}.") from None
        layout.store.remove_stale_entries()
        executor = stack.enter_context(closing(create_executor(config, layout.store, callback.on_notice)))
        runner = SweepRunner(config, layout, executor, callback)
        callback.on_sweep_planned(runner.plan)
        yield runner, executor
