import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper
from onnx.helper import make_node

from orchestrator.errors import ModelError
from orchestrator.graph.graph import Graph
from orchestrator.graph.layers import count_macs, find_comparable_outputs, find_concatenated_tail, find_layers
from orchestrator.graph.signature import read_signature
from orchestrator.quantization.prepare import prepare_model
from orchestrator.repair.sensitivity import rank_layers
from orchestrator.runners.onnxruntime import OnnxRuntimeRunner
from tests.graph.cases import make_top_k_detector
from tests.models import make_model
from tests.quantization.helpers import calibrate_minmax, prepare_case, split_samples


def test_find_layers_raises_when_model_has_no_layer():
    model = make_model([make_node("Relu", ["x"], ["y"])], {"x": ["n", 2]}, {"y": ["n", 2]})
    with pytest.raises(ModelError, match="nothing to quantize"):
        find_layers(Graph(prepare_model(model)))


def test_count_macs_uses_runtime_shapes_for_every_layer_type():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        net (float[N, 4, H, W] x) => (float[A, B] z) {
            grouped = Conv<group = 2>(x, w)
            up = ConvTranspose<strides = [2, 2]>(grouped, t)
            scores = MatMul(up, up)
            flat = Flatten<axis = 3>(scores)
            z = Gemm<transA = 1>(flat, g)
        }""")
    shapes = {"w": (6, 2, 3, 3), "t": (6, 5, 2, 2), "g": (30, 7)}
    model.graph.initializer.extend(
        numpy_helper.from_array(np.ones(shape, np.float32), name) for name, shape in shapes.items()
    )
    graph, inputs = Graph(prepare_model(model)), {"x": np.ones((1, 4, 5, 5), np.float32)}
    activations = OnnxRuntimeRunner.from_model(graph.model, graph.list_activations()).run(inputs)
    mac_counts = count_macs(graph, inputs | activations)
    assert list(mac_counts.values()) == [6 * 9 * 18, 6 * 9 * 20, 5 * 6 * 6 * 6, 6 * 7 * 30]


def test_comparable_outputs_are_head_outputs_when_outputs_are_selected_by_score():
    assert find_comparable_outputs(Graph(prepare_model(make_top_k_detector()))) == ["logits", "offsets"]
    assert find_comparable_outputs(prepare_case("classifier")) == ["y"]


def test_rank_layers_does_not_count_reordered_detections_as_noise():
    model, inputs, ranges = calibrate_minmax(make_top_k_detector())
    ranking = rank_layers(model, split_samples(inputs), range(8), read_signature(model), None, ranges)
    assert min(layer.sqnr_db for layer in ranking) > 30


def test_concatenated_tail_is_empty_for_classifier():
    assert not find_concatenated_tail(prepare_case("classifier"))
