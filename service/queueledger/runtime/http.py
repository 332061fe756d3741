"""Serving a FastAPI application inside a running event loop."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import uvicorn
from fastapi import FastAPI

from queueledger.installation.serving_certificate import ServingCertificate
from queueledger.supervision import together

_MAX_HEAD_BYTES = 2**18


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals stop the whole service, which then cancels `serve`."""
        yield


async def serve(app: FastAPI, listener: socket.socket, cert_dir: Path | None = None) -> None:
    """Serve until cancelled, with TLS if given the folder of a certificate."""
    if cert_dir is None:
        return await _serve(app, listener, None)
    certificate = ServingCertificate(cert_dir, "the API waits for tls.crt and tls.key")
    await certificate.loaded()
    return await together(_serve(app, listener, certificate), certificate.follow())


async def _serve(app: FastAPI, listener: socket.socket, tls: ServingCertificate | None) -> None:
    config = uvicorn.Config(
        app,
        lifespan="off",
        # The other parser, httptools, keeps headers of any size, before any token is checked.
        http="h11",
        h11_max_incomplete_event_size=_MAX_HEAD_BYTES,
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_graceful_shutdown=5,
        ssl_context_factory=(lambda *_: tls.context) if tls else None,
    )
    server = _HttpServer(config)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        await asyncio.shield(serving)
    finally:
        # Requests in flight get a few seconds to finish.
        server.should_exit = True
        await serving
