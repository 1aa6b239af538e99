"""Thread pools for work that releases the GIL: decoding, inference and histogram collection."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import psutil

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

MAX_THREADS = 8  # each thread holds one batch's activations, so more threads cost memory for little gain


def count_cores() -> int:
    """Return the number of cores in this process's CPU affinity mask."""
    return len(psutil.Process().cpu_affinity() or [0])


@contextmanager
def reserve_cores(count: int) -> Iterator[None]:
    """Exclude `count` cores, at most a quarter of all, from the processes that this thread starts."""
    reserved_count = min(count, count_cores() // 4)
    if not reserved_count:
        yield
        return
    allowed_cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, allowed_cores[:-reserved_count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed_cores)


def choose_thread_count(bytes_per_thread: int = 0) -> int:
    """Return a thread count that uses at most a quarter of the available memory, as other steps run too."""
    memory_limit = (
        psutil.virtual_memory().available // (4 * bytes_per_thread) if bytes_per_thread else MAX_THREADS
    )
    return max(1, min(count_cores(), MAX_THREADS, memory_limit))


def map_in_threads(
    function: Callable[[_Item], _Result], items: Iterable[_Item], thread_count: int = 0
) -> Iterator[_Result]:
    """Yield `function(item)` in order, computing at most `2 * thread_count` items ahead of the consumer."""
    thread_count = thread_count or choose_thread_count()
    with ThreadPoolExecutor(thread_count) as pool:
        pending: deque[Future[_Result]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def split_into_chunks(items: Sequence[_Item], size: int) -> list[Sequence[_Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
