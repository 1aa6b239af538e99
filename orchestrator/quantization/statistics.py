"""Collecting activation histograms for several calibration set sizes in one streaming pass."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import onnx

from orchestrator.data.dataset import Dataset, IndexedDataset
from orchestrator.data.loader import Batch, BatchLoader
from orchestrator.errors import DataError, ModelError
from orchestrator.graph.graph import RANGE_PRESERVING_OPS, Graph, is_standard_op
from orchestrator.graph.layers import count_macs, find_layers, get_input_channel_axes
from orchestrator.graph.plain import is_plain_network
from orchestrator.graph.signature import read_signature
from orchestrator.parallel import MAX_THREADS, choose_thread_count
from orchestrator.quantization.collectors import ChannelAmaxCollector, HistogramCollector
from orchestrator.quantization.histogram import Histogram
from orchestrator.runners.onnxruntime import create_float_runner
from orchestrator.runners.protocol import ModelRunner
from orchestrator.tensors import TensorDict

# Takes the model, the intermediate tensors to return, and example inputs that fix the input shapes.
EngineFactory: TypeAlias = Callable[[onnx.ModelProto, list[str], TensorDict], ModelRunner]

_ALIASING_OPS = (RANGE_PRESERVING_OPS - {"MaxPool"}) | {"Relu"}
# A batch of small tensors grows until their mean or their total size reaches these.
_MAX_MEAN_TENSOR_BYTES, _MAX_BATCH_BYTES = 1 << 17, 40 << 20


@dataclass(frozen=True)
class CalibrationStatistics:
    sample_count: int
    histograms: dict[str, Histogram]  # by tensor name
    macs: dict[str, int]  # multiply-accumulates per batch, by layer name; empty if an engine was used


@dataclass(frozen=True)
class TensorAlias:
    """States that a tensor has the same values as `source`, or as Relu(`source`), in any order."""

    source: str
    after_relu: bool = False


def collect_statistics(
    model: onnx.ModelProto,
    dataset: Dataset,
    sample_indices: Sequence[int],
    sizes: Sequence[int] = (),
    *,
    batch_size: int | None = None,
    create_engine: EngineFactory | None = None,
) -> Iterator[CalibrationStatistics]:
    """Yield the statistics of every activation for each distinct calibration set size, smallest first.

    The data and the model are checked at once. Samples are processed as the iterator advances.

    Args:
        model: A prepared FP32 model.
        dataset: The calibration data.
        sample_indices: The samples to use. A set of size N is the first N of them.
        sizes: The calibration set sizes. The default is one set of all `sample_indices`.
        batch_size: The default gives the result of 1. A size that is fixed in the model takes precedence.
        create_engine: Builds a static-shape FP32 engine to use instead of ONNX Runtime.
    """
    sizes = sizes or [len(sample_indices)]
    _check_not_constant(dataset, sample_indices[: min(sizes)])
    graph, signature = Graph(model), read_signature(model)
    fixed_batch = signature.fixed_batch
    loader = BatchLoader(dataset, sample_indices, fixed_batch or batch_size or 1)
    example_inputs = loader.load_example()
    runner: ModelRunner
    if create_engine is None:
        runner = create_float_runner(model, list_tensors_to_fetch(graph), fixed_noise=False)
    else:
        # Request every activation, because TensorRT may be unable to output the source of an alias.
        runner = create_engine(model, graph.list_activations(), example_inputs)
    activations = runner.run(example_inputs)
    macs = {} if create_engine else count_macs(graph, example_inputs | activations)
    activation_bytes = sum(getattr(values, "nbytes", 0) for values in activations.values())
    has_static_samples = all(isinstance(size, int) for spec in signature.inputs for size in spec.shape[1:])
    if has_static_samples and not (fixed_batch or batch_size or create_engine) and is_plain_network(model):
        loader = replace(loader, batch_size=_choose_batch_size(runner, loader, activations))
        activation_bytes *= loader.batch_size
    histograms_by_size = collect_histograms(
        runner,
        loader if fixed_batch or create_engine else replace(loader, padding="none"),
        sizes,
        channel_axes=get_input_channel_axes(find_layers(graph)),
        aliases=find_tensor_aliases(graph),
        thread_count=choose_thread_count(activation_bytes),
    )
    return (CalibrationStatistics(size, histograms, macs) for size, histograms in histograms_by_size)


def _choose_batch_size(runner: ModelRunner, loader: BatchLoader, activations: TensorDict) -> int:
    """Return a batch size that amortizes the overhead of each tensor, and changes no bit of any.

    `activations` are those of the first sample of `loader` alone, in a plain network.
    """
    max_bytes = min(_MAX_BATCH_BYTES, _MAX_MEAN_TENSOR_BYTES * len(activations))
    batch_size = max_bytes // max(1, sum(values.nbytes for values in activations.values()))
    if (batch_size := min(batch_size, len(loader.sample_indices) // MAX_THREADS)) < 2:
        return 1
    try:
        batched = runner.run(replace(loader, batch_size=batch_size).load_example())
    except ModelError:  # an output declares a batch size of 1
        return 1
    is_exact = all(
        batched[name].tobytes() == values.tobytes() * batch_size for name, values in activations.items()
    )
    return batch_size if is_exact else 1


def _check_not_constant(dataset: Dataset, sample_indices: Sequence[int]) -> None:
    """Raise DataError if each input has a single value throughout the samples."""
    first_values = {name: values.flat[0] for name, values in dataset[sample_indices[0]].items()}
    samples = (dataset[sample_index] for sample_index in sample_indices)
    if all((values == first_values[name]).all() for sample in samples for name, values in sample.items()):
        setting = dataset.setting if isinstance(dataset, IndexedDataset) else "calibration data"
        raise DataError(
            f"{setting}: every value is {next(iter(first_values.values())):g}, which is dummy data."
        )


def find_tensor_aliases(graph: Graph) -> dict[str, TensorAlias]:
    """Return the tensors whose histogram can be derived exactly from that of another tensor."""
    aliases: dict[str, TensorAlias] = {}
    for node in graph.nodes:
        if node.op_type in _ALIASING_OPS and is_standard_op(node):
            alias = aliases.get(node.input[0], TensorAlias(node.input[0]))
            aliases[node.output[0]] = TensorAlias(alias.source, alias.after_relu or node.op_type == "Relu")
    return aliases


def list_tensors_to_fetch(graph: Graph) -> list[str]:
    """Return the activations that cannot be derived from aliases. Each extra output slows the runtime."""
    activations, aliases = dict.fromkeys(graph.list_activations()), find_tensor_aliases(graph)
    skipped = {name for name, alias in aliases.items() if alias.source in activations}
    for node in (layer.node for layer in find_layers(graph)):
        # Per-channel amax and MAC counts need a layer's input, or for Relu -> Conv the input of the Relu.
        if (name := node.input[0]) in skipped:
            producer = graph.producers[name]
            if (node.op_type, producer.op_type, producer.input[0]) != ("Conv", "Relu", aliases[name].source):
                skipped.remove(name)
    return [name for name in activations if name not in skipped]


def collect_histograms(
    runner: ModelRunner,
    loader: BatchLoader,
    sizes: Sequence[int],
    *,
    channel_axes: Mapping[str, int] | None = None,
    aliases: Mapping[str, TensorAlias] | None = None,
    thread_count: int = 0,
) -> Iterator[tuple[int, dict[str, Histogram]]]:
    """Yield each distinct size, smallest first, with the histograms over that many samples of `loader`.

    There is a histogram for each FP32 input, output of `runner` and key of `aliases`. Tensors in
    `channel_axes` also get a per-channel amax. Padding samples are not counted.
    """
    collector = _ActivationCollector(channel_axes or {}, aliases or {})
    if loader.padding != "none":
        loader = replace(loader, padding="repeat_last")  # the only padding that can be subtracted

    def collect_batch(batch: Batch) -> None:
        collector.add_tensors(batch.inputs | runner.run(batch.inputs), loader.batch_size)
        if batch.padding_count:
            # Inside the model the batch may lie along any axis, so padding cannot be sliced off. Counts are
            # additive, so a full batch of the padding sample gives exactly the counts to subtract.
            padding_inputs = loader.load_batch(batch.sample_indices[-1:]).inputs
            collector.add_tensors(padding_inputs | runner.run(padding_inputs), -batch.padding_count)

    start = 0
    for size in sorted(set(sizes)):
        new_samples = replace(loader, sample_indices=loader.sample_indices[start:size])
        for _ in new_samples.map_batches(collect_batch, thread_count):
            pass
        start = size
        yield size, collector.to_histograms(loader.batch_size)


class _ActivationCollector:
    """The thread-safe collectors of all of a model's tensors. An alias shares the collector of its source."""

    def __init__(self, channel_axes: Mapping[str, int], aliases: Mapping[str, TensorAlias]) -> None:
        self._aliases = aliases
        self._sources: dict[str, TensorAlias] = {}  # for each FP32 tensor seen; its own name if it is counted
        self._histogram_collectors: dict[str, HistogramCollector] = {}
        self._channel_collectors = {name: ChannelAmaxCollector(axis) for name, axis in channel_axes.items()}

    def add_tensors(self, tensors: TensorDict, weight: int) -> None:
        for name in {**tensors, **self._aliases}:
            alias = self._sources.get(name) or self._resolve_alias(name, tensors)
            values: Any = tensors.get(alias.source)
            if getattr(values, "dtype", None) != np.float32:
                continue
            if name not in self._sources:
                self._histogram_collectors.setdefault(alias.source, HistogramCollector())
                self._sources[name] = alias
            if alias.source == name:
                self._histogram_collectors[name].add_values(values, weight)
            if name in self._channel_collectors:
                self._channel_collectors[name].add_values(
                    tensors.get(name, values), after_relu=alias.after_relu
                )

    def _resolve_alias(self, name: str, tensors: TensorDict) -> TensorAlias:
        alias = self._aliases.get(name)
        return alias if alias is not None and alias.source in tensors else TensorAlias(name)

    def to_histograms(self, unit_weight: int) -> dict[str, Histogram]:
        histograms = {}
        for name, alias in self._sources.items():
            histogram = self._histogram_collectors[alias.source].to_histogram(
                unit_weight, after_relu=alias.after_relu
            )
            if name in self._channel_collectors:
                histogram = replace(
                    histogram, per_channel_amax=self._channel_collectors[name].per_channel_amax
                )
            histograms[name] = histogram
        return histograms
