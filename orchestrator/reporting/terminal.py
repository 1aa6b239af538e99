"""The sweep callback that prints progress and results: live on a terminal, as plain lines elsewhere."""

import shlex
import time

from rich.console import Console, Group, JustifyMethod
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from orchestrator.backends import describe_auto_choice
from orchestrator.config.serialization import PROGRAM
from orchestrator.evaluation.metrics import AGREEMENT_METRIC_TITLES
from orchestrator.reporting import summary
from orchestrator.reporting.files import REPORT_FILENAME
from orchestrator.reporting.summary import format_path
from orchestrator.results.schema import RESULTS_FILENAME, Run, SweepResults
from orchestrator.steps.messages import StepStatus
from orchestrator.sweep.callbacks import SweepCallback
from orchestrator.sweep.plan import SweepPlan

_VERDICT_STYLES = {"ok": "green", "failed": "red", "regressed": "red"}  # any other is yellow
_PLAN_STATE_LABELS = {"pending": "to run", "stored": "stored", "invalid": "cannot", "unused": "unused"}
_NON_TERMINAL_WIDTH = 1000  # lines in a log file are not wrapped


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Stop printing, as under `| head -1`. By default, Rich would exit the process."""
        self.quiet = True


class Terminal(SweepCallback):
    """Prints one sweep to standard output."""

    def __init__(self) -> None:
        # Brackets and colons in users' names and paths must not be parsed as markup or emoji.
        self._console = _Console(markup=False, emoji=False, highlight=False)
        if not self._console.is_terminal:
            self._console.width = _NON_TERMINAL_WIDTH
        self._stages_by_label: dict[str, str] = {}
        self._progress = Progress(BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
        self._progress_task = self._progress.add_task("runs")
        self._live = Live(
            console=self._console, get_renderable=self._render_progress, transient=True, refresh_per_second=2
        )

    def on_notice(self, message: str) -> None:
        self.print_line(message, "yellow")

    def on_sweep_planned(self, plan: SweepPlan) -> None:
        self._progress.update(self._progress_task, total=len(plan.runs))
        reason = f" (auto: {describe_auto_choice(plan.system)})" if plan.uses_auto_backend else ""
        self.print_line(
            f"Sweep {plan.sweep_id}: {summary.format_count(len(plan.trials), 'trial')} "
            f"with backend {', '.join(plan.backends)}{reason} on {plan.hardware}"
        )
        for notice in plan.system.notices:
            self.on_notice(notice)

    def on_sweep_start(self, results: SweepResults) -> None:
        if self._console.is_terminal:
            self._live.start(refresh=True)

    def on_step_status(self, label: str, status: StepStatus) -> None:
        if status.done:
            self._stages_by_label.pop(label, None)
            return
        if label not in self._stages_by_label and not self._console.is_terminal:
            self._print_event(f"started {label}")
        self._stages_by_label[label] = status.describe_activity()

    def on_step_progress(self, label: str, message: str) -> None:
        if not self._console.is_terminal:  # where the live view shows it
            self._print_event(f"{label}: {message}")

    def on_run_complete(self, run: Run, completed_count: int, total_count: int) -> None:
        self._progress.update(self._progress_task, completed=completed_count, total=total_count)
        details = ", ".join(
            filter(None, [summary.format_status(run), summary.format_key_metrics(run), run.error])
        )
        style = None if run.verdict == "ok" else _VERDICT_STYLES.get(run.verdict, "yellow")
        self._print_event(f"[{completed_count}/{total_count}] {run.name}: {details}", style)

    def on_sweep_end(self, results: SweepResults) -> None:
        self._live.stop()
        if not results.recommendations:  # it was interrupted, or failed
            return
        self.print_results(results)
        for filename in (RESULTS_FILENAME, REPORT_FILENAME):
            if (path := results.directory / filename).exists():
                self.print_line(f"Wrote {format_path(path)}")
        if results.regressions:
            directory = shlex.quote(format_path(results.directory))
            self.print_line(f"If the change is intended: {PROGRAM} accept {directory}")

    def print_line(self, text: str = "", style: str | None = None) -> None:
        """Print `text` without wrapping, so that a path or a command in it can be copied."""
        self._console.print(text, style=style, soft_wrap=True)

    def print_plan(self, plan: SweepPlan) -> None:
        """Print the output of `--dry-run`."""
        self.print_line("\nTrials and baselines", "bold")
        for run in plan.runs:
            self.print_line(
                f"  {_PLAN_STATE_LABELS[run.state]}  {run.name}{f': {run.error}' if run.error else ''}"
            )
        self.print_line("\nShared steps", "bold")
        for step in plan.shared_steps:
            self.print_line(f"  {_PLAN_STATE_LABELS[step.state]}  {step.description}")
        total = sum(plan.process_counts.values())
        details = ", ".join(f"{count} {kind}" for kind, count in plan.process_counts.items())
        processes = "1 process" if total == 1 else f"{total} processes"
        self.print_line(f"\n{processes} would start" + (f": {details}." if details else "."))
        if plan.always_repairs:
            self.print_line("A repaired trial would follow, since repair=always.")

    def print_results(self, results: SweepResults) -> None:
        """Print a table for each comparison group, then what was read, the problems and recommendations."""
        groups = results.group_runs()
        for recommendation in results.recommendations:
            runs, title = groups[recommendation.group], summary.format_group_title(recommendation)
            if budgets := summary.format_budgets(runs):
                title += f", budget {budgets}"
            self._console.print(self._create_table(title, runs, recommendation.run))
            for conclusion in summary.list_conclusions(recommendation.group, results):
                self._print_wrapped(f" {conclusion}")
        self.print_line()
        for source in results.data:
            self._print_wrapped(f"Read for {source.describe()}", "dim")
        for note in summary.list_notes(results.runs):
            self._print_wrapped(f"Note, {note}", "yellow")
        for message, run in summary.list_failures(results):
            self._print_wrapped(message, "red")
            if "log" in run.artifacts:
                self.print_line(f"  log: {format_path(results.get_artifact_path(run, 'log'))}")
        for message in summary.list_violations(results):
            self._print_wrapped(message, "red")
        for message in summary.list_sensitive_layers(results):
            self._print_wrapped(message)
        for recommendation in results.recommendations:
            self._print_wrapped(summary.describe_recommendation(recommendation, results), "bold")
            if recommendation.run is not None:
                engine_path = results.get_artifact_path(results.get_run(recommendation.run), "engine")
                self.print_line(f"  {format_path(engine_path)}")
            for detail in summary.list_recommendation_details(recommendation, results):
                self._print_wrapped(f"  {detail}")
        self.print_line()

    def _print_wrapped(self, text: str, style: str | None = None) -> None:
        self._console.print(text, style=style, soft_wrap=not self._console.is_terminal)

    def _print_event(self, text: str, style: str | None = None) -> None:
        self._print_wrapped(
            text if self._console.is_terminal else f"{time.strftime('%H:%M:%S')} {text}", style
        )

    def _render_progress(self) -> Group:
        lines = [f"  {label}: {stage}" for label, stage in list(self._stages_by_label.items())]
        return Group(
            self._progress, *(Text(line, "dim", no_wrap=True, overflow="ellipsis") for line in lines)
        )

    def _create_table(self, title: str, runs: list[Run], recommended_id: str | None) -> Table:
        columns = {
            column: [summary.format_cell(run, column) for run in runs]
            for column in summary.list_columns(runs)
        }
        columns["run"] = list(map(summary.format_short_name, runs))
        columns["status"] = columns.pop("status")  # move it to the end
        # On a narrow terminal, omit metrics that the report has instead of wrapping every name.
        optional_columns = [*AGREEMENT_METRIC_TITLES.values()] if "drop" in columns else []
        optional_columns += ["SQNR dB", summary.DROP_INTERVAL_COLUMN, summary.AGREEMENT_INTERVAL_COLUMN]
        for optional_column in optional_columns:
            width = sum(2 + max(map(len, [column, *cells])) for column, cells in columns.items())
            if width > self._console.width:
                columns.pop(optional_column, None)
        table = Table(title=Text(f"\n{title}", "bold"), title_justify="left", box=None, header_style="dim")
        table.min_width = min(len(title), self._console.width)
        for column in columns:
            justify: JustifyMethod = "left" if column in ("run", "status") else "right"
            table.add_column(column, justify=justify, overflow="fold", no_wrap=column != "run")
        for run, *cells, status in zip(runs, *columns.values(), strict=True):
            status_cell = Text(status, _VERDICT_STYLES.get(run.verdict, "yellow"))
            table.add_row(*map(Text, cells), status_cell, style="bold" if run.id == recommended_id else None)
        return table
