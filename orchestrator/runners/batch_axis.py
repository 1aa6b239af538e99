"""Checking, by running a model, that axis 0 of its inputs is a batch axis.

A batch is run three times: as it is, with its even samples replaced, and with its odd samples replaced. A
value that changes both times depends on several samples. This holds wherever the batch lies inside the model,
and equal shapes select equal kernels, so the three runs differ by almost no rounding error.
"""

from collections.abc import Collection
from contextlib import suppress
from typing import TypeAlias

import numpy as np
import onnx

from orchestrator.data.dataset import Dataset
from orchestrator.errors import ModelError
from orchestrator.graph.graph import Graph, copy_model, get_input_names, is_standard_op, iterate_nodes
from orchestrator.graph.layers import SELECTION_OPS, find_layers, find_upstream_tensors
from orchestrator.graph.macs import RECURRENT_OPS
from orchestrator.graph.noise import FIXABLE_RANDOM_OPS, find_random_nodes
from orchestrator.graph.plain import is_plain_network
from orchestrator.graph.signature import read_signature
from orchestrator.runners.onnxruntime import OnnxRuntimeRunner
from orchestrator.runners.protocol import ModelRunner
from orchestrator.tensors import Array, ModelSignature, TensorDict, TensorSpec, format_shape

_BatchPair: TypeAlias = tuple[TensorDict, TensorDict]  # equal in shape, different at every index of axis 0

_MAX_SEARCHED_SAMPLES = 16
_GUESSED_SIZE = 64  # of a dynamic axis, without data
# A dependence must exceed both fractions: of the tensor's amax, and of its largest change between the runs.
_MIN_FRACTION_OF_AMAX, _MIN_FRACTION_OF_CHANGE = 1e-4, 1e-2
# One sample's rows move when another sample has more or fewer of them.
_REORDERING_OPS = SELECTION_OPS | {"Compress", "Unique"}


def check_batch_axis(model: onnx.ModelProto, dataset: Dataset | None = None) -> None:
    """Raise ModelError if a sample's activations in the prepared `model` depend on others in its batch.

    Without `dataset`, the inputs are random. A model that cannot run two samples at once passes.
    """
    if is_plain_network(model) or (signature := read_signature(model)).fixed_batch == 1:
        return
    if (checked_model := _extract_checked_model(model, signature)) is None:
        return
    batches = _create_batch_pair(signature, dataset)
    try:
        runner = OnnxRuntimeRunner.from_model(checked_model)
        tensor_name = _find_mixed_tensor(runner, batches, batches[0], axis=0)
    except ModelError:
        return  # if the model cannot run at the sweep's batch size either, the other steps report that
    if tensor_name is not None:
        raise ModelError(_describe_mixing(runner, batches, signature, tensor_name))


def _extract_checked_model(model: onnx.ModelProto, signature: ModelSignature) -> onnx.ModelProto | None:
    """Return a model whose outputs are the tensors that must be per sample, or None if there are none.

    These are the outputs of the last layers with weights, and the graph outputs with a batch axis. Nothing
    after a reordering, custom or unfixable random operator is included.
    """
    graph, excluded = Graph(copy_model(model)), set[str]()
    unfixable_ops = {node.op_type for node in find_random_nodes(model)} - FIXABLE_RANDOM_OPS
    activations = set(graph.inputs)  # the tensors that depend on the inputs' values, not only on their shapes
    for node in graph.nodes:
        inputs = get_input_names(node)
        if not excluded.isdisjoint(inputs) or any(
            not (is_standard_op(inner) or inner.domain == "com.microsoft")
            or inner.op_type in unfixable_ops
            or (inner.op_type in _REORDERING_OPS and not activations.isdisjoint(inputs))
            for inner in iterate_nodes([node])
        ):
            excluded.update(node.output)
        elif node.op_type != "Shape" and not activations.isdisjoint(inputs):
            activations.update(node.output)
    layers = [layer.node for layer in find_layers(graph) if layer.weight_index is not None]
    layers += [node for node in graph.nodes if node.op_type in RECURRENT_OPS]
    layers = [node for node in layers if excluded.isdisjoint(node.output)]
    upstream = find_upstream_tensors(graph, layers)
    names = [spec.name for spec in signature.outputs if _is_batched_output(spec, signature)]
    names += [name for node in layers if upstream.isdisjoint(node.output) for name in node.output if name]
    if not (names := [name for name in dict.fromkeys(names) if name not in excluded]):
        return None
    del graph.model.graph.output[:]
    graph.model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    graph.outputs = names
    return graph.replace_nodes(graph.nodes)


