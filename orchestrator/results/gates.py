"""Regression gates: compare a sweep with the accepted metrics, which gates.json records."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path

import msgspec

from orchestrator.config.schema import GatesConfig
from orchestrator.config.settings import suggest_name
from orchestrator.errors import ConfigError, OrchestratorError
from orchestrator.evaluation.metrics import compute_drop, get_metric_unit
from orchestrator.results.layout import OutputLayout, open_sweep
from orchestrator.results.references import (
    GateBaseline,
    GateBaselines,
    MetricRecord,
    ReferenceIndex,
    compute_noise_percent,
    is_slower,
    list_float_runs,
    list_gated_runs,
)
from orchestrator.results.schema import RESULTS_FILENAME, MetricChange, Run, SweepResults
from orchestrator.storage.locks import WaitPolicy, lock_file
from orchestrator.storage.store import write_atomically

GATES_FILENAME = "gates.json"
_LOCK_TIMEOUT_SECONDS = 60
_IDENTITY_PATTERN = re.compile(r"[0-9a-f]{32}")


def load_gate_baselines(output_directory: Path) -> GateBaselines:
    """Read gates.json, if it exists. Raises OrchestratorError if it is damaged or another program's."""
    path = output_directory / GATES_FILENAME
    try:
        baselines = msgspec.json.decode(path.read_bytes(), type=GateBaselines) if path.exists() else {}
    except msgspec.DecodeError as error:
        raise OrchestratorError(
            f"{path} is damaged ({error}). Restore it, or delete it to reset the gates."
        ) from None
    for key, references in baselines.items():
        if not _IDENTITY_PATTERN.fullmatch(key) and not any("model" in entry.params for entry in references):
            raise OrchestratorError(
                f"{path} was not written by the orchestrator: {key!r} is not a trial's identity. "
                "Move it, or choose another output_dir."
            )
    return baselines


def update_gate_baselines(
    baselines: GateBaselines, results: SweepResults, models: Collection[str] | None = None
) -> GateBaselines:
    """Record the metrics of `results` in `baselines`, for `models` or for all. Returns `baselines`."""
    index, selected_ids = ReferenceIndex(baselines), results.selected_ids
    runs = [run for run in list_gated_runs(results) if models is None or run.model in models]
    for run in (*runs, *list_float_runs(runs)):
        index.get_or_create_reference(run).accept_run(run, results.id)
    for run in runs:
        if run.id in selected_ids:
            index.get_or_create_recommendation_reference(run).accept_run(run, results.id)
    return baselines


def accept_results(
    output_directory: Path,
    results: SweepResults,
    models: Collection[str] | None = None,
    on_notice: Callable[[str], None] | None = None,
) -> None:
    """Record the metrics of `results` in gates.json, for `models` or for all, regressions included."""
    with _edit_gate_baselines(output_directory, on_notice) as baselines:
        update_gate_baselines(baselines, results, models)


def accept_sweep(
    path: Path, models: Collection[str] | None = None, on_notice: Callable[[str], None] | None = None
) -> tuple[SweepResults, list[Run]]:
    """Accept the sweep at `path`, for `models` or for all. Returns its results and the accepted trials."""
    layout, results = open_sweep(path)
    if results.status != "finished":
        raise ConfigError(f"sweep {results.id} did not finish. Specify the directory of a finished sweep.")
    sweep_models = list(dict.fromkeys(trial.model for trial in results.trials))
    models = models or sweep_models
    for model in models:
        if model not in sweep_models:
            suggestion = suggest_name(model, sweep_models)
            raise ConfigError(f"--model: {model} is not one of {', '.join(sweep_models)}.{suggestion}")
    trials = [trial for trial in results.trials if trial.model in models and trial.status == "ok"]
    if not trials:
        raise ConfigError(f"every trial of {', '.join(models)} failed, so there are no metrics to accept.")
    accept_results(layout.root, results, models, on_notice)
    return results, trials


def apply_gates(
    output_directory: Path,
    results: SweepResults,
    gates: GatesConfig,
    on_notice: Callable[[str], None] | None = None,
) -> list[MetricChange]:
    """Compare `results` with gates.json, and record first values and clear improvements in it.

    A run whose accuracy cannot be compared with its reference gets a note.
    """
    with _edit_gate_baselines(output_directory, on_notice) as baselines:
        _restore_float_references(output_directory, results, baselines)
        changes = compare_results(results, baselines, gates)
        index = ReferenceIndex(baselines)
        _add_ungated_metric_notes(results, index)
        _record_references(results, index, changes, gates)
    return changes


