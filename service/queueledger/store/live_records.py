"""Reading the records of one cluster's objects that still exist."""

from collections.abc import AsyncIterator, Collection, Iterable
from dataclasses import dataclass

from queueledger.domain.instants import FOREVER
from queueledger.store.database import Driver, columns_of
from queueledger.store.record_loading import load_encoded
from queueledger.store.tables import IS_LIVE

_PAGE_RECORDS = 2000

_OF_KIND = f"SELECT record FROM records WHERE {IS_LIVE} AND cluster = $1 AND kind = $2"
# OFFSET 0, and `>=` in place of IS_LIVE, keep each lookup a probe of `records_by_link`.
_LINKED = f"""
SELECT record FROM unnest($3::text[], $4::text[]) AS wanted (namespace, link), LATERAL (
    SELECT record FROM records WHERE namespace = wanted.namespace AND kind = $2
        AND link = wanted.link AND until >= {FOREVER} AND cluster = $1
    OFFSET 0
) AS found
"""


@dataclass(frozen=True)
class LiveRecords:
    """Records come undecoded, so that the caller can decode them off the event loop."""

    driver: Driver
    """In a snapshot's transaction."""
    cluster: str

    async def linked(self, kind: str, links: Collection[tuple[str, str]]) -> list[bytes]:
        """By namespace and `Record.link`."""
        if not links:
            return []
        rows = await self.driver.fetch(_LINKED, self.cluster, kind, *columns_of(links))
        return [row[0] for row in rows]

    async def by_uid(self, uids: Iterable[str]) -> list[bytes]:
        keys = [(self.cluster, uid) for uid in uids]
        return list((await load_encoded(self.driver, keys)).encoded.values())

    async def pages_by_uid(self, uids: list[str]) -> AsyncIterator[list[bytes]]:
        """Objects that have been removed are included."""
        for start in range(0, len(uids), _PAGE_RECORDS):
            yield await self.by_uid(uids[start : start + _PAGE_RECORDS])

    async def pages(
        self, kind: str, links: list[tuple[str, str]] | None
    ) -> AsyncIterator[list[bytes]]:
        """Like `linked`, or with None the whole kind, in pages that bound the memory used."""
        if links is None:
            cursor = await self.driver.cursor(_OF_KIND, self.cluster, kind)
            while rows := await cursor.fetch(_PAGE_RECORDS):
                yield [row[0] for row in rows]
        else:
            for start in range(0, len(links), _PAGE_RECORDS):
                yield await self.linked(kind, links[start : start + _PAGE_RECORDS])
