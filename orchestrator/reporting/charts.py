"""The HTML report's charts, as Plotly figures for the browser to draw.

They are plain dictionaries, since Plotly's figure classes are slow to import and to validate. The page
replaces each `var(--NAME)` color by that of its light or dark theme.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from html import escape
from itertools import cycle
from statistics import mean, median
from typing import Any

from orchestrator.evaluation.metrics import LOWER_IS_BETTER
from orchestrator.reporting import summary
from orchestrator.reporting.artifact_readers import ClippedTensor
from orchestrator.reporting.history import FLOAT_SERIES, HistoryPoint, get_score
from orchestrator.results.schema import Run

Colors = Mapping[str, str]  # by `summary.format_method`
PlotlySpec = dict[str, Any]  # a figure, or a part of one

# The Okabe-Ito palette, which color-blind readers can distinguish, with a blue that suits both themes.
_METHOD_COLORS = {
    "minmax": "#1f8ad0",
    "entropy2": "#e69f00",
    "percentile": "#009e73",
    "mse": "#cc79a7",
    "repaired": "#d55e00",
    "entropy": "#56b4e9",
    "legacy": "#999933",
}
_EXTRA_COLORS = ["#8e6bd6", "#44aa99", "#aa4499", "#a6761d", "#6699cc", "#ee6677", "#66a61e", "#8793a1"]
_TEXT_COLOR, _MUTED_COLOR, _GRID_COLOR, _ALERT_COLOR = (
    "var(--text)",
    "var(--muted)",
    "var(--grid)",
    "var(--red)",
)
_MAX_POINTS_BELOW_BUDGET = 5.0  # one outlier must not compress the scale for all other trials
_MAX_DATE_TICKS = 5


def assign_method_colors(runs: Iterable[Run]) -> dict[str, str]:
    """Give each algorithm its usual color, and each further variant of one another color."""
    colors: dict[str, str] = {}
    unused_colors, extra_colors = dict(_METHOD_COLORS), cycle(_EXTRA_COLORS)
    for run in runs:
        if (method := summary.format_method(run)) not in colors:
            color = _TEXT_COLOR if run.role == "baseline" else unused_colors.pop(method.split()[0], None)
            colors[method] = color or next(extra_colors)
    return colors


def compute_pareto_front(runs: Iterable[Run]) -> list[Run]:
    """Return the runs that no other dominates in latency and accuracy, fastest first."""
    front: list[Run] = []
    for run in sorted(runs, key=lambda run: (run.latency, -get_score(run))):
        if not front or get_score(run) > get_score(front[-1]):
            front.append(run)
    return front


def plot_accuracy_by_latency(
    runs: list[Run], recommended_run: Run | None, colors: Colors
) -> PlotlySpec | None:
    """Plot `runs` with their Pareto front. Returns None if no run has both metrics."""
    runs = [run for run in _list_comparable_runs(runs) if run.latency is not None]
    if not runs:
        return None
    axis, front = _AccuracyAxis(runs, colors), compute_pareto_front(runs)
    traces = [
        {
            "name": "Pareto front",
            "x": [*(run.latency for run in front), max(run.latency or 0 for run in runs)],
            "y": [axis.to_coordinate(get_score(run)) for run in [*front, front[-1]]],
            "mode": "lines",
            "line": {"color": _MUTED_COLOR, "width": 1.5, "shape": "hv"},
            "hoverinfo": "skip",
            "showlegend": False,
        },
        *(
            axis.create_markers(method, method_runs, [run.latency for run in method_runs])
            for method, method_runs in _group_by_method(runs).items()
        ),
    ]
    if recommended_run is not None and any(run is recommended_run for run in runs):
        ring = {"symbol": "circle-open", "size": 20, "color": _TEXT_COLOR, "line": {"width": 1.5}}
        trace = axis.create_markers("recommended", [recommended_run], [recommended_run.latency])
        traces.append(trace | {"marker": ring, "showlegend": False} | axis.create_error_bar(recommended_run))
    return axis.create_figure(traces, {"title": {"text": "median latency (ms)"}})


def plot_accuracy_by_size(runs: list[Run], colors: Colors) -> PlotlySpec | None:
    """Plot each trial against `calib.size`, and each method's mean as a line. None without such trials."""
    scored_runs = _list_comparable_runs(runs)
    # The ranges of a given cache come from an unknown number of samples.
    trials = [
        run for run in scored_runs if run.params.get("calib.size") and not run.params.get("calib.cache")
    ]
    if not trials:
        return None
    indices = {size: index for index, size in enumerate(sorted({run.params["calib.size"] for run in trials}))}
    axis, runs_by_method = _AccuracyAxis(scored_runs, colors), _group_by_method(trials)
    spacing = min(0.06, 0.6 / len(runs_by_method))  # equal scores would otherwise overlap
    traces = []
    for index, (method, method_runs) in enumerate(runs_by_method.items()):
        offset = spacing * (index - (len(runs_by_method) - 1) / 2)
        x_values = [indices[run.params["calib.size"]] + offset for run in method_runs]
        scores_by_x = defaultdict(list)
        for x, score in sorted(zip(x_values, map(get_score, method_runs), strict=True)):
            scores_by_x[x].append(score)
        line = {
            "x": list(scores_by_x),
            "y": [axis.to_coordinate(mean(scores)) for scores in scores_by_x.values()],
            "mode": "lines",
            "line": {"color": colors[method], "width": 1.5},
            "hoverinfo": "skip",
            "showlegend": False,
            "legendgroup": escape(method),
        }
        traces += [line, axis.create_markers(method, method_runs, x_values)]
    ticks = list(indices.items())[:: 1 + len(indices) // 12]
    x_axis = {
        "title": {"text": "calibration samples"},
        "tickvals": [index for _, index in ticks],
        "ticktext": [str(size) for size, _ in ticks],
        "range": [-0.5, len(indices) - 0.5],
    }
    return axis.create_figure(traces, x_axis)


def plot_history(
    points_by_series: Mapping[str, list[HistoryPoint]], failure_times: list[str], *, latency: bool
) -> PlotlySpec | None:
    """Plot accuracy or `latency` by date. Returns None unless two sweeps have comparable values.

    A point is comparable with the newest one if it has the same metric or, for latency, the same device.
    """
    all_points = [point for points in points_by_series.values() for point in points]
    if not all_points:
        return None
    newest = max(all_points, key=lambda point: point.sweep_id).run
    metric = "latency_p50_ms" if latency else newest.accuracy_metric
    traces: list[PlotlySpec] = []
    for label, series_points in points_by_series.items():
        points = [
            point
            for point in series_points
            if metric in point.run.metrics and (not latency or point.run.device == newest.device)
        ]
        color = _MUTED_COLOR if label == FLOAT_SERIES else _METHOD_COLORS["minmax"]
        is_alert = [point.run.verdict not in ("ok", "not scored") for point in points]
        traces.append(
            {
                "name": "float baseline" if label == FLOAT_SERIES else "best INT8 engine",
                "x": [_to_plotly_date(point.started) for point in points],
                "y": [point.run.metrics[metric] for point in points],
                "text": [f"{point.sweep_id}<br>{_format_hover_text(point.run)}" for point in points],
                "hoverinfo": "text",
                "mode": "lines+markers",
                "line": {"color": color, "width": 1.5},
                "marker": {
                    "color": [_ALERT_COLOR if alert else color for alert in is_alert],
                    "symbol": ["x" if alert else "circle" for alert in is_alert],
                    "size": [9 if alert else 6 for alert in is_alert],
                    "opacity": 1,
                    "line": {"width": 0},
                },
            }
        )
    if max(len(trace["x"]) for trace in traces) < 2:
        return None
    first_time = min(point.started for point in all_points)
    shapes = [
        {"type": "line", "x0": date, "x1": date, "yref": "paper", "y0": 0, "y1": 1}
        | {"line": {"color": _ALERT_COLOR, "width": 1, "dash": "dot"}}
        | {"name": "failed sweep", "showlegend": index == 0}
        for index, date in enumerate(_to_plotly_date(time) for time in failure_times if time >= first_time)
    ]
    y_axis: PlotlySpec = {"title": {"text": "median latency (ms)" if latency else _format_axis_title(metric)}}
    x_axis = {"type": "date", "title": {"text": "start of the sweep (UTC)"}, "nticks": _MAX_DATE_TICKS}
    layout = _create_layout(x_axis, y_axis | ({"rangemode": "tozero"} if latency else {}))
    return {"data": traces, "layout": layout | {"shapes": shapes, "showlegend": True}}


def plot_histogram(tensor: ClippedTensor, colors: Colors) -> PlotlySpec:
    """Plot the magnitudes of `tensor`, with a vertical line at each method's dynamic range."""
    bin_width = tensor.amax / len(tensor.histogram_counts)
    bars = {
        "type": "bar",
        "x0": bin_width / 2,
        "dx": bin_width,
        "y": tensor.histogram_counts,
        "marker": {"color": "var(--bar)"},
        "hovertemplate": "%{y:,} values near %{x:.3g}<extra></extra>",
    }
    dynamic_ranges = {method: entry.dynamic_range for method, entry in tensor.entries_by_method.items()}
    lines = [
        {"type": "line", "x0": x, "x1": x, "yref": "paper", "y0": 0, "y1": 1}
        | {"line": {"color": colors[method], "width": 2}}
        for method, x in dynamic_ranges.items()
    ]
    x_max = max(tensor.amax, *dynamic_ranges.values())
    layout = _create_layout({"range": [0, 1.03 * x_max]}, {"type": "log", "exponentformat": "SI", "dtick": 2})
    margin = {"l": 36, "r": 4, "t": 4, "b": 22}
    return {"data": [bars], "layout": layout | {"shapes": lines, "bargap": 0, "margin": margin}}


def _list_comparable_runs(runs: list[Run]) -> list[Run]:
    """Return the scored runs that have the accuracy metric of the first one."""
    scored_runs = [run for run in runs if run.accuracy is not None]
    return [run for run in scored_runs if run.accuracy_metric == scored_runs[0].accuracy_metric]


def _to_plotly_date(time: str) -> str:
    return time.removesuffix("+00:00")


def _format_axis_title(metric: str) -> str:
    direction = ", lower is better" if metric in LOWER_IS_BETTER else ""
    return f"{summary.METRIC_TITLES[metric]} ({summary.get_value_unit(metric).strip()}{direction})"


def _format_hover_text(run: Run) -> str:
    """Plotly interprets HTML tags in labels."""
    return f"{escape(run.name, quote=False)}<br>{summary.format_key_metrics(run)}, {run.verdict}"


def _group_by_method(runs: list[Run]) -> dict[str, list[Run]]:
    runs_by_method = defaultdict(list)
    for run in runs:
        runs_by_method[summary.format_method(run)].append(run)
    return runs_by_method


def _create_layout(x_axis: PlotlySpec, y_axis: PlotlySpec) -> PlotlySpec:
    axis_defaults = {"gridcolor": _GRID_COLOR, "zeroline": False, "automargin": True}
    return {
        "xaxis": axis_defaults | x_axis,
        "yaxis": axis_defaults | y_axis,
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": _TEXT_COLOR},
        "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom", "traceorder": "normal"},
        "margin": {"l": 56, "r": 12, "t": 36, "b": 44},
        "hovermode": "closest",
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
    }