def compare_results(
    results: SweepResults, baselines: GateBaselines, gates: GatesConfig | None
) -> list[MetricChange]:
    """Compare each run's accuracy and latency with its reference. Without `gates`, nothing regresses."""
    runs, index = list_gated_runs(results), ReferenceIndex(baselines)
    references = {run.id: reference for run in runs if (reference := index.find_reference(run))}
    replacements = _find_replacement_trials(results, index, references)
    changes: list[MetricChange] = []
    for run in runs:
        if reference := replacements.get(run.id) or references.get(run.id):
            predecessor = reference.name if run.id in replacements and not run.repaired else None
            changes += _compare_run(run, reference, gates, predecessor)
    if gates is None:
        return changes
    _extend_regressions(changes, _compare_float_models(runs, index, gates))
    inherited_changes = _list_inherited_regressions(runs, changes)
    _extend_regressions(changes, _compare_recommendations(results, index, references, gates))
    _extend_regressions(changes, inherited_changes)
    return changes


def compare_with_earlier_sweeps(results: SweepResults, previous_directory: Path) -> list[MetricChange]:
    """Compare each run with the last sweep that has it. `previous_directory` is searched first."""
    directories = [path.parent for path in results.directory.parent.glob(f"*/{RESULTS_FILENAME}")]
    names = dict.fromkeys(
        [previous_directory.name, *sorted((path.name for path in directories), reverse=True)]
    )
    changes: dict[str, list[MetricChange]] = {}  # by run id
    pending_runs = [run for run in results.runs if run.accuracy is not None or run.latency is not None]
    for name in names:
        if not (models := {run.model for run in pending_runs}):
            break
        try:
            earlier = SweepResults.load(results.directory.parent / name)
        except (OrchestratorError, OSError):
            continue
        if earlier.id == results.id or earlier.started > results.started:
            continue
        for change in compare_results(results, update_gate_baselines({}, earlier, models), gates=None):
            run_changes = changes.setdefault(change.run, [])
            if not run_changes or run_changes[0].since == change.since:
                run_changes.append(change)
        pending_runs = [run for run in pending_runs if run.id not in changes]
    return [change for run in (*results.trials, *results.baselines) for change in changes.get(run.id, [])]


def describe_change(change: MetricChange, results: SweepResults) -> str:
    if change.is_latency:
        metric, unit = "latency", " ms"
    else:
        metric, unit = change.metric, " dB" if get_metric_unit(change.metric) == "dB" else "%"
    if change.subject == "baseline":
        metric = f"its float baseline's {metric}"
    role = ", which was recommended" if change.subject == "recommendation" else ""
    source = f" (that of {change.predecessor}{role})" if change.predecessor else ""
    return (
        f"{results.get_run(change.run).name}: {metric} went from {change.before:.4g}{unit}{source} "
        f"to {change.after:.4g}{unit} since sweep {change.since}"
    )


@contextmanager
def _edit_gate_baselines(
    output_directory: Path, on_notice: Callable[[str], None] | None
) -> Iterator[GateBaselines]:
    """Yield the contents of gates.json under a lock, and write them back unless the body raises."""
    policy = WaitPolicy(_LOCK_TIMEOUT_SECONDS, on_notice or (lambda _: None))
    with lock_file(output_directory / ".gates.lock", description="the lock on gates.json", policy=policy):
        baselines = load_gate_baselines(output_directory)
        yield baselines
        content = msgspec.json.format(msgspec.json.encode(baselines), indent=1)
        write_atomically((output_directory / GATES_FILENAME).resolve(), content)  # it may be a symlink


def _restore_float_references(
    output_directory: Path, results: SweepResults, baselines: GateBaselines
) -> None:
    """Add the float references that an older gates.json lacks, from the last sweep that it records."""
    float_runs = list_float_runs(list_gated_runs(results))
    models = {run.model for run in float_runs if run.identity not in baselines}
    sweep_ids: dict[str, str] = {}  # by model
    for reference in chain.from_iterable(baselines.values()):
        if (model := reference.params.get("model", "")) in models:
            for record in reference.accuracy.values():
                sweep_ids[model] = max(sweep_ids.get(model, ""), record.sweep)
    index = ReferenceIndex(baselines)
    for sweep_id in sorted(set(sweep_ids.values())):
        try:
            earlier = SweepResults.load(OutputLayout(output_directory).sweeps_directory / sweep_id)
        except (OrchestratorError, OSError):
            continue
        for run in list_float_runs(list_gated_runs(earlier)):
            if sweep_ids.get(run.model) == sweep_id:
                index.get_or_create_reference(run).record_first_values(run, sweep_id)


def _add_ungated_metric_notes(results: SweepResults, index: ReferenceIndex) -> None:
    runs = list_gated_runs(results)
    for gated_run in (*runs, *list_float_runs(runs)):
        reference, run = index.find_reference(gated_run), results.get_run(gated_run.id)
        if reference and (note := reference.describe_ungated_metric(run)) and note not in run.notes:
            run.notes = [*run.notes, note]  # not in place: the MLflow logger's thread may be reading it


