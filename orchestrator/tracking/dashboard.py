"""The saved views of a sweep and of its models' history in MLflow's dashboard, and the links to them.

MLflow documents neither format. They follow what the dashboard's Share button writes, and no other module
depends on them.
"""

import base64
import json
import shlex
import zlib

from orchestrator.evaluation.metrics import AGREEMENT_METRIC_TITLES, PRIMARY_METRIC_TITLES
from orchestrator.reporting.history import select_tracked_runs
from orchestrator.reporting.summary import format_group_title
from orchestrator.results.schema import SweepResults
from orchestrator.storage.hashing import compute_digest
from orchestrator.tracking.run_record import to_valid_key
from orchestrator.tracking.target import DATABASE_SCHEMES

KEY_METRICS = (
    *PRIMARY_METRIC_TITLES,
    "drop",
    *AGREEMENT_METRIC_TITLES,
    "latency_p50_ms",
    "speedup",
    "sqnr_db",
    "engine_size_mb",
)
ORDER_TAG = "order"
_MAX_PARAM_COLUMNS = 8
_MAX_HISTORY_GROUPS = 24  # an experiment's tag has at most 5,000 characters on some servers
_MAX_GROUP_TITLE_LENGTH = 200
_RUN_NAME_COLUMN = "attributes.`Run Name`"
_LOCAL_UI_URL = "http://127.0.0.1:5000"


def create_saved_views(results: SweepResults) -> dict[str, str]:
    """Return the experiment tags that store the views: each has a filter, an order, columns and charts."""
    views = {results.id: _create_sweep_view(results)}
    if history_key := _get_history_view_key(results):
        views[history_key] = _create_history_view(results)
    return {
        f"mlflow.sharedViewState.{key}": "deflate;"
        + base64.b64encode(zlib.compress(json.dumps(view | {"runsHiddenMode": "SHOW_ALL"}).encode())).decode()
        for key, view in views.items()
    }


def collect_history_metrics(results: SweepResults) -> dict[str, dict[str, float]]:
    """Return accuracy and latency by comparison group, under keys that are the same in every sweep."""
    groups = {}
    for group, runs_by_label in select_tracked_runs(results).items():
        title, metrics = format_group_title(group)[:_MAX_GROUP_TITLE_LENGTH], {}
        for label, run in runs_by_label.items():
            for name in (run.accuracy_metric, "latency_p50_ms"):
                if name in run.metrics:
                    metrics[to_valid_key(f"{label} {name}/{title}")] = run.metrics[name]
        groups[title] = metrics
    return groups


def format_ui_instructions(results: SweepResults) -> list[str]:
    """Return the lines that tell the user how to open the saved views of a logged sweep."""
    tracking = results.mlflow
    lines = [f"Compare the runs in MLflow (experiment {tracking.experiment}):"]
    url = tracking.tracking_uri.replace("***@", "")
    if url.startswith(DATABASE_SCHEMES):
        lines.append(f"  {shlex.join(['mlflow', 'ui', '--backend-store-uri', tracking.tracking_uri])}")
        url = _LOCAL_UI_URL
    if not url.startswith("http") or tracking.experiment_id is None:  # other dashboards' URLs are unknown
        return lines
    link = f"{url.rstrip('/')}/#/experiments/{tracking.experiment_id}/runs?workflowType=machine_learning"
    lines.append(f"  {link}&viewStateShareKey={results.id}")
    if history_key := _get_history_view_key(results):
        history_link = f"{link}&viewStateShareKey={history_key}&compareRunsMode=CHART"
        return ["Each model's accuracy and latency by date, in MLflow:", f"  {history_link}", *lines]
    return lines


