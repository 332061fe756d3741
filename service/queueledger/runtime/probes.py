"""Liveness, readiness and metrics. Only the metrics that name tenants need a token."""

import asyncio
import logging
import socket
from collections.abc import Mapping
from http import HTTPStatus
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from cachetools import TTLCache
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from queueledger.runtime.metrics_token import is_authorized
from queueledger.supervision import PROBE_PATHS, ProbeAnswer, Supervisor
from queueledger.telemetry.export import TENANT_REGISTRY
from queueledger.telemetry.metrics import BACKLOG_EVENTS, BACKLOG_USED
lazy from queueledger.installation.serving_certificate import ServingCertificate

logger = logging.getLogger(__name__)

_SECONDS = 4
_REUSE_SECONDS = 1
_JSON = "application/json"
_NO_TOKEN = "send the token of QUEUELEDGER_METRICS_TOKEN_FILE as `Authorization: Bearer <token>`\n"


class Probes:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self.api_socket: Path | None = None
        """Where the API's own process, if there is one, answers for itself."""
        self._rendered: TTLCache[bool, bytes] = TTLCache(2, _REUSE_SECONDS)
        self._rendering = asyncio.Lock()

    async def answer(self, path: str, part: str = "", tenant_metrics: bool = False) -> ProbeAnswer:
        """/readyz succeeds if every part of the service works. With `part`, it checks only that."""
        if path == "/healthz":
            return ProbeAnswer(HTTPStatus.OK, "text/plain", b"ok\n")
        if path == "/metrics":
            text = await self._scrape(tenant_metrics)
            return ProbeAnswer(HTTPStatus.OK, CONTENT_TYPE_LATEST, text)
        failing = {name for name, works in self._supervisor.working().items() if not works}
        if self.api_socket and part != "admission":
            api = await self._ask_api(path)
            failing.update(msgspec.json.decode(api)["waiting_for"] if api else ["api"])
        return readiness(sorted(name for name in failing if part in ("", name)))

    async def serve(self, listener: socket.socket, cert_dir: Path | None = None) -> None:
        """Serve until cancelled, with TLS if given the folder of a certificate."""
        await self._serve(self._respond, listener, cert_dir)

    async def serve_metrics_port(self, listener: socket.socket, token_file: Path | None) -> None:
        """As `serve`, but /metrics names tenants, and so requires the token."""

        async def respond(request: web.Request) -> web.Response:
            authorization = request.headers.get("Authorization", "")
            if request.path == "/metrics" and not is_authorized(authorization, token_file):
                raise web.HTTPUnauthorized(headers={"WWW-Authenticate": "Bearer"}, text=_NO_TOKEN)
            return await self._respond(request, tenant_metrics=True)

        if token_file is None:
            logger.warning("the metrics port refuses every scrape; set --metrics-token-file")
        await self._serve(respond, listener, None)

    async def _respond(self, request: web.Request, tenant_metrics: bool = False) -> web.Response:
        found = await self.answer(request.path, request.query.get("part", ""), tenant_metrics)
        headers = {"Content-Type": found.content_type}
        return web.Response(status=found.status, headers=headers, body=found.body)

    async def _scrape(self, tenant_metrics: bool) -> bytes:
        """Scrapes share a rendering, so that no number of them can slow admission down."""
        async with self._rendering:
            if (text := self._rendered.get(tenant_metrics)) is None:
                api = await self._ask_api("/metrics")
                text = await asyncio.to_thread(_metrics, api or b"", tenant_metrics)
                self._rendered[tenant_metrics] = text
            return text

    async def _serve(self, handle: Handler, listener: socket.socket, cert_dir: Path | None) -> None:
        app, certificate = web.Application(), None
        app.add_routes(web.get(path, handle) for path in PROBE_PATHS)
        if cert_dir:
            certificate = ServingCertificate(cert_dir, "the probes wait for tls.crt and tls.key")
            await certificate.loaded()
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        try:
            tls = certificate.context if certificate else None
            await web.SockSite(runner, listener, ssl_context=tls).start()
            await (certificate.follow() if certificate else asyncio.Future())
        finally:
            await runner.cleanup()

    async def _ask_api(self, path: str) -> bytes | None:
        answer = await ask(self.api_socket, path, {}) if self.api_socket else None
        return answer.body if answer else None


async def ask(unix_socket: Path, path: str, query: Mapping[str, str]) -> ProbeAnswer | None:
    """The answer of another of the service's processes, or None if it gives none in time."""
    connector, timeout = aiohttp.UnixConnector(str(unix_socket)), aiohttp.ClientTimeout(_SECONDS)
    try:
        async with (
            aiohttp.ClientSession(connector=connector, timeout=timeout) as session,
            session.get(f"http://localhost{path}", params=query) as response,
        ):
            body = await response.read()
            return ProbeAnswer(response.status, response.headers["Content-Type"], body)
    except aiohttp.ClientError, OSError:
        return None


def readiness(waiting: list[str]) -> ProbeAnswer:
    backlog = _backlog() if "collector" in waiting else {}
    body = msgspec.json.encode({"ready": not waiting, "waiting_for": waiting, **backlog})
    return ProbeAnswer(HTTPStatus.SERVICE_UNAVAILABLE if waiting else HTTPStatus.OK, _JSON, body)


def _backlog() -> dict[str, float]:
    gauges = {"backlog_events": BACKLOG_EVENTS, "backlog_used": BACKLOG_USED}
    return {name: value for name, gauge in gauges.items() for value, _ in gauge.readings()}


def _metrics(of_api: bytes, tenant_metrics: bool) -> bytes:
    text = generate_latest()
    if of_api:
        families = {each.name: each for each in text_string_to_metric_families(text.decode())}
        for family in text_string_to_metric_families(of_api.decode()):
            # Both processes have some of the same series, such as their memory.
            samples = [s._replace(labels={**s.labels, "process": "api"}) for s in family.samples]
            family.samples = []
            families.setdefault(family.name, family).samples += samples
        text = generate_latest(SimpleNamespace(collect=families.values))
    return text + (generate_latest(TENANT_REGISTRY) if tenant_metrics else b"")
