import numpy as np
import pytest

from orchestrator.graph.graph import Graph
from orchestrator.graph.layers import find_layers
from orchestrator.repair.linear import select_linear_layers
from tests.repair.networks import build_network, sample_normal

LAYERS = {
    "padded": ("Conv<pads = [1, 0, 2, 1], strides = [2, 1]>", (4, 6, 5), (6, 4, 3, 2)),
    "grouped and dilated": ("Conv<group = 2, dilations = [2, 1]>", (4, 6, 5), (6, 2, 2, 3)),
    "same upper": ('Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>', (4, 6, 5), (6, 4, 3, 2)),
    "same lower": ('Conv<auto_pad = "SAME_LOWER">', (4, 6, 5), (6, 4, 2, 2)),
    "1-D depthwise": ("Conv<group = 4>", (4, 9), (8, 1, 3)),
    "3-D": ("Conv", (2, 3, 4, 5), (6, 2, 2, 2, 3)),
    "gemm": ("Gemm", (4,), (4, 6)),
    "transposed gemm": ("Gemm<transB = 1>", (4,), (6, 4)),
    "matmul": ("MatMul", (3, 4), (4, 6)),
}


@pytest.mark.parametrize(("operator", "input_shape", "weight_shape"), LAYERS.values(), ids=LAYERS)
def test_patches_times_weights_equal_layer_output(
    operator: str, input_shape: tuple[int, ...], weight_shape: tuple[int, ...]
) -> None:
    network = build_network(f"y = {operator}(x, w)", input_shape, {"w": sample_normal(*weight_shape)})
    graph = Graph(network.model)
    (layer,) = select_linear_layers(graph, find_layers(graph))
    weights = layer.get_weights()
    products = layer.sample_patches([network.samples[:2]], 1000) @ weights.reshape(
        len(weights), -1, weights.shape[-1]
    )
    expected = np.moveaxis(network.compute_outputs(network.model, range(2)), layer.input_channel_axis, 0)
    actual = products.swapaxes(1, 2).reshape(len(expected), -1)
    np.testing.assert_allclose(np.sort(actual), np.sort(expected.reshape(len(expected), -1)), atol=1e-5)
    layer.set_weights(weights)
    np.testing.assert_array_equal(graph.get_array(layer.node.input[1]), sample_normal(*weight_shape))
