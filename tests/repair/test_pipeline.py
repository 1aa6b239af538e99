from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx
import pytest

from orchestrator.evaluation.factory import EvaluationConfig
from orchestrator.evaluation.outputs import compute_energies
from orchestrator.graph.graph import Graph, copy_model
from orchestrator.quantization.formats import INT8, compute_sqnr_db
from orchestrator.quantization.integer_kernels import quantize_for_onnxruntime
from orchestrator.quantization.plan import PrecisionPlan
from orchestrator.repair import reconstruction
from orchestrator.repair.budget import ErrorBudget
from orchestrator.repair.pipeline import RepairedModel, repair_model
from orchestrator.repair.state import RepairState
from orchestrator.runners.onnxruntime import OnnxRuntimeRunner
from tests.repair.networks import RELU, SILU, Network, build_imbalanced_network, build_network, sample_normal

UNSEEN_INDICES = range(128, 192)
EDGE_CASE_GRAPHS = {
    "one layer": "y = MatMul(x, w)",
    "all-zero tensor": "a = MatMul(x, zero) r = Relu(a) b = MatMul(r, w) c = MatMul(x, w) y = Add(b, c)",
    "weights of 1e-9": "a = MatMul(x, tiny) b = MatMul(a, w) c = MatMul(x, w) y = Add(b, c)",
    "weights on the left": "a = MatMul(w, x) y = MatMul(a, w)",
    "masked attention": "q = MatMul(x, w) s = MatMul(q, x) m = Add(s, mask) p = Softmax(m) y = MatMul(p, x)",
    "sequence live across a layer": """
        parts = SplitToSequence<axis = 1>(x) a = MatMul(x, w)
        b = ConcatFromSequence<axis = 1>(parts) y = Add(a, b)""",
    "subgraph with implicit inputs": """
        a = MatMul(x, w) b = MatMul(a, w) top = ReduceMax<keepdims = 0>(x) low = ReduceMin<keepdims = 0>(x)
        wide = Greater(top, low)
        y = If<then_branch = t () => (float[N, 4, 4] p) { p = Add(a, b) },
               else_branch = e () => (float[N, 4, 4] q) { q = Identity(a) }>(wide)""",
}


def repair_network(
    network: Network,
    sample_count: int = 64,
    keep_float: Sequence[str] = (),
    logits_output_index: int | None = None,
    budget: ErrorBudget | None = None,
) -> RepairedModel:
    budget = budget or ErrorBudget.from_agreement(95, max_drop=1)
    return repair_model(
        network.model,
        network,
        range(sample_count),
        network.signature,
        logits_output_index,
        keep_float,
        budget,
    )


def build_qdq_model(repaired: RepairedModel) -> onnx.ModelProto:
    return RepairState(repaired.model, repaired.plan, repaired.dynamic_ranges).build_qdq_model()


def measure_model_sqnr(network: Network, model: onnx.ModelProto) -> float:
    outputs, references = (
        network.compute_outputs(version, UNSEEN_INDICES) for version in (model, network.model)
    )
    return compute_sqnr_db(*compute_energies(outputs, references))


def measure_sqnr(network: Network, repaired: RepairedModel) -> float:
    return measure_model_sqnr(network, build_qdq_model(repaired))


def has_div(repaired: RepairedModel) -> bool:
    return any(node.op_type == "Div" for node in repaired.model.graph.node)


def test_relu_network_is_repaired_by_folding_only() -> None:
    network = build_imbalanced_network(RELU)
    original_bytes = network.model.SerializeToString()
    repaired = repair_network(network)
    assert repaired.ranking[0].name == "depthwise"
    assert repaired.ranking[0].sqnr_db < 15 < 25 < measure_sqnr(network, repaired)
    assert not repaired.plan.keep_float
    assert not has_div(repaired)
    assert "folded into the weights" in repaired.changes[0]
    assert (
        set(repaired.dynamic_ranges)
        == set(repaired.histograms)
        == set(Graph(repaired.model).list_activations())
    )
    assert network.model.SerializeToString() == original_bytes
    integer_model = quantize_for_onnxruntime(
        copy_model(repaired.model), repaired.dynamic_ranges, PrecisionPlan(), INT8
    )
    assert measure_model_sqnr(network, integer_model) > 20


def test_small_depthwise_layer_after_silu_falls_back_to_float() -> None:
    network = build_imbalanced_network(SILU)
    repaired = repair_network(network)
    assert repaired.plan.keep_float == ["depthwise"]
    assert not has_div(repaired)
    assert repaired.changes[-1] == "Left 1 layer in float, with 8.0% of the multiply-adds."
    assert measure_sqnr(network, repaired) > 25


def test_div_is_inserted_when_keep_float_exhausts_float_percent() -> None:
    network = build_imbalanced_network(SILU)
    repaired = repair_network(network, keep_float=["Gemm"])
    assert repaired.plan.keep_float == ["Gemm"]
    assert has_div(repaired)
    assert measure_sqnr(network, repaired) > 25