def _record_references(
    results: SweepResults, index: ReferenceIndex, changes: list[MetricChange], gates: GatesConfig
) -> None:
    runs, selected_ids = list_gated_runs(results), results.selected_ids
    regressed_ids = {change.run for change in changes if change.regression}
    regressed_models = {run.model for run in runs if run.id in regressed_ids}
    failed_models = {run.model for run in results.runs if run.status == "failed"}
    passing_models = {run.model for run in results.trials if run.within_budget}
    passing_models -= regressed_models | failed_models
    # A first value is recorded despite a failure, or one trial that always fails would disable its model's
    # gates. Beside a regression it is not, since it most likely includes that regression.
    pairs = [
        (run, index.get_or_create_reference(run))
        for run in (*runs, *list_float_runs(runs))
        if run.model not in regressed_models or index.find_reference(run)
    ]
    pairs += [
        (run, index.get_or_create_recommendation_reference(run))
        for run in runs
        if run.id in selected_ids and run.model not in regressed_models
    ]
    for run, reference in pairs:
        reference.record_first_values(run, results.id)
        reference.reduce_noise(run)
        if run.model in passing_models:
            reference.record_improvements(run, results.id, gates)


def _extend_regressions(changes: list[MetricChange], candidates: Iterable[MetricChange]) -> None:
    """Append to `changes` the regressions in `candidates` whose run and metric have none yet."""
    regressions = {(change.run, change.metric) for change in changes if change.regression}
    changes += [
        change
        for change in candidates
        if change.regression and (change.run, change.metric) not in regressions
    ]


def _compare_float_models(
    runs: list[Run], index: ReferenceIndex, gates: GatesConfig
) -> Iterator[MetricChange]:
    """Compare the float accuracy of each baseline in `runs` with its model's reference from any group."""
    for run in list_float_runs(runs):
        if reference := index.find_reference(run):
            for change in _compare_run(run, reference, gates, reference.name):
                yield replace(change, subject="model")


def _list_inherited_regressions(runs: list[Run], changes: list[MetricChange]) -> list[MetricChange]:
    """Repeat each baseline's accuracy regression for its trials, whose budget is relative to that model."""
    regressions = {change.run: change for change in changes if change.regression and not change.is_latency}
    return [
        replace(regressions[run.baseline], run=run.id, predecessor=None, subject="baseline")
        for run in runs
        if run.baseline in regressions
    ]


def _compare_run(
    run: Run, reference: GateBaseline, gates: GatesConfig | None, predecessor: str | None
) -> Iterator[MetricChange]:
    tolerances = gates if reference.is_enforced else None
    for metric in reference.list_comparable_metrics(run)[:1]:
        before, after = reference.accuracy[metric], run.metrics[metric]
        drop = compute_drop(metric, before.value, after)
        regressed = tolerances is not None and drop > tolerances.accuracy_points
        yield MetricChange(run.id, metric, before.value, after, before.sweep, regressed, predecessor)
    if run.latency is not None and run.device in reference.latency:
        before, record = (
            reference.latency[run.device],
            MetricRecord(run.latency, "", compute_noise_percent(run)),
        )
        regressed = tolerances is not None and is_slower(record, before, tolerances)
        yield MetricChange(
            run.id, "latency_p50_ms", before.value, run.latency, before.sweep, regressed, predecessor
        )


def _compare_recommendations(
    results: SweepResults, index: ReferenceIndex, references: dict[str, GateBaseline], gates: GatesConfig
) -> Iterator[MetricChange]:
    """Compare each selected run with the accepted recommendation. `references` are the runs' own, by id."""
    selected_ids = results.selected_ids
    for group, runs in results.group_runs().items():
        selected = next((run for run in runs if run.id in selected_ids), None)
        if selected is None or (accepted := index.find_recommendation_reference(group)) is None:
            continue
        # Timing noise alternates the selection between accepted engines, and each has its own gate.
        is_available = any(run.within_budget and accepted.describes_run(run) for run in runs)
        if is_available and selected.id in references and references[selected.id].is_enforced:
            continue
        for change in _compare_run(selected, accepted, gates, accepted.name):
            yield replace(change, subject="recommendation")


def _find_replacement_trials(
    results: SweepResults, index: ReferenceIndex, references: dict[str, GateBaseline]
) -> dict[str, GateBaseline]:
    """Map the id of each trial that replaces a repaired trial, which no longer runs, to that reference."""
    repaired_references, replacements = index.find_repaired_references(), {}
    for group, runs in results.group_runs().items():
        trials = [run for run in runs if run.role == "trial"]
        is_gated = any(trial.id in references and references[trial.id].within_budget for trial in trials)
        passing_trials = [trial for trial in trials if trial.within_budget]
        if group in repaired_references and passing_trials and not is_gated:
            best = min(
                passing_trials, key=lambda run: compute_drop(run.accuracy_metric, 0, run.accuracy or 0)
            )
            replacements[best.id] = repaired_references[group]
    return replacements
