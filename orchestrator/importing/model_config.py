"""A model's config.json, from which its task and its kind of input are inferred."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from orchestrator.config.model_source import ModelKind
from orchestrator.config.schema import BoxLayout, DetectionConfig, ModelConfig, TokenizerConfig
from orchestrator.errors import ModelError


class ModelHead(NamedTuple):
    auto_class: str  # the transformers class that loads the model
    output_names: list[str]


HEADS_BY_SUFFIX = {
    "ForSequenceClassification": ModelHead("AutoModelForSequenceClassification", ["logits"]),
    "ForTokenClassification": ModelHead("AutoModelForTokenClassification", ["logits"]),
    "ForQuestionAnswering": ModelHead("AutoModelForQuestionAnswering", ["start_logits", "end_logits"]),
    "ForImageClassification": ModelHead("AutoModelForImageClassification", ["logits"]),
    "WithTeacher": ModelHead("AutoModelForImageClassification", ["logits"]),
    "ForObjectDetection": ModelHead("AutoModelForObjectDetection", ["logits", "pred_boxes"]),
    "ForSemanticSegmentation": ModelHead("AutoModelForSemanticSegmentation", ["logits"]),
}
ENCODER_HEAD = ModelHead("AutoModel", ["last_hidden_state"])
_SOFTMAX_DETECTORS = ("detr", "table-transformer", "yolos")


@dataclass(frozen=True)
class HubModelConfig:
    """The fields of config.json that are used."""

    architectures: list[str] | None = None
    model_type: str = ""
    vocab_size: int | None = None
    id2label: dict[str, Any] = field(default_factory=dict)
    num_classes: int | None = None  # timm only

    @property
    def architecture(self) -> str:
        return (self.architectures or ["Model"])[0]

    @property
    def head_suffix(self) -> str | None:
        """The key in `HEADS_BY_SUFFIX` with which the architecture's name ends."""
        return next((suffix for suffix in HEADS_BY_SUFFIX if self.architecture.endswith(suffix)), None)

    @property
    def is_encoder(self) -> bool:
        name = self.architecture
        return name.endswith(("Model", "ForMaskedLM", "ForPreTraining")) and "LMHead" not in name

    def list_class_names(self) -> list[str]:
        """Return the values of `id2label` in output order. Empty unless its keys are 0, 1, 2 and so on."""
        names = [self.id2label.get(str(index)) for index in range(len(self.id2label))]
        return [str(name) for name in names] if all(name not in (None, "") for name in names) else []


def read_hub_config(path: Path) -> HubModelConfig:
    try:
        return msgspec.json.decode(path.read_bytes(), type=HubModelConfig)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ModelError(f"{path} cannot be read: {error}") from None


def apply_hub_config(model: ModelConfig, hub_config: HubModelConfig, kind: ModelKind) -> ModelConfig:
    """Return `model` with its unset task, text and detection settings inferred from `hub_config`."""
    if kind == "timm":
        is_task_unset = model.task == "auto" and not (model.metric or model.is_detector)
        return replace(model, task="embedding") if is_task_unset and hub_config.num_classes == 0 else model
    needs_export = kind == "transformers"
    if needs_export and not (hub_config.head_suffix or hub_config.is_encoder):
        raise ModelError(
            f"model.path: a {hub_config.architecture} cannot be exported by name, as encoders, classifiers, "
            "detectors and segmenters can. Export it to ONNX, and give that file."
        )
    if hub_config.vocab_size and not (model.text or model.preprocess or model.reader):
        model = replace(model, text=TokenizerConfig())
    if model.metric or model.decoder:
        return model
    if hub_config.head_suffix == "ForObjectDetection" and model.task in ("auto", "detection"):
        return replace(model, detection=_infer_detection_config(model, hub_config))
    is_task_unset = model.task == "auto" and not model.detection
    if is_task_unset and hub_config.head_suffix == "ForTokenClassification":
        model = replace(model, task="token_classification")
    if model.task == "token_classification":
        return model if model.tags or model.classes else replace(model, tags=hub_config.list_class_names())
    if is_task_unset:
        if hub_config.head_suffix == "ForSemanticSegmentation":
            return replace(model, task="segmentation")
        if hub_config.is_encoder and (needs_export or hub_config.architectures):
            return replace(model, task="embedding")
    return model


def _infer_detection_config(model: ModelConfig, hub_config: HubModelConfig) -> DetectionConfig:
    detection = model.detection or DetectionConfig()
    layout: BoxLayout = "detr" if hub_config.model_type in _SOFTMAX_DETECTORS else "rtdetr"
    # YOLO labels number COCO's 80 classes from 0, whereas such a model outputs COCO's category ids.
    has_coco_ids = (hub_config.id2label.get("1"), hub_config.id2label.get("90")) == ("person", "toothbrush")
    needs_coco91 = has_coco_ids and model.annotations and Path(model.annotations).is_dir()
    return replace(
        detection,
        layout=detection.layout or layout,
        class_ids=detection.class_ids or ("coco91" if needs_coco91 else None),
    )
