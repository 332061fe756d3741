"""The API client. Most commands import this module, so it must be quick to import."""

import ipaddress
import os
import ssl
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Any
lazy import asyncio

import httpx
from cyclopts import Parameter

from queueledger.cli.local_peer import peer_uid
from queueledger.cli.output import print_note
from queueledger.domain.errors import InputError, QueueledgerError
lazy from queueledger.kube.credentials import Credentials, load_credentials

PATIENCE_SECONDS = 300
"""How long a command keeps trying while the service is busy."""
LOCAL_SERVER = "http://127.0.0.1:8470"
_ANSWER_SECONDS = 600


@Parameter(name="*", group="Connection")
@dataclass(frozen=True, kw_only=True)
class Client:
    server: Annotated[str | None, Parameter(env_var="QUEUELEDGER_SERVER")] = None
    """The URL of the queueledger API. Default: your own `queueledger run`, on 127.0.0.1:8470."""
    token: Annotated[str | None, Parameter(env_var="QUEUELEDGER_TOKEN")] = None
    """A Kubernetes bearer token. Default: the token in your kubeconfig."""
    ca_file: Annotated[Path | None, Parameter(env_var="QUEUELEDGER_CA_FILE")] = None
    """The CA certificate that signed the API's certificate. Default: the system's CAs."""
    kubeconfig: Annotated[str | None, Parameter(env_var="QUEUELEDGER_KUBECONFIG")] = field(
        default=None, compare=False
    )
    """The kubeconfig file. Default: KUBECONFIG, ~/.kube/config, or the pod's service account."""
    context: Annotated[str | None, Parameter(env_var="QUEUELEDGER_CONTEXT")] = field(
        default=None, compare=False
    )
    """The kubeconfig's context. Default: its current context."""

    @property
    def url(self) -> str:
        return (self.server or LOCAL_SERVER).rstrip("/")

    def get(self, path: str, params: Mapping[str, Any] | None = None) -> Any:
        with self.open("GET", path, params) as response:
            response.read()
            return response.json()

    @contextmanager
    def open(
        self, method: str, path: str, params: Mapping[str, Any] | None = None, **request: Any
    ) -> Iterator[httpx.Response]:
        """Send a request under /api/v1 and yield the response unread.

        Raises unless it succeeded.
        """
        given = {name: value for name, value in (params or {}).items() if value is not None}
        try:
            with self._http() as http:
                built = http.build_request(method, path, params=given, **request)
                if not self.server:
                    self._restrict_to_own_service(built)
                # A body is read from a file or a pipe, so it can be sent only once.
                patience = 0 if "content" in request else PATIENCE_SECONDS
                with closing(_send(http, built, patience)) as response:
                    if not response.is_success:
                        raise QueueledgerError(_detail(response))
                    if warning := response.headers.get("Queueledger-Warning"):
                        print_note(warning)
                    yield response
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise QueueledgerError(
                f"no answer from {self.url} ({error}); is `queueledger run` running? "
                "If it runs elsewhere, set QUEUELEDGER_SERVER"
            ) from error

    def bearer_token(self) -> str:
        return (self.token or _token_of(_credentials(self.kubeconfig, self.context))).strip()

    def _restrict_to_own_service(self, request: httpx.Request) -> None:
        """Nobody chose the default address, so another user or cluster may be behind it."""
        request.extensions["trace"] = _require_own_peer
        if self.kubeconfig or self.context or not self.token:
            host = _credentials(self.kubeconfig, self.context).host
            request.headers["Queueledger-Cluster"] = str(host)

    def _http(self) -> httpx.Client:
        url = httpx.URL(self.url)
        secure = url.scheme == "https"
        if not secure and not _is_loopback(url.host):
            raise InputError(f"{self.url} is plain HTTP and would expose your token; use https://")
        return httpx.Client(
            base_url=f"{self.url}/api/v1",
            headers={"Authorization": f"Bearer {self.bearer_token()}"},
            # Plain HTTP goes only to loopback, so it needs no CAs and must not use a proxy.
            verify=secure and _tls_context(self.ca_file),
            trust_env=secure,
            timeout=httpx.Timeout(_ANSWER_SECONDS, connect=10),
        )


DEFAULT_CLIENT = Client()


def _send(http: httpx.Client, request: httpx.Request, patience: float) -> httpx.Response:
    """A 429 means that nothing was done, so it is safe to send any request again."""
    deadline, is_first = time.monotonic() + patience, True
    while (response := http.send(request, stream=True)).status_code == HTTPStatus.TOO_MANY_REQUESTS:
        wait = response.headers.get("Retry-After", "")
        if not wait.isdecimal() or time.monotonic() + int(wait) >= deadline:
            break
        detail = _detail(response)
        if is_first:
            print_note(f"Waiting, because {detail.partition(';')[0]}.")
        is_first = False
        time.sleep(max(int(wait), 1))
    return response


def _require_own_peer(event: str, info: Mapping[str, Any]) -> None:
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
        raise QueueledgerError(
            f"{LOCAL_SERVER} {problem}, so your token was not sent; set "
            "QUEUELEDGER_SERVER to the URL of a service that you trust"
        )


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _tls_context(ca_file: Path | None) -> ssl.SSLContext:
    context = httpx.create_ssl_context(str(ca_file or "") or True)
    # Like kubectl, accept a private CA that lacks optional extensions.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def _detail(response: httpx.Response) -> str:
    response.read()
    with suppress(ValueError, KeyError, TypeError):
        return str(response.json()["detail"])
    return f"the server answered {response.status_code} {response.reason_phrase}"


@cache
def _credentials(kubeconfig: str | None, context: str | None) -> Credentials:
    """Once for a command, since a plugin may ask the user to sign in."""
    return asyncio.run(load_credentials(kubeconfig, context))


def _token_of(credentials: Credentials) -> str:
    if credentials.impersonation():
        raise InputError(
            "the kubeconfig impersonates another user, but the API would take you for the owner of "
            "its token; choose another --context, or set QUEUELEDGER_TOKEN"
        )
    authorization = asyncio.run(credentials.get_api_key_with_prefix("BearerToken"))
    scheme, _, token = (authorization or "").partition(" ")
    if scheme.lower() != "bearer":
        raise InputError(
            "the kubeconfig has no bearer token; set QUEUELEDGER_TOKEN, for example to the "
            "output of `kubectl create token <service account>`"
        )
    return str(token)
