from types import SimpleNamespace

import msgspec
import numpy as np
import onnx.parser
import pytest

from orchestrator.data.dataset import MemoryDataset
from orchestrator.data.loader import BatchLoader
from orchestrator.errors import DataError
from orchestrator.graph.graph import Graph
from orchestrator.graph.layers import find_layers, get_input_channel_axes
from orchestrator.graph.signature import read_signature
from orchestrator.quantization.collectors import HistogramCollector
from orchestrator.quantization.histogram import load_histograms, save_histograms
from orchestrator.quantization.prepare import prepare_model
from orchestrator.quantization.statistics import (
    TensorAlias,
    collect_histograms,
    collect_statistics,
    find_tensor_aliases,
    list_tensors_to_fetch,
)
from orchestrator.runners.onnxruntime import OnnxRuntimeRunner
from tests.models import make_classifier, make_images
from tests.quantization.helpers import compute_histogram, split_samples

DATA = np.random.default_rng(0).standard_t(3, (13, 4, 50)).astype(np.float32)
SPECIAL_VALUES = [np.inf, -np.inf, np.nan, -np.nan, -0.0, -1e-45]


def compute_activations(inputs):
    # One tensor has the batch on its second axis, and one is not float.
    x = inputs["x"]
    return {"relu": np.maximum(x, 0), "transposed": 3 * x.swapaxes(0, 1), "is_positive": x > 0}


def to_comparable(histograms):
    return {
        name: {field: np.asarray(value).tolist() for field, value in vars(histogram).items()}
        for name, histogram in histograms.items()
    }


def collect_by_size(sample_indices, sizes, run=compute_activations, batch_size=1, padding="none"):
    loader = BatchLoader(split_samples({"x": DATA}), sample_indices, batch_size, padding)
    return dict(collect_histograms(SimpleNamespace(run=run), loader, sizes, channel_axes={"x": 1}))


def test_histograms_match_values():
    histograms = collect_by_size(range(13), [13])[13]
    assert set(histograms) == {"x", "relu", "transposed"}
    assert (histograms["x"].minimum, histograms["x"].maximum) == (DATA.min(), DATA.max())
    assert histograms["x"].per_channel_amax.tolist() == np.abs(DATA).max(axis=(0, 2)).tolist()
    bins, counts = np.unique(np.maximum(DATA, 0).view(np.int32) >> 13, return_counts=True)
    assert histograms["relu"].bins.tolist() == bins.tolist()
    assert histograms["relu"].counts.tolist() == counts.tolist()


@pytest.mark.parametrize("batch_size", [2, 5, 32])
def test_histograms_are_independent_of_batch_size_and_sample_order(batch_size):
    sample_indices = np.random.default_rng(batch_size).permutation(13).tolist()
    actual = collect_by_size(sample_indices, [13], batch_size=batch_size)[13]
    assert to_comparable(actual) == to_comparable(collect_by_size(range(13), [13])[13])


@pytest.mark.parametrize("padding", ["repeat_last", "cycle"])
@pytest.mark.parametrize("batch_size", [3, 4, 16])
def test_padding_is_subtracted_exactly(batch_size, padding):
    def run_fixed_batch(inputs):
        assert len(inputs["x"]) == batch_size
        return compute_activations(inputs)

    padded = collect_by_size(range(13), [5, 13], run_fixed_batch, batch_size, padding)
    for size in (5, 13):
        assert to_comparable(padded[size]) == to_comparable(collect_by_size(range(size), [size])[size])


def test_each_sample_is_run_once_for_all_sizes():
    batch_sizes = []

    def record_batch(inputs):
        batch_sizes.append(len(inputs["x"]))
        return {}

    by_size = collect_by_size(range(13), [8, 2, 8], record_batch, batch_size=4)
    assert sum(batch_sizes) == 8
    assert {size: histograms["x"].counts.sum() for size, histograms in by_size.items()} == {2: 400, 8: 1600}


def test_non_finite_values_are_counted_separately():
    histogram = compute_histogram([1, -2, np.inf, -np.inf, np.nan, -0.0, 1e-45])
    assert (histogram.minimum, histogram.maximum, histogram.non_finite_count) == (-2, 1, 3)
    assert histogram.counts.tolist() == [2, 1, 1]


def test_counts_beyond_16_bits_are_exact_after_subtraction():
    collector, values = HistogramCollector(), np.repeat(np.float32([0, 1, -1, 2]), [600_000, 70_000, 5, 1])
    collector.add_values(values, 3)
    collector.add_values(values, -1)
    assert collector.to_histogram(2).counts.tolist() == [600_000, 70_005, 1]


@pytest.mark.parametrize("values", [DATA, np.maximum(DATA, 0), np.round(DATA), [0, 0, 4], [0.3]])
def test_linear_bins_equal_the_interpolated_cdf(values):
    histogram = compute_histogram(values)
    expected = np.rint(np.interp(np.linspace(0, histogram.amax, 2049), *histogram.compute_cdf()))
    expected[0], expected[-1] = 0, np.size(values)
    assert histogram.to_linear_bins(2048).tolist() == np.diff(expected).tolist()


@pytest.mark.parametrize("values", [np.maximum(DATA, 0), [0, 0], [np.nan]])
def test_load_histograms_reads_store_format_1(tmp_path, values):
    histogram = compute_histogram(values)
    record = [histogram.bins.tobytes(), histogram.counts.tobytes(), histogram.minimum, histogram.maximum]
    (tmp_path / "old").write_bytes(msgspec.msgpack.encode({"x": [*record, histogram.non_finite_count, b""]}))
    assert to_comparable(load_histograms(tmp_path / "old")) == to_comparable({"x": histogram})


