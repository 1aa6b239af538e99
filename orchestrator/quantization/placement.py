"""Choosing Q/DQ insertion points that TensorRT can fuse into INT8 kernels."""

from dataclasses import dataclass, field

from onnx import NodeProto

from orchestrator.graph.graph import Graph, get_attribute
from orchestrator.graph.layers import CONVOLUTION_OPS, Layer
from orchestrator.graph.masks import find_attention_masks
from orchestrator.quantization.formats import Edge
from orchestrator.quantization.plan import PrecisionPlan

_AVERAGE_POOL_OPS = ("AveragePool", "GlobalAveragePool")
_SIGMOID_OPS = ("HardSigmoid", "Sigmoid")
_CONV_EPILOGUE_OPS = {"BatchNormalization", "Clip", "HardSwish", "LeakyRelu", "Relu"}

_NodeInput = tuple[NodeProto, int]


@dataclass(frozen=True)
class QdqInsertionPoints:
    layers: list[Layer]  # their weights are quantized
    edges: dict[Edge, str]  # the activation that is quantized at each edge
    plan: PrecisionPlan = field(default_factory=PrecisionPlan)  # supplies the format of each node

    @property
    def tensors(self) -> list[str]:
        """The distinct activations that are quantized."""
        return list(dict.fromkeys(self.edges.values()))


def find_qdq_insertion_points(graph: Graph, plan: PrecisionPlan | None = None) -> QdqInsertionPoints:
    """Return the node inputs of `graph` to quantize under `plan`. The default plan quantizes every layer.

    Layer inputs are quantized but not outputs, because TensorRT fuses the next Q into the preceding layer.
    A convolution with a float output loses its fused activation, and a depthwise one is not run in INT8,
    so the operators between convolutions get quantized inputs too. Concat and MaxPool need none, because
    TensorRT propagates the next Q backward through them.
    """
    plan = plan or PrecisionPlan()
    layers = plan.select_layers(graph)
    node_inputs = [(layer.node, index) for layer in layers for index in layer.activation_indices]
    convolutions = {layer.node.name for layer in layers if layer.node.op_type in CONVOLUTION_OPS}
    depths = _compute_depths(graph)
    unquantized = set(graph.initializers).union(*find_attention_masks(graph).values())
    for node in graph.nodes:
        if unquantized.intersection(node.input) and node.op_type in ("Add", "Mul"):
            continue
        if node.op_type == "Add":
            node_inputs += _match_residual_add(graph, node, convolutions, depths)
        elif node.op_type == "Mul" and plan.get_format(node.name):
            node_inputs += _match_squeeze_excite(graph, node, convolutions)
        elif _is_average_pool(graph, node) and _is_unshared_int8_output(graph, node.input[0], convolutions):
            node_inputs.append((node, 0))
    edges = {(node.name, index): node.input[index] for node, index in node_inputs}
    return QdqInsertionPoints(layers, edges, plan)


def _match_residual_add(
    graph: Graph, add: NodeProto, convolutions: set[str], depths: dict[str, int]
) -> list[_NodeInput]:
    # A convolution fuses a residual Add into its kernel, and stays in INT8 if the skip connection is INT8.
    if fusable := [
        index for index in (0, 1) if _get_fusable_producer(graph, add.input[index]) in convolutions
    ]:
        return [(add, 1 - max(fusable, key=lambda index: depths[add.input[index]]))]
    # After an activation function, as in YOLO, the Add is a separate kernel.
    if any(_is_unshared_int8_output(graph, name, convolutions, through_add=False) for name in add.input):
        return [(add, 0), (add, 1)]
    return []


def _match_squeeze_excite(graph: Graph, mul: NodeProto, convolutions: set[str]) -> list[_NodeInput]:
    """Match a feature map between two convolutions that is pooled and multiplied by the resulting gate.

    A gate followed by one of repair's Div nodes does not match: the channels of that feature map differ too
    much to share one dynamic range.
    """
    if not convolutions.issuperset(consumer.name for consumer in graph.consumers[mul.output[0]]):
        return []
    for features, gate in (mul.input, mul.input[::-1]):
        other_consumers = [consumer for consumer in graph.consumers[features] if consumer is not mul]
        if (
            _is_sigmoid_output(graph, gate)
            and len(other_consumers) == 1
            and _is_average_pool(graph, other_consumers[0])
            and mul.output[0] not in graph.outputs
            and _is_int8_output(graph, features, convolutions)
        ):
            return [(other_consumers[0], 0), (mul, 0), (mul, 1)]
    return []


def _is_average_pool(graph: Graph, node: NodeProto) -> bool:
    """Return whether `node` is an average pool, or a ReduceMean equivalent to GlobalAveragePool."""
    if node.op_type != "ReduceMean":
        return node.op_type in _AVERAGE_POOL_OPS
    axes_input = node.input[1] if node.input[1:] else ""
    axes = (
        graph.get_array(axes_input) if axes_input in graph.initializers else get_attribute(node, "axes", [])
    )
    is_spatial = len(graph.get_shape(node.input[0])) == 4 and sorted(axis % 4 for axis in axes) == [2, 3]
    return is_spatial and bool(get_attribute(node, "keepdims", 1))


def _is_sigmoid_output(graph: Graph, tensor: str) -> bool:
    return tensor in graph.producers and graph.producers[tensor].op_type in _SIGMOID_OPS


def _get_fusable_producer(graph: Graph, tensor: str) -> str | None:
    """Return the name of the producer of `tensor`, skipping BatchNormalization, if it has one consumer."""
    node = graph.producers.get(tensor)
    if node is None or graph.get_sole_consumer(tensor) is None:
        return None
    if node.op_type == "BatchNormalization":
        return _get_fusable_producer(graph, node.input[0])
    return str(node.name)


def _is_unshared_int8_output(
    graph: Graph, tensor: str, convolutions: set[str], *, through_add: bool = True
) -> bool:
    has_sole_consumer = graph.get_sole_consumer(tensor) is not None
    return has_sole_consumer and _is_int8_output(graph, tensor, convolutions, through_add=through_add)


def _is_int8_output(graph: Graph, tensor: str, convolutions: set[str], *, through_add: bool = True) -> bool:
    """Return whether the fused kernel of one of `convolutions` could write `tensor` directly."""
    node = graph.producers.get(tensor)
    if node is None:
        return False
    if node.op_type in _CONV_EPILOGUE_OPS or (through_add and node.op_type == "Add"):
        return any(
            _is_unshared_int8_output(graph, name, convolutions, through_add=through_add)
            for name in node.input
        )
    if node.op_type == "Mul":  # decomposed SiLU or HardSwish: x * sigmoid(x)
        return any(
            _is_sigmoid_output(graph, gate)
            and graph.producers[gate].input[0] == x
            and len(graph.consumers[x]) == 2
            and _is_int8_output(graph, x, convolutions, through_add=through_add)
            for x, gate in (node.input, node.input[::-1])
        )
    return node.name in convolutions


def _compute_depths(graph: Graph) -> dict[str, int]:
    """Map each node output to the length of the longest path from a graph input."""
    depths: dict[str, int] = {}
    for node in graph.nodes:
        depths |= dict.fromkeys(node.output, 1 + max((depths.get(name, 0) for name in node.input), default=0))
    return depths
