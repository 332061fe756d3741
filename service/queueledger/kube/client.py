"""Requests to the API server, on plain dicts.

kubernetes-asyncio gives us credentials and a connection pool. Deadlines, status checks and
`Retry-After` are ours, because it has none.
"""

import asyncio
import logging
import re
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import lru_cache
from http import HTTPStatus
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import msgspec
from kubernetes_asyncio.client.rest import RESTClientObject
lazy import tenacity

from queueledger.domain.errors import QueueledgerError
from queueledger.kube.credentials import Credentials, Refresher, load_credentials
from queueledger.kube.resources import Resource
from queueledger.telemetry.metrics import WRITES
lazy from queueledger.settings import Settings

logger = logging.getLogger(__name__)

Object = dict[str, Any]

PAGE_SIZE = 500
REQUEST_SECONDS = 30
MERGE_PATCH = "application/merge-patch+json"
JSON_PATCH = "application/json-patch+json"

_RESOURCE = re.compile(r"/(?:api|apis/[^/]+)/[^/]+/(?:namespaces/[^/]+/)?([^/]+)")
_RBAC_REFUSAL = re.compile(r'\S+ ("[^"]*" )?is forbidden: User "[^"]*" cannot \w+ resource ')
_REFUSAL_SECONDS = 600
"""How long a refusal counts, if the request is never made again."""
_decode_object = msgspec.json.Decoder(Object).decode


class ApiError(QueueledgerError):
    """The API server answered with an error."""

    def __init__(self, status: int, message: str, retry_after: float = 1) -> None:
        super().__init__(f"the API server answered {status}: {message}")
        self.status = status
        self.message = message
        self.retry_after = retry_after
        self.passing = status == HTTPStatus.TOO_MANY_REQUESTS
        """Whether the request was not carried out and should be retried."""


CLUSTER_ERRORS = (ApiError, aiohttp.ClientError, OSError)
"""All that a request can raise. `TimeoutError` is an `OSError`."""


def lost_race(error: BaseException) -> bool:
    """Whether the object was changed or removed since it was read."""
    return isinstance(error, ApiError) and error.status in (
        HTTPStatus.CONFLICT,
        HTTPStatus.NOT_FOUND,
    )


def is_refused_for_good(error: BaseException) -> bool:
    """Whether the object is invalid or too large. etcd's refusal comes as a 500."""
    return isinstance(error, ApiError) and (
        error.status in (HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY)
        or "request is too large" in error.message
        or "larger than max" in error.message
    )


def _is_passing(error: BaseException) -> bool:
    return isinstance(error, ApiError) and error.passing


def _retry_after(state: tenacity.RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    return error.retry_after if isinstance(error, ApiError) else 1


def _retrying() -> tenacity.AsyncRetrying:
    return tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(_is_passing),
        wait=_retry_after,
        stop=tenacity.stop_after_attempt(7),
        reraise=True,
    )


async def _error_of(response: aiohttp.ClientResponse) -> ApiError:
    body = await response.read()
    try:
        message = msgspec.json.decode(body)["message"]
    except msgspec.DecodeError, KeyError, TypeError:
        message = body[:500].decode(errors="replace").strip()
    wait = response.headers.get("Retry-After", "")
    return ApiError(response.status, message, min(int(wait), 30) if wait.isdecimal() else 1)


