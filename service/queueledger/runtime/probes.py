"""Liveness, readiness and metrics. They need no token."""

import asyncio
import socket
from collections.abc import Mapping
from http import HTTPStatus
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from queueledger.supervision import PROBE_PATHS, ProbeAnswer, Supervisor
from queueledger.telemetry.export import TENANT_REGISTRY
from queueledger.telemetry.metrics import BACKLOG_EVENTS, BACKLOG_USED
lazy from queueledger.installation.serving_certificate import ServingCertificate

_SECONDS = 4
_JSON = "application/json"


class Probes:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self.api_socket: Path | None = None
        """Where the API's own process, if there is one, answers for itself."""

    async def answer(self, path: str, part: str = "", tenant_metrics: bool = False) -> ProbeAnswer:
        """/readyz succeeds if every part of the service works. With `part`, it checks only that."""
        if path == "/healthz":
            return ProbeAnswer(HTTPStatus.OK, "text/plain", b"ok\n")
        if path == "/metrics":
            api = await self._ask_api(path)
            text = await asyncio.to_thread(_metrics, api or b"", tenant_metrics)
            return ProbeAnswer(HTTPStatus.OK, CONTENT_TYPE_LATEST, text)
        failing = {name for name, works in self._supervisor.working().items() if not works}
        if self.api_socket and part != "admission":
            api = await self._ask_api(path)
            failing.update(msgspec.json.decode(api)["waiting_for"] if api else ["api"])
        return readiness(sorted(name for name in failing if part in ("", name)))

    async def serve(
        self, listener: socket.socket, cert_dir: Path | None = None, *, tenant_metrics: bool = False
    ) -> None:
        """Serve until cancelled, with TLS if given the folder of a certificate."""

        async def handle(request: web.Request) -> web.Response:
            found = await self.answer(request.path, request.query.get("part", ""), tenant_metrics)
            headers = {"Content-Type": found.content_type}
            return web.Response(status=found.status, headers=headers, body=found.body)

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
