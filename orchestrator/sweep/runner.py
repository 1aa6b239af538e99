"""Runs a sweep: probes the system, plans, computes what the store lacks, and collects each run."""

import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from orchestrator.backends import AUTO_BACKEND
from orchestrator.config.schema import SweepConfig, TrialConfig
from orchestrator.errors import ConfigError, OrchestratorError
from orchestrator.execution.base import Executor
from orchestrator.results.layout import OutputLayout, generate_sweep_id
from orchestrator.results.schema import Run, SweepResults
from orchestrator.storage.store import StoreKey
from orchestrator.sweep.callbacks import SweepCallback
from orchestrator.sweep.collection import RunCollector
from orchestrator.sweep.inputs import InputHasher
from orchestrator.sweep.inspection import apply_inspection
from orchestrator.sweep.naming import find_swept_keys
from orchestrator.sweep.plan import PlannedRun, PlannedStep, SweepPlan
from orchestrator.sweep.planner import Planner
from orchestrator.sweep.resolution import resolve_trials
from orchestrator.sweep.scheduler import Scheduler, StepResult
from orchestrator.sweep.search import RepairStrategy, SearchStrategy, TrialProposal

# results.json grows with the sweep, so its writes are limited to this fraction of the elapsed time.
_MAX_SAVE_TIME_FRACTION = 0.02