class _AccuracyAxis:
    """The y axis of a chart of `runs`, with lines at the float model's accuracy and at the budget.

    It works with scores (see `get_score`), and is reversed if lower is better, so that up is always better.
    """

    def __init__(self, runs: list[Run], colors: Colors) -> None:
        self._metric, self._colors = runs[0].accuracy_metric, colors
        self._sign = -1 if self._metric in LOWER_IS_BETTER else 1
        self._float_scores = {self._get_float_score(run) for run in runs}
        self._budget_scores = {
            self._get_float_score(run) - run.params["max_drop"]
            if "drop" in run.metrics
            else run.params["min_agreement"]
            for run in runs
        }
        self._scores = [get_score(run) for run in runs]
        minimum = min(self._budget_scores) - _MAX_POINTS_BELOW_BUDGET
        # If most runs are below the minimum, they are not outliers, and nothing is clamped.
        self._minimum = minimum if median(self._scores) > minimum else -float("inf")

    def to_coordinate(self, score: float) -> float:
        return self._sign * max(score, self._minimum)

    def create_markers(self, name: str, runs: list[Run], x_values: list[Any]) -> PlotlySpec:
        symbol = "diamond" if runs[0].role == "baseline" else "circle"
        return {
            "name": escape(name, quote=False),
            "legendgroup": escape(name),
            "x": x_values,
            "y": [self.to_coordinate(get_score(run)) for run in runs],
            "mode": "markers",
            "marker": {
                "color": self._colors.get(name),
                "size": 10,
                "opacity": 0.85,
                "symbol": ["triangle-down" if get_score(run) < self._minimum else symbol for run in runs],
            },
            "text": list(map(_format_hover_text, runs)),
            "hoverinfo": "text",
        }

    def create_error_bar(self, run: Run) -> PlotlySpec:
        """Return the attribute that shows the 95% interval of `run`, and extend the axis to it."""
        if (budget := run.budget) is None or budget.metric not in ("drop", self._metric):
            return {}
        gain, loss = budget.high - budget.value, budget.value - budget.low
        if budget.metric == "drop":
            gain, loss = loss, gain
        self._scores += [get_score(run) + gain, get_score(run) - loss]
        above, below = (gain, loss)[:: self._sign]
        bar = {"array": [above], "arrayminus": [below], "symmetric": False}
        return {"error_y": bar | {"color": _TEXT_COLOR, "thickness": 1, "width": 4}}

    def create_figure(self, traces: list[PlotlySpec], x_axis: PlotlySpec) -> PlotlySpec:
        lines = {
            "float model": (self._float_scores, _MUTED_COLOR, "dot"),
            "budget": (self._budget_scores, _ALERT_COLOR, "dash"),
        }
        # The page has a key to the lines: labels on them would overprint each other and the markers.
        shapes = [
            {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": y, "y1": y}
            | {"line": {"color": color, "width": 1, "dash": dash}, "name": label}
            for label, (scores, color, dash) in lines.items()
            for y in map(self.to_coordinate, sorted(scores))
        ]
        scores = [*self._float_scores, *self._budget_scores, *self._scores]
        low, high = max(min(scores), self._minimum), max(scores)
        margin = 0.1 * (high - low) or 0.5
        title = _format_axis_title(self._metric)
        if min(scores) < self._minimum:
            title += "; ▼ is off the scale"
        y_axis = {
            "title": {"text": title},
            "range": [self._sign * (low - margin), self._sign * (high + margin)],
        }
        layout = _create_layout(x_axis, y_axis) | {"shapes": shapes, "showlegend": True}
        return {"data": traces, "layout": layout}

    def _get_float_score(self, run: Run) -> float:
        return 100.0 if run.float_accuracy is None else self._sign * run.float_accuracy