def test_histograms_round_trip_through_file(tmp_path):
    histograms = collect_by_size(range(13), [13])[13]
    save_histograms(histograms, tmp_path / "histograms.msgpack")
    assert to_comparable(load_histograms(tmp_path / "histograms.msgpack")) == to_comparable(histograms)


@pytest.mark.parametrize("special_values", [[], SPECIAL_VALUES])
@pytest.mark.parametrize("shift", [0, -1e3, 1e3])
def test_histograms_derived_from_aliases_equal_counted_histograms(shift, special_values):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        net (float[N, 4, 50] x) => (float[N, A] flat, float[N, 4, 25] pooled) {
            transposed = Transpose<perm = [0, 2, 1]>(x)
            relu = Relu(transposed)
            flat = Flatten(relu)
            pooled = MaxPool<kernel_shape = [2], strides = [2]>(x)
        }""")
    graph, data = Graph(model), DATA + np.float32(shift)
    data[3, 0, : len(special_values)] = special_values
    assert find_tensor_aliases(graph) == {
        "transposed": TensorAlias("x"),
        "relu": TensorAlias("x", after_relu=True),
        "flat": TensorAlias("x", after_relu=True),
    }
    runner = OnnxRuntimeRunner.from_model(model, graph.list_activations())
    loader = BatchLoader(split_samples({"x": data}), range(13), batch_size=4)

    def collect_with_aliases(aliases):
        ((_, histograms),) = collect_histograms(
            runner, loader, [13], channel_axes={"relu": 2}, aliases=aliases
        )
        return to_comparable(histograms)

    assert collect_with_aliases(find_tensor_aliases(graph)) == collect_with_aliases(None)


@pytest.mark.parametrize("special_values", [[], SPECIAL_VALUES])
def test_unfetched_tensors_get_same_histograms_and_per_channel_amax(special_values):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        net (float[N, 4, 50] x) => (float[N, 1, 50] a, float[N, 50, 1] b, float[N, 1, 50] c)
        <float[1, 4, 1] w = {1, 2, 3, 4}, float[4, 1] m = {4, 3, 2, 1}> {
            relu = Relu(x)
            a = Conv(relu, w)
            transposed = Transpose<perm = [0, 2, 1]>(x)
            transposed_relu = Relu(transposed)
            b = MatMul(transposed_relu, m)
            restored = Transpose<perm = [0, 2, 1]>(transposed_relu)
            c = Conv(restored, w)
        }""")
    graph, data = Graph(prepare_model(model)), DATA.copy()
    data[:, 2] = -np.abs(data[:, 2])
    data[3, 0, : len(special_values)] = special_values
    assert set(graph.list_activations()) - set(list_tensors_to_fetch(graph)) == {"relu", "transposed"}
    loader, axes = (
        BatchLoader(split_samples({"x": data}), range(13)),
        get_input_channel_axes(find_layers(graph)),
    )

    def collect_tensors(tensors, aliases=None):
        runner = OnnxRuntimeRunner.from_model(graph.model, tensors)
        ((_, histograms),) = collect_histograms(runner, loader, [13], channel_axes=axes, aliases=aliases)
        return to_comparable(histograms)

    actual = collect_tensors(list_tensors_to_fetch(graph), find_tensor_aliases(graph))
    assert actual == collect_tensors(graph.list_activations())


def prepare_classifier_and_dataset(images, batch="batch"):
    model = prepare_model(make_classifier(batch=batch))
    return model, MemoryDataset("model.calib_data", images, read_signature(model).inputs)


@pytest.mark.parametrize(("batch", "expected_batch_size"), [("batch", 2), (4, 4)])
def test_collect_statistics_yields_sizes_in_order_at_effective_batch_size(batch, expected_batch_size):
    model, dataset = prepare_classifier_and_dataset(make_images(7), batch)
    small, large = collect_statistics(model, dataset, range(7), [7, 3], batch_size=2)
    assert (small.sample_count, large.sample_count) == (3, 7)
    assert set(large.histograms) == set(Graph(model).list_activations())
    assert (small.histograms["y"].counts.sum(), large.histograms["y"].counts.sum()) == (3 * 4, 7 * 4)
    assert large.macs["head"] == expected_batch_size * 8 * 4


def test_collect_statistics_by_default_equals_a_batch_size_of_1():
    model, dataset = prepare_classifier_and_dataset(make_images(43))
    (default,), (single,) = (
        collect_statistics(model, dataset, range(43), batch_size=size) for size in (None, 1)
    )
    assert to_comparable(default.histograms) == to_comparable(single.histograms)


def test_collect_statistics_requests_every_activation_and_full_batches_from_engine():
    model, dataset = prepare_classifier_and_dataset(make_images(5))
    input_shapes = set()

    def create_engine(engine_model, extra_outputs, example_inputs):
        assert extra_outputs == Graph(model).list_activations()
        runner = OnnxRuntimeRunner.from_model(engine_model, extra_outputs)
        input_shapes.add(example_inputs["x"].shape)
        return SimpleNamespace(run=lambda inputs: input_shapes.add(inputs["x"].shape) or runner.run(inputs))

    (statistics,) = collect_statistics(model, dataset, range(5), batch_size=4, create_engine=create_engine)
    assert input_shapes == {(4, 3, 8, 8)}
    assert (statistics.histograms["y"].counts.sum(), statistics.macs) == (5 * 4, {})


def test_collect_statistics_raises_before_iteration_when_data_is_constant():
    model, dataset = prepare_classifier_and_dataset(np.full((3, 3, 8, 8), 0.5, np.float32))
    with pytest.raises(DataError, match=r"model\.calib_data: every value is 0\.5"):
        collect_statistics(model, dataset, range(3))
