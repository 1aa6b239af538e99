import math

import numpy as np
import pytest

from orchestrator.config.schema import CalibrationConfig, PreprocessConfig
from orchestrator.data.dataset import open_dataset
from orchestrator.data.index import build_index
from orchestrator.graph.files import load_model
from orchestrator.graph.graph import Graph
from orchestrator.graph.signature import read_signature
from orchestrator.quantization.amax import compute_amax, compute_dynamic_ranges
from orchestrator.quantization.cache import compute_fraction_within, compute_range_changes, read_cache
from orchestrator.quantization.prepare import prepare_model
from orchestrator.quantization.statistics import collect_statistics
from tests.quantization.helpers import compute_histogram

ALGORITHMS = ["minmax", "entropy2", "percentile", "mse"]
GENERATOR = np.random.default_rng(0)
DISTRIBUTIONS = {
    "normal": GENERATOR.normal(0, 1e-3, 200_000),
    "relu": np.maximum(GENERATOR.laplace(0, 2, 200_000), 0),
    "long tail": GENERATOR.standard_t(4, 200_000) * 1e4,
}
parametrize_distributions = pytest.mark.parametrize(
    "values", [values.astype(np.float32) for values in DISTRIBUTIONS.values()], ids=list(DISTRIBUTIONS)
)


def calibrate_values(values, algorithm, **settings):
    return compute_amax(compute_histogram(values), CalibrationConfig(algorithm, **settings))


def compute_reference_divergences(counts):
    """Return KL(P, Q) for each candidate bin count, computed directly from the definition."""
    counts = np.array([counts[1], *counts[1:]], float)
    divergences = {}
    for bin_count in range(128, 2049):
        p = counts[:bin_count].copy()
        p[-1] += counts[bin_count:].sum()
        levels, is_non_empty = np.arange(bin_count) * 128 // bin_count, counts[:bin_count] > 0
        level_means = np.bincount(levels, counts[:bin_count]) / np.maximum(
            np.bincount(levels, is_non_empty), 1
        )
        q = is_non_empty * level_means[levels]
        p, q = p[p > 0] / p.sum(), q[p > 0] / q.sum()
        divergences[bin_count] = (p * np.log(p / q)).sum() if q.all() else math.inf
    return divergences


@parametrize_distributions
def test_minmax_returns_largest_magnitude(values):
    assert calibrate_values(values, "minmax") == np.abs(values).max()


@parametrize_distributions
def test_entropy2_minimizes_kl_divergence(values):
    amax = float(np.abs(values).max())
    divergences = compute_reference_divergences(compute_histogram(values).to_linear_bins(2048))
    bin_count = min(reversed(divergences), key=divergences.get)
    assert calibrate_values(values, "entropy2") == pytest.approx((bin_count + 0.5) * amax / 2048)


@parametrize_distributions
def test_linear_bins_approximate_numpy_histogram(values):
    expected = np.histogram(np.abs(values), 2048, (0, np.abs(values).max()))[0]
    actual = compute_histogram(values).to_linear_bins(2048)
    assert actual.sum() == values.size
    assert np.abs(np.cumsum(actual - expected)).max() < 1e-4 * values.size


@parametrize_distributions
@pytest.mark.parametrize("percentile", [75, 99, 99.9, 100])
def test_percentile_matches_numpy(values, percentile):
    lower, upper = (
        np.percentile(np.abs(values), percentile, method=method) for method in ("lower", "higher")
    )
    assert 0.999 * lower <= calibrate_values(values, "percentile", percentile=percentile) <= 1.001 * upper


@parametrize_distributions
def test_mse_minimizes_squared_error(values):
    def compute_error(threshold):
        scale = threshold / 127
        return np.square(np.clip(np.rint(values / scale), -127, 127) * scale - values).mean()

    min_error = min(map(compute_error, np.abs(values).max() * np.linspace(0.05, 1, 96)))
    assert compute_error(calibrate_values(values, "mse")) <= 1.01 * min_error


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_amax_is_finite_and_usable_for_degenerate_tensors(algorithm):
    for values in (np.zeros(100), [np.nan, np.inf], []):
        assert calibrate_values(values, algorithm) == 0
    assert calibrate_values(np.full(100, -3), algorithm) == pytest.approx(3, rel=0.01)
    assert calibrate_values([0] * 100_000 + [5], algorithm) == pytest.approx(5, rel=0.01)
    finite = DISTRIBUTIONS["relu"]
    assert calibrate_values([*finite, -np.inf, np.nan], algorithm) == calibrate_values(finite, algorithm)
    assert 0 < calibrate_values([1, -3.4e38], algorithm) < math.inf


@pytest.mark.reference
def test_dynamic_ranges_match_tensorrt_calibrators(reference_data, tmp_path):
    model = prepare_model(load_model(reference_data / "models/resnet18.onnx"))
    graph, source = Graph(model), reference_data / "imagenet/calib.tsv"
    preprocess = PreprocessConfig(divisor=255, mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])
    index = build_index(source, tmp_path)
    dataset = open_dataset("", source, index, tmp_path, read_signature(model).inputs, preprocess)
    histograms = {
        statistics.sample_count: statistics.histograms
        for statistics in collect_statistics(model, dataset, range(512), [32, 512])
    }

    def compare_with_tensorrt(algorithm, size, batch_size):
        path = reference_data / f"caches/tensorrt-8.5/resnet18.{algorithm}.n{size}.b{batch_size}.cache"
        ranges = compute_dynamic_ranges(graph, histograms[size], CalibrationConfig(algorithm))
        changes = compute_range_changes(read_cache(path).ranges, ranges)
        assert len(changes) == len(graph.list_activations())
        fractions = [compute_fraction_within(changes, tolerance) for tolerance in (0.05, 0.01, 0.001)]
        print(algorithm, size, len(changes), fractions)
        return changes

    for size in (32, 512):
        changes = compare_with_tensorrt("entropy2", size, size)
        assert compute_fraction_within(changes, 0.05) >= 0.95
        assert compute_fraction_within(changes, 0.01) >= 0.80
    assert compute_fraction_within(compare_with_tensorrt("minmax", 512, 32), 0.001) == 1
