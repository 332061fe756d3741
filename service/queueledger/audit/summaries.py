"""Small documents about the whole ledger, the same from the API and from the stores."""

from typing import Any

import msgspec
from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncConnection

from queueledger.audit.chain_check import points_of
from queueledger.domain.instants import instant_text
from queueledger.store.completeness import quarantined_count
from queueledger.store.database import driver_of
from queueledger.store.digest import combined, table_digests
from queueledger.store.events import positions
from queueledger.store.tables import events, quarantine


async def digest_document(connection: AsyncConnection) -> dict[str, Any]:
    """Its cut is spelled like a statement's, so either can vouch for an archive."""
    cut = points_of(await positions(await driver_of(connection)))
    tables = await table_digests(connection)
    return {
        "digest": combined(tables),
        "cut": list(map(msgspec.structs.asdict, cut)),
        "tables": tables,
    }


async def quarantine_document(connection: AsyncConnection, limit: int) -> dict[str, Any]:
    """The latest `limit` events, oldest first."""
    key = [events.c[name] == quarantine.c[name] for name in ("partition", "sequence")]
    query = (
        select(*events.c["recorded_ms", "partition", "log_offset", "subject"], quarantine.c.cause)
        .join_from(quarantine, events, key[0] & key[1])
        .order_by(events.c.recorded_ms.desc(), events.c.partition, events.c.sequence.desc())
        .limit(limit)
    )
    rows = (await connection.execute(query)).all()
    return {
        "count": await quarantined_count(connection),
        "events": [
            {
                "recorded": instant_text(row.recorded_ms // 1000),
                "partition": row.partition,
                "offset": row.log_offset,
                "object": row.subject and row.subject.replace("//", "/", 1),
                "cause": row.cause,
            }
            for row in reversed(rows)
        ],
    }
