import math

import numpy as np
import pytest

from orchestrator.errors import CacheError
from orchestrator.quantization.cache import (
    CalibrationCache,
    compute_fraction_within,
    compute_range_changes,
    format_cache_header,
    read_cache,
)

HEADER = "TRT-8503-EntropyCalibration2\n"


@pytest.fixture
def parse_cache(tmp_path):
    def write_and_read(content):
        (tmp_path / "a.cache").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_cache(tmp_path / "a.cache")

    return write_and_read


def test_cache_line_holds_float32_bits_of_range_divided_by_127():
    cache = CalibrationCache.from_ranges({"x": 127.0, "y": 63.5}, "mse", "8.5.3")
    assert cache.to_text() == HEADER + "x: 3f800000\ny: 3f000000\n"


def test_cache_round_trips_unusual_names_scales_and_whitespace(parse_cache):
    names = ["input:0", "onnx::Conv_1", "a b", "x: 3f", "(Unnamed Layer* 3) [Shuffle]_output", "é", "#1"]
    scales = dict(zip(names, [0.0, math.inf, 2.0**-24, 1.5, 0.25, 3.0, 4.0], strict=True))
    cache = CalibrationCache(HEADER.strip(), scales)
    assert parse_cache(cache.to_text()) == cache
    assert parse_cache("\ufeff" + cache.to_text().replace("\n", " \r\n\r\n")) == cache
    assert parse_cache(cache.to_text().rstrip()) == cache


@pytest.mark.parametrize("seed", range(20))
def test_cache_round_trips_random_names_and_scales(seed, tmp_path):
    generator = np.random.default_rng(seed)
    characters = list("ab3f:/ #()[]*\\\"'<é名\t\x0c\u2028")
    names = ["".join(generator.choice(characters, generator.integers(1, 9))) for _ in range(30)]
    scales = generator.integers(0x1000_0000, 0x7F80_0000, 30, np.uint32).view(np.float32).tolist()
    version = ".".join(map(str, [generator.integers(5, 11), *generator.integers(0, 10, 2)]))
    cache = CalibrationCache("1", dict(zip(names, scales, strict=True))).to_version(version)
    cache.write_file(tmp_path / "a.cache")
    assert (read_cache(tmp_path / "a.cache"), cache.version) == (cache, version)


def test_scale_is_positive_in_fp16_when_range_is_zero():
    assert np.float16(CalibrationCache.from_ranges({"x": 0.0}, "minmax", "8.5.3").scales["x"]) > 0


@pytest.mark.parametrize(
    ("calibrator", "version", "header"),
    [
        ("entropy2", "8.5.3", "TRT-8503-EntropyCalibration2"),
        ("minmax", "8.6.1", "TRT-8601-MinMaxCalibration"),
        ("entropy", "10.1.0", "TRT-100100-EntropyCalibration"),
        ("entropy2", "10.16.1", "TRT-101601-EntropyCalibration2"),
    ],
)
def test_header_encodes_and_decodes_calibrator_and_version(calibrator, version, header):
    assert (
        format_cache_header(calibrator, version) == format_cache_header(calibrator, version + ".7") == header
    )
    cache = CalibrationCache(header, {})
    assert (cache.calibrator, cache.version) == (calibrator, version)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (HEADER, "no tensors"),
        (HEADER + "x: 3f800000\ny: 3f8", "line 3.*truncated"),
        (HEADER + "x: 3f800000\ny", "line 3.*truncated"),
        (HEADER + "x: 0.25\n", "line 2"),
        ("input 2.64\nconv 9.1\n", "ONNX Runtime's 'name decimal' table"),
        ("x: 3f800000\n", "no TensorRT header"),
        (b"\x08\xff\xfe", "not UTF-8"),
    ],
)
def test_read_cache_reports_cause_when_file_is_invalid(parse_cache, content, message):
    with pytest.raises(CacheError, match=message):
        parse_cache(content)


def test_range_changes_are_sorted_by_descending_magnitude():
    before = {"same": 2, "up": 2, "down": 2, "dead": 0, "infinite": math.inf, "removed": 1}
    changes = compute_range_changes(
        before, {"same": 2, "up": 2.5, "down": 1, "dead": 1, "infinite": math.inf}
    )
    expected = [("dead", math.inf), ("down", -0.5), ("up", 0.25), ("same", 0), ("infinite", 0)]
    assert list(changes.items()) == expected
    assert compute_fraction_within(changes, 0.25) == 0.6


@pytest.mark.reference
def test_caches_written_by_tensorrt_round_trip(reference_data):
    paths = sorted((reference_data / "caches").glob("*/*.cache"))
    assert paths
    for path in paths:
        cache, lines = read_cache(path), path.read_text().splitlines()
        entries = [line.rsplit(": ", 1) for line in lines[1:]]
        assert cache.scales == {name: np.uint32(int(bits, 16)).view(np.float32) for name, bits in entries}
        assert cache.to_text().splitlines() == lines
        assert cache.calibrator in path.name.replace(".", "_").split("_")
        if cache.version is not None:
            assert cache.to_version(cache.version) == cache
