"""Converts the result of a planned run to a Run of results.json, and exports its files to the sweep."""

from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.config.schema import SweepConfig, TrialConfig
from orchestrator.config.serialization import format_command, format_yaml
from orchestrator.redaction import redact_text
from orchestrator.results.budget import record_budget_statuses
from orchestrator.results.losses import OTHER_OUTPUTS_METRIC
from orchestrator.results.schema import Run
from orchestrator.results.selection import has_no_int8_layers
from orchestrator.steps.entries import RANKING_FILE
from orchestrator.steps.messages import LOG_FILE, RunResult
from orchestrator.storage.files import copy_file, export_file
from orchestrator.storage.store import Store, StoreEntry, StoreKey
from orchestrator.sweep.naming import get_run_params, to_slug
from orchestrator.sweep.plan import RUN_DIRECTORY_NAMES, PlannedRun
from orchestrator.sweep.scheduler import StepResult

_CONFIG_FILE = "config.yaml"
_REUSABLE_ARTIFACTS = ("engine", "predictions")
_RETIMING_STAGES = {"trial", "baseline", "time"}  # what latency.fresh=true runs for a stored engine


@dataclass(frozen=True)
class RunCollector:
    """Creates the runs of the sweep in `sweep_directory`, which started at `start_time_ns` (epoch time)."""

    sweep_config: SweepConfig
    store: Store
    sweep_directory: Path
    start_time_ns: int

    def collect_run(self, planned_run: PlannedRun, step_result: StepResult, baseline: Run | None) -> Run:
        """Create the run's directory and return its record. `baseline` is its baseline's record."""
        config, store_key = planned_run.config, planned_run.store_key
        directory_name = f"{planned_run.id}-{to_slug(planned_run.name)}"
        relative_directory = Path(RUN_DIRECTORY_NAMES[planned_run.role], directory_name)
        run_directory = self.sweep_directory / relative_directory
        run_directory.mkdir(parents=True)
        (run_directory / _CONFIG_FILE).write_bytes(format_yaml(config, self.sweep_config).encode())
        run = Run(
            id=planned_run.id,
            name=planned_run.name,
            status="failed",
            params=get_run_params(planned_run),
            precision=planned_run.precision,
            within_budget=False,
            repaired=planned_run.repaired,
            computed=step_result.computed_stages,
            baseline=baseline.id if baseline else None,
            identity=planned_run.identity,
            swept=list(planned_run.swept_keys),
            device=planned_run.device,
            command=format_command(config if planned_run.repaired else replace(config, repair="never")),
        )
        entry = self.store.find_entry(store_key) if store_key and step_result.error is None else None
        if entry is None:
            artifacts = _record_failure(run, step_result, baseline, run_directory)
        else:
            artifacts = self._record_success(run, entry, run_directory)
            _assess_run(run, config, baseline)
        artifacts = {"config": _CONFIG_FILE} | artifacts
        run.artifacts = {artifact: str(relative_directory / name) for artifact, name in artifacts.items()}
        return run

    def attach_ranking(self, run: Run, store_key: StoreKey, step_result: StepResult) -> None:
        """Add the layer ranking in the entry `store_key` to `run`. A failure to rank does not fail `run`."""
        if step_result.error is not None:
            run.notes = [*run.notes, redact_text(f"Its layers could not be ranked: {step_result.error}")]
        elif (entry := self.store.find_entry(store_key)) and RANKING_FILE in entry.manifest.files:
            path = Path(run.artifacts["config"]).with_name(RANKING_FILE)
            export_file(entry.directory / RANKING_FILE, self.sweep_directory / path)
            for stage_key in entry.decode_value(RunResult).stages:
                self.store.mark_used(stage_key)
            # Not in place: the MLflow logger's thread may be reading these dictionaries.
            run.digests = run.digests | {RANKING_FILE: entry.manifest.files[RANKING_FILE].digest}
            run.artifacts = run.artifacts | {"ranking": str(path)}

    def _record_success(self, run: Run, entry: StoreEntry, run_directory: Path) -> dict[str, str]:
        """Fill in `run` from `entry`, and return the file names of its artifacts."""
        result = entry.decode_value(RunResult)
        run.digests = entry.export_files(run_directory)
        for stage_key in result.stages:
            self.store.mark_used(stage_key)
        run.status, run.metrics, run.notes = "ok", result.metrics, list(map(redact_text, result.notes))
        run.params |= result.params
        # A run that computed nothing is not reused if another run of this sweep built its engine.
        run.reused = set(run.computed) <= _RETIMING_STAGES and all(
            entry.manifest.files[name].modified <= self.start_time_ns
            for artifact, name in result.artifacts.items()
            if artifact in _REUSABLE_ARTIFACTS
        )
        return result.artifacts


def _record_failure(
    run: Run, step_result: StepResult, baseline: Run | None, run_directory: Path
) -> dict[str, str]:
    """Fill in `run` from the failed `step_result`, and return the file names of its artifacts."""
    run.error = redact_text(step_result.error or "its result is no longer in the store")
    run.failed_stage = step_result.failed_stage
    if baseline is not None and baseline.status == "ok":
        run.params["batch_size"] = baseline.params["batch_size"]  # to stay in the baseline's comparison group
    if step_result.log_path is None or not step_result.log_path.exists():
        return {}
    copy_file(step_result.log_path, run_directory / LOG_FILE)
    return {"log": LOG_FILE}


def _assess_run(run: Run, config: TrialConfig, baseline: Run | None) -> None:
    """Add what depends on the budgets in `config` or on `baseline`, and is therefore not stored."""
    run.set_budget_status("not_scored")
    record_budget_statuses([run])  # provisional: finalize_results allows for the other trials
    float_latency = run.latency if run.role == "baseline" else baseline and baseline.latency
    if run.latency and float_latency:
        run.metrics["speedup"] = float_latency / run.latency
    if (agreement := run.metrics.get(OTHER_OUTPUTS_METRIC, 100)) < config.min_agreement:
        run.notes.append(
            f"Beside the class scores, only {agreement:.1f}% of samples have outputs close to float."
        )
    if has_no_int8_layers(run):
        run.notes.append("No layer of the engine runs in INT8.")