@lru_cache
def _timeout(seconds: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(total=seconds, sock_connect=10)


def _proxy_for(url: str) -> str | None:
    """As `HTTPS_PROXY` and `NO_PROXY` say."""
    parts = urlsplit(url)
    return None if proxy_bypass(parts.hostname or "") else getproxies().get(parts.scheme)


class Cluster:
    def __init__(self, configuration: Credentials) -> None:
        self.configuration = configuration
        # Left to aiohttp, each request would visit a thread twice, for the proxy and for .netrc.
        configuration.trust_env = False
        self._proxy = configuration.proxy or _proxy_for(str(configuration.host))
        self._session = RESTClientObject(configuration).pool_manager
        self._session.headers.extend(configuration.impersonation())
        self._refused_at: dict[tuple[object, ...], float] = {}

    def is_permitted(self) -> bool:
        """False while RBAC refuses a kind of request that this process needs to make."""
        since = time.monotonic() - _REFUSAL_SECONDS
        return all(at < since for at in self._refused_at.copy().values())

    @classmethod
    @asynccontextmanager
    async def connect(
        cls, kubeconfig: Path | str | None = None, context: str | None = None
    ) -> AsyncIterator[Self]:
        cluster = cls(await load_credentials(kubeconfig, context))
        async with cluster._session:
            yield cluster

    @classmethod
    def chosen_by(cls, settings: Settings) -> AbstractAsyncContextManager[Self]:
        """Connect to the cluster of `--kubeconfig` and `--context`."""
        return cls.connect(settings.kubeconfig, settings.context)

    async def open(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        params: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        seconds: float = REQUEST_SECONDS,
    ) -> aiohttp.ClientResponse:
        """A successful response with its body unread. Use it as a context manager."""
        request = method, path, body, params, headers, seconds
        try:  # tenacity would add a third to the cost of every request.
            return await self._send(*request)
        except ApiError as error:
            if not error.passing:
                raise
            await asyncio.sleep(error.retry_after)
        return await _retrying()(self._send, *request)

    async def _send(
        self,
        method: str,
        path: str,
        body: object,
        params: Mapping[str, str] | None,
        headers: Mapping[str, str] | None,
        seconds: float,
    ) -> aiohttp.ClientResponse:
        sent = {"Content-Type": "application/json", "User-Agent": "queueledger", **(headers or {})}
        if token := await self.configuration.get_api_key_with_prefix("BearerToken"):
            sent["Authorization"] = token.strip()  # A token file may end in a newline.
        response = await self._session.request(
            method,
            f"{self.configuration.host}{path}",
            params=params,
            headers=sent,
            data=None if body is None else msgspec.json.encode(body),
            timeout=_timeout(seconds),
            proxy=self._proxy,
            server_hostname=self.configuration.tls_server_name,
        )
        resource = match[1] if (match := _RESOURCE.match(path)) else path
        if method != "GET":
            WRITES[resource, response.status] += 1
        # RBAC tells apart a watch, a list and a get, and an object and its status.
        permission = method, resource, path.count("/"), "watch" in (params or ())
        if response.ok:
            self._refused_at.pop(permission, None)
            return response
        async with response:
            error = await _error_of(response)
        if error.status == HTTPStatus.FORBIDDEN and _RBAC_REFUSAL.match(error.message):
            if permission not in self._refused_at:
                logger.error("%s. Run `queueledger doctor` to list what is missing.", error.message)
            self._refused_at[permission] = time.monotonic()
        else:
            self._refused_at.pop(permission, None)
        refresher = self.configuration.refresh_api_key_hook
        if error.status == HTTPStatus.UNAUTHORIZED and isinstance(refresher, Refresher):
            await refresher.after_refusal()
            if await self.configuration.get_api_key_with_prefix("BearerToken") != token:
                error.retry_after, error.passing = 0, True
        raise error

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        params: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        decode: Callable[[bytes], Object] = _decode_object,
    ) -> Object:
        response = await self.open(method, path, body, params=params, headers=headers)
        return decode(await response.read())  # Reading releases the connection, even if it fails.

    async def get(self, resource: Resource, name: str, namespace: str = "") -> Object | None:
        try:
            return await self.request("GET", resource.path(namespace, name))
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    async def list(self, resource: Resource, namespace: str = "", **selectors: str) -> list[Object]:
        """A fresh, consistent list. `selectors` are `labelSelector` and `fieldSelector`."""
        items: list[Object] = []
        params = {**selectors, "limit": str(PAGE_SIZE)}
        while True:
            page = await self.request("GET", resource.path(namespace), params=params)
            items += page["items"] or []
            if not (token := page["metadata"].get("continue")):
                return items
            params["continue"] = token

    async def create(self, resource: Resource, body: Object) -> Object:
        path = resource.path(body.get("metadata", {}).get("namespace", ""))
        return await self.request("POST", path, _typed(resource, body))

    async def replace(
        self,
        resource: Resource,
        body: Object,
        subresource: str = "",
        *,
        decode: Callable[[bytes], Object] = _decode_object,
    ) -> Object:
        """A compare-and-swap on `metadata.resourceVersion`; losing it is a 409."""
        path = _path_of(resource, body, subresource)
        return await self.request("PUT", path, _typed(resource, body), decode=decode)

    async def apply(
        self,
        resource: Resource,
        body: Object,
        *,
        manager: str,
        subresource: str = "",
        decode: Callable[[bytes], Object] = _decode_object,
    ) -> Object:
        """A forced server-side apply.

        A status apply ignores `metadata.uid`. Give `metadata.resourceVersion` to be sure of
        writing to the object that you read.
        """
        return await self.request(
            "PATCH",
            _path_of(resource, body, subresource),
            _typed(resource, body),
            params={"fieldManager": manager, "force": "true"},
            headers={"Content-Type": "application/apply-patch+yaml"},
            decode=decode,
        )

    async def patch(
        self,
        resource: Resource,
        name: str,
        patch: object,
        *,
        namespace: str = "",
        subresource: str = "",
        content_type: str = MERGE_PATCH,
    ) -> Object:
        path = resource.path(namespace, name, subresource)
        return await self.request("PATCH", path, patch, headers={"Content-Type": content_type})

    async def drop_finalizer(self, resource: Resource, metadata: Object, finalizer: str) -> Object:
        """From the object whose `metadata` was read; it is a lost race if that has changed.

        A write that empties the finalizers is checked first and deletes afterwards. Only a PUT's
        UID guards that second step: a PATCH would delete whatever has the name by then.
        """
        whole = await self.request("GET", _path_of(resource, {"metadata": metadata}, ""))
        whole["metadata"] |= {
            "uid": metadata["uid"],
            "resourceVersion": metadata["resourceVersion"],
            "finalizers": [each for each in metadata["finalizers"] if each != finalizer],
        }
        return await self.replace(resource, whole)

    async def delete(
        self, resource: Resource, name: str, namespace: str = "", **options: object
    ) -> None:
        """Delete an object if it is there. `options` are DeleteOptions fields."""
        try:
            await self.request("DELETE", resource.path(namespace, name), options or None)
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise


async def list_if_served(
    cluster: Cluster, resource: Resource, namespace: str = "", **selectors: str
) -> list[Object]:
    """A kind whose CRD is not installed has no objects."""
    try:
        return await cluster.list(resource, namespace, **selectors)
    except ApiError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            return []
        raise


def _typed(resource: Resource, body: Object) -> Object:
    return {"apiVersion": resource.api_version, "kind": resource.kind, **body}


def _path_of(resource: Resource, body: Object, subresource: str) -> str:
    metadata = body["metadata"]
    return resource.path(metadata.get("namespace", ""), metadata["name"], subresource)
