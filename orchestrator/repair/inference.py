"""Running a model during repair: the cost of one batch, and execution one segment at a time.

Segments let the activations of all samples be held at a layer's input while that layer is measured or edited.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import TypeAlias

import numpy as np
import onnx
from onnx import NodeProto, helper

from orchestrator.data.loader import BatchLoader, SampleSource
from orchestrator.graph.graph import Graph, get_input_names
from orchestrator.graph.layers import count_macs
from orchestrator.parallel import map_in_threads, split_into_chunks
from orchestrator.quantization.placement import QdqInsertionPoints
from orchestrator.quantization.qdq import compute_quant_params, insert_qdq
from orchestrator.runners.onnxruntime import OnnxRuntimeRunner
from orchestrator.tensors import Array, ModelSignature, TensorDict

TensorShapes: TypeAlias = Mapping[str, tuple[int, ...]]
# Maps the tensors that are live before a segment to those that are live after it.
SegmentFunction: TypeAlias = Callable[[TensorDict], TensorDict]

_MACS_PER_ELEMENT = 40  # on a CPU, writing one element takes about as long as this many MACs
_MAX_ACTIVATION_BYTES = 1 << 30  # for all of the batches that are held at once
_NO_QUANTIZATION = QdqInsertionPoints([], {})


def create_loader(
    dataset: SampleSource, sample_indices: Sequence[int], signature: ModelSignature
) -> BatchLoader:
    """Return a loader with a batch size of 1, unless the model's is fixed."""
    return BatchLoader(dataset, sample_indices, signature.fixed_batch or 1, padding="cycle")


def load_all_batches(loader: BatchLoader) -> list[TensorDict]:
    return list(loader.map_batches(lambda batch: batch.inputs))


@dataclass(frozen=True)
class Workload:
    """The cost of one batch, which limits the sample count of each part of a repair.

    Costs come from tensor sizes and never from timings, so that a slow machine gives the same result.
    """

    shapes: TensorShapes
    mac_counts: dict[str, int]  # by layer
    peak_live_bytes: int  # the most that is live between two nodes

    @property
    def max_resident_batches(self) -> int:
        """The number of batches whose live tensors may be in memory at once."""
        return max(1, _MAX_ACTIVATION_BYTES // max(1, self.peak_live_bytes))

    def compute_mac_percent(self, layer_names: Iterable[str]) -> float:
        """Return the percentage of all MACs that `layer_names` perform."""
        total = max(1, sum(self.mac_counts.values()))
        return 100 * sum(self.mac_counts.get(name, 0) for name in layer_names) / total

    def count_batches_within(self, mac_budget: float) -> int:
        """Return how many batches, at least 1, run in the time of `mac_budget` MACs."""
        element_count = sum(map(prod, self.shapes.values()))
        return max(1, int(mac_budget / (sum(self.mac_counts.values()) + _MACS_PER_ELEMENT * element_count)))


def measure_workload(graph: Graph, inputs: TensorDict) -> Workload:
    """Run `graph` once on `inputs`, and record its tensor sizes."""
    tensors = inputs | OnnxRuntimeRunner.from_model(graph.model, graph.list_activations()).run(inputs)
    arrays = {name: value for name, value in tensors.items() if isinstance(value, np.ndarray)}  # no sequences
    live_tensors, peak_live_bytes = set(graph.outputs), 0
    for node in reversed(graph.nodes):
        live_tensors = live_tensors.difference(node.output).union(get_input_names(node))
        live_bytes = sum(arrays[name].nbytes for name in live_tensors if name in arrays)
        peak_live_bytes = max(peak_live_bytes, live_bytes)
    shapes = {name: array.shape for name, array in arrays.items()}
    return Workload(shapes, count_macs(graph, arrays), peak_live_bytes)


@dataclass(frozen=True)
class Segment:
    """Consecutive nodes, of which only the first can have quantized inputs."""

    nodes: list[NodeProto]
    live_after: frozenset[str]

    def select_points(self, points: QdqInsertionPoints) -> QdqInsertionPoints:
        """Return the part of `points` that lies in this segment."""
        node_name = self.nodes[0].name
        return replace(
            points,
            layers=[layer for layer in points.layers if layer.node.name == node_name],
            edges={edge: tensor for edge, tensor in points.edges.items() if edge[0] == node_name},
        )


def split_graph(
    graph: Graph, first_nodes: Collection[str], extra_outputs: Collection[str] = ()
) -> list[Segment]:
    """Start a segment at each of `first_nodes`. `extra_outputs` stay live to the end, like graph outputs."""
    segments, end, live_tensors = [], len(graph.nodes), {*graph.outputs, *extra_outputs}
    for start in reversed(range(end)):
        if graph.nodes[start].name in first_nodes or not start:
            nodes, end = graph.nodes[start:end], start
            segments.append(Segment(nodes, frozenset(live_tensors)))
            live_tensors.update(name for node in nodes for name in get_input_names(node))
    return segments[::-1]


def compile_segment(
    graph: Graph,
    segment: Segment,
    example_tensors: TensorDict,
    points: QdqInsertionPoints = _NO_QUANTIZATION,
    dynamic_ranges: Mapping[str, float] | None = None,
) -> SegmentFunction:
    """Compile `segment` with the current weights of `graph`, quantized at `points`.

    `example_tensors` gives the types of the tensors that are live before it.
    """
    consumed_names = dict.fromkeys(name for node in segment.nodes for name in get_input_names(node))
    input_names = [name for name in consumed_names if name in example_tensors]
    output_names = [name for node in segment.nodes for name in node.output if name in segment.live_after]
    graph_proto = helper.make_graph(
        segment.nodes,
        "segment",
        [_make_value_info(name, example_tensors[name]) for name in input_names],
        [onnx.ValueInfoProto(name=name) for name in output_names],
        [graph.initializers[name] for name in consumed_names if name in graph.initializers],
    )
    subgraph = Graph(helper.make_model(graph_proto, opset_imports=graph.model.opset_import))
    params = compute_quant_params(subgraph, segment.select_points(points), dynamic_ranges or {})
    runner = OnnxRuntimeRunner.from_model(insert_qdq(subgraph, params))

    def run_segment(tensors: TensorDict) -> TensorDict:
        outputs = runner.run({name: tensors[name] for name in input_names})
        # An output keeps its session's whole memory arena alive; a copy does not.
        copies = {name: value.copy() for name, value in outputs.items()}
        return {name: value for name, value in tensors.items() if name in segment.live_after} | copies

    return run_segment


def _make_value_info(name: str, value: Array | list[Array]) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        dtype = value[0].dtype if value else np.dtype(np.float32)
        return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(value.dtype), [None] * value.ndim
    )


def advance_batches(run_segment: SegmentFunction, batches: list[TensorDict]) -> None:
    """Apply `run_segment` to `batches` in place, so that each batch's old tensors are freed at once."""

    def advance_chunk(batch_indices: Sequence[int]) -> None:
        for batch_index in batch_indices:
            batches[batch_index] = run_segment(batches[batch_index])

    # A segment can take less time than dispatching it to a thread, so each task has several batches.
    for _ in map_in_threads(advance_chunk, split_into_chunks(range(len(batches)), -(-len(batches) // 16))):
        pass
