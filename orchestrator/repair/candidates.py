"""Measuring a candidate's error on held-out calibration samples, by the measure that scores its trial."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import onnx

from orchestrator.data.loader import BatchLoader
from orchestrator.errors import ConfigError, DataError
from orchestrator.evaluation.custom import CustomMetricEvaluator
from orchestrator.evaluation.evaluator import Evaluator, GroundTruth, Prediction, run_evaluation
from orchestrator.evaluation.factory import EvaluationConfig, create_task_evaluator
from orchestrator.evaluation.metrics import find_agreement_metric
from orchestrator.evaluation.padding import read_padding
from orchestrator.graph.graph import Graph
from orchestrator.graph.signature import read_signature
from orchestrator.repair.budget import QuantizationError, list_compared_tensors, measure_error
from orchestrator.repair.state import RepairState
from orchestrator.runners.onnxruntime import OnnxRuntimeRunner
from orchestrator.tensors import Array, TensorDict

logger = logging.getLogger(__name__)

_MAX_REFERENCE_BYTES = 1 << 28


class CandidateEvaluator:
    """Measures the error of a state's Q/DQ model, on the samples whose float outputs fit in memory.

    With `evaluation_config`, the task's Evaluator or model.metric measures it too. `load_label` gives that
    metric the label for a sample index.

    Attributes:
        has_custom_metric: Whether model.metric can be computed on these samples.
        notes: Why it cannot, for the user.
    """

    def __init__(
        self,
        float_model: onnx.ModelProto,
        loader: BatchLoader,
        logits_output_index: int | None,
        evaluation_config: EvaluationConfig | None = None,
        load_label: Callable[[int], GroundTruth] = lambda _: GroundTruth(),
    ) -> None:
        graph, signature = Graph(float_model), read_signature(float_model)
        self._output_names, self._tensors = graph.outputs, list_compared_tensors(graph, logits_output_index)
        self._logits_output_index, self._config = logits_output_index, evaluation_config or EvaluationConfig()
        config, self._masker = self._config, self._config.create_masker(signature)
        runner = OnnxRuntimeRunner.from_model(float_model, self._tensors)
        example_batch = runner.run(loader.load_example())
        batch_bytes = sum(values.nbytes for values in example_batch.values())
        self._loader = loader.take_batches(max(1, _MAX_REFERENCE_BYTES // max(1, batch_bytes)))
        self._ground_truths = []
        for sample_index in self._loader.sample_indices:
            padding = read_padding(loader.dataset, sample_index)
            self._ground_truths.append(
                replace(load_label(sample_index), transform=padding.transform, token_mask=padding.token_mask)
            )
        example_outputs = self._select_task_outputs(loader.split_outputs(example_batch, 1)[0])
        self._create_evaluator: Callable[[], Evaluator] | None = None
        if config.metric_factory is not None:
            self._create_evaluator = partial(
                CustomMetricEvaluator, config.metric_factory, list(example_outputs), group_count=0
            )
        elif not config.uses_raw_outputs:
            self._create_evaluator = partial(create_task_evaluator, config, signature, example_outputs)
        self._float_tensors, self._float_predictions = self._run_model(runner)
        self.has_custom_metric, self.notes = config.metric_factory is not None, list[str]()
        if self.has_custom_metric:
            try:
                self._float_custom = self._compute_metrics(self._float_predictions)["custom"]
            except Exception as error:  # the user's code, which may need labels that calibration data lacks
                logger.info("model.metric failed on the calibration data", exc_info=True)
                self.has_custom_metric, self._create_evaluator = False, None
                self.notes.append(
                    f"Repair aimed at min_agreement, since model.metric raised {type(error).__name__} on the "
                    "calibration data. If it needs labels, add them to model.calib_data."
                )

    def evaluate_state(self, state: RepairState) -> QuantizationError:
        tensors, predictions = self._run_model(
            OnnxRuntimeRunner.from_model(state.build_qdq_model(), self._tensors)
        )
        error = measure_error(tensors, self._float_tensors, self._logits_output_index)
        if self._create_evaluator is None:
            return error
        # The float model finds nothing in these samples, or model.metric is not finite for this candidate.
        with suppress(DataError, ConfigError):
            metrics = self._compute_metrics(predictions)
            if self.has_custom_metric:
                return replace(error, task_drop=self._float_custom - metrics["custom"])
            if "cosine" in metrics:
                return replace(error, task_drop=metrics["drop"])
            if name := find_agreement_metric(metrics):
                return replace(error, task_disagreement=100 - metrics[name])
        return error

    def _compute_metrics(self, predictions: Sequence[Prediction]) -> dict[str, float]:
        assert self._create_evaluator is not None
        pairs = zip(predictions, self._float_predictions, strict=True)
        return run_evaluation(self._create_evaluator(), pairs, self._ground_truths.__getitem__).metrics

    def _select_task_outputs(self, tensors: TensorDict) -> TensorDict:
        return self._config.select_outputs({name: tensors[name] for name in self._output_names})

    def _run_model(self, runner: OnnxRuntimeRunner) -> tuple[list[list[Array]], list[Prediction]]:
        """Return each sample's compared tensors without padding and, if there is a task, its prediction."""
        evaluator = self._create_evaluator() if self._create_evaluator else None
        tensors, predictions = [], list[Prediction]()
        for ground_truth, outputs in zip(
            self._ground_truths, self._loader.run_by_sample(runner.run), strict=True
        ):
            compared_tensors = {name: outputs[name] for name in self._tensors}
            tensors.append(list(self._masker.mask_tensors(compared_tensors, ground_truth).values()))
            if evaluator is not None:
                predictions.append(evaluator.predict(self._select_task_outputs(outputs), ground_truth))
        return tensors, predictions
