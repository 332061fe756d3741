"""HTTPS for the webhooks, with a certificate that may be replaced while it runs."""

import asyncio
import logging
import ssl
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import msgspec
from aiohttp import web

from queueledger.admission.reviews import Handler, respond
from queueledger.installation.certificates import CERTIFICATE, KEY

logger = logging.getLogger(__name__)

_RELOAD_SECONDS = 2
# An update's review holds two objects, each up to the API server's 3 MiB.
_MAX_BODY_BYTES = 8 * 2**20


async def serve(
    handlers: Mapping[str, Handler],
    host: str,
    port: int,
    folder: Path,
    on_listening: Callable[[], None],
) -> None:
    """Serve each handler at its path, from when `folder` holds a certificate until cancelled."""
    app = web.Application(client_max_size=_MAX_BODY_BYTES)
    for path, handler in handlers.items():
        app.router.add_post(path, partial(_handle, handler))
    certificate = _Certificate(folder)
    while not certificate.reload():
        await asyncio.sleep(_RELOAD_SECONDS)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=5)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, ssl_context=certificate.context).start()
        logger.info("serving admission webhooks on %s:%d", host, port)
        on_listening()
        while True:
            await asyncio.sleep(_RELOAD_SECONDS)
            certificate.reload()
    finally:
        await runner.cleanup()


async def _handle(handler: Handler, request: web.Request) -> web.Response:
    try:
        body = await respond(handler, await request.read())
    except msgspec.DecodeError as error:
        raise web.HTTPBadRequest(text=f"not an AdmissionReview: {error}") from None
    return web.Response(body=body, content_type="application/json")


class _Certificate:
    def __init__(self, folder: Path) -> None:
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._files = folder / CERTIFICATE, folder / KEY
        self._loaded: list[bytes] = []
        self._complaint = ""

    def reload(self) -> bool:
        """Whether there is a certificate to serve. A broken pair never replaces a good one."""
        try:
            if (content := [path.read_bytes() for path in self._files]) != self._loaded:
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(*self._files)
                self.context.load_cert_chain(*self._files)
                self._loaded = content
        except OSError as error:
            if self._complaint != str(error):
                logger.warning(
                    "no usable certificate for the admission webhooks in %s (%s); "
                    "`queueledger install` makes one",
                    self._files[0].parent,
                    error.strerror,
                )
            self._complaint = str(error)
        return bool(self._loaded)
