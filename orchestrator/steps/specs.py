"""The inputs of each step.

A step receives only its spec, and its store key is the digest of that spec, so every input that affects a
result is in the key by construction. Files appear as content digests, never as paths.

Serialized field names are hashed. To keep existing keys valid, rename a field with `field(name="old")`, and
give a new field the default `msgspec.UNSET`.
"""

import dataclasses
from collections.abc import Collection, Iterator
from typing import Any, ClassVar, Literal, TypeVar

from msgspec import UNSET, Struct, UnsetType, field, structs

from orchestrator.backends import AUTO_BACKEND, get_backend, requires_gpu
from orchestrator.backends.protocol import BackendConfig
from orchestrator.config.model_source import ModelSource
from orchestrator.config.schema import (
    CalibrationConfig,
    ConversionConfig,
    DetectionConfig,
    PreprocessConfig,
    RegressionConfig,
    ShapeRange,
    TableConfig,
    TokenizerConfig,
)
from orchestrator.storage.hashing import compute_digest
from orchestrator.storage.locks import CPU, GPU
from orchestrator.storage.store import StoreKey

DataSetting = Literal["model.calib_data", "model.eval_data"]
_Value = TypeVar("_Value")


class ContentDigest(Struct, frozen=True):
    """Identifies a user's file or directory by its content."""

    digest: str


class PluginSpec(Struct, frozen=True):
    """A `_target_` with its arguments, its source packages, and the files that the arguments refer to."""

    setting: str
    config: dict[str, Any]
    code: list[ContentDigest]
    files: list[ContentDigest]


class StepResources(Struct, frozen=True):
    """What a step needs from the machine that runs it."""

    gpu: bool = False
    required_properties: tuple[str, ...] = ()  # the names of the system properties that its result depends on

    @classmethod
    def from_backend(cls, backend_name: str) -> "StepResources":
        backend = get_backend(backend_name)
        return cls(backend.capabilities.needs_gpu, backend.required_properties)

    @property
    def devices(self) -> list[str]:
        """The device locks that the step takes, in order."""
        return [GPU, CPU] if self.gpu else [CPU]


class StepSpec(Struct, frozen=True):
    kind: ClassVar[str]

    @property
    def resources(self) -> StepResources:
        return StepResources()

    @property
    def dependencies(self) -> list[StoreKey]:
        """The store entries that the step reads."""
        return list(dict.fromkeys(_find_values(self, StoreKey)))

    @property
    def contents(self) -> list[ContentDigest]:
        """The user's files that the step may read."""
        return list(_find_values(self, ContentDigest))

    @property
    def process_key(self) -> str:
        """Equal for specs that one process can compute together."""
        return compute_digest(self.kind, self)


def _find_values(root: object, value_type: type[_Value]) -> Iterator[_Value]:
    """Yield the instances of `value_type` in `root`, at any depth."""
    pending = [root]
    while pending:
        value = pending.pop()
        if isinstance(value, value_type):
            yield value
        elif isinstance(value, list):
            pending += value
        elif isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, Struct):
            pending += structs.astuple(value)
        elif dataclasses.is_dataclass(value):
            pending += [getattr(value, member.name) for member in dataclasses.fields(value)]


class ProbeSpec(StepSpec, frozen=True):
    kind = "probe"
    gpu: Literal["required", "optional", "none"]

    @classmethod
    def from_backends(cls, backend_names: Collection[str]) -> "ProbeSpec":
        if requires_gpu(backend_names):
            return cls("required")
        return cls("optional" if AUTO_BACKEND in backend_names else "none")

    @property
    def resources(self) -> StepResources:
        return StepResources(gpu=self.gpu == "required")


class ConvertSpec(StepSpec, frozen=True):
    kind = "convert"
    source: ModelSource = field(name="origin")  # its revision is a commit hash
    file: ContentDigest | None  # None for a model on Hugging Face
    weights: ContentDigest | None
    options: ConversionConfig
    image_size: list[int] | None = field(name="size")  # height and width, if the conversion fixes them
    packages: dict[str, str]  # the versions of the converter's packages


class PrepareSpec(StepSpec, frozen=True):
    kind = "prepare"
    file: ContentDigest | None
    libraries: str
    converted: StoreKey | None = None  # set instead of `file`


class IndexSpec(StepSpec, frozen=True):
    kind = "index"
    source: ContentDigest
    text_columns: list[str | int] | None = None  # set for a text source
    reader: PluginSpec | None = None
    table: TableConfig | UnsetType = UNSET
    table_revision: int | UnsetType = UNSET  # set for a list or table that store format 1 may have misread
    keeps_label_arrays: bool | UnsetType = UNSET
    label_files: ContentDigest | UnsetType = UNSET  # the files that a list's label column names


