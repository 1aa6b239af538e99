"""The settings of an evaluation, and the choice of its Evaluator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from orchestrator.config.schema import DetectionConfig, RegressionConfig
from orchestrator.errors import ModelError
from orchestrator.evaluation.ctc import CtcEvaluator
from orchestrator.evaluation.detection import DetectionEvaluator
from orchestrator.evaluation.embedding import EmbeddingEvaluator
from orchestrator.evaluation.evaluator import Evaluator
from orchestrator.evaluation.outputs import DEFAULT_MIN_SQNR_DB
from orchestrator.evaluation.padding import PaddingMasker, is_nhwc
from orchestrator.evaluation.segmentation import SegmentationEvaluator
from orchestrator.evaluation.tokens import TokenClassificationEvaluator
from orchestrator.tensors import ModelSignature, TensorDict


@dataclass(frozen=True)
class EvaluationConfig:
    """The `model.*` settings that define a model's metrics, with plug-ins resolved to callables."""

    task: str = "auto"  # model.task, and "detection" for every detector
    outputs: Sequence[str] = ()  # model.outputs; empty selects all
    use_labels: bool = True
    detection: DetectionConfig | None = None
    ignore_index: int = 255
    decoder: Callable[[TensorDict], Any] | None = None
    metric_factory: Callable[[], Any] | None = None  # creates a new instance of model.metric
    class_names: list[str] | None = None  # the classes, the tags or CTC's vocabulary, in output order
    blank_index: int | None = None
    regression: RegressionConfig = field(default_factory=RegressionConfig)
    min_sqnr_db: float = DEFAULT_MIN_SQNR_DB

    @property
    def uses_raw_outputs(self) -> bool:
        """Whether a prediction is all of the outputs, as for classification, regression and model.metric."""
        return self.task in ("auto", "classification", "outputs", "regression")

    def select_outputs(self, outputs: TensorDict) -> TensorDict:
        """Return the outputs that model.outputs lists, in its order."""
        if unknown_names := [name for name in self.outputs if name not in outputs]:
            raise ModelError(f"model.outputs: expected one of {list(outputs)}, got '{unknown_names[0]}'.")
        return {name: outputs[name] for name in self.outputs or outputs}

    def create_masker(self, signature: ModelSignature) -> PaddingMasker:
        return PaddingMasker(signature, has_frames=self.task == "ctc")


def create_task_evaluator(
    config: EvaluationConfig, signature: ModelSignature, example_outputs: TensorDict
) -> Evaluator:
    """Return a new Evaluator for a task that does not use raw outputs.

    Args:
        config: the task and its settings.
        signature: the model's inputs and outputs.
        example_outputs: the float model's selected outputs for one sample.
    """
    match config.task:
        case "detection":
            return DetectionEvaluator(config.detection or DetectionConfig(), config.decoder, example_outputs)
        case "segmentation":
            return SegmentationEvaluator(
                example_outputs, config.ignore_index, channels_last=is_nhwc(signature)
            )
        case "token_classification":
            return TokenClassificationEvaluator(example_outputs, config.class_names)
        case "ctc":
            return CtcEvaluator(example_outputs, config.class_names, config.blank_index)
    assert config.task == "embedding"
    return EmbeddingEvaluator(example_outputs, config.create_masker(signature))
