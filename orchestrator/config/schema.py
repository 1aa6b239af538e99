"""The type and default of every setting. docs/configuration.md documents them.

Field names are the users' keys, and are hashed into store keys. A new field of a class that a step's spec
embeds has the default UNSET, which is not hashed, so that existing keys stay valid.
"""

from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, UnsetType

PositiveInt = Annotated[int, Meta(ge=1)]
NonNegativeInt = Annotated[int, Meta(ge=0)]
PositiveFloat = Annotated[float, Meta(gt=0)]
Percent = Annotated[float, Meta(ge=0, le=100)]
NonEmptyStr = Annotated[str, Meta(min_length=1)]

Algorithm = Literal["minmax", "entropy2", "percentile", "mse", "entropy", "legacy"]
BoxLayout = Literal["yolov5", "yolov8", "yolov10", "ssd", "rcnn", "tensorflow", "detr", "rtdetr"]
BackendName = Literal["auto", "tensorrt", "onnxruntime", "simulate"]
ExecutorName = Literal["local", "ray", "slurm"]
TaskName = Literal[
    "auto", "classification", "detection", "segmentation", "embedding", "outputs",
    "token_classification", "ctc", "regression",
]  # fmt: skip
TacticSource = Literal["cublas", "cublas_lt", "cudnn", "edge_mask_convolutions", "jit_convolutions"]

DEFAULT_OUTPUT_DIR = "outputs"
NATIVE_ALGORITHMS = ("legacy", "entropy", "entropy2", "minmax")  # those that TensorRT has a calibrator for
PLUGIN_SETTINGS = ("reader", "decoder", "metric")  # the fields of ModelConfig that name user code
DERIVED_INPUTS = ("im_info", "size", "original_size", "scale_factor")  # computed from each image


@dataclass(frozen=True)
class PreprocessConfig:
    """Image preprocessing: resize, convert the color format, then compute (x / divisor - mean) / std."""

    # A list, because msgspec corrupts memory on a union of a bounded number and a fixed-length tuple.
    size: PositiveInt | Annotated[list[PositiveInt], Meta(min_length=2, max_length=2)] | None = None
    resize: Literal["stretch", "crop", "letterbox"] = "stretch"
    crop_fraction: Annotated[float, Meta(gt=0, le=1)] = 1.0
    pad_value: Annotated[int, Meta(ge=0, le=255)] = 0
    align: Literal["center", "top_left"] = "center"
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos", "opencv"] = "bilinear"
    color: Literal["rgb", "bgr", "gray"] = "rgb"
    divisor: PositiveFloat = 1.0
    mean: float | list[float] = 0.0
    std: PositiveFloat | list[PositiveFloat] = 1.0
    layout: Literal["nchw", "nhwc"] = "nchw"
    inputs: dict[str, str | float | list[float]] = field(default_factory=dict)  # non-image inputs


@dataclass(frozen=True)
class TokenizerConfig:
    tokenizer: NonEmptyStr | None = None
    max_length: Annotated[int, Meta(ge=4, le=1 << 20)] | None = None
    pad: bool = True
    columns: list[NonEmptyStr | PositiveInt] = field(default_factory=list)


@dataclass(frozen=True)
class TableConfig:
    """How to read a list of samples or a table of texts, where the file is ambiguous."""

    label_column: NonEmptyStr | PositiveInt | None = None
    quoting: Literal["csv", "none"] | None = None
    whole_lines: bool = False
    total_row: bool | None = None


@dataclass(frozen=True)
class DetectionConfig:
    """The decoding of a detector's outputs into boxes."""

    layout: BoxLayout | None = None
    units: Literal["pixels", "fractions", "original"] | None = None
    class_ids: Literal["from_0", "from_1", "coco91"] | list[NonNegativeInt] | None = None
    nms_iou: Annotated[float, Meta(gt=0, le=1)] = 0.7
    confidence: Annotated[float, Meta(gt=0, le=1)] = 0.25
    label_format: Literal["polygons", "pose"] | UnsetType | None = UNSET


@dataclass(frozen=True)
class RegressionConfig:
    """How a regression model's output is compared with its targets."""

    metric: Literal["psnr", "relative_error"] | None = None
    output_range: Annotated[list[float], Meta(min_length=2, max_length=2)] | None = None


@dataclass(frozen=True)
class ShapeRange:
    """One input's optimization profile. Each shape includes the batch axis."""

    min: list[PositiveInt]
    max: list[PositiveInt]
    opt: list[PositiveInt] | None = None


@dataclass(frozen=True)
class ConversionConfig:
    """Options for converting a model from another framework to ONNX."""

    weights: NonEmptyStr | None = None
    inputs: list[NonEmptyStr] = field(default_factory=list)
    outputs: list[NonEmptyStr] = field(default_factory=list)
    signature: NonEmptyStr | None = None
    trust_remote_code: bool = False


