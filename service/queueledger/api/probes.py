"""Liveness, readiness and metrics. They need no token."""

from http import HTTPStatus

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from queueledger.supervision import Supervisor
from queueledger.telemetry.export import TENANT_REGISTRY


def probes(supervisor: Supervisor, *, tenant_metrics: bool = False) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @router.get("/healthz")
    async def healthz() -> Response:
        return PlainTextResponse("ok\n")

    @router.get("/readyz")
    async def readyz(part: str = "") -> Response:
        """Succeed if every part of the service works. With `part`, check only that one."""
        waiting = sorted(name for name in supervisor.problems if part in ("", name))
        status = HTTPStatus.SERVICE_UNAVAILABLE if waiting else HTTPStatus.OK
        return JSONResponse({"ready": not waiting, "waiting_for": waiting}, status)

    @router.get("/metrics")
    def metrics() -> Response:
        tenants = generate_latest(TENANT_REGISTRY) if tenant_metrics else b""
        return Response(generate_latest() + tenants, media_type=CONTENT_TYPE_LATEST)

    return router
