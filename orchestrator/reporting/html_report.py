"""The HTML report: one file that needs no network."""

from collections import Counter
from dataclasses import dataclass
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined

from orchestrator.reporting import artifact_readers, charts, summary
from orchestrator.reporting.history import load_history
from orchestrator.results.findings import Findings
from orchestrator.results.gates import describe_change
from orchestrator.results.schema import MetricChange, Recommendation, Run, SweepResults
from orchestrator.results.selection import list_budget_violations


@dataclass(frozen=True)
class GroupSection:
    """The part of the report on one comparison group. `withheld_run` was selected, but regressed."""

    anchor: str
    recommendation: Recommendation
    recommended_run: Run | None
    withheld_run: Run | None
    runs: list[Run]
    findings: Findings | None


@dataclass(frozen=True)
class ModelSection:
    """The part of the report on one model. It shows the tensors of `featured_trial`."""

    name: str
    groups: list[GroupSection]
    runs: list[Run]
    featured_trial: Run | None
    colors: dict[str, str]


def render_html(results: SweepResults) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html").render(
        results=results,
        models=_create_model_sections(results),
        changes=_group_changes_by_run(results),
        history=load_history(results),
        violations=list_budget_violations(results),
        describe_change=describe_change,
        status_counts=Counter(trial.verdict for trial in results.trials),
        summary=summary,
        charts=charts,
        readers=artifact_readers,
        plotly=(files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8"),
    )


def _create_model_sections(results: SweepResults) -> list[ModelSection]:
    runs_by_group = results.group_runs()
    groups_by_model: dict[str, list[GroupSection]] = {}
    for number, recommendation in enumerate(results.recommendations, 1):
        runs = runs_by_group[recommendation.group]
        runs_by_id: dict[str | None, Run] = {run.id: run for run in runs}
        selected_ids = recommendation.run, recommendation.withheld
        section = GroupSection(
            f"part-{number}",
            recommendation,
            runs_by_id.get(recommendation.run),
            runs_by_id.get(recommendation.withheld),
            sorted(runs, key=lambda run: run.id not in selected_ids),
            next((findings for findings in results.findings if findings.group == recommendation.group), None),
        )
        groups_by_model.setdefault(recommendation.model, []).append(section)

    def get_priority(run: Run) -> tuple[bool, bool, float]:
        # A repaired model has different tensors, and the other trials show why it needed repair.
        return not run.repaired, run.id in results.recommended_ids, run.metrics.get("sqnr_db", 0)

    sections = []
    for model, groups in groups_by_model.items():
        runs = [run for group in groups for run in group.runs]
        featured = max((run for run in runs if "tensors" in run.artifacts), key=get_priority, default=None)
        colors = charts.assign_method_colors(sorted(runs, key=lambda run: run.id))
        sections.append(ModelSection(model, groups, runs, featured, colors))
    return sections


def _group_changes_by_run(results: SweepResults) -> list[tuple[Run, dict[str, MetricChange]]]:
    """Return the rows of changes by kind: regressions first, then the largest in accuracy and latency.

    The recommended run has a second row, which compares it with the engine that was recommended before.
    """
    rows: dict[tuple[str, str], dict[str, MetricChange]] = {}
    for change in sorted(results.changes, key=lambda change: change.regression):  # a regression is kept
        rows.setdefault((change.run, change.subject), {})["latency" if change.is_latency else "accuracy"] = (
            change
        )

    def get_priority(key: tuple[str, str]) -> list[float]:
        changes = rows[key]
        deltas = (abs(changes[kind].delta) if kind in changes else 0 for kind in ("accuracy", "latency"))
        return [any(change.regression for change in changes.values()), *deltas]

    runs_by_id = {run.id: run for run in results.runs}
    return [(runs_by_id[key[0]], rows[key]) for key in sorted(rows, key=get_priority, reverse=True)]
