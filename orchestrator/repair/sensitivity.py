"""Sensitivity analysis: the output error when one part of a model, and nothing else, is quantized."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import onnx

from orchestrator.data.loader import BatchLoader, SampleSource
from orchestrator.evaluation.padding import PaddingMasker, read_padding
from orchestrator.graph.graph import Graph
from orchestrator.graph.signature import read_signature
from orchestrator.parallel import map_in_threads
from orchestrator.quantization.placement import QdqInsertionPoints, find_qdq_insertion_points
from orchestrator.quantization.plan import PrecisionPlan
from orchestrator.repair.budget import QuantizationError, list_compared_tensors, measure_error
from orchestrator.repair.inference import (
    SegmentFunction,
    Workload,
    advance_batches,
    compile_segment,
    create_loader,
    load_all_batches,
    measure_workload,
    split_graph,
)
from orchestrator.tensors import Array, ModelSignature, TensorDict

_MAC_BUDGET = 1.2e12  # for measuring every layer once
_MIN_SAMPLES, _MAX_SAMPLES = 4, 48


@dataclass(frozen=True)
class SensitivityCase:
    points: QdqInsertionPoints
    dynamic_ranges: Mapping[str, float]


@dataclass(frozen=True)
class LayerSensitivity:
    """One entry of ranking.json."""

    name: str
    operator: str
    multiply_adds_percent: float
    sqnr_db: float  # of the model's outputs, with only this layer quantized
    noise_percent: float  # of the summed noise of all ranked layers


def rank_layers(
    model: onnx.ModelProto,
    dataset: SampleSource,
    sample_indices: Sequence[int],
    signature: ModelSignature,
    logits_output_index: int | None,
    dynamic_ranges: Mapping[str, float],
    plan: PrecisionPlan | None = None,
) -> list[LayerSensitivity]:
    """Return the layers that `plan` quantizes, most sensitive first, measured on the first few samples."""
    graph, loader = Graph(model), create_loader(dataset, sample_indices, signature)
    workload = measure_workload(graph, loader.load_example())
    layer_points = list(isolate_layers(graph, plan or PrecisionPlan()).values())
    cases = [SensitivityCase(points, dynamic_ranges) for points in layer_points]
    errors = measure_sensitivity(graph, cases, loader, workload, logits_output_index)
    total_noise = sum(error.noise for error in errors) or 1.0
    nodes = [points.layers[0].node for points in layer_points]
    return [
        LayerSensitivity(
            name=node.name,
            operator=node.op_type,
            multiply_adds_percent=workload.compute_mac_percent([node.name]),
            sqnr_db=error.sqnr_db,
            noise_percent=100 * error.noise / total_noise,
        )
        for node, error in sorted(zip(nodes, errors, strict=True), key=lambda pair: -pair[1].noise)
    ]


def isolate_layers(graph: Graph, plan: PrecisionPlan) -> dict[str, QdqInsertionPoints]:
    """Return, by layer, the insertion points that exist because of it: its inputs and any skip connection.

    An edge that exists because of two layers is attributed to the later one.
    """
    points, points_by_layer = find_qdq_insertion_points(graph, plan), {}
    unassigned_edges = dict(points.edges)
    for layer in reversed(points.layers):
        plan_without_layer = plan.exclude_nodes(graph, [layer.node.name])
        other_edges = (
            find_qdq_insertion_points(graph, plan_without_layer).edges if len(points.layers) > 1 else {}
        )
        edges = {
            edge: unassigned_edges.pop(edge) for edge in list(unassigned_edges) if edge not in other_edges
        }
        points_by_layer[layer.node.name] = replace(points, layers=[layer], edges=edges)
    return dict(reversed(points_by_layer.items()))


def isolate_layers_and_gates(graph: Graph, plan: PrecisionPlan) -> dict[str, QdqInsertionPoints]:
    """Like `isolate_layers`, with each squeeze-and-excite gate separate: all nodes that can fall back."""
    points = find_qdq_insertion_points(graph, plan)
    gates = [node.name for node in graph.nodes if node.op_type == "Mul" and (node.name, 0) in points.edges]
    points_by_node = isolate_layers(graph, plan.exclude_nodes(graph, gates))
    for gate in gates:
        other_edges = find_qdq_insertion_points(graph, plan.exclude_nodes(graph, [gate])).edges
        edges = {edge: tensor for edge, tensor in points.edges.items() if edge not in other_edges}
        points_by_node[gate] = replace(points, layers=[], edges=edges)
    return points_by_node


def measure_sensitivity(
    graph: Graph,
    cases: Sequence[SensitivityCase],
    loader: BatchLoader,
    workload: Workload,
    logits_output_index: int | None,
) -> list[QuantizationError]:
    """Return the output error of each of `cases`, on as many samples of `loader` as `workload` allows.

    The float activations advance one segment at a time, so a case runs only from its first quantized node.
    """
    loader = _limit_sample_count(loader, workload)
    batches, compared_tensors = load_all_batches(loader), list_compared_tensors(graph, logits_output_index)
    quantized_nodes = {node_name for case in cases for node_name, _ in case.points.edges}
    segments = split_graph(graph, quantized_nodes, compared_tensors)
    masker = PaddingMasker(read_signature(graph.model))
    paddings = {index: read_padding(loader.dataset, index) for index in loader.sample_indices}
    float_functions, examples = [], [batches[0]]
    for segment in segments:
        float_functions.append(compile_segment(graph, segment, examples[-1]))
        examples.append(float_functions[-1](examples[-1]))

    def run_to_outputs(functions: Sequence[SegmentFunction]) -> list[list[Array]]:
        def run_batch(tensors: TensorDict) -> TensorDict:
            for run_segment in functions:
                tensors = run_segment(tensors)
            # An output can be an initializer, which no segment produces.
            return {
                name: tensors[name] if name in tensors else graph.get_array(name) for name in compared_tensors
            }

        return [
            list(masker.mask_tensors(sample_outputs, paddings[index]).values())
            for outputs, indices in zip(map_in_threads(run_batch, batches), loader.batch_indices, strict=True)
            for index, sample_outputs in zip(
                indices, loader.split_outputs(outputs, len(indices)), strict=True
            )
        ]

    references, errors = run_to_outputs(float_functions), {}
    quantized_segments = [
        [index for index, segment in enumerate(segments) if segment.select_points(case.points).edges]
        for case in cases
    ]
    for start, run_float_segment in enumerate(float_functions):
        for case_index, case in enumerate(cases):
            if quantized_segments[case_index][0] != start:
                continue
            functions = list(float_functions)
            for i in quantized_segments[case_index]:
                functions[i] = compile_segment(
                    graph, segments[i], examples[i], case.points, case.dynamic_ranges
                )
            errors[case_index] = measure_error(
                run_to_outputs(functions[start:]), references, logits_output_index
            )
        advance_batches(run_float_segment, batches)
    return [errors[case_index] for case_index in range(len(cases))]


def _limit_sample_count(loader: BatchLoader, workload: Workload) -> BatchLoader:
    # On average, a case runs half of the model.
    batch_count = workload.count_batches_within(2 * _MAC_BUDGET / len(workload.mac_counts))
    batch_count = max(batch_count, _MIN_SAMPLES // loader.batch_size)
    return loader.take_batches(
        min(batch_count, workload.max_resident_batches, -(-_MAX_SAMPLES // loader.batch_size))
    )