def test_min_int8_percent_is_relaxed_when_nothing_else_meets_budget() -> None:
    # ConvTranspose cannot be equalized, and has a third of the MACs.
    scales, weights = np.geomspace(1, 1000, 8).reshape(-1, 1, 1, 1), sample_normal(8, 8, 1, 1)
    network = build_network(
        "a = Conv(x, w1) up = ConvTranspose(a, w2) y = Conv(up, w3)",
        (8, 3, 3),
        {"w1": weights * scales, "w2": weights / scales, "w3": weights},
    )
    repaired = repair_network(network)
    assert repaired.plan.keep_float == ["up"]
    assert measure_sqnr(network, repaired) > 25


def test_larger_budget_gives_fewer_changes() -> None:
    network = build_imbalanced_network(SILU, np.geomspace(1, 30, 8))
    lenient = repair_network(network, logits_output_index=0, budget=ErrorBudget.from_agreement(0, 50))
    assert not lenient.plan.keep_float
    assert not has_div(lenient)
    assert (
        measure_sqnr(network, repair_network(network, logits_output_index=0))
        > measure_sqnr(network, lenient) + 3
    )


def test_original_model_is_returned_when_every_candidate_is_worse(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(reconstruction, "round_weights", lambda weights, inputs: -weights[:, ::-1])
    network = build_imbalanced_network(RELU, np.ones(8))
    repaired = repair_network(network)
    assert repaired.model == network.model
    assert repaired.changes == ["The model is unchanged: no repair pass improved on minmax ranges."]
    assert repaired.dynamic_ranges["x"] == np.abs(network.samples[:64]).max()


def test_repair_is_deterministic_and_reads_only_sample_indices() -> None:
    network = build_imbalanced_network(SILU)
    first = repair_network(network, sample_count=8)
    network.samples = network.samples[:8]
    second = repair_network(network, sample_count=8)
    assert (first.model, first.dynamic_ranges, first.ranking) == (
        second.model,
        second.dynamic_ranges,
        second.ranking,
    )


def test_repair_succeeds_when_fixed_batch_size_does_not_divide_sample_count() -> None:
    network = build_imbalanced_network(RELU, batch_size=4)
    qdq_model = build_qdq_model(repair_network(network, sample_count=27, logits_output_index=0))
    inputs = {"x": network.samples[100:104]}
    outputs, references = (
        OnnxRuntimeRunner.from_model(model).run(inputs)["y"] for model in (qdq_model, network.model)
    )
    assert compute_sqnr_db(*compute_energies(outputs, references)) > 20


@pytest.mark.parametrize("body", EDGE_CASE_GRAPHS.values(), ids=EDGE_CASE_GRAPHS)
def test_every_pass_handles_edge_case_graph(body: str) -> None:
    weights, mask = sample_normal(4, 4), np.array([0, 0, 0, -np.inf])
    network = build_network(
        body, (4, 4), {"w": weights, "zero": 0 * weights, "tiny": 1e-9 * weights, "mask": mask}
    )
    unreachable_budget = ErrorBudget.from_agreement(95, max_drop=0)
    repaired = repair_network(network, sample_count=32, logits_output_index=0, budget=unreachable_budget)
    assert np.isfinite(list(repaired.dynamic_ranges.values())).all()
    assert measure_sqnr(network, repaired) > 20


def test_embedding_repair_stops_when_cosine_budget_is_met() -> None:
    network = build_imbalanced_network(SILU)

    def count_float_layers(max_drop: float) -> int:
        repaired = repair_network(network, budget=ErrorBudget.from_cosine(max_drop))
        actual, expected = (
            network.compute_outputs(model, UNSEEN_INDICES).reshape(len(UNSEEN_INDICES), -1)
            for model in (build_qdq_model(repaired), network.model)
        )
        cosines = (
            (actual * expected).sum(axis=1)
            / np.linalg.norm(actual, axis=1)
            / np.linalg.norm(expected, axis=1)
        )
        assert 100 * (1 - cosines.mean()) <= max_drop
        return len(repaired.plan.keep_float)

    assert count_float_layers(20) < count_float_layers(1) < count_float_layers(0.02)


def test_users_metric_decides_how_far_repair_goes() -> None:
    network = build_imbalanced_network(SILU, np.geomspace(1, 30, 8))

    class WeightedError:
        def __init__(self, weight: float) -> None:
            self.weight, self.error = weight, 0.0

        def update(self, outputs: dict, reference: dict, label: None) -> None:
            self.error += np.abs(outputs["y"] - reference["y"]).mean()

        def compute(self) -> float:
            return -self.weight * self.error

    budget = ErrorBudget(0.5, 1, "custom", fallback=ErrorBudget.from_agreement(95))
    lenient, strict = (
        repair_model(network.model, network, range(64), network.signature, None, [], budget, config)
        for config in (
            EvaluationConfig(metric_factory=partial(WeightedError, weight)) for weight in (0, 1000)
        )
    )
    assert not lenient.plan.keep_float
    assert measure_sqnr(network, strict) > measure_sqnr(network, lenient) + 3