class DatasetSpec(Struct, frozen=True):
    setting: DataSetting
    source: ContentDigest
    index: StoreKey
    preprocess: PreprocessConfig | None
    holdout: float | None  # set if one source serves both calibration and evaluation
    libraries: str
    constants: dict[str, ContentDigest] = field(default_factory=dict)  # the files in preprocess.inputs
    text: TokenizerConfig | None = None
    tokenizer: ContentDigest | None = None
    converted: StoreKey | None = None  # the conversion that supplies the model's preprocessing or tokenizer
    inherited: tuple[str, ...] = ()  # the fields of `preprocess` to take from that conversion


class FloatModelSpec(Struct, frozen=True):
    """The prepared model. It runs on ONNX Runtime, or on `backend_config` if it has custom operators."""

    prepared: StoreKey
    backend_config: BackendConfig | None = field(name="tensorrt")
    plugins: list[ContentDigest]

    @property
    def resources(self) -> StepResources:
        if self.backend_config is None:
            return StepResources()
        return StepResources.from_backend(self.backend_config.backend)


class InspectionSpec(StepSpec, frozen=True):
    kind = "inspect"
    prepared: StoreKey
    data: DatasetSpec | None


class LoadSpec(StepSpec, frozen=True):
    kind = "load"
    prepared: StoreKey
    data: DatasetSpec
    size: int | None


class EvaluationSpec(Struct, frozen=True):
    """How to evaluate a task other than classification and plain outputs."""

    task: str
    outputs: list[str]
    use_labels: bool
    annotations: ContentDigest | None
    detection: DetectionConfig | None
    ignore_index: int
    decoder: PluginSpec | None
    metric: PluginSpec | None
    libraries: str
    revision: int | UnsetType = UNSET
    tags: list[str] | UnsetType = UNSET
    blank_index: int | UnsetType = UNSET
    regression: RegressionConfig | UnsetType = UNSET


class ReferenceSpec(StepSpec, frozen=True):
    kind = "reference"
    model: FloatModelSpec
    samples: StoreKey
    task: str
    outputs: list[str]
    use_labels: bool
    classes: ContentDigest | None
    evaluation: EvaluationSpec | None = field(name="judging", default=None)
    revision: int | UnsetType = UNSET
    min_sqnr_db: float | UnsetType = UNSET  # UNSET: 20 dB

    @property
    def resources(self) -> StepResources:
        return self.model.resources


class CalibrationDataSpec(Struct, frozen=True):
    data: DatasetSpec
    seed: int
    size: int
    allow_fewer_samples: bool = field(name="or_fewer")


class StatisticsSpec(StepSpec, frozen=True):
    kind = "observe"
    model: FloatModelSpec
    samples: CalibrationDataSpec
    batch_size: int | None

    @property
    def resources(self) -> StepResources:
        return self.model.resources

    @property
    def process_key(self) -> str:
        """One pass over the data serves all calibration sizes."""
        samples = structs.replace(self.samples, size=0, allow_fewer_samples=False)
        return compute_digest(self.kind, structs.replace(self, samples=samples))


class RepairSpec(StepSpec, frozen=True):
    kind = "repair"
    prepared: StoreKey
    samples: CalibrationDataSpec
    reference: StoreKey  # only identifies the logits output and the applicable budget
    keep_float: list[str]
    max_drop: float
    min_agreement: float
    evaluation: EvaluationSpec | None = field(name="judging", default=None)  # that of `reference`


class TimingSpec(Struct, frozen=True):
    seconds: float
    cuda_graph: bool
    hardware: str
    cache_nonce: str = field(name="occasion")  # unique to the sweep if latency must be measured again


class EngineSpec(Struct, frozen=True):
    """The backend, shapes and data with which an engine is built, evaluated and timed."""

    prepared: StoreKey
    backend_config: BackendConfig = field(name="target")
    plugins: list[ContentDigest]
    batch_size: int | None
    shapes: dict[str, ShapeRange]
    samples: StoreKey | None
    reference: StoreKey | None
    timing: TimingSpec
    evaluation: EvaluationSpec | None = field(name="judging", default=None)  # that of `reference`


class BaselineSpec(StepSpec, frozen=True):
    kind = "baseline"
    engine: EngineSpec = field(name="bench")
    statistics: StoreKey | None
    converted: bool  # if so, the user has no ONNX file that matches the calibration caches

    @property
    def resources(self) -> StepResources:
        return StepResources.from_backend(self.engine.backend_config.backend)


class TrialSpec(StepSpec, frozen=True):
    kind = "trial"
    engine: EngineSpec = field(name="bench")
    statistics: StoreKey | None
    calib: CalibrationConfig
    cache: ContentDigest | None  # the user's calibration cache, which replaces calibration
    samples: CalibrationDataSpec | None
    keep_float: list[str]
    repair: StoreKey | None
    rank_layers: bool

    @property
    def resources(self) -> StepResources:
        return StepResources.from_backend(self.engine.backend_config.backend)
