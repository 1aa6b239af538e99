"""Readers of the runs' artifacts that the HTML report shows."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from orchestrator.redaction import redact_text
from orchestrator.results.findings import RankedLayer
from orchestrator.results.schema import Run, SweepResults

_MAX_TENSORS = 4
_MAX_LOG_LINES = 15
_MAX_LOG_CHARACTERS = 3000


class TensorEntry(msgspec.Struct, frozen=True):
    """The fields of an entry of tensors.json that the report shows."""

    name: str
    quantized: bool
    dynamic_range: float = msgspec.field(name="range")
    amax: float | None  # null if it is not finite
    clipped_percent: float
    sqnr_db: float
    histogram_counts: list[int] = msgspec.field(name="sketch")


@dataclass(frozen=True)
class ClippedTensor:
    """One tensor's histogram, with the entry of each calibration method."""

    name: str
    amax: float
    histogram_counts: list[int]
    entries_by_method: dict[str, TensorEntry]


def read_entries(results: SweepResults, run: Run, artifact_name: str, entry_type: Any = dict) -> list[Any]:
    """Return the entries of a JSON artifact of `run`, or none if it lacks that artifact."""
    if artifact_name not in run.artifacts:
        return []
    content = results.get_artifact_path(run, artifact_name).read_bytes()
    return msgspec.json.decode(content, type=list[entry_type])


def read_layer_ranking(results: SweepResults, runs: list[Run]) -> tuple[Run, list[RankedLayer]] | None:
    """Return one of `runs` that has a ranking, preferably a recommended one, and its layers by noise."""
    recommended_ids = results.recommended_ids
    for run in sorted(runs, key=lambda run: run.id not in recommended_ids):
        with suppress(FileNotFoundError):  # pruned
            if layers := read_entries(results, run, "ranking", RankedLayer):
                return run, sorted(layers, key=lambda layer: -layer.noise_percent)
    return None


def find_most_clipped_tensors(
    results: SweepResults, trial: Run, runs: list[Run], format_method: Callable[[Run], str]
) -> list[ClippedTensor]:
    """Return the quantized tensors that any method clips most, among `runs` with the samples of `trial`."""

    def get_calibration_key(run: Run) -> object:
        return run.repaired, run.baseline, run.params.get("calib.size"), run.params.get("calib.seed")

    runs_by_method = {
        format_method(run): run
        for run in [*runs, trial]
        if run.status == "ok" and get_calibration_key(run) == get_calibration_key(trial)
    }
    tensors: dict[str, ClippedTensor] = {}
    for method, run in runs_by_method.items():
        for entry in read_entries(results, run, "tensors", TensorEntry):
            if entry.quantized and entry.histogram_counts and entry.amax:
                tensor = ClippedTensor(entry.name, entry.amax, entry.histogram_counts, {})
                tensors.setdefault(entry.name, tensor).entries_by_method[method] = entry

    def get_severity(tensor: ClippedTensor) -> tuple[float, float]:
        entries = tensor.entries_by_method.values()
        return max(entry.clipped_percent for entry in entries), -min(entry.sqnr_db for entry in entries)

    return sorted(tensors.values(), key=get_severity, reverse=True)[:_MAX_TENSORS]


def read_log_tail(results: SweepResults, run: Run) -> str:
    """Return the last lines of the log of `run`, with credentials redacted."""
    if "log" not in run.artifacts:
        return ""
    path = results.get_artifact_path(run, "log")
    with path.open("rb") as log:
        log.seek(max(0, path.stat().st_size - 10 * _MAX_LOG_CHARACTERS))
        lines = redact_text(log.read().decode(errors="replace")).strip().splitlines()
    return "\n".join(lines[-_MAX_LOG_LINES:])[-_MAX_LOG_CHARACTERS:]
