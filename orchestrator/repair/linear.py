"""Conv, Gemm and MatMul as grouped matrix products, and the channel scales that fold into their weights."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from math import prod
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from orchestrator.graph.graph import Graph, get_attribute
from orchestrator.graph.layers import Layer
from orchestrator.repair.inference import TensorShapes
from orchestrator.tensors import Array

_HOMOGENEOUS_OPS = {"Identity", "LeakyRelu", "PRelu", "Relu"}  # f(x / s) = f(x) / s for s > 0
_POOLING_OPS = {"AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool"}


def replace_initializer(graph: Graph, node: NodeProto, input_index: int, values: Array) -> None:
    """Connect a new FP32 initializer to one input of `node`. Other consumers keep the old one."""
    node.input[input_index] = graph.add_initializer(node.input[input_index], values.astype(np.float32))


@dataclass(frozen=True)
class LinearLayer:
    """A layer that multiplies rows of input patches by one weight matrix for each group."""

    graph: Graph
    node: NodeProto

    @property
    def input_channel_axis(self) -> int:
        return 1 if self.node.op_type == "Conv" else -1

    @property
    def _is_output_major(self) -> bool:
        return self.node.op_type == "Conv" or bool(get_attribute(self.node, "transB"))

    @property
    def _weight_shape(self) -> tuple[int, ...]:
        return tuple(self.graph.initializers[self.node.input[1]].dims)

    def get_weights(self) -> Array:
        """Return the weights with the shape [group, input channel, kernel position, output channel]."""
        weights = self.graph.get_array(self.node.input[1])
        weights = weights if self._is_output_major else weights.T
        group_count = get_attribute(self.node, "group", 1)
        return weights.reshape(group_count, -1, weights.shape[1], prod(weights.shape[2:])).transpose(
            0, 2, 3, 1
        )

    def set_weights(self, weights: Array) -> None:
        """Set `weights`, shaped as from `get_weights` or with the two middle axes merged."""
        matrix = np.moveaxis(weights, -1, 1).reshape(len(weights) * weights.shape[-1], -1)
        matrix = matrix if self._is_output_major else matrix.T
        replace_initializer(self.graph, self.node, 1, matrix.reshape(self._weight_shape))

    def scale_input_channels(self, scales: Array) -> None:
        """Multiply the weights of each input channel by its element of `scales`."""
        weights = self.get_weights()
        self.set_weights(weights * scales.reshape(len(weights), -1, 1, 1))

    def find_bias_input(self) -> tuple[NodeProto, int] | None:
        """Return the node and input index that hold or can hold the bias. None if that needs a new node."""
        initializers = self.graph.initializers
        if self.node.op_type != "MatMul":
            is_editable = not any(self.node.input[2:]) or self.node.input[2] in initializers
            return (self.node, 2) if is_editable else None
        consumer = self.graph.get_sole_consumer(self.node.output[0])
        if consumer is None or consumer.op_type != "Add":
            return None
        return next(((consumer, index) for index in (0, 1) if consumer.input[index] in initializers), None)

    def add_to_bias(self, offset: Array) -> None:
        """Add `offset` to the bias. Does nothing if `find_bias_input` returns None."""
        if bias_input := self.find_bias_input():
            node, index = bias_input
            if any(node.input[index : index + 1]):
                replace_initializer(self.graph, node, index, self.graph.get_array(node.input[index]) + offset)
            else:
                node.input[index:] = [
                    self.graph.add_initializer(f"{node.name}_bias", offset.astype(np.float32))
                ]

    def sample_patches(self, batches: Sequence[Array], patch_count: int) -> Array:
        """Return about `patch_count` input patches from `batches`, with the shape [group, patch, feature].

        The positions are random, but the same for any `batches` of the same shapes.
        """
        generator, patches_per_batch, parts = np.random.default_rng(0), -(-patch_count // len(batches)), []
        get_window_indices = cache(
            lambda size: _compute_window_indices(self.node, self._weight_shape[2:], size)
        )
        for batch in batches:
            if self.node.op_type != "Conv":
                rows = batch.reshape(-1, batch.shape[-1])
                parts.append(rows[generator.permutation(len(rows))[:patches_per_batch]].T)
                continue
            windows, patches_per_sample = (
                get_window_indices(batch.shape[2:]),
                -(-patches_per_batch // len(batch)),
            )
            for channels in batch.reshape(*batch.shape[:2], -1):
                indices = windows[:, generator.permutation(windows.shape[1])[:patches_per_sample]]
                values = channels.take(indices, axis=1, mode="clip")
                values *= indices >= 0
                parts.append(values.reshape(-1, indices.shape[1]))
        patches = np.concatenate(parts, axis=1)
        return patches.reshape(get_attribute(self.node, "group", 1), -1, patches.shape[1]).swapaxes(1, 2)


def _compute_window_indices(node: NodeProto, kernel_shape: Sequence[int], input_size: Sequence[int]) -> Array:
    """Return indices into a flattened channel, shaped [kernel position, output position]. Padding is -1."""
    rank = len(input_size)
    strides, dilations = (get_attribute(node, name, [1] * rank) for name in ("strides", "dilations"))
    pads, auto_pad = get_attribute(node, "pads", [0] * 2 * rank), get_attribute(node, "auto_pad", b"")
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel_shape, dilations, strict=True)]
    padding = list(zip(pads[:rank], pads[rank:], strict=True))
    if auto_pad.startswith(b"SAME"):
        totals = [
            max(0, (size - 1) // stride * stride + span - size)
            for size, stride, span in zip(input_size, strides, spans, strict=True)
        ]
        padding = [
            (total // 2, total - total // 2)[:: 1 if auto_pad == b"SAME_UPPER" else -1] for total in totals
        ]
    padded = np.pad(np.arange(prod(input_size)).reshape(input_size), padding, constant_values=-1)
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans)
    strided = windows[tuple(slice(None, None, step) for step in [*strides, *dilations])]
    return strided.reshape(-1, prod(kernel_shape)).T


def select_linear_layers(graph: Graph, layers: Iterable[Layer]) -> list[LinearLayer]:
    """Return those of `layers` that repair can edit. The weights of the rarer forms are left unchanged."""
    return [
        LinearLayer(graph, layer.node)
        for layer in layers
        if layer.weight_index == 1
        and layer.channel_axis is not None
        and layer.node.op_type != "ConvTranspose"
        and not get_attribute(layer.node, "transA")
        and get_attribute(layer.node, "alpha", 1) == get_attribute(layer.node, "beta", 1) == 1
    ]


class ScaledInitializer(NamedTuple):
    node: NodeProto
    input_index: int
    trailing_axis_count: int  # the number of axes after the channel axis


@dataclass
class ScaleGroup:
    """Tensors whose channels can only be rescaled together, as along a chain of residual Adds.

    Dividing `initializers` by per-channel scales divides the tensors, and multiplying the weights of
    `consumers` by the same scales restores the model's function.
    """

    channel_axes: dict[str, int]  # by tensor
    consumers: list[LinearLayer] = field(default_factory=list)
    initializers: list[ScaledInitializer] = field(default_factory=list)


def find_scale_groups(graph: Graph, layers: Sequence[LinearLayer], shapes: TensorShapes) -> list[ScaleGroup]:
    """Return the groups around the inputs of `layers` whose scales fold exactly into initializers."""
    layers_by_name = {layer.node.name: layer for layer in layers}
    groups: list[ScaleGroup] = []
    for layer in layers:
        tensor = layer.node.input[0]
        if not any(tensor in group.channel_axes for group in groups):
            axis = layer.input_channel_axis % len(shapes[tensor])
            if group := _trace_scale_group(graph, layers_by_name, shapes, tensor, axis):
                groups.append(group)
    return groups


def _trace_scale_group(
    graph: Graph, layers: Mapping[str, LinearLayer], shapes: TensorShapes, start_tensor: str, start_axis: int
) -> ScaleGroup | None:
    """Return None if the scale would reach a graph input or output, or an operator that blocks it."""
    group, pending = ScaleGroup({}), [(start_tensor, start_axis)]
    while pending:
        tensor, axis = pending.pop()
        if tensor in group.channel_axes:
            if group.channel_axes[tensor] != axis:
                return None
            continue
        if tensor in graph.outputs or tensor not in graph.producers or tensor not in shapes:
            return None
        group.channel_axes[tensor] = axis
        producer, trailing_axis_count = graph.producers[tensor], len(shapes[tensor]) - axis - 1
        if initializers := _find_output_initializers(graph, producer, axis, trailing_axis_count):
            group.initializers += initializers
        elif (operands := _find_scaled_operands(graph, producer, shapes, axis)) and tensor == producer.output[
            0
        ]:
            pending += operands
            if producer.op_type in ("Add", "Sub"):
                indices = [index for index in (0, 1) if producer.input[index] in graph.initializers]
                group.initializers += [
                    ScaledInitializer(producer, index, trailing_axis_count) for index in indices
                ]
        else:
            return None

        for consumer in graph.consumers[tensor]:
            if layer := layers.get(consumer.name):
                if tensor in consumer.input[1:] or layer.input_channel_axis % len(shapes[tensor]) != axis:
                    return None
                group.consumers.append(layer)
            elif consumer.op_type != "Shape":
                output_axes = [
                    output_axis
                    for output_axis in range(len(shapes.get(consumer.output[0], ())))
                    if (tensor, axis) in _find_scaled_operands(graph, consumer, shapes, output_axis)
                ]
                if not output_axes:
                    return None
                pending.append((consumer.output[0], output_axes[0]))
    return group


def _find_output_initializers(
    graph: Graph, node: NodeProto, axis: int, trailing_axis_count: int
) -> list[ScaledInitializer]:
    """Return the weight and bias that scale the output of `node` along `axis`, if it has them."""
    parameters = [name for name in node.input[1:3] if name]
    if not parameters or not all(name in graph.initializers for name in parameters):
        return []
    if node.op_type == "Conv" and axis == 1:
        weight_trailing_count = trailing_axis_count + 1
    elif node.op_type == "Gemm" and axis == 1:
        weight_trailing_count = get_attribute(node, "transB", 0)
    elif (node.op_type in ("BatchNormalization", "InstanceNormalization") and axis == 1) or (
        node.op_type in ("LayerNormalization", "MatMul")
        and not trailing_axis_count
        and (node.op_type != "MatMul" or len(graph.get_shape(parameters[0])) > 1)
    ):
        weight_trailing_count = 0
    else:
        return []
    return [ScaledInitializer(node, 1, weight_trailing_count), ScaledInitializer(node, 2, 0)][
        : len(parameters)
    ]


def _find_scaled_operands(
    graph: Graph, node: NodeProto, shapes: TensorShapes, axis: int
) -> list[tuple[str, int]]:
    """Return the (activation, axis) pairs to divide so that the output of `node` is divided along `axis`."""
    op_type, output_shape = node.op_type, shapes.get(node.output[0], ())
    activations = [name for name in node.input if name and name not in graph.initializers]
    if not activations or not all(name in shapes for name in activations):
        return []
    if op_type in ("Add", "Sub"):
        have_all_channels = all(
            len(shapes[name]) == len(output_shape) and shapes[name][axis] == output_shape[axis]
            for name in activations
        )
        return [(name, axis) for name in activations] if have_all_channels else []
    if op_type == "Mul" and len(activations) == 2:  # a feature map times a broadcast gate
        feature_maps = [name for name in activations if shapes[name] == output_shape]
        return [(feature_maps[0], axis)] if len(feature_maps) == 1 else []
    operand, input_shape = activations[0], shapes[activations[0]]
    if len(activations) > 1 or (operand != node.input[0] and op_type != "Mul"):
        return []
    if op_type == "Transpose":
        return [(operand, get_attribute(node, "perm", range(len(input_shape))[::-1])[axis])]
    if op_type in _HOMOGENEOUS_OPS | {"Div", "Mul"}:
        propagates = input_shape == output_shape
    elif op_type == "ReduceMean":
        axes = graph.get_array(node.input[1]) if any(node.input[1:]) else get_attribute(node, "axes", [0])
        propagates = len(axes) > 0 and min(reduced_axis % len(input_shape) for reduced_axis in axes) > axis
    else:
        is_squeeze = (
            op_type == "Flatten" and input_shape[:2] == output_shape and get_attribute(node, "axis", 1) == 1
        )
        propagates = axis == 1 and (op_type in _POOLING_OPS or is_squeeze)
    return [(operand, axis)] if propagates else []
