import numpy as np
import pytest

from orchestrator.graph.graph import Graph
from orchestrator.quantization.plan import resolve_precision_plan
from orchestrator.repair.budget import measure_error
from orchestrator.repair.sensitivity import LayerSensitivity, rank_layers
from orchestrator.repair.state import RepairState, collect_tensor_histograms
from tests.repair.networks import SILU, Network, build_imbalanced_network, build_network, sample_normal

SAMPLE_INDICES = range(16)


def rank_with_minmax(
    network: Network, keep_float: list[str]
) -> tuple[list[LayerSensitivity], dict[str, float]]:
    graph, loader = Graph(network.model), network.create_loader(len(SAMPLE_INDICES))
    (histograms,) = collect_tensor_histograms(network.model, graph.list_activations(), loader)
    ranges = {name: histogram.amax for name, histogram in histograms.items()}
    plan = resolve_precision_plan(graph, keep_float)
    return rank_layers(network.model, network, SAMPLE_INDICES, network.signature, None, ranges, plan), ranges


def test_ranking_starts_with_most_sensitive_layer_and_omits_float_layers() -> None:
    ranking, _ = rank_with_minmax(build_imbalanced_network(SILU), ["Gemm"])
    assert (ranking[0].name, ranking[0].operator) == ("depthwise", "Conv")
    assert ranking[0].noise_percent > 90
    assert ranking[0].multiply_adds_percent == pytest.approx(100 * 1152 / (3456 + 1152 + 9216 + 640))
    assert {layer.name for layer in ranking} == {"wide", "depthwise", "mixed"}


def test_layer_sqnr_equals_that_of_whole_model_with_only_that_layer_quantized() -> None:
    body = "a = Conv(x, w) r = Relu(a) b = Conv(r, w) s = Add(b, a) y = Conv(s, w)"
    network = build_network(body, (4, 3, 3), {"w": sample_normal(4, 4, 1, 1)})
    ranking, ranges = rank_with_minmax(network, [])
    assert len(ranking) == 3
    for layer in ranking:
        plan = resolve_precision_plan(Graph(network.model), sorted({"a", "b", "y"} - {layer.name}))
        qdq_model = RepairState(network.model, plan, ranges).build_qdq_model()
        outputs, references = (
            network.compute_outputs(model, SAMPLE_INDICES)[:, np.newaxis]
            for model in (qdq_model, network.model)
        )
        assert layer.sqnr_db == pytest.approx(measure_error(outputs, references, None).sqnr_db, abs=0.1)
