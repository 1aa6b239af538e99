"""The hooks through which a running sweep reports its progress."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from orchestrator.results.schema import Run, SweepResults
    from orchestrator.steps.messages import StepStatus
    from orchestrator.sweep.plan import SweepPlan


class SweepCallback:
    """Observer of a sweep. Every hook does nothing by default, so a subclass overrides only what it needs.

    `on_notice` and `on_step_status` may be called from other threads. The other hooks are called from
    the thread that runs the sweep. Hooks must not modify their arguments.
    """

    def on_notice(self, message: str) -> None:
        """Receive a `message` about an excluded GPU or node, a rescheduled step, a wait, or MLflow."""

    def on_sweep_planned(self, plan: SweepPlan) -> None:
        """Receive the `plan` before any of its steps starts. This is the last hook of a dry run."""

    def on_sweep_start(self, results: SweepResults) -> None:
        """Receive the empty `results`, which are already saved and will be updated in place."""

    def on_step_status(self, label: str, status: StepStatus) -> None:
        """Receive a new `status` of the step named `label`. A step's last status has `done` set."""

    def on_step_progress(self, label: str, message: str) -> None:
        """Receive what the step named `label` is doing or waiting for: 5 s into a wait, and every 30 s."""

    def on_run_complete(self, run: Run, completed_count: int, total_count: int) -> None:
        """Receive a successful or failed `run`. `total_count` grows when a strategy proposes a trial."""

    def on_results_saved(self, results: SweepResults) -> None:
        """Receive `results` after each later write of results.json, which contains all of its runs."""

    def on_sweep_end(self, results: SweepResults) -> None:
        """Receive the final `results`, whose status is "finished" or "interrupted"."""


class CallbackList(SweepCallback):
    """Forwards every hook to each of `callbacks`, in order."""

    def __init__(self, callbacks: Iterable[SweepCallback]) -> None:
        self._callbacks = list(callbacks)

    def on_notice(self, message: str) -> None:
        for callback in self._callbacks:
            callback.on_notice(message)

    def on_sweep_planned(self, plan: SweepPlan) -> None:
        for callback in self._callbacks:
            callback.on_sweep_planned(plan)

    def on_sweep_start(self, results: SweepResults) -> None:
        for callback in self._callbacks:
            callback.on_sweep_start(results)

    def on_step_status(self, label: str, status: StepStatus) -> None:
        for callback in self._callbacks:
            callback.on_step_status(label, status)

    def on_step_progress(self, label: str, message: str) -> None:
        for callback in self._callbacks:
            callback.on_step_progress(label, message)

    def on_run_complete(self, run: Run, completed_count: int, total_count: int) -> None:
        for callback in self._callbacks:
            callback.on_run_complete(run, completed_count, total_count)

    def on_results_saved(self, results: SweepResults) -> None:
        for callback in self._callbacks:
            callback.on_results_saved(results)

    def on_sweep_end(self, results: SweepResults) -> None:
        for callback in self._callbacks:
            callback.on_sweep_end(results)