def _create_sweep_view(results: SweepResults) -> dict[str, object]:
    metrics = [name for name in KEY_METRICS if any(name in run.metrics for run in results.runs)]
    params = list(map(to_valid_key, _list_swept_params(results)))
    # The accuracy axis must apply to every model, since a chart omits each run that lacks a value.
    scored_trials = [trial for trial in results.trials if trial.accuracy is not None]
    common_metrics = (
        name
        for name in (*PRIMARY_METRIC_TITLES, *AGREEMENT_METRIC_TITLES, "sqnr_db")
        if scored_trials and all(name in trial.metrics for trial in scored_trials)
    )
    accuracy_metric = next(common_metrics, "agreement")
    cost_metric = "latency_p50_ms" if "latency_p50_ms" in metrics else "sqnr_db"
    charts: list[dict[str, object]] = [
        {"type": "PARALLEL", "selectedParams": params, "selectedMetrics": [accuracy_metric, cost_metric]},
        {
            "type": "SCATTER",
            "xaxis": {"key": cost_metric, "type": "METRIC"},
            "yaxis": {"key": accuracy_metric, "type": "METRIC"},
        },
    ]
    options = {"metricSectionId": "sweep", "isGenerated": False, "runsCountToCompare": len(results.runs) + 1}
    widths = {
        "tags.`recommended`": 115,
        "tags.`verdict`": 100,
        **{f"metrics.`{name}`": max(100, 35 + 7 * len(name)) for name in metrics},
        "tags.`reason`": 700,
        "tags.`budget`": 150,
        **{f"params.`{name}`": max(110, 45 + 7 * len(name)) for name in params},
    }
    return _create_columns(max((len(run.name) for run in results.runs), default=0), widths) | {
        "searchFilter": f"tags.sweep = '{results.id}'",
        "orderByKey": f"tags.`{ORDER_TAG}`",
        "orderByAsc": True,
        "compareRunSections": [{"uuid": "sweep", "name": "Comparison", "display": True, "columns": 1}],
        "compareRunCharts": [chart | options | {"uuid": chart["type"]} for chart in charts],
    }


def _get_history_view_key(results: SweepResults) -> str | None:
    """Sweeps of the same models share one view, so that its link can be bookmarked."""
    groups = select_tracked_runs(results)
    return f"history-{compute_digest(sorted(map(format_group_title, groups)))[:8]}" if groups else None


def _create_history_view(results: SweepResults) -> dict[str, object]:
    """Plot the metrics of every sweep's own run against time, in one section for each comparison group."""
    sections, charts = [], []
    groups = list(collect_history_metrics(results).items())[:_MAX_HISTORY_GROUPS]
    for index, (title, metrics) in enumerate(groups):
        sections.append({"uuid": f"group-{index}", "name": title, "display": True, "columns": 2})
        charts += [
            {"type": "LINE", "uuid": key, "metricKey": key, "metricSectionId": f"group-{index}"}
            | {"isGenerated": False, "runsCountToCompare": 1000}
            | {"xAxisKey": "time", "useGlobalXaxisKey": False, "displayPoints": True}
            for key in metrics
        ]
    return _create_columns(len(f"sweep {results.id}"), {"tags.`exit_status`": 110, "tags.`reason`": 900}) | {
        "searchFilter": "tags.kind = 'sweep'",
        "runListHidden": True,
        "compareRunSections": sections,
        "compareRunCharts": charts,
    }


def _create_columns(name_length: int, widths: dict[str, int]) -> dict[str, object]:
    """Return the part of a view that shows the columns in `widths`, in that order and with those pixels."""
    return {
        "selectedColumns": list(widths),
        "columnOrder": [_RUN_NAME_COLUMN, *widths],
        "columnWidths": {_RUN_NAME_COLUMN: min(340, max(150, 50 + 6 * name_length)), **widths},
    }


def _list_swept_params(results: SweepResults) -> list[str]:
    """Return the params that differ between trials. If `model` is one, it stands for every `model.*`."""
    first_params = results.trials[0].params if results.trials else {}
    successful_trials = [trial for trial in results.trials if trial.status == "ok"]
    keys = [
        key
        for key, value in first_params.items()
        if not key.startswith("model.shapes.")
        and all(trial.params.get(key) is not None for trial in successful_trials)
        and any(trial.params.get(key) != value for trial in successful_trials)
    ]
    if "model" in keys:
        keys = [key for key in keys if not key.startswith("model.")]
    return keys[:_MAX_PARAM_COLUMNS] or ["calib.algo"]
