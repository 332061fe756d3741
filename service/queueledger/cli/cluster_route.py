"""The way to the API that is installed in a cluster."""

from dataclasses import dataclass
from http import HTTPStatus

import httpx

from queueledger.cli.api_server import ApiServer, status_of
from queueledger.cli.routes import Route
from queueledger.domain.errors import QueueledgerError
from queueledger.kube.logins import AUTHORIZATION_HEADER, MASKED_HEADERS


@dataclass(kw_only=True)
class ProxyRoute(Route):
    """Through the API server's proxy for Services, which limits neither time nor size."""

    api_server: ApiServer

    def _connect(self) -> httpx.Client:
        return self.api_server.connect()

    def _prepare(self, request: httpx.Request, token: str | None) -> None:
        request.headers[AUTHORIZATION_HEADER] = "None" if token is None else f"Bearer {token}"

    def _check(self, response: httpx.Response) -> None:
        is_ours = response.headers.pop("Content-Type", "") == "application/octet-stream"
        if not is_ours and response.status_code != HTTPStatus.NOT_MODIFIED:
            response.read()
            raise QueueledgerError(self._no_answer(status_of(response)))
        for name, mask in MASKED_HEADERS.items():
            if mask in response.headers:
                response.headers[name] = response.headers.pop(mask)

    def _no_answer(self, cause: object) -> str:
        return (
            f"no answer from queueledger in {self.api_server.name} ({cause}); try again shortly, "
            "or ask an administrator to run `queueledger doctor`"
        )


def route_in(api_server: ApiServer) -> Route:
    """To the API that is installed in this cluster."""
    location = api_server.locate()
    if location.service:
        url = api_server.url + location.proxy_path
        return ProxyRoute(url=url, token=api_server.login, logs_in=True, api_server=api_server)
    return Route(url=location.url, token=api_server.login, logs_in=True, ca=location.ca)
