import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node

from orchestrator.config.schema import DetectionConfig
from orchestrator.data.dataset import MemoryDataset
from orchestrator.data.loader import BatchLoader
from orchestrator.evaluation.evaluator import GroundTruth
from orchestrator.evaluation.factory import EvaluationConfig
from orchestrator.graph.signature import read_signature
from orchestrator.repair.budget import ErrorBudget
from orchestrator.repair.candidates import CandidateEvaluator
from orchestrator.repair.pipeline import repair_model
from orchestrator.repair.sensitivity import rank_layers
from orchestrator.repair.state import RepairState
from tests.models import make_model
from tests.repair.networks import build_network, sample_normal


def test_task_disagreement_is_100_minus_agreement_of_task_evaluator() -> None:
    network = build_network("y = Conv(x, w)", (3, 4, 4), {"w": sample_normal(2, 3, 1, 1)})
    state = RepairState(network.model, dynamic_ranges={"x": 60.0})
    evaluator = CandidateEvaluator(
        network.model, network.create_loader(8), None, EvaluationConfig("segmentation")
    )
    actual, expected = (
        network.compute_outputs(model, range(8)).argmax(axis=1)
        for model in (state.build_qdq_model(), network.model)
    )
    ious = [((actual == i) & (expected == i)).sum() / ((actual == i) | (expected == i)).sum() for i in (0, 1)]
    assert 0 < evaluator.evaluate_state(state).task_disagreement == pytest.approx(100 * (1 - np.mean(ious)))


def test_task_disagreement_is_none_when_float_model_detects_nothing() -> None:
    network = build_network("y = MatMul(x, w)", (4,), {"w": sample_normal(4, 4)})
    config = EvaluationConfig("detection", detection=DetectionConfig(), decoder=lambda outputs: [])
    evaluator = CandidateEvaluator(network.model, network.create_loader(4), None, config)
    assert (
        evaluator.evaluate_state(RepairState(network.model, dynamic_ranges={"x": 4.0})).task_disagreement
        is None
    )


class NegativeError:
    """Minus the largest error against an array label."""

    error = 0.0

    def update(self, outputs, reference, label):
        self.error = max(self.error, np.abs(outputs["y"][0] - label[:]).max())

    def compute(self):
        return -self.error


def test_task_drop_is_that_of_users_metric_on_calibration_labels() -> None:
    network = build_network("y = MatMul(x, w)", (4,), {"w": sample_normal(4, 4)})
    state = RepairState(network.model, dynamic_ranges={"x": 60.0})
    actual, expected = (
        network.compute_outputs(model, range(8)) for model in (state.build_qdq_model(), network.model)
    )
    config = EvaluationConfig(metric_factory=NegativeError)
    evaluator = CandidateEvaluator(
        network.model, network.create_loader(8), None, config, lambda i: GroundTruth(label_array=expected[i])
    )
    assert (
        0
        < evaluator.evaluate_state(state).task_drop
        == pytest.approx(np.abs(actual - expected).max(), rel=1e-4)
    )


def test_repair_falls_back_to_agreement_and_says_so_if_users_metric_needs_missing_labels() -> None:
    network = build_network("y = MatMul(x, w)", (4,), {"w": sample_normal(4, 4)})
    budget, config = (
        ErrorBudget(0, 0, "custom", fallback=ErrorBudget(50, 100)),
        EvaluationConfig(metric_factory=NegativeError),
    )
    dataset, signature = network.create_loader(16).dataset, read_signature(network.model)
    repaired = repair_model(network.model, dataset, range(16), signature, None, [], budget, config)
    assert "model.metric raised TypeError" in repaired.changes[-1]
    assert not repaired.plan.keep_float


def test_clipped_padding_adds_no_error_to_candidates_or_to_layer_ranking() -> None:
    model = make_model(
        [make_node("MatMul", ["x", "w"], ["y"], name="layer")],
        {"x": ["batch", "tokens", 8], "mask": (TensorProto.INT64, ["batch", "tokens"])},
        {"y": ["batch", "tokens", 4]},
        {"w": sample_normal(8, 4)},
    )
    signature, mask = read_signature(model), np.tile(np.arange(10) < 6, (8, 1))
    arrays = {"x": np.where(mask[..., None], sample_normal(8, 10, 8), 1000), "mask": mask}
    dataset, ranges = MemoryDataset("model.calib_data", arrays, signature.inputs), {"x": 4.0}
    evaluator = CandidateEvaluator(model, BatchLoader(dataset, range(8)), None)
    assert evaluator.evaluate_state(RepairState(model, dynamic_ranges=ranges)).sqnr_db > 30
    assert rank_layers(model, dataset, range(8), signature, None, ranges)[0].sqnr_db > 30
