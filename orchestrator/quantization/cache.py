"""TensorRT's calibration cache: a header, then `name: hex` lines with the float32 bits of each scale."""

import math
import os
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from orchestrator.errors import CacheError
from orchestrator.limits import check_file_size
from orchestrator.quantization.formats import INT8

# In the order of TensorRT's CalibrationAlgoType, because a legacy header holds only that enum's value.
CALIBRATORS = {
    "legacy": "LegacyCalibration",
    "entropy": "EntropyCalibration",
    "entropy2": "EntropyCalibration2",
    "minmax": "MinMaxCalibration",
}
DEFAULT_CACHE_VERSION = "8.5.3"  # used if calib.cache_version is unset and no TensorRT version is known
_FIRST_MAJOR_WITHOUT_CALIBRATORS = 11
_HEADER_PATTERN = re.compile(r"TRT-\d+-\w+|[0-3]( [0-9a-f]+ [0-9a-f]+)?")
_ENTRY_PATTERN = re.compile(r"(.*): ?([0-9a-fA-F]{1,8})")


@dataclass(frozen=True)
class CalibrationCache:
    header: str
    scales: dict[str, float]  # by tensor name

    @classmethod
    def from_ranges(cls, ranges: Mapping[str, float], algorithm: str, version: str) -> "CalibrationCache":
        scales = {name: float(INT8.compute_scale(amax)) for name, amax in ranges.items()}
        return cls(format_cache_header(algorithm, version), scales)

    @property
    def ranges(self) -> dict[str, float]:
        return {name: scale * INT8.max_level for name, scale in self.scales.items()}

    @property
    def version(self) -> str | None:
        """The TensorRT version in the header, or None for a legacy header."""
        if not self.header.startswith("TRT-"):
            return None
        number = int(self.header.split("-")[1])
        major, remainder = divmod(number, 10_000 if number >= 100_000 else 1000)
        return f"{major}.{remainder // 100}.{remainder % 100}"

    @property
    def calibrator(self) -> str:
        if self.version is None:
            return list(CALIBRATORS)[int(self.header[0])]
        header_name = self.header.split("-")[2]
        return next((key for key, name in CALIBRATORS.items() if name == header_name), header_name)

    def to_version(self, version: str, calibrator: str | None = None) -> "CalibrationCache":
        """Return the same scales under the header that TensorRT `version` and `calibrator` accept."""
        return CalibrationCache(format_cache_header(calibrator or self.calibrator, version), self.scales)

    def to_text(self) -> str:
        entries = (
            f"{name}: {int.from_bytes(struct.pack('>f', scale), 'big'):x}"
            for name, scale in self.scales.items()
        )
        return "\n".join([self.header, *entries, ""])

    def write_file(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self.to_text(), encoding="utf-8")


def format_cache_header(algorithm: str, version: str) -> str:
    """Return the header that TensorRT `version` expects. An `algorithm` that it lacks becomes Entropy2."""
    major, minor, patch = ([int(part) for part in version.split(".")[:3]] + [0, 0])[:3]
    number = major * (10_000 if major >= 10 else 1000) + minor * 100 + patch
    return f"TRT-{number}-{CALIBRATORS.get(algorithm, CALIBRATORS['entropy2'])}"


def is_cache_supported(version: str) -> bool:
    """Return whether TensorRT `version` reads calibration caches."""
    return int(version.split(".")[0]) < _FIRST_MAJOR_WITHOUT_CALIBRATORS


def read_cache(path: str | os.PathLike[str]) -> CalibrationCache:
    path = Path(path)
    try:
        text = check_file_size(path, CacheError).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise CacheError(f"{path} is not a calibration cache: it is not UTF-8 text.") from None
    except OSError as error:
        raise CacheError(f"{path} cannot be read: {error.strerror}.") from None
    lines = [(number, line.rstrip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise CacheError(f"{path} is empty.")
    header = lines[0][1].strip()
    if not _HEADER_PATTERN.fullmatch(header):
        hint = f"It starts with {header[:40]!r}"
        if re.fullmatch(r".+ [-+]?[\d.]+(e[-+]?\d+)?", header):
            hint = "It looks like ONNX Runtime's 'name decimal' table"
        raise CacheError(f"{path} has no TensorRT header, such as TRT-8503-EntropyCalibration2. {hint}.")
    scales = {}
    for number, line in lines[1:]:
        entry = _ENTRY_PATTERN.fullmatch(line)
        # The hex value is not padded, but zero is the only realistic scale with fewer than eight digits.
        if entry is None or (number == lines[-1][0] and len(entry[2]) < 8 and int(entry[2], 16)):
            raise CacheError(
                f"{path}, line {number}: expected 'name: hex', got {line[:60]!r}. Is the file truncated?"
            )
        scales[entry[1]] = struct.unpack(">f", int(entry[2], 16).to_bytes(4, "big"))[0]
    if not scales:
        raise CacheError(f"{path} has a header but no tensors. Is the file truncated?")
    return CalibrationCache(header, scales)


def compute_range_changes(before: Mapping[str, float], after: Mapping[str, float]) -> dict[str, float]:
    """Return the change of each range in both mappings, relative to `before`, largest magnitude first."""
    changes = {
        name: _compute_relative_change(amax, after[name]) for name, amax in before.items() if name in after
    }
    return dict(sorted(changes.items(), key=lambda item: -abs(item[1])))


def _compute_relative_change(before: float, after: float) -> float:
    if before == after or (math.isnan(before) and math.isnan(after)):
        return 0.0
    return after / before - 1 if 0 < before < math.inf and not math.isnan(after) else math.inf


def compute_fraction_within(changes: Mapping[str, float], tolerance: float) -> float:
    return sum(abs(change) <= tolerance for change in changes.values()) / len(changes)
