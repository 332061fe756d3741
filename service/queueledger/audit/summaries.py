"""Small documents about the whole ledger, the same from the API and from the stores."""

from typing import Any

import msgspec

from queueledger.domain.instants import instant_text
from queueledger.store.completeness import latest_quarantined, quarantined_count
from queueledger.store.database import Connection, driver_of
from queueledger.store.digest import combined, table_digests
from queueledger.store.events import points_of, positions


async def digest_document(connection: Connection) -> dict[str, Any]:
    """Its cut has the format of a statement's, so an archive can be verified against either."""
    cut = points_of(await positions(await driver_of(connection)))
    tables = await table_digests(connection)
    return {
        "digest": combined(tables),
        "cut": list(map(msgspec.structs.asdict, cut)),
        "tables": tables,
    }


async def quarantine_document(connection: Connection, limit: int) -> dict[str, Any]:
    """The latest `limit` events, oldest first."""
    rows = await latest_quarantined(connection, limit)
    return {
        "count": await quarantined_count(connection),
        "events": [
            {
                "recorded": instant_text(row.recorded_ms // 1000),
                "partition": row.partition,
                "offset": row.offset,
                "object": row.subject and row.subject.replace("//", "/", 1),
                "cause": row.cause,
            }
            for row in reversed(rows)
        ],
    }
