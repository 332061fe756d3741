"""Refuses a request that is meant for another cluster, before its token goes to this one."""

from http import HTTPStatus

from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send


class ClusterCheck:
    """A client may give its kubeconfig's server in the header `Queueledger-Cluster`."""

    def __init__(self, app: ASGIApp, server: str) -> None:
        self._app = app
        self._server = server

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        meant = Headers(scope=scope).get("Queueledger-Cluster") if "headers" in scope else None
        if meant and meant != self._server:
            detail = (
                f"this service does not run on the cluster at {meant}; choose its cluster with "
                "--context, or another service with --server"
            )
            app = JSONResponse({"detail": detail}, HTTPStatus.MISDIRECTED_REQUEST)
        await app(scope, receive, send)
