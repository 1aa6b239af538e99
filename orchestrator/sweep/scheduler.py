"""Runs each step whose result is absent from the store, once, as soon as its dependencies are stored."""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from orchestrator.execution.base import Executor
from orchestrator.execution.progress import ProgressReporter
from orchestrator.redaction import redact_text
from orchestrator.steps.messages import LockLimits, StepRequest, StepStatus
from orchestrator.steps.specs import StepSpec
from orchestrator.storage.store import Store, StoreKey
from orchestrator.sweep.callbacks import SweepCallback
from orchestrator.sweep.naming import to_slug
from orchestrator.sweep.planner import Planner

_POLL_INTERVAL_SECONDS = 1.0
_ACTIVITY_LOCK_FILE = ".computing.lock"
_MIN_DEFAULT_LOCK_TIMEOUT_SECONDS = 60.0
# For a lock that one step has timed out on. Otherwise every later step would wait as long again.
_REPEATED_LOCK_TIMEOUT_SECONDS = 3.0


@dataclass(frozen=True)
class StepResult:
    """How a store entry was obtained, or why it is absent."""

    computed_stages: list[str] = field(default_factory=list)  # empty if the entry was already stored
    error: str | None = None
    failed_stage: str | None = None
    log_path: Path | None = None


@dataclass(eq=False)
class _PendingStep:
    """One process to start. It has several `specs` if they share a `process_key`."""

    index: int  # its priority among the ready steps, and the prefix of its log file
    label: str
    specs: dict[StoreKey, StepSpec]
    unmet_dependencies: set[StoreKey]

    @property
    def first_spec(self) -> StepSpec:
        return next(iter(self.specs.values()))

    def __lt__(self, other: "_PendingStep") -> bool:
        return self.index < other.index


