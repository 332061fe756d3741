"""Gets requests and answers through the API server's proxy for Services unchanged."""

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from queueledger.kube.logins import AUTHORIZATION_HEADER, MASKED_HEADERS


class ServiceProxyHeaders:
    """It only renames headers. A request gains no trust by coming through the proxy."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or AUTHORIZATION_HEADER not in Headers(scope=scope):
            return await self._app(scope, receive, send)
        request = MutableHeaders(scope=scope)
        request["Authorization"] = request[AUTHORIZATION_HEADER]

        async def masking(message: Message) -> None:
            if message["type"] == "http.response.start":
                answer = MutableHeaders(scope=message)
                for name, mask in MASKED_HEADERS.items():
                    if name in answer:
                        answer[mask] = answer[name]
                        del answer[name]
                # Without one, the proxy would guess it from the body.
                answer["Content-Type"] = "application/octet-stream"
            await send(message)

        return await self._app(scope, receive, masking)
