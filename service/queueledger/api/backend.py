"""What the routes work with, and how they ask for it."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from sqlalchemy.ext.asyncio import AsyncConnection

from queueledger.api.access import Access, Caller
from queueledger.cluster.client import Cluster
from queueledger.ledger.database import Database
from queueledger.log.contract import Log
from queueledger.settings import Settings


@dataclass(frozen=True)
class Backend:
    settings: Settings
    cluster: Cluster
    database: Database
    log: Log
    access: Access


async def _backend(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


WithBackend = Annotated[Backend, Depends(_backend)]

_bearer = HTTPBearer(auto_error=False, description="A Kubernetes bearer token.")


async def _caller(
    backend: WithBackend,
    credentials: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)],
) -> Caller:
    return await backend.access.authenticate(credentials.credentials if credentials else "")


WithCaller = Annotated[Caller, Depends(_caller)]


async def _snapshot(backend: WithBackend, _caller: WithCaller) -> AsyncIterator[AsyncConnection]:
    async with backend.database.snapshot() as connection:
        yield connection


WithSnapshot = Annotated[AsyncConnection, Depends(_snapshot, scope="function")]
"""The ledger at one moment. Only a known caller is given a connection."""