class Scheduler:
    """Schedules the steps of `planner` that `request_entry` asks for.

    Attributes:
        step_results: The result for every requested entry that is stored or has failed.
    """

    def __init__(self, planner: Planner, store: Store, timeout: float, lock_timeout: float | None) -> None:
        """`timeout` and `lock_timeout` are the settings that limit each step, in seconds."""
        self.step_results: dict[StoreKey, StepResult] = {}
        self._planner, self._store = planner, store
        self._timeout = timeout
        self._lock_timeout = lock_timeout or max(timeout, _MIN_DEFAULT_LOCK_TIMEOUT_SECONDS)
        self._lock_timeout_overrides: dict[str, float] = {}  # by the lock's description
        self._requested_keys: set[StoreKey] = set()
        self._step_count = 0
        self._unstarted_steps: dict[str, _PendingStep] = {}  # by process_key
        self._dependents: dict[StoreKey, list[_PendingStep]] = defaultdict(list)
        self._ready_steps: list[_PendingStep] = []  # a heap
        self._completed_keys: deque[StoreKey] = deque()  # not yet propagated to their dependents

    def is_pending(self, key: StoreKey) -> bool:
        """Return whether a step has yet to compute the entry `key`."""
        return key in self._requested_keys and key not in self.step_results

    def count_unstarted_processes(self) -> dict[str, int]:
        """Return the number of processes that have yet to start, by step kind."""
        return dict(Counter(step.first_spec.kind for step in self._unstarted_steps.values()))

    def request_entry(self, key: StoreKey) -> None:
        """Schedule the step that computes `key`, and its dependencies, unless the entry is stored intact."""
        if key in self._requested_keys:
            return
        self._requested_keys.add(key)
        if self._store.find_entry(key, verify=True) is not None:
            self._mark_complete(key, StepResult())
            return
        spec = self._planner.specs[key]
        process_key, dependencies = spec.process_key, spec.dependencies
        if precondition := self._planner.preconditions.get(key):
            dependencies = [*dependencies, precondition]
        if step := self._unstarted_steps.get(process_key):
            step.specs[key] = spec
            return
        for dependency in dependencies:
            self.request_entry(dependency)
        label = redact_text(self._planner.labels[key])  # it appears in a file name and in the process list
        step = _PendingStep(self._step_count, label, {key: spec}, set(dependencies))
        self._step_count += 1
        self._unstarted_steps[process_key] = step
        for dependency in dependencies:
            self._dependents[dependency].append(step)
            if dependency in self.step_results:
                self._completed_keys.append(dependency)
        if not dependencies:
            heapq.heappush(self._ready_steps, step)

    def run_steps(
        self, executor: Executor, log_directory: Path, callback: SweepCallback
    ) -> Iterator[list[StoreKey]]:
        """Run the scheduled steps, and yield the keys that have entered `step_results` since the last yield.

        Yields at least once in every poll interval. The caller may request more entries between yields.
        `callback` receives the statuses and the progress of each step.
        """
        running_steps: dict[Future[StepStatus], tuple[_PendingStep, StepRequest, ProgressReporter]] = {}

        def forward_status(label: str, progress: ProgressReporter, status: StepStatus) -> None:
            progress.update_status(status)
            callback.on_step_status(label, status)

        while self._completed_keys or self._ready_steps or running_steps:
            completed_keys = self._propagate_results()
            while self._ready_steps and len(running_steps) < executor.capacity:
                step = heapq.heappop(self._ready_steps)
                del self._unstarted_steps[step.first_spec.process_key]
                request = self._create_request(step, log_directory)
                progress = ProgressReporter(partial(callback.on_step_progress, step.label))
                future = executor.submit_step(request, partial(forward_status, step.label, progress))
                running_steps[future] = step, request, progress
            yield completed_keys
            wait_seconds = 0 if completed_keys else _POLL_INTERVAL_SECONDS
            for future in wait(running_steps, wait_seconds, FIRST_COMPLETED).done:
                (step, request, _), status = running_steps.pop(future), future.result()
                callback.on_step_status(step.label, replace(status, done=True))
                self._record_results(step, status, Path(request.log_path))
            for _, _, progress in running_steps.values():
                progress.report_if_due()

    def _record_results(self, step: _PendingStep, status: StepStatus, log_path: Path) -> None:
        if status.timed_out_lock is not None:
            timeout = min(self._lock_timeout, _REPEATED_LOCK_TIMEOUT_SECONDS)
            self._lock_timeout_overrides[status.timed_out_lock] = timeout
        for key in step.specs:
            # Check the store, not the status: a process may fail after storing some of its entries, or
            # before replacing a corrupt one.
            if self._store.find_entry(key, verify=status.error is not None) is not None:
                result = StepResult(status.computed)
            else:
                error = status.error or "the step stored no result"
                result = StepResult(status.computed, error, status.stage, log_path)
            self._mark_complete(key, result)

    def _mark_complete(self, key: StoreKey, result: StepResult) -> None:
        self.step_results[key] = result
        self._completed_keys.append(key)

    def _propagate_results(self) -> list[StoreKey]:
        """Make the dependents of newly completed entries ready, or fail them with the dependency's error."""
        completed_keys = []
        while self._completed_keys:
            completed_keys.append(key := self._completed_keys.popleft())
            result = self.step_results[key]
            for step in self._dependents.pop(key, []):
                if key not in step.unmet_dependencies:
                    continue  # another dependency has already failed it
                step.unmet_dependencies.remove(key)
                if result.error is not None:
                    step.unmet_dependencies.clear()
                    del self._unstarted_steps[step.first_spec.process_key]
                    for dependent_key in step.specs:
                        self._mark_complete(dependent_key, replace(result, computed_stages=[]))
                elif not step.unmet_dependencies:
                    heapq.heappush(self._ready_steps, step)
        return completed_keys

    def _create_request(self, step: _PendingStep, log_directory: Path) -> StepRequest:
        spec, locations = step.first_spec, self._planner.hasher.locations
        resources = spec.resources
        return StepRequest(
            label=step.label,
            kind=spec.kind,
            specs=list(step.specs.values()),
            inputs={content.digest: locations[content.digest] for content in spec.contents},
            devices=resources.devices,
            store_directory=str(self._store.root),
            log_path=str(log_directory / f"{step.index:03}-{to_slug(step.label)}.log"),
            timeout=self._timeout,
            required_properties=self._planner.system.get_required_properties(resources),
            lock_limits=LockLimits(
                self._lock_timeout,
                dict(self._lock_timeout_overrides),
                str(log_directory / _ACTIVITY_LOCK_FILE),
            ),
        )
