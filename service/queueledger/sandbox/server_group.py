"""Servers that start and stop together."""

import asyncio
from abc import abstractmethod
from collections.abc import Sequence

from queueledger.embedded.process import Server, Service


class ServerGroup(Service):
    """Stops `servers` in reverse order. If one fails to start, all are stopped."""

    servers: Sequence[Server]

    @abstractmethod
    async def _start(self) -> None: ...

    async def start(self) -> None:
        try:
            await self._start()
        except BaseException:
            await self.stop()
            raise

    async def stop(self) -> None:
        try:
            for server in reversed(self.servers):
                await server.stop()
        finally:  # If cancelled, for example by a second Ctrl-C, stop waiting.
            await self.kill()

    async def kill(self) -> None:
        await asyncio.gather(*(server.kill() for server in self.servers))
