"""Sequences that may be too long for memory, and sorting them."""

import heapq
import marshal
from collections.abc import Callable, Iterable, Iterator
from itertools import batched
from tempfile import SpooledTemporaryFile
from typing import Any, Self

RUN_ITEMS = 10_000
"""How many items are sorted in memory at once."""
_BLOCK_ITEMS = 100
_MEMORY_BYTES = 2**20


class Spool[T]:
    """A list of built-in values that moves to a nameless file once it has grown.

    Closing it also stops, with an error, a thread that is still working on it.
    """

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115
        self._blocks: list[tuple[int, int]] = []
        self._size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __iter__(self) -> Iterator[T]:
        return self._read(self._blocks[:])

    def extend(self, items: Iterable[T]) -> None:
        self._blocks += self._write(items)

    def sorted[Ordered: tuple[Any, ...]](
        self, items: Iterable[Ordered], key: Callable[[Ordered], Any] | None = None
    ) -> Iterator[Ordered]:
        """An external merge sort. It keeps its runs in the same file, apart from the list."""
        runs = batched(items, RUN_ITEMS, strict=False)
        return heapq.merge(
            *[self._read(self._write(sorted(run, key=key))) for run in runs], key=key
        )

    def _write(self, items: Iterable[Any]) -> list[tuple[int, int]]:
        blocks = []
        for block in map(marshal.dumps, batched(items, _BLOCK_ITEMS, strict=False)):
            self._file.seek(self._size)
            self._file.write(block)
            blocks.append((self._size, len(block)))
            self._size += len(block)
        return blocks

    def _read(self, blocks: list[tuple[int, int]]) -> Iterator[Any]:
        for start, length in blocks:
            self._file.seek(start)
            yield from marshal.loads(self._file.read(length))
