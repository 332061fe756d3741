import asyncio
import ssl
from contextlib import suppress

from queueledger.admission.server import serve
from queueledger.embedded.process import LOOPBACK, free_port
from queueledger.installation.certificates import CERTIFICATE, KEY, self_signed


async def first_line(reader, writer, context):
    """Of the answer to a request. Empty if the server hangs up."""
    with suppress(OSError):
        try:
            await writer.start_tls(context, server_hostname=LOOPBACK)
            writer.write(b"GET / HTTP/1.1\r\nHost: admission\r\n\r\n")
            return await reader.readline()
        finally:
            writer.close()
    return b""


async def test_a_connection_that_is_set_up_during_a_stop_is_not_served(tmp_path):
    """The API server would keep it, and go on getting answers from the stopped handlers."""
    for name, content in zip((CERTIFICATE, KEY), self_signed(LOOPBACK), strict=True):
        (tmp_path / name).write_bytes(content)
    context = ssl.create_default_context(cafile=tmp_path / CERTIFICATE)
    port, listening = free_port(), asyncio.Event()
    serving = asyncio.create_task(serve({}, LOOPBACK, port, tmp_path, listening.set))
    try:
        await listening.wait()
        late = await asyncio.open_connection(LOOPBACK, port)
        # Connections are accepted in order, so this answer shows that the server has the first.
        assert b"404" in await first_line(*await asyncio.open_connection(LOOPBACK, port), context)
    finally:
        serving.cancel()
        await asyncio.wait([serving])
    assert await first_line(*late, context) == b""
