import numpy as np
import onnx
import pytest

from orchestrator.graph.graph import Graph, copy_model
from orchestrator.quantization.formats import INT8
from orchestrator.quantization.placement import find_qdq_insertion_points
from orchestrator.quantization.plan import PrecisionPlan
from orchestrator.repair.candidates import CandidateEvaluator
from orchestrator.repair.pipeline import create_context
from orchestrator.repair.reconstruction import BiasSelectionPass, reconstruct_layers, round_weights
from orchestrator.repair.state import RepairState
from tests.repair.networks import build_network, sample_normal


@pytest.mark.parametrize("feature_count", [100, 1100])
def test_round_weights_beats_nearest_on_unseen_inputs_and_survives_requantization(feature_count: int) -> None:
    correlated_inputs = sample_normal(3000, 10) @ sample_normal(10, feature_count)
    inputs = (correlated_inputs + 0.1 * sample_normal(3000, feature_count))[None]
    weights = sample_normal(1, feature_count, 6)
    weights[..., 0] = 0
    scales = INT8.compute_weight_scales(weights[0], 1)
    rounded = round_weights(weights, inputs[:, :2500])
    error, nearest_error = (
        np.square(inputs[:, 2500:] @ (candidate - weights)).sum()
        for candidate in (rounded, np.rint(weights / scales) * scales)
    )
    assert error < nearest_error / 4
    np.testing.assert_allclose(INT8.compute_weight_scales(rounded[0], 1), scales, rtol=1e-6)
    np.testing.assert_allclose(rounded / scales, np.rint(rounded / scales), atol=1e-4)


@pytest.mark.parametrize("body", ["y = Gemm(r, w)", "y = Gemm(r, w, b)", "m = MatMul(r, w) y = Add(m, b)"])
def test_bias_correction_removes_mean_error(body: str) -> None:
    network = build_network(
        f"r = Relu(x) {body}", (16,), {"w": np.abs(sample_normal(16, 4)), "b": sample_normal(4)}
    )
    ranges, unseen_indices = {"r": 1.0}, range(96, 192)  # clipping shifts every output down

    def measure_mean_error(model: onnx.ModelProto) -> float:
        outputs = network.compute_outputs(
            RepairState(model, dynamic_ranges=ranges).build_qdq_model(), unseen_indices
        )
        return float(np.abs((outputs - network.compute_outputs(network.model, unseen_indices)).mean()))

    graph = Graph(copy_model(network.model))
    assert (
        len(reconstruct_layers(graph, find_qdq_insertion_points(graph), ranges, network.create_loader(96)))
        == 1
    )
    assert measure_mean_error(graph.model) < measure_mean_error(network.model) / 4


def test_bias_selection_reverts_harmful_last_correction_and_keeps_helpful_first() -> None:
    body, zeros, ones = "a = Gemm(x, w, first) y = Gemm(a, w, last)", np.zeros(4), np.ones(4)
    network = build_network(body, (4,), {"w": sample_normal(4, 4), "first": zeros, "last": zeros})
    corrected = build_network(body, (4,), {"w": sample_normal(4, 4), "first": zeros, "last": ones})
    state = RepairState(
        corrected.model, dynamic_ranges={"x": 4.0, "a": 12.0}, bias_corrections={"a": ones, "y": ones}
    )
    context, _, _ = create_context(Graph(network.model), PrecisionPlan(), network.create_loader(16), None)
    evaluator = CandidateEvaluator(network.model, network.create_loader(16), None)
    selected = BiasSelectionPass(evaluator).apply(state, context)
    assert list(selected.bias_corrections) == ["a"]
    np.testing.assert_allclose(
        network.compute_outputs(selected.model, range(4)), network.compute_outputs(network.model, range(4))
    )
