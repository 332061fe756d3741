"""Answers that are encoded piece by piece, in a thread, so that no whole one is in memory."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from tempfile import SpooledTemporaryFile

import msgspec
from fastapi import Response
from fastapi.responses import StreamingResponse

from queueledger.domain.csv_output import for_spreadsheets

_CHUNK_BYTES = 2**18

_encode = msgspec.json.encode


class JsonObject:
    """Its values may be iterators, which become arrays. Their items may be `JsonObject`s.

    A part that is a function is called once the parts before it have been written.
    """

    def __init__(self, *parts: Mapping[str, object] | Callable[[], Mapping[str, object]]) -> None:
        self._parts = parts

    def pieces(self) -> Iterator[bytes]:
        yield b"{"
        members = (m for part in self._parts for m in (part() if callable(part) else part).items())
        for number, (name, value) in enumerate(members):
            yield b"%s%s:" % (b"," if number else b"", _encode(name))
            yield from _array(value) if isinstance(value, Iterator) else (_encode(value),)
        yield b"}"

    def response(self) -> Response:
        return StreamingResponse(_chunks(self.pieces()), media_type="application/json")


def text_response(pieces: Iterable[str], media_type: str) -> Response:
    return StreamingResponse(_chunks(piece.encode() for piece in pieces), media_type=media_type)


def csv_response(lines: Iterable[str]) -> Response:
    def pieces() -> Iterator[bytes]:
        with SpooledTemporaryFile(_CHUNK_BYTES) as scratch:
            yield from for_spreadsheets(lines, scratch)

    return StreamingResponse(_chunks(pieces()), media_type="text/csv")


def _array(items: Iterator[object]) -> Iterator[bytes]:
    yield b"["
    separator = b""
    for item in items:
        if isinstance(item, JsonObject):
            yield separator
            yield from item.pieces()
        else:
            yield separator + _encode(item)
        separator = b","
    yield b"]"


def _chunks(pieces: Iterable[bytes]) -> Iterator[bytes]:
    chunk = bytearray()
    for piece in pieces:
        chunk += piece
        if len(chunk) >= _CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)
