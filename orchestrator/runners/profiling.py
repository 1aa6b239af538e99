"""Measuring the work of every operator of a model, from ONNX Runtime's profile of one run."""

from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import onnx

from orchestrator.graph.graph import Graph, copy_model, iterate_nodes
from orchestrator.graph.layers import find_layers
from orchestrator.graph.macs import MAC_OPS, count_node_macs
from orchestrator.runners.onnxruntime import OnnxRuntimeRunner
from orchestrator.tensors import TensorDict

_KERNEL_EVENT_SUFFIX = "_kernel_time"


class _EventArguments(msgspec.Struct):
    # For each tensor, its element type -> its shape.
    input_type_shape: list[dict[str, list[int]]] = []
    output_type_shape: list[dict[str, list[int]]] = []


class _ProfileEvent(msgspec.Struct):
    name: str
    args: _EventArguments = msgspec.field(default_factory=_EventArguments)


def find_float_operators(graph: Graph) -> list[onnx.NodeProto]:
    """Return the nodes with multiply-accumulates that are never quantized, including those in subgraphs."""
    layer_outputs = {layer.node.output[0] for layer in find_layers(graph)}
    return [
        node
        for node in iterate_nodes(graph.nodes)
        if node.op_type in MAC_OPS and layer_outputs.isdisjoint(node.output)
    ]


def measure_float_operators(model: onnx.ModelProto, inputs: TensorDict) -> list[tuple[onnx.NodeProto, float]]:
    """Return each of `find_float_operators` that ran on `inputs`, with its percentage of all MACs.

    The largest is first.
    Only a profile has the shapes inside If, Loop and Scan, and the number of times that each body ran.
    """
    graph = Graph(copy_model(model))
    node_pairs = list(zip(find_float_operators(Graph(model)), find_float_operators(graph), strict=True))
    nodes = {}
    for node in iterate_nodes(graph.nodes):
        if node.op_type in MAC_OPS:
            node.name = graph.make_unique_name("profiled")  # names in subgraphs may be empty or repeated
            nodes[node.name + _KERNEL_EVENT_SUFFIX] = node
    with TemporaryDirectory() as directory:
        runner = OnnxRuntimeRunner.from_model(graph.model, profile_prefix=Path(directory) / "profile")
        runner.run(inputs)
        events = msgspec.json.decode(runner.end_profiling().read_bytes(), type=list[_ProfileEvent])
    mac_counts: Counter[str] = Counter()
    for event in events:
        if (executed := nodes.get(event.name)) is not None and event.args.output_type_shape:
            input_shapes = [shape for tensor in event.args.input_type_shape for shape in tensor.values()]
            (output_shape,) = event.args.output_type_shape[0].values()
            mac_counts[executed.name] += count_node_macs(executed, input_shapes, output_shape)
    total_macs = mac_counts.total()
    return [
        (node, 100 * mac_counts[renamed.name] / total_macs)
        for node, renamed in sorted(node_pairs, key=lambda pair: -mac_counts[pair[1].name])
        if mac_counts[renamed.name]
    ]
