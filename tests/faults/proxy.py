"""A loopback proxy whose connections can go silent, as when a firewall forgets them."""

import asyncio
from contextlib import suppress

from queueledger.embedded.process import LOOPBACK, Service, free_port


class Proxy(Service):
    def __init__(self, target_port):
        self.port = free_port()
        self.target_port = target_port
        self._silences = 0
        self._writers = set()

    async def start(self):
        self._server = await asyncio.start_server(self._serve, LOOPBACK, self.port)

    async def stop(self):
        self._server.close()
        for writer in self._writers:
            writer.transport.abort()

    def silence(self):
        """The open connections carry nothing more, not even their end. New ones work."""
        self._silences += 1

    async def _serve(self, reader, writer):
        born = self._silences
        try:
            far_reader, far_writer = await asyncio.open_connection(LOOPBACK, self.target_port)
        except OSError:
            return writer.transport.abort()

        async def carry(source, own, other):
            with suppress(OSError):
                while data := await source.read(2**16):
                    if born == self._silences and not other.is_closing():
                        other.write(data)
                        await other.drain()
            own.close()
            if born == self._silences:
                other.close()

        self._writers |= {writer, far_writer}
        await asyncio.gather(
            carry(reader, writer, far_writer), carry(far_reader, far_writer, writer)
        )
        self._writers -= {writer, far_writer}
        return None
