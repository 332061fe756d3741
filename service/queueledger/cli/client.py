"""The API client. Most commands import this module, so it must be quick to import."""

import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache, cached_property
from http import HTTPStatus
from itertools import count
from pathlib import Path
from typing import Annotated, Any
lazy import asyncio

import httpx
from cyclopts import Parameter

from queueledger.cli.output import print_note
from queueledger.cli.routes import LocalRoute, Route, detail_of, require_same_cluster
from queueledger.domain.errors import InputError, QueueledgerError
lazy from queueledger.cli.api_server import ApiServer
lazy from queueledger.cli.cluster_route import route_in
lazy from queueledger.kube.credentials import Credentials, load_credentials

PATIENCE_SECONDS = 300
"""How long a command keeps trying while the service is busy."""
LOCAL_SERVER = "http://127.0.0.1:8470"


@Parameter(name="*", group="Connection")
@dataclass(frozen=True, kw_only=True)
class Client:
    server: Annotated[str | None, Parameter(env_var="QUEUELEDGER_SERVER")] = None
    """The URL of the queueledger API. Default: your own `queueledger run`, or the cluster's."""
    token: Annotated[str | None, Parameter(env_var="QUEUELEDGER_TOKEN")] = None
    """A Kubernetes bearer token. Default: you are your kubeconfig's user."""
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

    @cached_property
    def route(self) -> Route:
        if self.server:
            return Route(url=self.server.rstrip("/"), token=self._token, ca_file=self.ca_file)
        cluster = None
        if self.kubeconfig or self.context or not self.token:
            cluster = str(_credentials(self.kubeconfig, self.context).host)
        try:
            return self._own_service(cluster)
        except QueueledgerError as error:
            not_local = str(error)
        try:
            return route_in(ApiServer(_credentials(self.kubeconfig, self.context), self.token))
        except QueueledgerError as error:
            raise QueueledgerError(
                f"cannot reach the service. In the cluster: {error}\nOn this machine: {not_local}\n"
                "If it runs elsewhere, set QUEUELEDGER_SERVER"
            ) from error

    def get(self, path: str, params: Mapping[str, Any] | None = None) -> Any:
        with self.open("GET", path, params) as response:
            response.read()
            return response.json()

    @contextmanager
    def open(
        self, method: str, path: str, params: Mapping[str, Any] | None = None, **request: Any
    ) -> Iterator[httpx.Response]:
        """Send a request under /api/v1 and yield the response unread.

        Raises unless it succeeded. A 429 means that nothing was done, so the request is sent again.
        """
        given = {name: value for name, value in (params or {}).items() if value is not None}
        route, path = self.route, f"/api/v1/{path.lstrip('/')}"
        # A body is read from a file or a pipe, so it can be sent only once.
        deadline = time.monotonic() + (0 if "content" in request else PATIENCE_SECONDS)
        for attempt in count():
            with (
                route.token() as token,
                route.send(method, path, token, params=given, **request) as response,
            ):
                if response.is_success:
                    if warning := response.headers.get("Queueledger-Warning"):
                        print_note(warning)
                    yield response
                    return
                detail, wait = detail_of(response), response.headers.get("Retry-After", "")
            is_busy = response.status_code == HTTPStatus.TOO_MANY_REQUESTS and wait.isdecimal()
            if not is_busy or time.monotonic() + int(wait) >= deadline:
                raise QueueledgerError(detail)
            if attempt == 0:
                print_note(f"Waiting, because {detail.partition(';')[0]}.")
            time.sleep(max(int(wait), 1))

    def _token(self) -> AbstractContextManager[str]:
        token = self.token or _token_of(_credentials(self.kubeconfig, self.context))
        return nullcontext(token.strip())

    def _own_service(self, cluster: str | None) -> Route:
        """Raises unless the user has a `run` for this cluster, and a token for it."""
        route = LocalRoute(url=LOCAL_SERVER, token=self._token, cluster=cluster)
        require_same_cluster(route)
        self._token()
        return route


DEFAULT_CLIENT = Client()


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
