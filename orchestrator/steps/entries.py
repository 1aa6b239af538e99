"""The files and values that shared steps store. Serialized field names are part of the store format."""

from msgspec import Struct, field

from orchestrator.config.schema import PreprocessConfig
from orchestrator.steps.context import StepContext
from orchestrator.storage.store import StoreKey
from orchestrator.tensors import ModelSignature

MODEL_FILE = "model.onnx"
SAMPLES_FILE = "samples.bin"
RANKING_FILE = "ranking.json"
HISTOGRAMS_FILE = "histograms.msgpack"


class PrepareResult(Struct, frozen=True):
    signature: ModelSignature
    notes: list[str]


class InspectionResult(Struct, frozen=True):
    # The nodes that are never quantized, largest first -> their percentage of all MACs, if it was measured.
    float_operators: dict[str, float | None]
    random_operators: list[str]
    has_fixed_noise: bool  # whether ONNX Runtime runners replace all of `random_operators`


class LoadResult(Struct, frozen=True):
    ids: list[str]
    labels: list[str] | None
    preprocess: PreprocessConfig | None  # not yet applied: images are stored as uint8
    notes: list[str]
    image_names: list[str] | None = field(name="names", default=None)
    label_error: str | None = field(name="labels_fault", default=None)


class StatisticsResult(Struct, frozen=True):
    ids: list[str]
    macs: dict[str, int] = field(name="multiply_adds")  # by layer
    seconds: float  # since the start of the pass, which smaller calibration sizes share


class RepairResult(Struct, frozen=True):
    dynamic_ranges: dict[str, float] = field(name="ranges")
    keep_float: list[str]
    changes: list[str]


def load_signature(context: StepContext, prepared: StoreKey) -> ModelSignature:
    return context.get_entry(prepared).decode_value(PrepareResult).signature
