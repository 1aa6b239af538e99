"""A sweep's table and conclusions as text, shared by the terminal, Markdown, JUnit and the HTML report."""

import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

from orchestrator.evaluation.metrics import AGREEMENT_METRIC_TITLES, PRIMARY_METRIC_TITLES, get_metric_unit
from orchestrator.reporting.artifact_readers import read_layer_ranking
from orchestrator.results.gates import describe_change
from orchestrator.results.schema import ComparisonGroup, Recommendation, Run, SweepResults
from orchestrator.results.selection import list_budget_violations

METRIC_TITLES = PRIMARY_METRIC_TITLES | AGREEMENT_METRIC_TITLES
DROP_INTERVAL_COLUMN, AGREEMENT_INTERVAL_COLUMN = "drop, 95%", "agreement, 95%"
_MAX_NAMED_LAYERS = 3
# These identify a comparison group, or are axes along which one method is compared with itself.
_NON_METHOD_KEYS = {"model", "backend", "batch_size", "calib.size", "calib.seed"}
_NON_METHOD_KEYS |= {"calib.algo", "calib.native", "calib.cache"}  # `Run.method` has these


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def format_path(path: Path) -> str:
    """Return `path` relative to the working directory if it is inside it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def to_sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:].removesuffix('.')}."


def get_value_unit(metric_name: str) -> str:
    """Return the suffix of a value of the accuracy metric `metric_name`."""
    return " dB" if get_metric_unit(metric_name) == "dB" else "%"


def format_budget(run: Run) -> str:
    """Return the setting that applies to `run`, such as `max_drop=1`, or "" if it was not scored."""
    if run.budget is not None:
        return f"{run.budget.setting}={run.budget.limit:g}"
    setting = "max_drop" if "drop" in run.metrics else "min_agreement"
    return "" if run.accuracy is None else f"{setting}={run.params[setting]:g}"


def format_budgets(runs: list[Run]) -> str:
    return ", ".join(dict.fromkeys(filter(None, map(format_budget, runs))))


def format_method(run: Run) -> str:
    """Return `run.method` with the swept settings that vary it, such as `percentile 99.9`."""
    if run.role == "baseline":
        return run.method
    keys = [key for key in run.swept if key not in _NON_METHOD_KEYS and run.params.get(key) is not None]
    if run.params.get("calib.algo") != "percentile":
        keys = [key for key in keys if key != "calib.percentile"]
    words = [
        f"{run.params[key]}"
        if key == "calib.percentile"
        else f"{key.removeprefix('calib.')}={run.params[key]}"
        for key in keys
    ]
    if "calib.cache" in run.swept and (cache := run.params.get("calib.cache")):
        words.insert(0, Path(cache).name)
    return " ".join([run.method, *words])


def format_milliseconds(value: float) -> str:
    return f"{value:#.3g}" if value < 99.95 else f"{value:.0f}"


def format_status(run: Run) -> str:
    return run.verdict + (" (reused)" if run.reused else "")


def format_key_metrics(run: Run) -> str:
    """Return the accuracy and latency of `run`, such as `top1 69.76, 0.412 ms`."""
    accuracy = [] if run.accuracy is None else [f"{run.accuracy_metric} {run.accuracy:.2f}"]
    return ", ".join(accuracy + ([] if run.latency is None else [f"{run.latency:.3g} ms"]))


def format_short_name(run: Run) -> str:
    """Return `run.name` without the model, batch size and backend, for use under `format_group_title`."""
    return re.sub(r" (batch_size|backend)=\S+", "", run.name.removeprefix(run.model)).strip()


def format_group_title(group: Recommendation | ComparisonGroup) -> str:
    batch = f" at batch {group.batch_size}" if group.batch_size else ""
    return f"{group.model}{batch} on {group.backend}"


def _format_interval(setting: str, run: Run) -> str:
    if not (budget := run.budget) or budget.setting != setting:
        return ""
    # The column is beside `drop`, also where another loss, such as a detector's F1, decided the verdict.
    is_drop = setting == "max_drop" and "drop_low" in run.metrics
    low, high = (run.metrics["drop_low"], run.metrics["drop_high"]) if is_drop else (budget.low, budget.high)
    return f"{low:.1f} to {high:.1f}"


def _format_metric(name: str, template: str, run: Run) -> str:
    return template.format(run.metrics[name]) if name in run.metrics else ""


_CELL_FORMATTERS: dict[str, Callable[[Run], str]] = {
    "run": lambda run: run.name,
    "status": format_status,
    **{title: partial(_format_metric, name, "{:.2f}") for name, title in PRIMARY_METRIC_TITLES.items()},
    "drop": partial(_format_metric, "drop", "{:.2f}"),
    DROP_INTERVAL_COLUMN: partial(_format_interval, "max_drop"),
    **{title: partial(_format_metric, name, "{:.1f}") for name, title in AGREEMENT_METRIC_TITLES.items()},
    AGREEMENT_INTERVAL_COLUMN: partial(_format_interval, "min_agreement"),
    "SQNR dB": lambda run: "" if run.precision == "fp32" else _format_metric("sqnr_db", "{:.1f}", run),
    "p50 ms": lambda run: "" if run.latency is None else format_milliseconds(run.latency),
    "speed-up": partial(_format_metric, "speedup", "{:.2f}x"),
    "MB": partial(_format_metric, "engine_size_mb", "{:.2f}"),
}


def format_cell(run: Run, column: str) -> str:
    return _CELL_FORMATTERS[column](run)


def list_columns(runs: list[Run]) -> list[str]:
    """Return the headings of the columns that have a value for at least one of `runs`."""
    return [column for column, formatter in _CELL_FORMATTERS.items() if any(map(formatter, runs))]


def describe_recommendation(recommendation: Recommendation, results: SweepResults) -> str:
    title = format_group_title(recommendation)
    if recommendation.run is None:
        return f"Nothing to recommend for {title}: {recommendation.reason}."
    return f"Recommended for {title}: {results.get_run(recommendation.run).name} ({recommendation.reason})."


def list_recommendation_details(recommendation: Recommendation, results: SweepResults) -> list[str]:
    """Return the sentences after a recommendation: its evidence, and what to do if INT8 is not usable."""
    run = None if recommendation.run is None else results.get_run(recommendation.run)
    evidence = run.budget.reason if run and run.budget and run.role == "trial" else None
    return list(dict.fromkeys(filter(None, [evidence, *recommendation.notes, recommendation.next_step])))


def list_reasons(run: Run, results: SweepResults) -> list[str]:
    """Return why `run` is recommended, why it regressed, and why it has its `budget_status`."""
    reasons = [to_sentence(item.reason) for item in results.recommendations if item.run == run.id]
    if run.regressed:
        changes = (change for change in results.changes if change.run == run.id and change.regression)
        reasons += [f"Regression: {describe_change(change, results)}." for change in changes]
    return reasons + ([run.budget.reason] if run.budget else [])


def list_conclusions(group: ComparisonGroup, results: SweepResults) -> list[str]:
    """Return what `group` shows about seeds, algorithms and calibration sizes."""
    return [text for findings in results.findings if findings.group == group for text in findings.conclusions]


def list_sensitive_layers(results: SweepResults) -> list[str]:
    """Return a sentence for each model that has a layer ranking, and no trial within budget."""
    sentences = []
    for model in list_budget_violations(results):
        if ranking := read_layer_ranking(results, [run for run in results.trials if run.model == model]):
            layers = (
                f"{layer.name} ({layer.noise_percent:.0f}%)" for layer in ranking[1][:_MAX_NAMED_LAYERS]
            )
            sentences.append(f"The layers of {model} that cause most of the INT8 noise: {', '.join(layers)}.")
    return sentences


def describe_outcome(results: SweepResults) -> str:
    """Return the trial counts and how the sweep ended."""
    counts = Counter(trial.verdict for trial in results.trials)
    parts = [format_count(len(results.trials), "trial"), f"{counts.pop('ok', 0)} within budget"]
    parts += [f"{count} {verdict}" for verdict, count in sorted(counts.items())]
    sentences = [f"{', '.join(parts)}."] if results.trials or results.status != "failed" else []
    if results.status in ("failed", "interrupted"):
        sentences.append("The sweep failed." if results.status == "failed" else "It was interrupted.")
    if results.exit_status is not None:
        sentences.append(f"Exit status {results.exit_status}.")
    return " ".join(sentences)


def describe_over_budget(model: str) -> str:
    return f"No INT8 engine of {model} is within budget."


def list_notes(runs: list[Run]) -> list[str]:
    """Return each distinct note once, after its run's name, or its model's if several runs have it."""
    run_names: dict[tuple[str, str], list[str]] = {}
    for run in runs:
        for note in run.notes:
            run_names.setdefault((run.model, note), []).append(run.name)
    return [f"{names[0] if len(names) == 1 else model}: {note}" for (model, note), names in run_names.items()]


def list_failures(results: SweepResults) -> list[tuple[str, Run]]:
    """Return a message for each distinct error and stage, with the first run that failed that way."""
    runs_by_cause: dict[tuple[str, str | None], list[Run]] = {}
    for run in results.runs:
        if run.error is not None:
            runs_by_cause.setdefault((run.error, run.failed_stage), []).append(run)
    return [
        (f"{_describe_runs(runs)} failed in {stage}: {error}", runs[0])
        for (error, stage), runs in runs_by_cause.items()
    ]


def _describe_runs(runs: list[Run]) -> str:
    *models, last_model = dict.fromkeys(run.model for run in runs)
    if models:
        return f"{len(runs)} runs of {', '.join(models)} and {last_model}"
    return runs[0].name + (f" and {len(runs) - 1} more" if runs[1:] else "")


def list_violations(results: SweepResults) -> list[str]:
    """Return the causes of exit status 3: the models with no trial within budget, and the regressions."""
    return [
        *list_budget_violations(results).values(),
        *(f"Regression: {describe_change(change, results)}." for change in results.regressions),
    ]


def render_markdown(results: SweepResults, *, include_table: bool = True) -> str:
    blocks = [f"## Sweep {results.id}", describe_outcome(results)]
    sections = {
        "Error": [results.error] if results.error else [],
        "Missed": [*list_violations(results), *list_sensitive_layers(results)],
        "Failures": [message for message, _ in list_failures(results)],
        "Recommendations": [
            " ".join([describe_recommendation(item, results), *list_recommendation_details(item, results)])
            for item in results.recommendations
        ],
        "Findings": [
            f"{format_group_title(findings.group)}: {conclusion}"
            for findings in results.findings
            for conclusion in findings.conclusions
        ],
        "Data": [source.describe() for source in results.data],
        "Notes": list_notes(results.runs),
    }
    for title, lines in sections.items():
        if lines:
            blocks += [f"### {title}", "\n".join(f"- {_escape_markdown(line)}" for line in lines)]
    if include_table and results.runs:
        runs = [run for group_runs in results.group_runs().values() for run in group_runs]
        columns = list_columns(runs)
        alignments = ["---" if column in ("run", "status") else "--:" for column in columns]
        header, alignments = [*columns, "budget"], [*alignments, "---"]
        rows = [
            list(
                map(_escape_markdown, [*(format_cell(run, column) for column in columns), format_budget(run)])
            )
            for run in runs
        ]
        blocks += ["### Runs", "\n".join(f"| {' | '.join(row)} |" for row in [header, alignments, *rows])]
    return "\n\n".join(blocks) + "\n"


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$!@#]", r"\\\g<0>", " ".join(text.split()))
