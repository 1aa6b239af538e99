import numpy as np
import onnx
import pytest

from orchestrator.graph.graph import Graph
from orchestrator.quantization.plan import PrecisionPlan
from orchestrator.repair.equalization import FoldedEqualizationPass, SmoothingPass, find_smoothing_nodes
from orchestrator.repair.pipeline import create_context
from orchestrator.repair.state import RepairContext, RepairState, collect_tensor_histograms
from tests.repair.networks import (
    CHANNEL_SCALES,
    RELU,
    SILU,
    Network,
    build_imbalanced_network,
    build_network,
    sample_normal,
)

CONV_WEIGHTS = {
    "w1": sample_normal(8, 3, 1, 1) * CHANNEL_SCALES.reshape(-1, 1, 1, 1),
    "b": CHANNEL_SCALES,
    "w2": sample_normal(4, 8, 1, 1) / CHANNEL_SCALES[:, None, None],
}
MATRIX_WEIGHTS = {
    "w1": sample_normal(6, 8) * CHANNEL_SCALES,
    "b": CHANNEL_SCALES,
    "w2": sample_normal(8, 4) / CHANNEL_SCALES[:, None],
}
FOLDABLE_GRAPHS = {
    "pooling": ("a = Conv(x, w1, b) r = Relu(a) t = MaxPool<kernel_shape = [2, 2]>(r) y = Conv(t, w2)", 1),
    "residual with shared weights": ("a = Conv(x, w1, b) c = Conv(x, w1) t = Add(a, c) y = Conv(t, w2)", 1),
    "gated": (
        "a = Conv(x, w1, b) r = Relu(a) c = Conv(x, w1) m = GlobalAveragePool(c) g = Sigmoid(m) "
        "t = Mul(r, g) y = Conv(t, w2)",
        1,
    ),
    "batch norm": ("a = Conv(x, w1) t = BatchNormalization(a, b, b, b, b) y = Conv(t, w2)", 1),
    "gemm": ("a = Gemm(x, w1, b) t = LeakyRelu(a) y = Gemm(t, w2)", -1),
    "matmul and bias": ("a = MatMul(x, w1) c = Add(b, a) t = Relu(c) y = MatMul(t, w2)", -1),
    "layer norm": ("a = MatMul(x, w1) t = LayerNormalization(a, b, b) y = MatMul(t, w2)", -1),
}


def fold_scales(network: Network) -> tuple[RepairState, RepairContext]:
    context, _, _ = create_context(Graph(network.model), PrecisionPlan(), network.create_loader(64), None)
    return FoldedEqualizationPass().apply(RepairState(network.model), context), context


def measure_amax_ratio(network: Network, model: onnx.ModelProto, layer: str, axis: int) -> float:
    """Return the ratio of the largest to the smallest per-channel amax of the input of `layer`."""
    tensor = Graph(model).producers[layer].input[0]
    (histograms,) = collect_tensor_histograms(model, [tensor], network.create_loader(32), {tensor: axis})
    amax = histograms[tensor].per_channel_amax
    return float(amax.max() / amax.min())


def assert_same_function(network: Network, model: onnx.ModelProto) -> None:
    expected, actual = (network.compute_outputs(version, range(40, 44)) for version in (network.model, model))
    np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize(("body", "axis"), FOLDABLE_GRAPHS.values(), ids=FOLDABLE_GRAPHS)
def test_folding_equalizes_channels_and_preserves_function_and_nodes(body: str, axis: int) -> None:
    network = (
        build_network(body, (3, 4, 4), CONV_WEIGHTS)
        if axis == 1
        else build_network(body, (6,), MATRIX_WEIGHTS)
    )
    folded = fold_scales(network)[0].model
    assert (
        measure_amax_ratio(network, folded, "y", axis)
        < measure_amax_ratio(network, network.model, "y", axis) / 10
    )
    assert [node.name for node in folded.graph.node] == [node.name for node in network.model.graph.node]
    assert_same_function(network, folded)


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("a = Conv(x, w1) t = Tanh(a) y = Conv(t, w2)", "y"),
        ("t = Conv(x, w1) y = Conv(t, w2)", "y t"),
        ("t = Conv(x, w1) y = Conv(t, w2) z = Softmax<axis = 1>(t)", "y z"),
        ("t = Conv(x, w1) y = Conv(t, w2) z = ReduceMean<axes = [1]>(t)", "y z"),
    ],
)
def test_folding_is_skipped_when_it_would_change_the_function(body: str, outputs: str) -> None:
    state, _ = fold_scales(build_network(body, (3, 4, 4), CONV_WEIGHTS, outputs=outputs))
    assert not state.folded_tensors


def test_scales_fold_through_relu_but_need_div_after_silu() -> None:
    assert "active" in fold_scales(build_imbalanced_network(RELU))[0].folded_tensors
    network = build_imbalanced_network(SILU)
    state, context = fold_scales(network)
    smoothing_nodes = [
        node for node in find_smoothing_nodes(state, context) if node.layer_names == ["depthwise"]
    ]
    graph = Graph(SmoothingPass(smoothing_nodes).apply(state, context).model)
    assert graph.producers[graph.producers["depthwise"].input[0]].op_type == "Div"
    assert measure_amax_ratio(network, graph.model, "depthwise", 1) < 2
    assert_same_function(network, graph.model)


def test_smoothing_after_squeeze_and_excite_divides_the_gate() -> None:
    body = "a = Conv(x, w1) m = GlobalAveragePool(a) gate = Sigmoid(m) t = Mul(a, gate) y = Conv(t, w2)"
    network = build_network(body, (3, 4, 4), CONV_WEIGHTS)
    state, context = fold_scales(network)
    smoothed = SmoothingPass(find_smoothing_nodes(state, context)).apply(state, context)
    assert [node.input[0] for node in smoothed.model.graph.node if node.op_type == "Div"] == ["gate"]
    assert measure_amax_ratio(network, smoothed.model, "y", 1) < 20
    assert_same_function(network, smoothed.model)
    # The product keeps its name, but not its histogram.
    assert context.get_histograms(smoothed, ["t"])["t"].amax != context.get_histograms(state, ["t"])["t"].amax
