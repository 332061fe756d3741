"""The queue tree: which queue lies below which.

Tenants write parents, so a tree may have a cycle or a missing parent. Every walk here ends anyway.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Protocol


class HasParent(Protocol):
    @property
    def parent(self) -> str: ...


class QueueTree[Q]:
    """A view of `queues`, by name. Make a new one after they change, to list children."""

    def __init__(self, queues: Mapping[str, Q], parent_of: Callable[[Q], str]) -> None:
        self.queues = queues
        self._parent_of = parent_of

    def parent(self, name: str) -> str:
        """Empty at the top, and for a queue that is not in the tree."""
        return self._parent_of(self.queues[name]) if name in self.queues else ""

    def path(self, name: str) -> list[str]:
        """`name`, then its ancestors. The last may be a parent that is not in the tree."""
        path = [name]
        while (parent := self.parent(path[-1])) and parent not in path:
            path.append(parent)
        return path

    def children(self, name: str) -> list[str]:
        return self._children.get(name, [])

    def subtree(self, name: str) -> list[str]:
        """`name` and its descendants, depth first."""
        return [each for each, _ in self.depth_first([name])]

    def depth_first(self, tops: Iterable[str]) -> Iterator[tuple[str, int]]:
        """Each queue at or below `tops` once, with its depth below its top. Siblings go by name."""
        seen = set()
        for top in tops:
            stack = [(top, 0)]
            while stack:
                name, depth = stack.pop()
                if name not in seen:
                    seen.add(name)
                    yield name, depth
                    stack += ((child, depth + 1) for child in reversed(self.children(name)))

    @cached_property
    def _children(self) -> dict[str, list[str]]:
        children = defaultdict(list)
        for name in sorted(self.queues):
            children[self.parent(name)].append(name)
        return children


def tree_of(queues: Mapping[str, HasParent]) -> QueueTree[HasParent]:
    return QueueTree(queues, lambda queue: queue.parent)


def tree_of_parents(parents: Mapping[str, str]) -> QueueTree[str]:
    return QueueTree(parents, str)
