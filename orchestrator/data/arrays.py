"""Array files: .npy and .npz files with a sample axis, one file for each sample, and sampleINT8 batches."""

import mmap
import os
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from math import prod
from pathlib import Path
from typing import Any, cast

import numpy as np

from orchestrator import limits
from orchestrator.data.listing import has_image_suffix, list_visible_files
from orchestrator.errors import DataError
from orchestrator.tensors import Array, TensorDict

LABELS_KEY = "labels"
ARRAY_SUFFIXES = (".npy", ".npz")
# What a reader yields: arrays without a batch axis by input name, and optionally a label under LABELS_KEY.
RawSample = Mapping[str, Any]

_BATCH_FILE_PATTERN = re.compile(r"batch\d+|.*\.batch", re.IGNORECASE)
_BATCH_HEADER_LENGTH = 4  # int32 values: N, C, H and W


def _measure_archive(path: Path) -> int:
    """Return the number of bytes that a .npz file expands to. zipfile never reads past the declared sizes."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
    except zipfile.BadZipFile as error:
        raise DataError(f"{path} is not a complete .npz file: {error}") from None
    if len(members) > limits.MAX_ARCHIVE_ARRAYS:
        raise DataError(
            f"{path} holds {len(members):,} arrays, and the limit is {limits.MAX_ARCHIVE_ARRAYS:,}. Save one "
            "array for each input, with a row for each sample."
        )
    # zipfile decompresses bzip2 and LZMA without a bound on the output, whatever size is declared.
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise DataError(f"{path} is not compressed with Deflate. Save it with numpy.savez_compressed.")
    return sum(member.file_size for member in members)


def unpack_npz(source: Path, directory: Path) -> list[str]:
    """Extract the arrays of `source` into `directory` for memory mapping, and return their names."""
    limits.check_archive_size(source, source.stat().st_size, _measure_archive(source))
    try:
        with zipfile.ZipFile(source) as archive:
            members = archive.namelist()
            for index, member in enumerate(members):
                with archive.open(member) as packed, (directory / f"{index}.npy").open("wb") as unpacked:
                    shutil.copyfileobj(packed, unpacked)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise DataError(f"{source} is not a complete .npz file: {error}") from None
    return [member.removesuffix(".npy") for member in members]


def open_arrays(source: Path, directory: Path, array_names: list[str]) -> TensorDict:
    """Memory-map the .npy file `source`, or the `array_names` that `unpack_npz` extracted to `directory`."""
    if source.suffix.lower() == ".npz":
        paths = {name: directory / f"{index}.npy" for index, name in enumerate(array_names)}
    else:
        paths = {source.stem: source}
    return {name: _open_memmap(path, f"{source}: '{name}'") for name, path in paths.items()}


def read_array(path: Path) -> Array:
    """Read a whole .npy file into memory."""
    return np.array(_open_memmap(limits.check_file_size(path), str(path)))


def _open_memmap(path: Path, description: str) -> Array:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise DataError(f"{description} is not a NumPy array of numbers: {error}") from None


def copy_sample(array: Array, sample_index: int) -> Array:
    """Copy one sample out of `array`, as a batch of one."""
    values = np.array(array[sample_index, None])
    if isinstance(array, np.memmap):
        # Release the mapped pages, or resident memory would grow with every sample that is read.
        cast(mmap.mmap, array.base).madvise(mmap.MADV_DONTNEED)
    return values


def list_sample_files(source: Path) -> list[Path]:
    """Return the batch files or per-sample array files of `source`. A directory with images has none."""
    if not source.is_dir():
        return [source] if _BATCH_FILE_PATTERN.fullmatch(source.name) else []
    names = list_visible_files(source)
    if any(map(has_image_suffix, names)):
        return []
    batch_names = [name for name in names if _BATCH_FILE_PATTERN.fullmatch(name.rpartition("/")[2])]
    array_names = (name for name in names if name.lower().endswith(ARRAY_SUFFIXES))
    return [source / name for name in batch_names or array_names]


def read_sample_files(paths: list[Path]) -> Iterator[RawSample]:
    """Yield the samples of the files that `list_sample_files` returned."""
    _check_sample_archives([path for path in paths if path.suffix.lower() == ".npz"])
    for path in paths:
        if _BATCH_FILE_PATTERN.fullmatch(path.name):
            yield from _read_batch_file(path)
            continue
        try:
            content = np.load(limits.check_file_size(path))
            sample = {"input": content} if isinstance(content, np.ndarray) else dict(content)
        # A header may declare any shape, which NumPy allocates before it reads.
        except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
            raise DataError(f"{path} is not a NumPy file of numbers: {error}") from None
        yield sample


def _check_sample_archives(paths: list[Path]) -> None:
    """Apply the limits to each per-sample .npz file and to their sum, before any is expanded."""
    total_packed_bytes = total_expanded_bytes = 0
    for path in paths:
        packed_bytes, expanded_bytes = path.stat().st_size, _measure_archive(path)
        limits.check_archive_size(path, packed_bytes, expanded_bytes)
        limits.check_sample_size(path, expanded_bytes)
        total_packed_bytes += packed_bytes
        total_expanded_bytes += expanded_bytes
    if paths:
        limits.check_archive_size(Path(os.path.commonpath(paths)), total_packed_bytes, total_expanded_bytes)


def _read_batch_file(path: Path) -> Iterator[RawSample]:
    """Read sampleINT8's format: the header, N x C x H x W float32 values, and optionally N float32 labels."""
    file_size = path.stat().st_size
    header = np.fromfile(path, "<i4", _BATCH_HEADER_LENGTH).tolist()
    labels_offset = 4 * (_BATCH_HEADER_LENGTH + prod(header))
    if (
        len(header) < _BATCH_HEADER_LENGTH
        or min(header) < 1
        or file_size not in (labels_offset, labels_offset + 4 * header[0])
    ):
        raise DataError(
            f"{path} is not a complete batch file: it has {file_size} bytes, and the header {header}."
        )
    sample_count, *shape = header
    labels = np.fromfile(path, "<f4", offset=labels_offset)
    with path.open("rb") as file:
        file.seek(4 * _BATCH_HEADER_LENGTH)
        for sample_index in range(sample_count):
            sample = {"input": np.fromfile(file, "<f4", prod(shape)).reshape(shape)}
            yield sample | ({LABELS_KEY: labels[sample_index]} if len(labels) else {})
