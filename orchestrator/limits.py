"""Upper bounds on input sizes. Each is far above real use, and is checked before the input is processed."""

from pathlib import Path

from orchestrator.errors import DataError, OrchestratorError

MAX_PIXELS = 1 << 28  # 16,384 squared, which admits a 200-megapixel photo
MAX_SAMPLES = 5_000_000  # ImageNet's training set has 1.3 million
MAX_FILE_BYTES = 1 << 31  # for files that are read into memory; also protobuf's limit
MAX_CLASSES = 1 << 20  # in YOLO labels
MAX_TEXT_CHARACTERS = 1 << 24
MAX_ARCHIVE_ARRAYS = 1_000  # in a .npz file
# An archive may expand to the larger of these. Deflate reaches a ratio of 1,000 on constant data.
MAX_ARCHIVE_BYTES = 1 << 30
MAX_ARCHIVE_RATIO = 100
MAX_YAML_BYTES = 1 << 20
MAX_YAML_DEPTH = 32
MAX_YAML_NODES = 100_000  # with aliases expanded


def check_pixel_count(subject: object, width: int, height: int) -> None:
    """Raise DataError, naming `subject`, if `width * height` exceeds MAX_PIXELS."""
    if width * height > MAX_PIXELS:
        raise DataError(
            f"{subject} is {width:,} x {height:,} pixels, and the limit is {MAX_PIXELS:,} in total."
        )


def check_sample_count(source: Path, sample_count: int) -> None:
    """Raise DataError, naming `source`, if `sample_count` exceeds MAX_SAMPLES."""
    if sample_count > MAX_SAMPLES:
        raise DataError(f"{source} has more than {MAX_SAMPLES:,} samples, the limit. Use a subset of it.")


def check_file_size(path: Path, error_type: type[OrchestratorError] = DataError) -> Path:
    """Return `path`, or raise `error_type` if the file is too large to read into memory."""
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise error_type(
            f"{path} has {size:,} bytes, and the limit for this kind of file is {MAX_FILE_BYTES:,}."
        )
    return path


def check_sample_size(source: Path, byte_count: int) -> None:
    """Raise DataError, naming `source`, if one sample's arrays are too large to read into memory."""
    if byte_count > MAX_FILE_BYTES:
        raise DataError(
            f"{source} has a sample of {byte_count:,} bytes, and the limit is {MAX_FILE_BYTES:,}."
        )


def check_archive_size(source: Path, packed_bytes: int, expanded_bytes: int) -> None:
    """Raise DataError, naming `source`, if its `packed_bytes` expand beyond the limit."""
    if expanded_bytes > max(MAX_ARCHIVE_BYTES, MAX_ARCHIVE_RATIO * packed_bytes):
        raise DataError(
            f"{source} expands from {packed_bytes:,} to {expanded_bytes:,} bytes, and the limit is "
            f"{MAX_ARCHIVE_BYTES:,} bytes or {MAX_ARCHIVE_RATIO} times its size, whichever is larger. "
            "Save it uncompressed with numpy.savez, or use a subset of it."
        )
