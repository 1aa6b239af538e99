"""The records of readings.json as a Markdown table."""

from collections import defaultdict
from statistics import median
from typing import Any

from benchmarks.speed.workloads import WORKLOADS

RepeatRecord = dict[str, Any]  # one repeat of one workload, whose name is under "row"
_COLUMNS = ["workload", "variant", "runs", "wall s", "CPU s", "peak MB", "by wall time"]


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 3 else f"{value:.2f}"


def _format_median_and_range(values: list[float]) -> str:
    suffix = f" ({_format_number(min(values))} to {_format_number(max(values))})" if len(values) > 1 else ""
    return _format_number(median(values)) + suffix


def _format_ratio(seconds: float, baseline_seconds: float, baseline_name: str) -> str:
    if seconds < baseline_seconds:
        return f"{_format_number(baseline_seconds / seconds)}x as fast as {baseline_name}"
    return f"{_format_number(seconds / baseline_seconds)}x the time of {baseline_name}"


def _create_rows(workload_name: str, records: list[RepeatRecord]) -> list[list[str]]:
    metrics_by_variant: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for record in records:
        for variant, measurement in record["readings"].items():
            for metric, value in measurement.items():
                metrics_by_variant[variant][metric].append(value)
    wall_seconds = {variant: median(metrics["wall"]) for variant, metrics in metrics_by_variant.items()}
    workload, shrink_factor = WORKLOADS[workload_name], records[0]["conditions"]["shrink"]
    title = workload.title + (f", at 1/{shrink_factor} of the size" if shrink_factor > 1 else "")
    return [
        [
            "" if row_index else title,
            variant,
            str(len(records)),
            _format_median_and_range(metrics["wall"]),
            _format_number(median(metrics["cpu"])),
            _format_number(max(metrics["peak_mb"])),
            "; ".join(
                _format_ratio(wall_seconds[variant], wall_seconds[baseline], baseline)
                for baseline in workload.comparisons.get(variant, [])
            ),
        ]
        for row_index, (variant, metrics) in enumerate(metrics_by_variant.items())
    ]


def render_markdown(records: list[RepeatRecord]) -> str:
    """Aggregate each workload's last record with the earlier ones that have the same conditions."""
    rows = [_COLUMNS, ["---"] * len(_COLUMNS)]
    for name in WORKLOADS:
        if repeats := [record for record in records if record["row"] == name]:
            conditions = repeats[-1]["conditions"]
            rows += _create_rows(name, [record for record in repeats if record["conditions"] == conditions])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
