"""Runs each request in its slots, and sends the answer after they have been released."""

import asyncio
import ctypes
import gc
from contextlib import closing, suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from queueledger.api.buffered_answers import BufferedAnswer, UnsentAnswers
from queueledger.api.request_slots import Limiters, Slots, current_slots
from queueledger.store.result_size import on_large

_DISCONNECT = "http.disconnect"


class SlotsMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._limiters = Limiters()
        self._unsent = UnsentAnswers()
        self._cleanup: asyncio.TimerHandle | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        outer = current_slots.get(None)
        # A console page calls the API in its own slots.
        if scope["type"] != "http" or (outer and not outer.released):
            return await self._app(scope, receive, send)
        interruption = asyncio.timeout(None)

        def cancel() -> None:
            if not interruption.expired():
                interruption.reschedule(0)

        with closing(Slots(self._limiters, cancel)) as slots, closing(BufferedAnswer()) as answer:
            current_slots.set(slots)
            on_large.set(slots.grow)
            try:
                async with interruption:
                    await self._run(slots, answer, scope, receive, send)
            except TimeoutError:
                if not interruption.expired():
                    raise
            finally:
                slots.release()
                if slots.was_large and self._cleanup is None:
                    # Later, so that it does not delay the answer, and several requests share it.
                    self._cleanup = asyncio.get_running_loop().call_later(1, self._return_memory)
            if answer.is_complete:
                await self._unsent.send(slots.caller or "", answer, send)
        return None

    async def _run(
        self, slots: Slots, answer: BufferedAnswer, scope: Scope, receive: Receive, send: Send
    ) -> None:
        async def buffer(message: Message) -> None:
            if slots.caller is None or slots.released:
                slots.release()
                await send(message)
            else:
                answer.add(message)

        # Only a read has no body to receive, and can be dropped halfway.
        if scope["method"] != "GET":
            return await self._app(scope, receive, buffer)

        async def watch() -> None:
            while (await receive())["type"] != _DISCONNECT:
                pass
            slots.abandon()

        async def disconnection() -> Message:
            await asyncio.wait([watcher])
            return {"type": _DISCONNECT}

        original, watcher = dict(scope), asyncio.create_task(watch())
        try:
            await self._app(scope, disconnection, buffer)
            if slots.must_restart:
                answer.clear()
                scope.clear()
                scope.update(original)
                await self._app(scope, disconnection, buffer)
        finally:
            watcher.cancel()
        return None

    def _return_memory(self) -> None:
        """glibc keeps what is freed for reuse. Other C libraries lack the function."""
        self._cleanup = None
        gc.collect()
        with suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
