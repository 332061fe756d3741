"""The walk from a queue up to the top of its tree."""

from collections.abc import Callable
from typing import TypeVar

K = TypeVar("K")


def upward(start: K, parent_of: Callable[[K], K | None]) -> list[K]:
    """`start` and its ancestors, nearest first. A tenant can make a cycle, so none repeats."""
    path = [start]
    while (parent := parent_of(path[-1])) and parent not in path:
        path.append(parent)
    return path
