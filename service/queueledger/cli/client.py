"""Calling the API. Kept light, since every listing command imports it."""

import ipaddress
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import httpx
from cyclopts import Parameter

from queueledger.domain.errors import InputError, QueueledgerError


@Parameter(name="*", group="Connection")
@dataclass(frozen=True, kw_only=True)
class Client:
    server: Annotated[str, Parameter(env_var="QUEUELEDGER_SERVER")] = "http://127.0.0.1:8470"
    """The API's URL."""
    token: Annotated[str | None, Parameter(env_var="QUEUELEDGER_TOKEN")] = None
    """A Kubernetes bearer token. Default: the kubeconfig's."""
    ca_file: Annotated[Path | None, Parameter(env_var="QUEUELEDGER_CA_FILE")] = None
    """The authority that signed the API's certificate, if the system does not know it."""

    def get(self, path: str, params: Mapping[str, Any] | None = None) -> Any:
        with self.open("GET", path, params) as response:
            response.read()
            return response.json()

    @contextmanager
    def open(
        self, method: str, path: str, params: Mapping[str, Any] | None = None, **request: Any
    ) -> Iterator[httpx.Response]:
        """A successful response to a request under /api/v1, with its body unread."""
        given = {name: value for name, value in (params or {}).items() if value is not None}
        try:
            with self._http() as http, http.stream(method, path, params=given, **request) as answer:
                if not answer.is_success:
                    raise QueueledgerError(_detail(answer))
                yield answer
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise QueueledgerError(
                f"no answer from {self.server} ({error}); is `queueledger run` running? "
                "Set QUEUELEDGER_SERVER if it is elsewhere"
            ) from error

    def bearer_token(self) -> str:
        return (self.token or _kubeconfig_token()).strip()

    def _http(self) -> httpx.Client:
        url = httpx.URL(self.server)
        secure = url.scheme == "https"
        if not secure and not _is_loopback(url.host):
            raise InputError(f"{self.server} would carry your token in the clear; use https://")
        return httpx.Client(
            base_url=f"{self.server.rstrip('/')}/api/v1",
            headers={"Authorization": f"Bearer {self.bearer_token()}"},
            # Plain HTTP is loopback only: it needs no certificates and must pass no proxy.
            verify=secure and httpx.create_ssl_context(str(self.ca_file or "") or True),
            trust_env=secure,
            timeout=httpx.Timeout(600, connect=10),
        )


DEFAULT_CLIENT = Client()


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _detail(answer: httpx.Response) -> str:
    answer.read()
    with suppress(ValueError, KeyError, TypeError):
        return str(answer.json()["detail"])
    return f"the server answered {answer.status_code} {answer.reason_phrase}"


def _kubeconfig_token() -> str:
    import asyncio

    from queueledger.kube.credentials import load_credentials  # Half a second.

    credentials = asyncio.run(load_credentials(None))
    scheme, _, token = credentials.api_key.get("BearerToken", "").partition(" ")
    if scheme.lower() != "bearer":
        raise InputError(
            "the kubeconfig has no bearer token; set QUEUELEDGER_TOKEN, for example to the "
            "output of `kubectl create token <service account>`"
        )
    return str(token)
