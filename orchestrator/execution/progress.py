"""Periodic messages about a step that runs or waits for long, for logs that have no live display."""

import time
from collections.abc import Callable

from orchestrator.steps.messages import StepStatus

HEARTBEAT_SECONDS = 30.0
WAIT_NOTICE_SECONDS = 4.0  # shorter waits are routine: every latency measurement causes some


class ProgressReporter:
    """Passes one step's activity to `on_progress` soon after a wait begins, and every HEARTBEAT_SECONDS.

    The sweep's process keeps the time, because a step inside a native call cannot send anything.
    """

    def __init__(
        self, on_progress: Callable[[str], None], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._on_progress, self._clock = on_progress, clock
        self._start_time = self._last_report_time = clock()
        self._status = StepStatus("starting")
        self._wait_start_time: float | None = None

    def update_status(self, status: StepStatus) -> None:
        """Record the step's latest status. Any thread may call this."""
        if status.waiting_for is None:
            self._wait_start_time = None
        elif self._wait_start_time is None:
            self._wait_start_time = self._clock()
        self._status = status

    def report_if_due(self) -> None:
        now, due_time = self._clock(), self._last_report_time + HEARTBEAT_SECONDS
        if (wait_start_time := self._wait_start_time) is not None:
            notice_time = wait_start_time + WAIT_NOTICE_SECONDS
            due_time = min(due_time, notice_time) if notice_time > self._last_report_time else due_time
        if now >= due_time:
            self._last_report_time = now
            minutes, seconds = divmod(round(now - self._start_time), 60)
            self._on_progress(f"{self._status.describe_activity()} [{minutes}:{seconds:02} elapsed]")
