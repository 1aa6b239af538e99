"""The report files that a finished sweep writes beside results.json."""

import csv
import io
import json
import re
from collections import defaultdict
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from orchestrator.reporting import summary
from orchestrator.reporting.html_report import render_html
from orchestrator.results.gates import describe_change
from orchestrator.results.schema import Run, SweepResults
from orchestrator.results.selection import list_budget_violations
from orchestrator.storage.files import write_atomically

REPORT_FILENAME = "report.html"
_INVALID_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")  # such as ANSI escapes
_FORMULA_PREFIX = re.compile(r"\s*[-+=@]|[\t\r]")
_CSV_RUN_FIELDS = ("id", "name", "precision", "status", "within_budget", "repaired", "reused")
_CSV_VERDICT_COLUMNS = ("verdict", "budget_status", "budget", "regressed", "reason")
_JUNIT_COUNTED_TAGS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def write_reports(results: SweepResults) -> None:
    """Write summary.md, results.csv, junit.xml and report.html to `results.directory`.

    If a file cannot be written, the others are still written, and then its OSError is raised.
    """
    renderers = {
        "summary.md": summary.render_markdown,
        "results.csv": render_csv,
        "junit.xml": render_junit,
        REPORT_FILENAME: render_html,
    }
    errors = []
    for filename, render in renderers.items():
        try:
            write_atomically(results.directory / filename, render(results).encode(errors="replace"))
        except OSError as error:
            errors.append(error)
    if errors:
        raise errors[0]


def render_csv(results: SweepResults) -> str:
    """Return a table with one row for each baseline and trial."""
    params = sorted({key for run in results.runs for key, value in run.params.items() if value is not None})
    metrics = sorted({key for run in results.runs for key in run.metrics})
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(
        [
            "sweep",
            *_CSV_RUN_FIELDS,
            "recommended",
            *_CSV_VERDICT_COLUMNS,
            *metrics,
            *params,
            "engine",
            "error",
        ]
    )
    for run in results.runs:
        row = [
            results.id,
            *(getattr(run, name) for name in _CSV_RUN_FIELDS),
            run.id in results.recommended_ids,
            *(run.verdict, run.budget_status, summary.format_budget(run), run.regressed),
            " ".join(summary.list_reasons(run, results)),
            *map(run.metrics.get, metrics),
            *map(run.params.get, params),
            run.artifacts.get("engine"),
            run.error,
        ]
        writer.writerow(map(_format_csv_cell, row))
    return buffer.getvalue()


def _format_csv_cell(value: object) -> str:
    if isinstance(value, str):
        value = value.replace("\0", "")  # Python 3.10's csv cannot write it
        return f"'{value}" if _FORMULA_PREFIX.match(value) else value  # a spreadsheet would evaluate it
    return "" if value is None else json.dumps(value)


def render_junit(results: SweepResults) -> str:
    """Return one test suite for each model. Some case fails or errors exactly if the exit status is not 0."""
    root = Element("testsuites", name=f"sweep {results.id}", time=f"{results.seconds or 0:.3f}")
    runs_by_model, regressions_by_run = defaultdict(list), defaultdict(list)
    for run in results.runs:
        runs_by_model[run.model].append(run)
    for change in results.regressions:
        regressions_by_run[change.run].append(describe_change(change, results))
    violations = list_budget_violations(results)
    for model, runs in runs_by_model.items():
        suite = SubElement(root, "testsuite", name=model, timestamp=results.started)
        for run in runs:
            _add_run_case(suite, run, regressions_by_run[run.id])
        case = SubElement(suite, "testcase", classname=model, name="an INT8 engine is within budget")
        if model in violations:
            _add_outcome(case, "failure", violations[model])
        elif not any(run.within_budget for run in runs if run.role == "trial"):
            _add_outcome(case, "skipped", "no trial was scored")
        SubElement(case, "system-out").text = "\n".join(_list_model_lines(model, results))
    if results.error or results.status in ("failed", "interrupted"):
        suite = SubElement(root, "testsuite", name="sweep", timestamp=results.started)
        case = SubElement(suite, "testcase", classname="sweep", name="the sweep finished")
        _add_outcome(case, "error", results.error or summary.describe_outcome(results))
    for element in (root, *root):
        for attribute, tag in _JUNIT_COUNTED_TAGS.items():
            element.set(attribute, str(len(element.findall(f".//{tag}"))))
    indent(root)
    return _INVALID_XML_CHARACTERS.sub("", tostring(root, "utf-8", xml_declaration=True).decode()) + "\n"


def _add_run_case(suite: Element, run: Run, regressions: list[str]) -> None:
    case = SubElement(suite, "testcase", classname=run.model, name=run.name)
    evidence = [run.budget.reason] if run.budget else []
    if run.status == "failed":
        _add_outcome(case, "error", f"failed in {run.failed_stage}: {run.error}")
    elif regressions:
        _add_outcome(case, "failure", "\n".join(regressions))
    elif not run.within_budget:  # expected of some trials: the model's own case decides
        _add_outcome(case, "skipped", "\n".join([run.verdict, *evidence]))
    metric_lines = (f"{key}={value:.6g}" for key, value in run.metrics.items())
    SubElement(case, "system-out").text = "\n".join([*evidence, *metric_lines, *run.notes, run.command])


def _list_model_lines(model: str, results: SweepResults) -> list[str]:
    lines = []
    for recommendation in results.recommendations:
        if recommendation.model == model:
            lines.append(summary.describe_recommendation(recommendation, results))
            lines += summary.list_recommendation_details(recommendation, results)
            lines += summary.list_conclusions(recommendation.group, results)
    return lines + [source.describe() for source in results.data if source.model == model]


def _add_outcome(case: Element, tag: str, text: str) -> None:
    SubElement(case, tag, message=text.partition("\n")[0]).text = text
