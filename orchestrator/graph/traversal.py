"""Graph traversal. It does not import ONNX, so the converters can apply it to their own graph formats."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

Vertex = TypeVar("Vertex", bound=Hashable)


def find_reachable(
    roots: Iterable[Vertex], get_neighbors: Callable[[Vertex], Iterable[Vertex]]
) -> set[Vertex]:
    """Return `roots` and every vertex reachable from them through `get_neighbors`. Cycles are allowed."""
    visited: set[Vertex] = set()
    stack = list(roots)
    while stack:
        if (vertex := stack.pop()) not in visited:
            visited.add(vertex)
            stack += get_neighbors(vertex)
    return visited