def _is_batched_output(output: TensorSpec, signature: ModelSignature) -> bool:
    """Exclude summaries of a batch, such as a loss, and pairwise scores, such as CLIP's [images, texts]."""
    batch_dims = {spec.shape[0] for spec in signature.inputs} - {"?"}
    # Exporters give the second batch axis a name of its own.
    may_be_pairwise = len(output.shape) == 2 and (
        isinstance(output.shape[1], str) or output.shape[1] in batch_dims
    )
    return bool(output.shape) and output.shape[0] in batch_dims and not may_be_pairwise


def _create_batch_pair(signature: ModelSignature, dataset: Dataset | None) -> _BatchPair:
    """Return the batches [a, b, a, ...] and [b, a, b, ...] of two samples that differ."""
    samples = _generate_samples(signature) if dataset is None else _select_samples(dataset)
    batch_size = signature.fixed_batch or 2
    first, second = (
        {
            name: np.concatenate([samples[(index + offset) % 2][name] for index in range(batch_size)])
            for name in samples[0]
        }
        for offset in (0, 1)
    )
    return first, second


def _select_samples(dataset: Dataset) -> list[TensorDict]:
    first = dataset[0]
    for sample_index in range(1, min(len(dataset), _MAX_SEARCHED_SAMPLES)):
        other = dataset[sample_index]
        has_equal_shapes = all(other[name].shape == values.shape for name, values in first.items())
        if has_equal_shapes and any((other[name] != values).any() for name, values in first.items()):
            return [first, other]
    # Every sample has its own shape. Rotating the largest input gives other values that are still valid.
    name = max(first, key=lambda name: first[name].size)
    return [first, first | {name: np.roll(first[name], first[name].size // 2 + 1)}]


def _generate_samples(signature: ModelSignature) -> list[TensorDict]:
    generator = np.random.default_rng(0)

    def generate_values(spec: TensorSpec) -> Array:
        shape = [1, *(size if isinstance(size, int) else _GUESSED_SIZE for size in spec.shape[1:])]
        values = generator.random(shape)
        return (values if np.dtype(spec.dtype).kind == "f" else values.round()).astype(spec.dtype)

    return [{spec.name: generate_values(spec) for spec in signature.inputs} for _ in range(2)]


def _find_mixed_tensor(
    runner: ModelRunner, batches: _BatchPair, input_names: Collection[str], axis: int
) -> str | None:
    """Return an output with a value that depends on even and on odd indices of `axis` of `input_names`."""
    original, replacement = batches

    def run_with_replacement(parity: int) -> TensorDict:
        inputs, region = dict(original), (*[slice(None)] * axis, slice(parity, None, 2))
        for name in input_names:
            inputs[name] = original[name].copy()
            inputs[name][region] = replacement[name][region]
        return runner.run(inputs)

    outputs, variants = runner.run(original), [run_with_replacement(parity) for parity in (0, 1)]
    for name, values in outputs.items():
        if values.dtype.kind != "f" or any(variant[name].shape != values.shape for variant in variants):
            continue
        with np.errstate(all="ignore"):
            changes = np.abs([variant[name] - values for variant in variants])
        is_finite = np.isfinite(changes).all(axis=0)
        changes = np.where(is_finite, changes, 0)
        is_changed = changes.max(axis=0) > 0  # excludes masked scores, whose magnitude is arbitrary
        threshold = max(
            _MIN_FRACTION_OF_AMAX * np.abs(values).max(initial=0, where=is_changed),
            _MIN_FRACTION_OF_CHANGE * changes.max(initial=0),
        )
        if changes.min(axis=0).max(initial=0) > threshold:
            return name
    return None


def _describe_mixing(
    runner: ModelRunner, batches: _BatchPair, signature: ModelSignature, tensor_name: str
) -> str:
    def is_independent(spec: TensorSpec, axis: int) -> bool:
        with suppress(ModelError):
            return _find_mixed_tensor(runner, batches, [spec.name], axis) is None
        return False

    # Prefer an input with several axes: a length or a state also mixes, but has no other axis to suggest.
    candidates = sorted(signature.inputs, key=lambda spec: -batches[0][spec.name].size)
    spec = next((spec for spec in candidates if not is_independent(spec, 0)), candidates[0])
    message = (
        f"axis 0 of input '{spec.name}' {format_shape(spec.shape)} is not a batch axis: a sample's values in "
        f"tensor '{tensor_name}' change with the other samples in its batch."
    )
    # An axis of size 1 is trivially independent, so it is the last choice.
    axes = sorted(range(1, len(spec.shape)), key=lambda axis: batches[0][spec.name].shape[axis] == 1)
    if (likely_axis := next((axis for axis in axes if is_independent(spec, axis)), None)) is None:
        return (
            f"{message} No other axis is independent either. Export the model in evaluation mode, without "
            "operators that reduce over the batch, or with a static batch size of 1."
        )
    return (
        f"{message} The batch axis is probably axis {likely_axis}. Export the model with the batch on axis 0 "
        "of every input and output: add a Transpose, or in PyTorch use batch_first=True."
    )