@dataclass(frozen=True)
class ModelConfig:
    """A model with its datasets, preprocessing and task."""

    path: NonEmptyStr
    calib_data: NonEmptyStr | None = None
    eval_data: NonEmptyStr | None = None
    name: NonEmptyStr | None = None
    preprocess: PreprocessConfig | None = None
    text: TokenizerConfig | None = None
    task: TaskName = "auto"
    outputs: list[NonEmptyStr] = field(default_factory=list)
    detection: DetectionConfig | None = None
    annotations: NonEmptyStr | None = None
    ignore_index: int = 255
    labels: bool = True
    classes: NonEmptyStr | None = None
    eval_size: PositiveInt | None = None
    holdout: Annotated[float, Meta(gt=0, lt=1)] = 0.25
    keep_float: list[NonEmptyStr] = field(default_factory=list)
    plugins: list[NonEmptyStr] = field(default_factory=list)
    shapes: dict[str, ShapeRange] = field(default_factory=dict)
    # Plug-ins: each is a `_target_` with its arguments.
    reader: dict[str, Any] | None = None
    decoder: dict[str, Any] | None = None
    metric: dict[str, Any] | None = None
    convert: ConversionConfig | None = None
    table: TableConfig | None = None
    min_sqnr_db: float = 20.0  # the SQNR at which an output agrees with the float model's
    tags: list[NonEmptyStr] = field(default_factory=list)  # token classes in output order
    blank_index: int | None = None
    regression: RegressionConfig | None = None
    # Not a setting: the fields of `preprocess` that are unset, and default to a PyTorch model's own values.
    inherited_preprocess_fields: tuple[str, ...] = ()

    @property
    def is_detector(self) -> bool:
        return self.task == "detection" or (self.task == "auto" and bool(self.detection or self.decoder))


@dataclass(frozen=True)
class CalibrationConfig:
    algo: Algorithm = "minmax"
    size: PositiveInt | None = None
    batch_size: PositiveInt | None = None
    seed: NonNegativeInt = 0
    percentile: Annotated[float, Meta(gt=0, le=100)] = 99.99
    native: bool = False
    cache: NonEmptyStr | None = None
    cache_version: Annotated[str, Meta(pattern=r"^\d+\.\d+(\.\d+){0,2}$")] | None = None


@dataclass(frozen=True)
class TensorRTConfig:
    mode: Literal["explicit", "implicit"] = "explicit"
    strongly_typed: bool | None = None
    workspace_mb: PositiveInt | None = None
    optimization_level: Annotated[int, Meta(ge=0, le=5)] | None = None
    dla_core: NonNegativeInt | None = None
    refit: bool = True
    tactic_sources: list[TacticSource] = field(
        default_factory=lambda: ["edge_mask_convolutions", "jit_convolutions"]
    )


@dataclass(frozen=True)
class OnnxRuntimeConfig:
    threads: PositiveInt = 1


@dataclass(frozen=True)
class LatencyConfig:
    seconds: PositiveFloat = 0.5
    fresh: bool = False
    cuda_graph: bool = True


@dataclass(frozen=True)
class GatesConfig:
    enabled: bool | None = None
    accuracy_points: Percent = 0.5
    latency_percent: PositiveFloat = 10.0


@dataclass(frozen=True)
class MlflowConfig:
    tracking_uri: NonEmptyStr | None = None
    experiment: NonEmptyStr = "int8-calibration"


@dataclass(frozen=True)
class ClusterConfig:
    """The resources that each step requests from Ray or Slurm."""

    cpus: PositiveInt = 2
    memory_gb: PositiveFloat | None = None
    gpu_type: NonEmptyStr | None = None
    address: NonEmptyStr | None = None
    partition: NonEmptyStr | None = None
    account: NonEmptyStr | None = None
    qos: NonEmptyStr | None = None
    constraint: NonEmptyStr | None = None
    minutes: PositiveInt | None = None


@dataclass(frozen=True)
class TrialConfig:
    """One trial as requested. The planner resolves what depends on the machine, such as backend=auto."""

    model: ModelConfig
    batch_size: PositiveInt | None = None
    calib: CalibrationConfig = field(default_factory=CalibrationConfig)
    backend: BackendName = "auto"
    max_drop: Percent = 1.0
    min_agreement: Percent = 95.0
    repair: Literal["auto", "never", "always"] = "auto"
    rank_layers: bool = False
    tensorrt: TensorRTConfig = field(default_factory=TensorRTConfig)
    onnxruntime: OnnxRuntimeConfig = field(default_factory=OnnxRuntimeConfig)
    latency: LatencyConfig = field(default_factory=LatencyConfig)


@dataclass(frozen=True)
class SweepConfig:
    """The trials of a sweep, and the settings that apply to all of them."""

    trials: list[TrialConfig] = field(default_factory=list)
    gates: GatesConfig = field(default_factory=GatesConfig)
    executor: ExecutorName = "local"
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    jobs: PositiveInt | None = None
    timeout: PositiveFloat = 3600.0
    lock_timeout: PositiveFloat | None = None
    output_dir: NonEmptyStr = DEFAULT_OUTPUT_DIR
    mlflow: MlflowConfig = field(default_factory=MlflowConfig)
    # Not a setting: the secrets that interpolations put into the settings, as in `redaction.Secrets`.
    secrets: dict[str, str] = field(default_factory=dict, repr=False, compare=False)


SWEEP_SETTINGS = tuple(
    setting.name for setting in fields(SweepConfig) if setting.name not in ("trials", "secrets")
)
