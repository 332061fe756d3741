"""For auditors: the whole log, the ledger's digest, and the quarantined events."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request
from fastapi.responses import StreamingResponse

from queueledger.api.backend import WithBackend, WithCaller, WithSnapshot
from queueledger.api.known_at import log_read, snapshot_known_at
from queueledger.api.request_slots import current_slots
from queueledger.api.signatures import keyring_if_readable
from queueledger.api.usage_parameters import Name
from queueledger.audit.archive import write_archive
from queueledger.audit.extents import extent_for
from queueledger.audit.summaries import digest_document, quarantine_document
from queueledger.domain.instants import zone_named
from queueledger.store.result_size import expect

AUDIT_LOGS = "auditlogs"
"""The resource of `queueledger.io` that RBAC is asked about. No such objects exist."""


async def _auditor(backend: WithBackend, caller: WithCaller, request: Request) -> None:
    log_read(caller, request.url.path)
    await backend.access.require(caller, "get", AUDIT_LOGS)


router = APIRouter(prefix="/audit", tags=["audit"], dependencies=[Depends(_auditor)])


@router.get("/archive", response_class=StreamingResponse)
async def archive(
    backend: WithBackend, caller: WithCaller, month: Name | None = None
) -> StreamingResponse:
    """The log, as gzipped JSON Lines, or only what proves one closed `month`.

    Needs `get` on `auditlogs.queueledger.io`.
    """
    keyring = await keyring_if_readable(backend)
    # The header first, so that an outage is still an error status.
    slots = current_slots.get()
    await slots.take(slots.limiters.digests)
    extent = await extent_for(backend.database, month)
    chunks = write_archive(backend.database, keyring=keyring, extent=extent)
    first = await anext(chunks)
    slots.release()

    async def body() -> AsyncIterator[bytes]:
        chunk: bytes | None = first
        async with aclosing(chunks):
            while chunk is not None:
                yield chunk
                async with slots.limiters.export_pages.take(caller.name):
                    chunk = await anext(chunks, None)

    disposition = {"Content-Disposition": 'attachment; filename="queueledger.jsonl.gz"'}
    return StreamingResponse(body(), media_type="application/gzip", headers=disposition)


@router.get("/digest")
async def digest(
    backend: WithBackend,
    caller: WithCaller,
    known_at: Annotated[Name | None, Query(alias="known-at")] = None,
) -> dict[str, Any]:
    """The ledger's digest, and the cut of the log that it follows from."""
    zone = zone_named(backend.settings.timezone)
    slots = current_slots.get()
    await slots.take(slots.limiters.digests)
    async with snapshot_known_at(backend, caller, known_at, zone, whole=True) as (ledger, known):
        return {**await digest_document(ledger), **known}


@router.get("/quarantine")
async def quarantine(
    ledger: WithSnapshot, limit: Annotated[int, Query(ge=1, le=100_000)] = 1000
) -> dict[str, Any]:
    """The latest events that could not be used, or not in full, and why."""
    await expect(rows=limit)
    return await quarantine_document(ledger, limit)
