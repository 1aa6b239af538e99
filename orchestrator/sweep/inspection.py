"""Applies the result of a model's inspect step to its runs. That keeps it out of their store keys."""

from collections.abc import Sequence

from orchestrator.backends import get_backend
from orchestrator.results.schema import Run
from orchestrator.steps.entries import InspectionResult
from orchestrator.storage.store import StoreEntry

_MAX_LISTED_NODES = 3


def apply_inspection(run: Run, entry: StoreEntry | None) -> None:
    """Add the work of operators that are never quantized to `int8_macs_percent`, and add notes."""
    if entry is None or run.status != "ok":
        return
    inspection = entry.decode_value(InspectionResult)
    if inspection.float_operators and run.role == "trial":
        _add_float_operators(run, inspection.float_operators)
    if inspection.random_operators:
        # A backend that needs a GPU runs neither on ONNX Runtime nor with its fixed noise.
        runs_on_gpu = get_backend(str(run.params["backend"])).capabilities.needs_gpu
        run.notes.append(
            f"The model draws random numbers in {_format_nodes(inspection.random_operators)}. "
            + (
                "The float model and the engine were scored with the same fixed noise."
                if inspection.has_fixed_noise and not runs_on_gpu
                else "The engine's noise differs from the float model's, which lowers every score that "
                "compares them. To measure quantization alone, export the model with the noise as an input."
            )
        )


def _add_float_operators(run: Run, mac_percents: dict[str, float | None]) -> None:
    layer_percent = run.metrics.pop("int8_macs_percent", None)  # of the quantizable layers only
    measured = {name: percent for name, percent in mac_percents.items() if percent is not None}
    if not measured:
        run.notes.append(f"Not quantizable, so left in float: {_format_nodes(list(mac_percents))}.")
        return
    float_percent = sum(measured.values())
    if layer_percent is not None:
        run.metrics["int8_macs_percent"] = layer_percent * max(0, 1 - float_percent / 100)
    nodes = _format_nodes([f"{name} ({percent:.3g}%)" for name, percent in measured.items()])
    run.notes.append(
        f"{float_percent:.3g}% of the multiply-accumulates are not quantizable, and stay in float: {nodes}."
    )


def _format_nodes(descriptions: Sequence[str]) -> str:
    omitted_count = len(descriptions) - _MAX_LISTED_NODES
    return ", ".join(descriptions[:_MAX_LISTED_NODES]) + (
        f" and {omitted_count} more" if omitted_count > 0 else ""
    )
