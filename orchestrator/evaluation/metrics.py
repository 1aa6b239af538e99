"""The names and directions of each task's metrics.

`NAME_float` is the float model's value of the metric `NAME`, and `NAME_low` to `NAME_high` its 95% interval.
"""

import math
from collections.abc import Mapping

# Both in order of precedence.
PRIMARY_METRIC_TITLES = {
    "custom": "custom",
    "top1": "top-1",
    "map": "mAP",
    "miou": "mIoU",
    "cosine": "cosine",
    "entity_f1": "entity F1",
    "token_accuracy": "token accuracy",
    "cer": "CER",
    "psnr": "PSNR",
    "relative_error": "relative error",
}
AGREEMENT_METRIC_TITLES = {
    "box_agreement": "box agreement",
    "mask_agreement": "mask agreement",
    "entity_agreement": "entity agreement",
    "token_agreement": "token agreement",
    "character_agreement": "character agreement",
    "unpadded_agreement": "unpadded agreement",
    "agreement": "agreement",
}
LOWER_IS_BETTER = frozenset({"cer", "wer", "relative_error"})
BOX_F1_DROP_METRIC = "box_f1_drop"


def find_primary_metric(metrics: Mapping[str, float]) -> str | None:
    """Return the name of the metric whose drop `max_drop` limits. If None, `min_agreement` applies."""
    return next((name for name in PRIMARY_METRIC_TITLES if name in metrics), None)


def find_agreement_metric(metrics: Mapping[str, float]) -> str | None:
    """Return the name of the label-free measure that `min_agreement` limits, if there is one."""
    return next((name for name in AGREEMENT_METRIC_TITLES if name in metrics), None)


def compute_drop(name: str, before: float, after: float) -> float:
    """Return by how much the metric `name` is worse at `after` than at `before`."""
    return round(after - before if name in LOWER_IS_BETTER else before - after, 9)


def get_max_sample_loss(metrics: Mapping[str, float]) -> float:
    """Return the drop of the primary metric on a sample on which the engine fails completely."""
    match find_primary_metric(metrics):
        case "psnr":
            return max(metrics.get("psnr_float", 100.0), 1.0)
        case "custom":
            magnitude = max(abs(metrics["custom"]), abs(metrics.get("custom_float", 0.0)))
            return 1.0 if 0 < magnitude <= 1 else max(magnitude, 100.0)
    return 100.0


def get_metric_unit(name: str) -> str:
    """Return the unit of a difference in the metric `name`."""
    return "dB" if name == "psnr" else "points"


def get_fidelity(metrics: Mapping[str, float]) -> tuple[float, float]:
    """Return the sort key that ranks runs of one model by closeness to the float model; higher is closer.

    A task without a `fidelity` of its own is scored on the values of its outputs, so their SQNR decides.
    """
    return round(metrics.get("fidelity", 0.0), 4), round(metrics.get("sqnr_db", -math.inf), 2)
