"""The precision plan: which format each node of a model computes in.

This module does not import ONNX, so that steps which never load a model can import it quickly.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from orchestrator.errors import ModelError
from orchestrator.quantization.formats import INT8, QuantFormat

if TYPE_CHECKING:
    from onnx import NodeProto

    from orchestrator.graph.graph import Graph
    from orchestrator.graph.layers import Layer

ATTENTION_PATTERN = "attention"  # in model.keep_float, matches every product of two activations
_GATE_OP = "Mul"  # the gate of a squeeze-and-excite block is not a layer, but can be kept in float like one


@dataclass(frozen=True)
class PrecisionPlan:
    """Maps node names to formats. It applies to any rewrite of the model that preserves node names.

    Attributes:
        default_format: The format of every quantizable node that has no override.
        layer_formats: Overrides for layers, in topological order. None keeps a layer in float.
        float_gates: The squeeze-and-excite Mul nodes that are kept in float.
        fp32_nodes: The nodes whose float arithmetic must be FP32 because FP16 would overflow or underflow.
        keep_float: The patterns that the plan was resolved from, then the names passed to `exclude_nodes`.
    """

    default_format: QuantFormat = INT8
    layer_formats: Mapping[str, QuantFormat | None] = field(default_factory=dict)
    float_gates: frozenset[str] = frozenset()
    fp32_nodes: list[str] = field(default_factory=list)
    keep_float: list[str] = field(default_factory=list)

    @property
    def float_layers(self) -> list[str]:
        """The names of the layers that are not quantized, in topological order."""
        return [name for name, quant_format in self.layer_formats.items() if quant_format is None]

    def get_format(self, node_name: str) -> QuantFormat | None:
        """Return the format of the node's quantized inputs, or None if the node is kept in float."""
        if node_name in self.float_gates:
            return None
        return self.layer_formats.get(node_name, self.default_format)

    def select_layers(self, graph: "Graph") -> "list[Layer]":
        """Return the layers of `graph` that are quantized. Raise ModelError if there are none."""
        from orchestrator.graph.layers import find_layers

        layers = [layer for layer in find_layers(graph) if self.get_format(layer.node.name)]
        if not layers:
            raise ModelError("model.keep_float matches every layer, which leaves nothing to quantize.")
        return layers

    def exclude_nodes(self, graph: "Graph", names: Collection[str]) -> "PrecisionPlan":
        """Return a plan that also keeps the layers and gates in `names` in float."""
        gates = {node.name for node in graph.nodes if node.op_type == _GATE_OP and node.name in names}
        overrides = {**self.layer_formats, **dict.fromkeys(set(names) - gates)}
        return replace(
            self,
            layer_formats={node.name: overrides[node.name] for node in graph.nodes if node.name in overrides},
            float_gates=self.float_gates | gates,
            keep_float=[*self.keep_float, *names],
        )


def resolve_precision_plan(graph: "Graph", keep_float_patterns: Sequence[str] = ()) -> PrecisionPlan:
    """Return the plan that quantizes `graph` to INT8, except for the nodes in `keep_float_patterns`.

    A pattern is a node name, a glob of node names, an operator type, or "attention". Raise ModelError if a
    pattern matches nothing or if no layer is left.
    """
    from orchestrator.graph.layers import find_layers

    layers = find_layers(graph)
    candidates = [layer.node for layer in layers] + [node for node in graph.nodes if node.op_type == _GATE_OP]
    float_nodes: set[str] = set()
    for pattern in keep_float_patterns:
        matches = {node.name for node in candidates if _is_match(node, pattern)}
        if pattern == ATTENTION_PATTERN:
            matches.update(layer.node.name for layer in layers if layer.weight_index is None)
        elif not matches:
            examples = ", ".join(layer.node.name for layer in layers[:3])
            raise ModelError(
                f"model.keep_float: '{pattern}' matches no layer. They are named like {examples}."
            )
        float_nodes |= matches
    plan = replace(PrecisionPlan().exclude_nodes(graph, float_nodes), keep_float=list(keep_float_patterns))
    plan.select_layers(graph)  # raises if no layer is left
    return plan


def _is_match(node: "NodeProto", pattern: str) -> bool:
    return pattern in (node.name, node.op_type) or fnmatchcase(node.name, pattern)
