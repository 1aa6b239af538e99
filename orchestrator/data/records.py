"""Record files: sequences of records, each a list of arrays of any shape, with random access.

NAME.bin holds the concatenated array bytes, and NAME.json their offsets, dtypes and shapes.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np

from orchestrator.tensors import Array


class _ArrayLocation(msgspec.Struct, array_like=True, gc=False):
    offset: int
    dtype: str
    shape: tuple[int, ...]


@contextmanager
def open_record_writer(path: Path) -> Iterator[Callable[[Iterable[Array]], None]]:
    """Yield a function that appends one record to `path`. The file is complete once the block exits."""
    locations: list[list[_ArrayLocation]] = []
    with path.open("wb") as file:

        def write_record(record: Iterable[Array]) -> None:
            locations.append([])
            for array in record:
                locations[-1].append(_ArrayLocation(file.tell(), array.dtype.str, array.shape))
                file.write(array.tobytes())

        yield write_record
    path.with_suffix(".json").write_bytes(msgspec.json.encode(locations))


def write_records(path: Path, records: Iterable[Iterable[Array]]) -> None:
    """Write `records` to `path`, holding one in memory at a time."""
    with open_record_writer(path) as write_record:
        for record in records:
            write_record(record)


class RecordFile:
    """Thread-safe random access to a file that `write_records` wrote."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._locations = msgspec.json.decode(
            path.with_suffix(".json").read_bytes(), type=list[list[_ArrayLocation]]
        )

    def __len__(self) -> int:
        return len(self._locations)

    def __getitem__(self, record_index: int) -> list[Array]:
        arrays = []
        with self._path.open("rb") as file:
            for location in self._locations[record_index]:
                array = np.empty(location.shape, location.dtype)
                file.seek(location.offset)
                file.readinto(array.reshape(-1).view(np.uint8).data)
                arrays.append(array)
        return arrays
