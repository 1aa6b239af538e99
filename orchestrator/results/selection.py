"""Concludes a sweep: the verdicts, the recommended engines, the gates and the exit status."""

import glob
import shlex
from collections.abc import Callable
from copy import copy
from pathlib import Path
from typing import Literal

import msgspec

from orchestrator.config.schema import GatesConfig
from orchestrator.config.serialization import format_override_value
from orchestrator.evaluation.intervals import compare_predictions
from orchestrator.evaluation.metrics import get_fidelity
from orchestrator.results.analysis import PredictionLoader, analyze_sweep, create_prediction_loader
from orchestrator.results.budget import assess_runs, record_budget_statuses
from orchestrator.results.findings import RankedLayer
from orchestrator.results.gates import apply_gates, compare_with_earlier_sweeps, describe_change
from orchestrator.results.schema import Recommendation, Run, SweepResults

_LATENCY_TIE_RATIO = 1.03  # latencies this close are within measurement noise
_MAX_NAMED_TRIALS = 3
_MAX_NAMED_LAYERS = 3
_NAMED_NOISE_PERCENT = 80  # no further layer is named once those before it cause this much of the noise


def has_no_int8_layers(run: Run) -> bool:
    """Whether `run` is a trial whose engine is known to run every layer in float."""
    return run.role == "trial" and run.metrics.get("layers_int8") == run.metrics.get("layers_opaque") == 0


def finalize_results(
    results: SweepResults,
    gates: GatesConfig,
    previous_directory: Path | None,
    on_notice: Callable[[str], None] | None = None,
) -> None:
    """Set the verdicts, findings, recommendations, changes, status and exit status. Does not save.

    A gated sweep is compared with gates.json, which it updates. Any other sweep is compared with the sweep
    in `previous_directory`, or with an older one that has the run. `on_notice` is told of a wait for a lock.
    """
    _settle_verdicts(results)
    results.findings = analyze_sweep(results)
    # A copy, so that neither the MLflow logger's thread nor an interruption sees an ungated recommendation.
    draft = copy(results)
    draft.recommendations = recommend_runs(draft)
    if draft.gated:
        draft.changes = apply_gates(draft.directory.parents[1], draft, gates, on_notice)
        mark_regressions(draft)
    elif previous_directory is not None:
        draft.changes = compare_with_earlier_sweeps(draft, previous_directory)
    results.changes, results.recommendations = draft.changes, draft.recommendations
    results.status, results.exit_status = "finished", compute_exit_status(results)


def abort_results(
    results: SweepResults,
    status: Literal["failed", "interrupted"],
    exit_status: int | None,
    error: str | None = None,
) -> None:
    """Record that the sweep ended early, and the final verdicts of its completed runs. Does not save."""
    results.status, results.exit_status, results.error = status, exit_status, error
    _settle_verdicts(results)


def _settle_verdicts(results: SweepResults) -> None:
    # Not in place: the MLflow logger's thread may be reading these lists.
    results.trials = sorted(results.trials, key=lambda run: int(run.id))
    results.baselines = sorted(results.baselines, key=lambda run: run.name)
    for runs in results.group_runs().values():
        record_budget_statuses(runs)


def mark_regressions(results: SweepResults) -> None:
    """Set `regressed` on the runs in `results.regressions`, and withhold the recommendations of those."""
    regressions = {change.run: change for change in reversed(results.regressions)}
    for run in results.runs:
        run.regressed = run.id in regressions
    for recommendation in results.recommendations:
        if recommendation.run in regressions:
            change = describe_change(regressions[recommendation.run], results)
            recommendation.run, recommendation.withheld = None, recommendation.run
            recommendation.reason = f"the best engine regressed ({change})"


def compute_exit_status(results: SweepResults) -> int:
    if any(run.status == "failed" for run in results.runs):
        return 1
    return 3 if list_budget_violations(results) or results.regressions else 0


def list_budget_violations(results: SweepResults) -> dict[str, str]:
    """Return a message for each model whose verdicts cause exit status 3."""
    messages = {model: f"No INT8 engine of {model} is within budget." for model in results.models_over_budget}
    for model in results.models_inconclusive:
        messages[model] = f"No INT8 engine of {model} is shown to be within budget."
        checks = [
            (trial.name, trial.budget)
            for trial in results.trials
            if trial.model == model and trial.budget_status == "inconclusive" and trial.budget
        ]
        if checks:
            name, check = min(checks, key=lambda pair: pair[1].excess)
            messages[model] += f" {name} is inconclusive. {check.reason}"
    for model in results.models_not_scored:
        messages[model] = (
            f"No engine of {model} was scored, so the gates cannot check its accuracy. "
            "Set model.eval_data, or gates.enabled=false."
        )
    return messages


def recommend_runs(results: SweepResults) -> list[Recommendation]:
    """Return one recommendation for each comparison group."""
    recommendations = []
    for group, runs in results.group_runs().items():
        trials = [run for run in runs if run.role == "trial"]
        selected, reason = _select_run(trials, [run for run in runs if run.role == "baseline"])
        recommendation = Recommendation(*group, selected.id if selected else None, reason)
        if selected and selected.role == "trial":
            recommendation.notes = _list_confidence_notes(selected, trials, create_prediction_loader(results))
        elif not any(trial.within_budget for trial in trials):
            recommendation.next_step = _describe_next_step(trials, results)
        recommendations.append(recommendation)
    return recommendations


