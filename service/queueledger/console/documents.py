"""The API's answers as documents. A long list in one is decoded only item by item."""

from collections.abc import Sequence
from typing import Any

import msgspec

_EAGER_BYTES = 2**20

_decode = msgspec.json.decode


class _LazyList(Sequence[Any]):
    def __init__(self, items: list[msgspec.Raw]) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return _LazyList(self._items[index])
        return _decode(self._items[index])


def decode_document(content: bytes) -> dict[str, Any]:
    """Decoded, JSON takes about eight times its size."""
    members = _decode(content, type=dict[str, msgspec.Raw])
    return {name: _member(value) for name, value in members.items()}


def _member(value: msgspec.Raw) -> Any:
    if len(value) > _EAGER_BYTES and memoryview(value)[0] == ord("["):
        return _LazyList(_decode(value, type=list[msgspec.Raw]))
    return _decode(value)
