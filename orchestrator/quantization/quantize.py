"""From statistics, a calibration cache or dynamic ranges to the cache, the Q/DQ model and the diagnosis."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import onnx

from orchestrator.config.schema import CalibrationConfig
from orchestrator.errors import CacheError, ModelError
from orchestrator.graph.files import save_model
from orchestrator.graph.graph import RANGE_PRESERVING_OPS, Graph
from orchestrator.graph.layers import find_concatenated_tail
from orchestrator.quantization.amax import compute_dynamic_ranges
from orchestrator.quantization.cache import DEFAULT_CACHE_VERSION, CalibrationCache
from orchestrator.quantization.diagnosis import TensorDiagnosis, describe_anomalies, diagnose_tensors
from orchestrator.quantization.fp16 import find_fp32_nodes
from orchestrator.quantization.histogram import Histogram, get_amax_by_tensor
from orchestrator.quantization.placement import QdqInsertionPoints, find_qdq_insertion_points
from orchestrator.quantization.plan import PrecisionPlan
from orchestrator.quantization.qdq import compute_quant_params, insert_qdq

CACHE_FILENAME = "calibration.cache"
QDQ_FILENAME = "qdq.onnx"
DIAGNOSIS_FILENAME = "tensors.json"


@dataclass(frozen=True)
class QuantizationSummary:
    """The stored value of the quantize stage. Its field names are serialized and hashed."""

    ranges: dict[str, float]
    keep_float: list[str]  # PrecisionPlan.float_layers
    keep_fp32: list[str]  # PrecisionPlan.fp32_nodes
    notes: list[str]

    @property
    def plan(self) -> PrecisionPlan:
        """The plan for building an engine. Float gates are not stored: the Q/DQ model reflects them."""
        return PrecisionPlan(
            layer_formats=dict.fromkeys(self.keep_float),
            fp32_nodes=self.keep_fp32,
            keep_float=self.keep_float,
        )


@dataclass(frozen=True)
class QuantizedModel:
    qdq_model: onnx.ModelProto
    cache: CalibrationCache
    diagnoses: list[TensorDiagnosis]
    summary: QuantizationSummary

    def save_artifacts(self, directory: str | os.PathLike[str]) -> None:
        """Write calibration.cache, tensors.json and qdq.onnx into `directory`, which is created if absent."""
        directory = Path(directory)
        directory.mkdir(parents=True, exist_ok=True)
        self.cache.write_file(directory / CACHE_FILENAME)
        (directory / DIAGNOSIS_FILENAME).write_bytes(msgspec.json.encode(self.diagnoses))
        save_model(self.qdq_model, directory / QDQ_FILENAME)


def quantize_model(
    graph: Graph,
    plan: PrecisionPlan,
    histograms: Mapping[str, Histogram],
    config: CalibrationConfig,
    source: CalibrationCache | Mapping[str, float] | None = None,
) -> QuantizedModel:
    """Quantize a prepared model.

    Args:
        graph: The FP32 graph. It is edited in place and becomes the Q/DQ model.
        plan: The format of each node.
        histograms: Activation statistics. They may be empty if `source` is given.
        config: Supplies `algo`, `percentile` and `cache_version`.
        source: A cache or dynamic ranges to use instead of computing ranges from `histograms`.
    """
    cache_version = config.cache_version or DEFAULT_CACHE_VERSION
    points = find_qdq_insertion_points(graph, plan)
    if isinstance(source, CalibrationCache):
        cache = source.to_version(cache_version)
        ranges, points = match_cache_to_graph(cache, graph, points)
    else:
        ranges = compute_dynamic_ranges(graph, histograms, config) if source is None else dict(source)
        # A cache can mark a tensor as float only by omitting it.
        omitted = {*find_qdq_insertion_points(graph).tensors, *find_concatenated_tail(graph)}
        omitted -= set(points.tensors)
        cached_ranges = {name: amax for name, amax in ranges.items() if name not in omitted}
        cache = CalibrationCache.from_ranges(cached_ranges, config.algo, cache_version)
    if missing := [name for name in points.tensors if name not in ranges]:
        raise ModelError(
            f"'{missing[0]}' is not an FP32 tensor. Add the layer that reads it to model.keep_float."
        )
    diagnoses = diagnose_tensors(graph, histograms, ranges, points.tensors)
    fp32_nodes = find_fp32_nodes(graph, get_amax_by_tensor(histograms) or ranges)
    summary = QuantizationSummary(ranges, plan.float_layers, fp32_nodes, describe_anomalies(diagnoses))
    qdq_model = insert_qdq(graph, compute_quant_params(graph, points, ranges))
    return QuantizedModel(qdq_model, cache, diagnoses, summary)


def match_cache_to_graph(
    cache: CalibrationCache, graph: Graph, points: QdqInsertionPoints
) -> tuple[dict[str, float], QdqInsertionPoints]:
    """Return the usable ranges of `cache`, and the subset of `points` that they cover.

    Raise CacheError if an input of a quantized layer has no range.
    """
    ranges = {name: amax for name, amax in cache.ranges.items() if math.isfinite(amax) and amax >= 0}
    _propagate_ranges(graph, ranges)
    layer_names = {layer.node.name for layer in points.layers}
    required = dict.fromkeys(
        name for (node_name, _), name in points.edges.items() if node_name in layer_names
    )
    if missing := [name for name in required if name not in ranges]:
        covered_count = len(required) - len(missing)
        raise CacheError(
            f"the cache covers {covered_count} of the {len(required)} tensors to quantize "
            f"({covered_count / len(required):.0%}): it has no finite scale for '{missing[0]}'. "
            "It may be truncated, or from another model or export. "
            "Name layers that are to stay in float in model.keep_float."
        )
    # The other tensors are quantized only for speed, and a cache written after layer fusion lacks some.
    edges = {edge: name for edge, name in points.edges.items() if name in ranges}
    return ranges, replace(points, edges=edges)


def _propagate_ranges(graph: Graph, ranges: dict[str, float]) -> None:
    """Fill in missing `ranges` backward and then forward through range-preserving operators, in place."""
    pairs = [(node.input[0], node.output[0]) for node in graph.nodes if node.op_type in RANGE_PRESERVING_OPS]
    for input_name, output_name in reversed(pairs):
        if output_name in ranges and graph.get_sole_consumer(input_name) is not None:
            ranges.setdefault(input_name, ranges[output_name])
    for input_name, output_name in pairs:
        if input_name in ranges:
            ranges.setdefault(output_name, ranges[input_name])
