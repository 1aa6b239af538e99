import math

import numpy as np
import pytest

from orchestrator.config.schema import CalibrationConfig
from orchestrator.data.dataset import MemoryDataset
from orchestrator.errors import CacheError
from orchestrator.graph.files import load_model
from orchestrator.graph.graph import Graph
from orchestrator.graph.signature import read_signature
from orchestrator.quantization.cache import CalibrationCache, read_cache
from orchestrator.quantization.plan import PrecisionPlan, resolve_precision_plan
from orchestrator.quantization.prepare import prepare_model
from orchestrator.quantization.quantize import CACHE_FILENAME, match_cache_to_graph, quantize_model
from orchestrator.quantization.statistics import collect_statistics
from tests.graph.cases import CASES, make_concatenating_detector, sample_normal
from tests.quantization.helpers import calibrate_minmax, compute_histogram, find_points, prepare_case


def match_classifier(scales, keep_float=()):
    graph = prepare_case("classifier")
    return match_cache_to_graph(CalibrationCache("1", scales), graph, find_points(graph, keep_float))


def test_cache_omits_tail_that_concatenates_boxes_and_scores(tmp_path):
    model = prepare_model(make_concatenating_detector())
    samples = sample_normal(0, 1, (1, 8, 4)).astype(np.float32)
    dataset = MemoryDataset("model.calib_data", samples, read_signature(model).inputs)
    (statistics,) = collect_statistics(model, dataset, [0])
    config = CalibrationConfig(cache_version="8.5.3")
    quantize_model(Graph(model), PrecisionPlan(), statistics.histograms, config).save_artifacts(tmp_path)
    assert set(read_cache(tmp_path / CACHE_FILENAME).scales) == {"x", "features", "logits", "offsets"}
    assert {path.name for path in tmp_path.iterdir()} == {"calibration.cache", "qdq.onnx", "tensors.json"}


def test_artifacts_are_saved_to_a_new_directory_and_read_by_string_paths(tmp_path):
    model, _, ranges = calibrate_minmax(CASES["classifier"])
    quantized = quantize_model(Graph(model), PrecisionPlan(), {}, CalibrationConfig(), ranges)
    quantized.save_artifacts(f"{tmp_path}/new/directory")
    assert read_cache(f"{tmp_path}/new/directory/{CACHE_FILENAME}") == quantized.cache


def test_summary_plan_has_float_layers_and_fp32_nodes():
    model, _, ranges = calibrate_minmax(CASES["overflow"])
    graph = Graph(model)
    first_layer = graph.nodes[0].name
    plan = resolve_precision_plan(graph, [first_layer])
    summary = quantize_model(graph, plan, {}, CalibrationConfig(), ranges).summary
    assert summary.plan.float_layers == summary.keep_float == [first_layer]
    assert summary.plan.fp32_nodes == summary.keep_fp32 == ["square", "root"]


def test_notes_name_anomalous_tensors_and_their_nodes():
    values = {"x": [1, 2], "r1": [0, 0], "r2": [1, 2], "flat": [1, 2, np.inf]}
    histograms = {name: compute_histogram(tensor_values) for name, tensor_values in values.items()}
    quantized = quantize_model(prepare_case("classifier"), PrecisionPlan(), histograms, CalibrationConfig())
    assert quantized.summary.notes == [
        "Over the calibration samples, zero: 'r1' (node relu1).",
        "Over the calibration samples, NaN or infinite in places: 'flat' (node flatten).",
    ]


@pytest.mark.parametrize("scales", [{"x": 1, "flat": 1}, {"x": 1, "flat": 1, "r1": math.inf}])
def test_match_cache_reports_coverage_when_layer_input_has_no_scale(scales):
    with pytest.raises(CacheError, match=r"covers 2 of the 3 tensors to quantize \(67%\).*'r1'"):
        match_classifier(scales)


def test_match_cache_needs_no_scale_for_float_layer():
    _, points = match_classifier({"x": 1, "r1": 1}, ["head"])
    assert points.tensors == ["x", "r1"]


def test_match_cache_propagates_range_through_flatten_in_both_directions():
    forward_ranges, _ = match_classifier({"x": 1, "r1": 1, "pooled": 2})
    backward_ranges, _ = match_classifier({"x": 1, "r1": 1, "flat": 2})
    assert forward_ranges["flat"] == backward_ranges["pooled"] == 254


@pytest.mark.reference
def test_cache_written_after_fusion_covers_every_layer(reference_data):
    graph = Graph(prepare_model(load_model(reference_data / "models/resnet18.onnx")))
    cache = read_cache(reference_data / "caches/tensorrt-8.5/resnet18.entropy.n512.b32.cache")
    ranges, points = match_cache_to_graph(cache, graph, find_points(graph))
    assert set(points.tensors) <= set(ranges)
    assert all((layer.node.name, 0) in points.edges for layer in find_points(graph).layers)
