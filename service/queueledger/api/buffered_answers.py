"""Answers wait for their readers in files, so a slow reader holds no slot and little memory."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from tempfile import SpooledTemporaryFile

from starlette.datastructures import MutableHeaders
from starlette.types import Message, Send

logger = logging.getLogger(__name__)

MAX_UNSENT_BYTES = 2**30
STALL_SECONDS = 60

_CHUNK_BYTES = 2**16


class BufferedAnswer:
    def __init__(self) -> None:
        self._body = SpooledTemporaryFile(_CHUNK_BYTES)  # noqa: SIM115
        self._start: Message = {}
        self.size = 0
        self.is_complete = False

    def add(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._start = message
        else:
            self.size += self._body.write(message.get("body", b""))
            self.is_complete = not message.get("more_body")

    def clear(self) -> None:
        self.size, self.is_complete = self._body.seek(0), False
        self._body.truncate()

    def read(self) -> bytes:
        self._body.seek(0)
        return self._body.read()

    def chunks(self) -> Iterator[bytes]:
        self._body.seek(0)
        return iter(lambda: self._body.read(_CHUNK_BYTES), b"")

    def close(self) -> None:
        self._body.close()

    async def send(self, send: Send) -> None:
        """Raises `TimeoutError` if the reader stalls."""
        if self.size:
            MutableHeaders(scope=self._start)["Content-Length"] = str(self.size)
        body = {"type": "http.response.body"}
        parts = ({**body, "body": chunk, "more_body": True} for chunk in self.chunks())
        for message in chain([self._start], parts, [body]):
            async with asyncio.timeout(STALL_SECONDS):
                await send(message)


class UnsentAnswers:
    """Bounds the files' total size by dropping the oldest answer of the caller who has most."""

    def __init__(self) -> None:
        self._sending: dict[asyncio.Timeout, tuple[str, int]] = {}

    async def send(self, caller: str, answer: BufferedAnswer, send: Send) -> None:
        deadline = asyncio.timeout(None)
        try:
            async with deadline:
                self._make_room(answer.size)
                self._sending[deadline] = caller, answer.size
                await answer.send(send)
        except TimeoutError:
            logger.warning("dropped an answer that %r was too slow to read", caller)
        finally:
            self._sending.pop(deadline, None)

    def _make_room(self, size: int) -> None:
        sizes: Counter[str] = Counter()
        for caller, taken in self._sending.values():
            sizes[caller] += taken
        while sizes.total() and sizes.total() + size > MAX_UNSENT_BYTES:
            [(largest, _)] = sizes.most_common(1)
            oldest = next(key for key, (name, _) in self._sending.items() if name == largest)
            sizes[largest] -= self._sending.pop(oldest)[1]
            oldest.reschedule(0)
