"""The objects that routes share, and the FastAPI dependencies that provide them."""

from collections.abc import AsyncIterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from queueledger.api.authorization import Access, Caller
from queueledger.api.node_watch import NodeWatch
from queueledger.api.request_slots import current_slots
from queueledger.eventlog.interface import Log
from queueledger.kube.client import Cluster
from queueledger.queue_queries.index_loader import IndexLoader
from queueledger.queue_queries.scheduler_config import SchedulingCache
from queueledger.settings import Settings
from queueledger.signing.key_stores import KeyStore
from queueledger.store.database import Connection, Database


@dataclass(frozen=True)
class Backend:
    settings: Settings
    cluster: Cluster
    database: Database
    log: Log
    access: Access
    keys: KeyStore
    nodes: NodeWatch | None = None
    scheduling: SchedulingCache = field(default_factory=SchedulingCache)

    @cached_property
    def queue_index(self) -> IndexLoader:
        return IndexLoader(self.database, self.settings.cluster_name)


async def _backend(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


WithBackend = Annotated[Backend, Depends(_backend)]

KNOWN_CALLER = "queueledger.caller"
"""The key in the ASGI scope for a caller that this process has already authenticated."""

_bearer = HTTPBearer(auto_error=False, description="A Kubernetes bearer token.")


async def _caller(
    request: Request,
    backend: WithBackend,
    credentials: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)],
) -> Caller:
    token = credentials.credentials if credentials else ""
    caller: Caller = request.scope.get(KNOWN_CALLER) or await backend.access.authenticate(token)
    await current_slots.get().start(caller)
    return caller


WithCaller = Annotated[Caller, Depends(_caller)]
"""It also waits for the request's slot."""


async def _exit_stack() -> AsyncIterator[ExitStack]:
    with ExitStack() as stack:
        yield stack


WithExitStack = Annotated[ExitStack, Depends(_exit_stack)]
"""For what a streamed response reads. It is closed after the response."""


async def _snapshot(backend: WithBackend, _caller: WithCaller) -> AsyncIterator[Connection]:
    async with backend.database.snapshot() as connection:
        yield connection


WithSnapshot = Annotated[Connection, Depends(_snapshot, scope="function")]
"""The ledger at one moment. Only an authenticated caller gets a connection."""
