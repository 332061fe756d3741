"""HTTPS for the webhooks, with a certificate that may be replaced while it runs."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import msgspec
from aiohttp import web

from queueledger.admission.reviews import Handler, respond
from queueledger.installation.serving_certificate import ServingCertificate
from queueledger.telemetry.metrics import ADMISSION

logger = logging.getLogger(__name__)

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
    certificate = ServingCertificate(folder, "`queueledger install` makes one for the webhooks")
    await certificate.loaded()
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=5)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, ssl_context=certificate.context).start()
        logger.info("serving admission webhooks on %s:%d", host, port)
        on_listening()
        await certificate.follow()
    finally:
        # aiohttp does not know of a connection that is still in its TLS handshake. The API server
        # would keep that one, and these handlers would go on answering it.
        runner.server.connection_made = _hang_up  # type: ignore[method-assign, union-attr]
        await runner.cleanup()


def _hang_up(handler: web.RequestHandler, transport: asyncio.Transport) -> None:
    transport.abort()


async def _handle(handler: Handler, request: web.Request) -> web.Response:
    began = time.monotonic()
    try:
        body = await respond(handler, await request.read())
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise web.HTTPBadRequest(text=f"not an AdmissionReview: {error}") from None
    except (LookupError, TypeError, AttributeError) as error:
        # The API server never sends these, and takes a 400 for a failure as it would a 500.
        cause = f"{request.path} cannot read the kind or object of this review: {error!r}"[:500]
        logger.warning(cause)
        raise web.HTTPBadRequest(text=cause) from None
    ADMISSION.record(time.monotonic() - began, {"webhook": request.path})
    return web.Response(body=body, content_type="application/json")
