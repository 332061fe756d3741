"""Splitting work so that each part's memory and time are bounded."""

from collections.abc import Callable, Iterable, Iterator


def batches[T](
    items: Iterable[T], size: Callable[[T], int], max_size: int, max_items: int = 2**63
) -> Iterator[list[T]]:
    """In order. An item that is larger than `max_size` is a batch of its own."""
    batch: list[T] = []
    used = 0
    for item in items:
        own = size(item)
        if batch and (used + own > max_size or len(batch) >= max_items):
            yield batch
            batch, used = [], 0
        batch.append(item)
        used += own
    if batch:
        yield batch
