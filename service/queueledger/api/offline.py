"""The API over a replayed ledger: no cluster, no log, and one read-only token."""

import hmac
import time
from collections.abc import Awaitable, Callable
from typing import cast

from fastapi import APIRouter, Depends, FastAPI, Request

from queueledger.api import (
    audit,
    capacity,
    gpu_activity,
    history,
    imports,
    signatures,
    statements,
    status,
    usage,
)
from queueledger.api.app import build_app
from queueledger.api.authorization import Access, Caller, UnauthenticatedError
from queueledger.api.backend import Backend, WithBackend, WithCaller
from queueledger.api.probes import AnswerProbe
from queueledger.audit.archive import Base
from queueledger.domain.errors import InputError
from queueledger.domain.instants import instant_text, zone_named
from queueledger.domain.periods import parse_instant, window
from queueledger.eventlog.interface import Log
from queueledger.kube.client import Cluster
from queueledger.settings import Settings
from queueledger.signing.key_stores import KeyStore
from queueledger.store.database import Database

_ROUTERS = [
    status.router,
    usage.router,
    capacity.router,
    gpu_activity.router,
    statements.router,
    history.router,
    audit.router,
    signatures.router,
    imports.router,
]


class _SingleTokenAccess(Access):
    def __init__(self, token: str) -> None:
        self._token = token.encode()

    def namespace_names(self) -> set[str]:
        return set()

    async def authenticate(self, token: str) -> Caller:
        if not hmac.compare_digest(token.encode(), self._token):
            raise UnauthenticatedError("use the token that `queueledger audit replay` printed")
        return Caller("the reader of a replay", {}, b"")

    async def may(self, caller: Caller, verb: str, resource: str, namespace: str = "") -> bool:
        return verb == "get"


def offline_app(
    settings: Settings,
    database: Database,
    token: str,
    keys: KeyStore,
    answer_probe: AnswerProbe,
    base: Base | None = None,
) -> FastAPI:
    """`base` is the close whose snapshot the ledger began with, if it did."""
    # These routes never use the cluster. Only writes use the log, and they are refused.
    backend = Backend(
        settings, cast(Cluster, None), database, cast(Log, None), _SingleTokenAccess(token), keys
    )
    routers = APIRouter(dependencies=[Depends(_within(base))] if base else [])
    for router in _ROUTERS:
        routers.include_router(router)
    return build_app(backend, answer_probe, [routers])


def _within(base: Base) -> Callable[[Request, Backend, Caller], Awaitable[None]]:
    """Refuses the questions that a ledger from this snapshot would answer only in part."""

    async def check(request: Request, backend: WithBackend, _caller: WithCaller) -> None:
        given, route = request.query_params, request.url.path.split("/")[3]
        zone = zone_named(given.get("tz") or backend.settings.timezone)
        start = base.since
        if route in ("usage", "capacity"):
            bounds = given.get("from"), given.get("to"), given.get("month")
            start, _ = window(*bounds, zone, int(time.time()))
        elif route == "state" and "at" in given:
            start = parse_instant(given["at"], zone)
        is_draft = given.get("draft", "false") != "false"
        if start < base.since or route == "imports" or "known-at" in given or is_draft:
            raise InputError(
                f"this archive begins with the snapshot of {base.month}, so it has usage only from "
                f"{instant_text(base.since)} on, and no imports, drafts or known-at; "
                "replay an earlier archive or a whole one"
            )

    return check
