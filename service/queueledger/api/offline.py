"""The API over a replayed ledger: no cluster, no log, and one read-only token."""

import hmac
from typing import cast

from fastapi import FastAPI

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
from queueledger.api.backend import Backend
from queueledger.api.probes import AnswerProbe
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
    settings: Settings, database: Database, token: str, keys: KeyStore, answer_probe: AnswerProbe
) -> FastAPI:
    # These routes never use the cluster. Only writes use the log, and they are refused.
    backend = Backend(
        settings, cast(Cluster, None), database, cast(Log, None), _SingleTokenAccess(token), keys
    )
    return build_app(backend, answer_probe, _ROUTERS)