def _find_fastest_run(runs: list[Run]) -> Run | None:
    """Break ties, and rank runs that have no latency, by closeness to the float model."""
    max_latency = _LATENCY_TIE_RATIO * min((run.latency or 0 for run in runs), default=0)
    tied_runs = (run for run in runs if (run.latency or 0) <= max_latency)
    return max(tied_runs, key=lambda run: get_fidelity(run.metrics), default=None)


def _select_run(trials: list[Run], baselines: list[Run]) -> tuple[Run | None, str]:
    """Return the run to recommend, if any, and the reason."""
    passing_trials = [trial for trial in trials if trial.within_budget]
    candidates = [trial for trial in passing_trials if not has_no_int8_layers(trial)]
    best = _find_fastest_run(candidates)
    baseline = _find_fastest_run([run for run in baselines if run.within_budget])
    if best is None:
        if passing_trials:
            return baseline, "no layer of the engines within budget really runs in INT8"
        if any(trial.budget_status == "inconclusive" for trial in trials):
            return baseline, "the evaluation samples do not show that an INT8 engine is within budget"
        if any(trial.budget_status == "over" for trial in trials):
            return baseline, "no INT8 engine is within budget"
        if all(trial.status == "failed" for trial in trials):
            return None, "every trial failed"
        return None, "there is no data to score on"
    if best.latency is None:
        return best, "of the trials within budget, its outputs are closest to the float model's"
    max_tied_latency = _LATENCY_TIE_RATIO * best.latency
    if baseline is not None and baseline.latency is not None and baseline.latency <= max_tied_latency:
        return baseline, (
            f"INT8 gains nothing here: the best INT8 engine within budget takes {best.latency:.3g} ms, "
            f"and {baseline.precision.upper()} takes {baseline.latency:.3g} ms"
        )
    reason = "the fastest INT8 engine within budget"
    if any(trial is not best and (trial.latency or 0) <= max_tied_latency for trial in candidates):
        reason += ", and of those as fast, the closest to the float model"
    return best, reason


def _list_confidence_notes(selected: Run, trials: list[Run], load_predictions: PredictionLoader) -> list[str]:
    """State what the evaluation set is too small to establish about `selected`."""
    notes = []
    if (check := selected.budget) and check.low < check.limit < check.high:
        notes.append(
            f"Its {check.metric} meets {check.setting}={check.limit:g} as measured, and lies between "
            f"{check.low:.1f} and {check.high:.1f} points (95% interval)."
        )
    tied_names = []
    for trial in trials:
        if trial is not selected and trial.baseline == selected.baseline and trial.accuracy is not None:
            interval = compare_predictions(load_predictions(selected), load_predictions(trial))
            if interval and interval[0] <= 0 <= interval[1]:
                tied_names.append(trial.name)
    if tied_names:
        is_short = len(tied_names) <= _MAX_NAMED_TRIALS
        others = "; ".join(tied_names) if is_short else f"{len(tied_names)} other trials"
        notes.append(f"On these samples its accuracy cannot be told apart from that of {others}.")
    return notes


def _describe_next_step(trials: list[Run], results: SweepResults) -> str | None:
    """Say what could bring one of `trials`, of which none is within budget, within it."""
    if not (assessments := assess_runs(trials)):
        return None
    best_id = min(assessments, key=lambda run_id: assessments[run_id].rank)
    best, assessment = results.get_run(best_id), assessments[best_id]
    check = assessment.check
    sentences = [f"The closest trial is {best.name}. {check.reason}"]
    if not assessment.calls_for_repair:
        if check.required_samples is not None:
            sentences.append("Add samples to model.eval_data, or raise model.eval_size or model.holdout.")
        return " ".join(sentences)
    ranked_trials = [trial for trial in (best, *trials) if "ranking" in trial.artifacts]
    if best.params.get("repair") == "never":
        sentences.append("Next, run with repair=auto.")
    else:
        sentences.append(f"Next, try another calib.algo or a larger calib.size, or relax {check.setting}.")
    if ranked_trials:
        sentences += _describe_sensitive_layers(ranked_trials[0], results)
    return " ".join(sentences)


def _describe_sensitive_layers(trial: Run, results: SweepResults) -> list[str]:
    content = results.get_artifact_path(trial, "ranking").read_bytes()
    names, noise_percent = [], 0.0
    for layer in msgspec.json.decode(content, type=list[RankedLayer])[:_MAX_NAMED_LAYERS]:
        if noise_percent < _NAMED_NOISE_PERCENT:
            names.append(layer.name)
            noise_percent += layer.noise_percent
    if not names:
        return []
    patterns = [*trial.params.get("model.keep_float", []), *map(glob.escape, names)]
    override = shlex.quote(f"model.keep_float={format_override_value(patterns)}")
    return [f"Or keep in float the layers that cause {noise_percent:.0f}% of the noise: {override}."]
