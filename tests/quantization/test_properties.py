"""Properties that must hold for any model, checked on seeded random models."""

import numpy as np
import onnx
import pytest

from orchestrator.backends.onnxruntime import detect_weight_levels
from orchestrator.graph.decomposition import decompose_unsupported_ops
from orchestrator.graph.files import save_model
from orchestrator.graph.graph import Graph, copy_model
from orchestrator.quantization.cache import CalibrationCache, read_cache
from orchestrator.quantization.formats import WEIGHT_FORMATS
from orchestrator.quantization.fp16 import convert_to_fp16, find_fp32_nodes
from orchestrator.quantization.integer_kernels import quantize_for_onnxruntime
from orchestrator.quantization.placement import find_qdq_insertion_points
from orchestrator.quantization.plan import PrecisionPlan
from orchestrator.quantization.qdq import compute_quant_params, insert_qdq
from orchestrator.quantization.quantize import match_cache_to_graph
from orchestrator.runners.onnxruntime import OnnxRuntimeRunner
from tests.graph.cases import compute_relative_error
from tests.graph.random_graphs import make_random_model
from tests.quantization.helpers import calibrate_minmax, create_qdq_model


@pytest.fixture(scope="module", params=range(40))
def random_case(request):
    """A prepared model, its ranges, and a function that validates a rewrite and returns its error."""
    original = make_random_model(request.param)
    model, inputs, ranges = calibrate_minmax(original)
    for node in original.graph.node:
        node.name = ""  # ONNX Runtime rejects duplicate node names, which TensorRT accepts
    expected = OnnxRuntimeRunner.from_model(original).run(inputs)

    def measure_error(rewritten, runner=None):
        onnx.checker.check_model(rewritten, full_check=True)
        actual = (runner or OnnxRuntimeRunner.from_model(rewritten)).run(inputs)
        assert {name: (values.dtype, values.shape) for name, values in actual.items()} == {
            name: (values.dtype, values.shape) for name, values in expected.items()
        }
        return np.max([compute_relative_error(actual[name], expected[name]) for name in expected])

    return model, ranges, measure_error


def test_qdq_model_is_valid_and_accurate_in_fp32_and_fp16(random_case):
    model, ranges, measure_error = random_case
    qdq_model = create_qdq_model(model, ranges)
    assert 0 < measure_error(qdq_model) < 0.1
    assert measure_error(convert_to_fp16(qdq_model, find_fp32_nodes(Graph(model), ranges))) < 0.1


@pytest.mark.parametrize("equalize", [False, True])
def test_integer_model_is_valid_and_accurate(random_case, equalize, tmp_path):
    model, ranges, measure_error = random_case
    graph = Graph(model)
    conv_outputs = [node.output[0] for node in graph.nodes if node.op_type == "Conv" and equalize]
    per_channel_amax = {
        name: np.full(graph.get_shape(name)[1], ranges[name], np.float32) for name in conv_outputs
    }
    weight_format = WEIGHT_FORMATS[detect_weight_levels()]
    integer_model = quantize_for_onnxruntime(
        copy_model(model), ranges, PrecisionPlan(), weight_format, per_channel_amax
    )
    runner = OnnxRuntimeRunner(save_model(integer_model, tmp_path / "net.onnx"), integer_kernels=True)
    assert 0 < measure_error(integer_model, runner) < 0.15


def test_preparation_decomposition_and_fp16_preserve_outputs(random_case):
    model, ranges, measure_error = random_case
    assert measure_error(model) < 1e-5
    decomposed = decompose_unsupported_ops(copy_model(model), lambda _: False, axes_as_inputs=False)
    assert measure_error(decomposed) < 1e-5
    assert measure_error(convert_to_fp16(copy_model(model), find_fp32_nodes(Graph(model), ranges))) < 0.01


def test_qdq_model_from_cache_equals_qdq_model_from_ranges(random_case, tmp_path):
    model, ranges, _ = random_case
    CalibrationCache.from_ranges(ranges, "minmax", "8.5.3").write_file(tmp_path / "a.cache")
    graph, cache = Graph(copy_model(model)), read_cache(tmp_path / "a.cache")
    cached_ranges, points = match_cache_to_graph(cache, graph, find_qdq_insertion_points(graph))
    actual = insert_qdq(graph, compute_quant_params(graph, points, cached_ranges))
    assert actual == create_qdq_model(model, ranges)
