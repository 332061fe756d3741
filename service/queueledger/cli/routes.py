"""The ways to reach the API directly: at a URL, or in the user's own `run`."""

import os
import ssl
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

import httpx

from queueledger.cli.local_peer import peer_uid
from queueledger.domain.errors import InputError, QueueledgerError
from queueledger.domain.urls import is_loopback

_ANSWER_SECONDS = 600
_TIMEOUT = httpx.Timeout(_ANSWER_SECONDS, connect=10)


@dataclass(kw_only=True)
class Route:
    """Straight to the API at `url`."""

    url: str
    token: Callable[[], AbstractContextManager[str]]
    """Gives a bearer token that is good until the block ends."""
    logs_in: bool = False
    """Whether the tokens are Logins', which last only minutes."""
    ca_file: Path | None = None
    ca: str = ""

    @contextmanager
    def send(
        self, method: str, path: str, token: str | None, **request: Any
    ) -> Iterator[httpx.Response]:
        """Yield the API's response unread, whatever its status."""
        try:
            with self._connect() as http:
                built = http.build_request(method, self.url + path, timeout=_TIMEOUT, **request)
                self._prepare(built, token)
                with closing(http.send(built, stream=True)) as response:
                    self._check(response)
                    yield response
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise QueueledgerError(self._no_answer(error)) from error

    def _connect(self) -> httpx.Client:
        url = httpx.URL(self.url)
        secure = url.scheme == "https"
        if not secure and not is_loopback(url.host):
            raise InputError(f"{self.url} is plain HTTP and would expose your token; use https://")
        # Plain HTTP goes only to loopback, so it needs no CAs and must not use a proxy.
        return httpx.Client(verify=secure and self._tls_context(), trust_env=secure)

    def _prepare(self, request: httpx.Request, token: str | None) -> None:
        if token is not None:
            request.headers["Authorization"] = f"Bearer {token}"

    def _check(self, response: httpx.Response) -> None:
        """Raise if the answer is not the API's."""

    def _no_answer(self, cause: object) -> str:
        return f"no answer from {self.url} ({cause}); is `queueledger run` running?"

    def _tls_context(self) -> ssl.SSLContext:
        context = httpx.create_ssl_context(str(self.ca_file or "") or True)
        if self.ca:
            context.load_verify_locations(cadata=self.ca)
        # Like kubectl, accept a private CA that lacks optional extensions.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        return context


@dataclass(kw_only=True)
class LocalRoute(Route):
    """Nobody chose the default address, so another user or cluster may be behind it."""

    cluster: str | None
    """The API server that the service must be using."""

    def _prepare(self, request: httpx.Request, token: str | None) -> None:
        super()._prepare(request, token)
        request.extensions["trace"] = self._require_own_peer
        if self.cluster:
            request.headers["Queueledger-Cluster"] = self.cluster

    def _require_own_peer(self, event: str, info: Mapping[str, Any]) -> None:
        """httpx calls this for each new connection, before it sends anything."""
        if event != "connection.connect_tcp.complete":
            return
        stream = info["return_value"]
        uid = peer_uid(stream.get_extra_info("socket"), _ANSWER_SECONDS)
        # root can read the kubeconfig anyway.
        if uid not in (os.geteuid(), 0):
            stream.close()
            problem = (
                "gave no sign that it is your own `queueledger run`"
                if uid is None
                else f"belongs to another user (uid {uid})"
            )
            raise QueueledgerError(f"{self.url} {problem}, so your token was not sent")


def detail_of(response: httpx.Response) -> str:
    """The cause in an error of the API."""
    response.read()
    with suppress(ValueError, KeyError, TypeError):
        return str(response.json()["detail"])
    return f"the server answered {response.status_code} {response.reason_phrase}"


def require_same_cluster(route: LocalRoute) -> None:
    with route.send("GET", "/healthz", None) as response:
        if response.status_code == HTTPStatus.MISDIRECTED_REQUEST:
            raise QueueledgerError(detail_of(response))