class SweepRunner:
    """Plans a sweep on construction, and runs it once. The caller owns the executor and the store's lock.

    Attributes:
        sweep_id: The sweep's id.
        sweep_directory: The directory for results.json, logs and runs. Planning does not create it.
        system: The hardware and library versions of the executor.
        planner: The step graph, which grows when the search strategy proposes a trial.
        plan: The plan of the configured trials.
        strategy: The search strategy, which may be replaced before `run` is called.
    """

    def __init__(
        self,
        config: SweepConfig,
        layout: OutputLayout,
        executor: Executor,
        callback: SweepCallback | None = None,
    ) -> None:
        """Raise BackendError if `executor` cannot run the sweep, and ConfigError if no trial is valid.

        `callback` receives the progress of the probe.
        """
        self.sweep_id = generate_sweep_id()
        self.sweep_directory = layout.sweeps_directory / self.sweep_id
        self._store, self._executor = layout.store, executor
        self._collector = RunCollector(config, self._store, self.sweep_directory, time.time_ns())
        self._completed_runs: dict[str, Run] = {}  # by id
        self._proposals: list[TrialProposal] = []
        self._ranking_keys: dict[str, StoreKey] = {}  # by run id
        self._scheduled_runs: set[PlannedRun] = set()
        self._unchecked_runs: deque[PlannedRun] = deque()
        self._blocked_runs: dict[StoreKey | PlannedRun, list[PlannedRun]] = defaultdict(list)  # by blocker

        hasher = InputHasher()
        backend_names = sorted({trial.backend for trial in config.trials})
        self.system, hardware = executor.probe_system(
            backend_names,
            self._store,
            config.timeout,
            lambda: _hash_models(hasher, config.trials),
            partial((callback or SweepCallback()).on_step_progress, "probe"),
        )
        trial_configs = resolve_trials(config.trials, self.system)
        self.planner = Planner(
            self.system, hasher, layout.root, self.sweep_id, find_swept_keys(trial_configs)
        )
        trials = [self.planner.add_trial(trial_config) for trial_config in trial_configs]
        if all(trial.error for trial in trials):
            raise ConfigError("\n".join(dict.fromkeys(str(trial.error) for trial in trials)))
        self.strategy: SearchStrategy = RepairStrategy(trials, hasher.custom_operators)
        self._scheduler = Scheduler(self.planner, self._store, config.timeout, config.lock_timeout)
        self._schedule_new_runs()
        self.plan = SweepPlan(
            sweep_id=self.sweep_id,
            hardware=hardware,
            system=self.system,
            uses_auto_backend=AUTO_BACKEND in backend_names,
            runs=self.planner.runs,
            shared_steps=self._list_shared_steps(),
            process_counts=self._scheduler.count_unstarted_processes(),
        )

    def run(self, results: SweepResults, callback: SweepCallback) -> None:
        """Add each run to `results` as it completes, a baseline before its trials, and notify `callback`.

        `results` is saved periodically. The caller finalizes it and saves it once more.
        """
        log_directory = self.sweep_directory / "logs"
        log_directory.mkdir(parents=True)
        for key in self.planner.specs:
            self._store.mark_used(key)
        saved_count, next_save_time = 0, 0.0

        def save_if_due() -> None:
            nonlocal saved_count, next_save_time
            if len(self._completed_runs) > saved_count and time.monotonic() >= next_save_time:
                start_time = time.thread_time()
                results.save()
                callback.on_results_saved(results)
                saved_count = len(self._completed_runs)
                next_save_time = (
                    time.monotonic() + (time.thread_time() - start_time) / _MAX_SAVE_TIME_FRACTION
                )

        for keys in self._scheduler.run_steps(self._executor, log_directory, callback):
            for key in keys:
                self._unchecked_runs += self._blocked_runs.pop(key, [])
            while self._unchecked_runs:
                for run in self._collect_ready_runs():
                    results.add_run(run)
                    callback.on_run_complete(run, len(self._completed_runs), len(self._scheduled_runs))
                    save_if_due()
                self._add_proposed_trials()
            save_if_due()
        for run_id, key in self._ranking_keys.items():
            self._collector.attach_ranking(
                self._completed_runs[run_id], key, self._scheduler.step_results[key]
            )
        results.data = self.planner.sources.summarize(self._store)

    def _schedule_new_runs(self) -> None:
        for planned_run in self.planner.runs:
            if planned_run in self._scheduled_runs:
                continue
            self._scheduled_runs.add(planned_run)
            self._unchecked_runs.append(planned_run)
            if planned_run.inspection_key is not None:
                self._scheduler.request_entry(planned_run.inspection_key)
            if planned_run.store_key is not None:
                self._scheduler.request_entry(planned_run.store_key)
                planned_run.state = (
                    "pending" if self._scheduler.is_pending(planned_run.store_key) else "stored"
                )

    def _add_proposed_trials(self) -> None:
        for proposal in self.strategy.propose_trials(self._completed_runs):
            if proposal in self._proposals:
                continue
            self._proposals.append(proposal)
            if proposal.ranking_only:
                source = next(trial for trial in self.planner.trials if trial.id == proposal.source_run_id)
                if (key := self.planner.add_ranking(source)) is not None:
                    self._ranking_keys[source.id] = key
                    self._scheduler.request_entry(key)
            else:
                self.planner.add_trial(proposal.config, repaired=proposal.repaired)
                self._schedule_new_runs()

    def _collect_ready_runs(self) -> Iterator[Run]:
        """Empty `_unchecked_runs`. A run that lacks its baseline or its result moves to `_blocked_runs`."""
        step_results = self._scheduler.step_results
        while self._unchecked_runs:
            planned_run = self._unchecked_runs.popleft()
            planned_baseline = planned_run.baseline
            required_keys = filter(None, [planned_run.inspection_key, planned_run.store_key])
            if planned_baseline is not None and planned_baseline.id not in self._completed_runs:
                self._blocked_runs[planned_baseline].append(planned_run)
            elif pending_keys := [key for key in required_keys if key not in step_results]:
                self._blocked_runs[pending_keys[0]].append(planned_run)
            else:
                run = self._completed_runs[planned_run.id] = self._collect_run(planned_run)
                self._unchecked_runs += self._blocked_runs.pop(planned_run, [])
                yield run

    def _collect_run(self, planned_run: PlannedRun) -> Run:
        step_results, store_key = self._scheduler.step_results, planned_run.store_key
        result = step_results[store_key] if store_key else StepResult([], planned_run.error, "plan")
        inspection_key = planned_run.inspection_key
        if inspection_key is not None and step_results[inspection_key].error:  # it fails a stored result too
            result = replace(step_results[inspection_key], computed_stages=[])
        baseline = self._completed_runs[planned_run.baseline.id] if planned_run.baseline else None
        run = self._collector.collect_run(planned_run, result, baseline)
        if inspection_key is not None:
            apply_inspection(run, self._store.find_entry(inspection_key))
        return run

    def _list_shared_steps(self) -> list[PlannedStep]:
        run_keys = {planned_run.store_key for planned_run in self._scheduled_runs}
        return [
            PlannedStep(
                key,
                self.planner.describe_step(key),
                "pending"
                if self._scheduler.is_pending(key)
                else "stored"
                if self._store.find_entry(key)
                else "unused",
            )
            for key in self.planner.specs
            if key not in run_keys
        ]


def _hash_models(hasher: InputHasher, configs: Iterable[TrialConfig]) -> None:
    for config in configs:
        with suppress(OrchestratorError):  # planning raises the cached error, and fails that model's trials
            hasher.hash_model(config.model.path)
