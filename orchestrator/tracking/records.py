"""The params, metrics and tags that MLflow stores for a run and for a sweep."""

from datetime import datetime

from orchestrator.backends import get_backend
from orchestrator.reporting import summary
from orchestrator.results.schema import Run, SweepResults
from orchestrator.tracking.dashboard import KEY_METRICS, ORDER_TAG, collect_history_metrics
from orchestrator.tracking.run_record import MAX_NAME_LENGTH, RunRecord, to_valid_keys, to_valid_strings


def create_run_record(run: Run, results: SweepResults) -> RunRecord:
    shapes = {key: value for key, value in run.params.items() if key.startswith("model.shapes.")}
    params = {key: value for key, value in run.params.items() if key not in shapes}
    params |= {"precision": run.precision, "repaired": run.repaired, "model.shapes": shapes}
    tags = {
        "kind": run.role,
        "reused": run.reused,
        "computed": ",".join(run.computed),
        "error": run.error,
        "failed_stage": run.failed_stage,
        "command": run.command,
        **_get_common_tags(run.id, results),
    }
    if "engine" in run.artifacts:
        tags["engine"] = get_backend(run.params["backend"]).engine_tag
    if "cache" in run.artifacts:
        is_verified = run.params.get("tensorrt.mode") == "implicit" and run.within_budget is not None
        tags["cache"] = "verified" if is_verified else "unverified"
    # The dashboard's plots default to the metric that was logged first, and its table cuts off long values.
    metrics = {name: float(f"{run.metrics[name]:.7g}") for name in KEY_METRICS if name in run.metrics}
    metrics |= {name: value for name, value in run.metrics.items() if name not in metrics}
    return RunRecord(
        run.name[:MAX_NAME_LENGTH],
        to_valid_strings(params),
        to_valid_keys(metrics),
        to_valid_strings(tags) | create_verdict_tags(run, results),
        _get_timestamp_ms(results),
    )


def create_verdict_tags(run: Run, results: SweepResults) -> dict[str, str]:
    """Return the tags that selection and gates can change after `run` is logged."""
    recommendation = next((item for item in results.recommendations if item.run == run.id), None)
    reasons = [run.error, *summary.list_reasons(run, results)]
    if recommendation:
        order = "1 recommended"
    else:
        order = "2 baseline" if run.role == "baseline" else "4 regressed" if run.regressed else "5 trial"
    notes = [*reasons, *(recommendation.notes if recommendation else []), *run.notes]
    return to_valid_strings(
        {
            "verdict": run.verdict,
            "budget": summary.format_budget(run),
            "budget_status": run.budget_status,
            "within_budget": run.within_budget,
            "recommended": recommendation is not None or None,
            "regressed": run.regressed or None,
            "reason": " ".join(filter(None, reasons)),
            ORDER_TAG: order,
            "mlflow.note.content": _to_code_block("\n".join(filter(None, notes))),
        }
    )


def create_sweep_record(results: SweepResults) -> RunRecord:
    metrics: dict[str, float] = {
        "trials": len(results.trials),
        "trials_failed": sum(trial.status == "failed" for trial in results.trials),
        "trials_within_budget": sum(bool(trial.within_budget) for trial in results.trials),
        "trials_inconclusive": sum(trial.budget_status == "inconclusive" for trial in results.trials),
        "trials_reused": sum(trial.reused for trial in results.trials),
        "regressions": len(results.regressions),
    }
    for group_metrics in collect_history_metrics(results).values():
        metrics |= group_metrics
    tags = {
        "kind": "sweep",
        "exit_status": results.exit_status,
        "error": results.error,
        "reason": " ".join([summary.describe_outcome(results), *summary.list_violations(results)]),
        ORDER_TAG: "3 sweep",
        "mlflow.runColor": "#d55e00" if results.exit_status else "#1f8ad0",  # its point in the history view
        "command": results.command,
        "mlflow.note.content": summary.render_markdown(results, include_table=False),
        **_get_common_tags(results.id, results),
    }
    return RunRecord(f"sweep {results.id}", {}, metrics, to_valid_strings(tags), _get_timestamp_ms(results))


def _get_timestamp_ms(results: SweepResults) -> int:
    """Return the sweep's start, so that a sweep that is logged late keeps its position on a time axis."""
    return int(1000 * datetime.fromisoformat(results.started).timestamp())


def _get_common_tags(run_id: str, results: SweepResults) -> dict[str, str]:
    return {
        "sweep": results.id,
        "id": run_id,
        **{f"hardware.{key}": value for key, value in results.hardware.items()},
        **{f"version.{key}": value for key, value in results.versions.items()},
    }


def _to_code_block(text: str) -> str:
    """Indent `text` so that Markdown renders it verbatim."""
    return "\n".join(f"    {line}" for line in text.splitlines())
