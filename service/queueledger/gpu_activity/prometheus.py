"""A client for instant queries to Prometheus, or to anything that has its HTTP API."""

import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Self

import httpx
import msgspec

from queueledger.domain.errors import QueueledgerError
from queueledger.domain.instants import Instant
from queueledger.supervision import describe, in_thread

MAX_ANSWER_BYTES = 32 * 2**20
_SECONDS = 130
"""Just over Prometheus's own limit on a query, whose error says more."""


class PrometheusError(QueueledgerError):
    """No query can be answered for now."""


class QueryError(PrometheusError):
    """This query failed, but one for another time may not."""


class Series(msgspec.Struct, gc=False):
    metric: dict[str, str]
    value: tuple[float, float]
    """A time, and the value."""


class _Vector(msgspec.Struct):
    result: list[Series]


class _Answer(msgspec.Struct):
    data: _Vector


_decode = msgspec.json.Decoder(_Answer, strict=False).decode


@dataclass(frozen=True)
class PrometheusClient:
    http: httpx.AsyncClient
    token_file: Path | None

    @classmethod
    @asynccontextmanager
    async def open(
        cls, url: str, token_file: Path | None = None, ca_file: Path | None = None
    ) -> AsyncIterator[Self]:
        try:
            trust = ssl.create_default_context(cafile=ca_file)
        except OSError as error:
            raise PrometheusError(f"cannot read the CA in {ca_file}: {error}") from None
        async with httpx.AsyncClient(base_url=url, verify=trust, timeout=_SECONDS) as http:
            yield cls(http, token_file)

    async def query(self, expression: str, at: Instant) -> list[Series]:
        form, body = {"query": expression, "time": at}, bytearray()
        request = self.http.stream("POST", "api/v1/query", data=form, headers=self._headers())
        try:
            async with request as response:
                async for chunk in response.aiter_bytes():
                    body += chunk
                    if len(body) > MAX_ANSWER_BYTES:
                        raise QueryError(f"its answer exceeds {MAX_ANSWER_BYTES // 2**20} MiB")
        except httpx.HTTPError as error:
            raise PrometheusError(describe(error)) from None
        if not response.is_success:
            is_query = response.status_code == HTTPStatus.UNPROCESSABLE_CONTENT
            cause = f"it answered {response.status_code}: {body[:300].decode(errors='replace')!r}"
            raise (QueryError if is_query else PrometheusError)(cause)
        try:
            return (await in_thread(lambda: _decode(body))).data.result
        except msgspec.DecodeError as error:
            raise PrometheusError(f"its answer is not that of a query: {error}") from None

    def _headers(self) -> dict[str, str]:
        """The token is read each time, since a service account's is replaced every hour."""
        if self.token_file is None:
            return {}
        try:
            token = self.token_file.read_text(errors="replace").strip()
        except OSError as error:
            raise PrometheusError(f"cannot read {self.token_file}: {error.strerror}") from None
        # The HTTP library's own error would quote it.
        if not (token and token.isascii() and token.isprintable()):
            raise PrometheusError(f"{self.token_file} must hold one line, with the token")
        return {"Authorization": f"Bearer {token}"}
