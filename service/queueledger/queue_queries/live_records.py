"""The ledger's live records, as far as each question needs them."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import msgspec
from sqlalchemy import ColumnElement, select
from sqlalchemy.ext.asyncio import AsyncConnection

from queueledger.domain.accounting.facts import (
    Data,
    NamespaceFact,
    NamespaceQueueFact,
    PodFact,
    PodGroupFact,
    QueueFact,
    ResourceClaimFact,
)
from queueledger.domain.accounting.records import Record, decode_record
from queueledger.domain.instants import Instant
from queueledger.domain.queues.pending_order import PodGroupView
from queueledger.store.tables import IS_LIVE, among, records


class QueueRecord(Data):
    namespace: str
    name: str
    created: Instant
    fact: QueueFact | NamespaceQueueFact

    @property
    def ledger_name(self) -> str:
        return (
            f"{self.namespace}/{self.name}"
            if isinstance(self.fact, NamespaceQueueFact)
            else self.name
        )


class _PodRecord(Data):
    fact: PodFact


# These skip a record's timelines and holdings, which are most of it.
decode_queue = msgspec.json.Decoder(QueueRecord).decode
decode_group = msgspec.json.Decoder(PodGroupView).decode
_decode_pod = msgspec.json.Decoder(_PodRecord).decode


@dataclass(frozen=True)
class Live:
    """Long lists come undecoded, so that the caller can decode them off the event loop."""

    connection: AsyncConnection
    cluster: str

    async def queues(self) -> list[bytes]:
        return await self._records(among(records.c.kind, [QueueFact.kind, NamespaceQueueFact.kind]))

    async def namespaces(self, names: Collection[str]) -> list[Record]:
        kind = records.c.kind == NamespaceFact.kind
        return list(
            map(decode_record, await self._records(kind, among(records.c.namespace, names)))
        )

    async def groups(
        self,
        *,
        namespaces: Iterable[str] | None = None,
        queues: Iterable[str] | None = None,
        phases: Iterable[str] | None = None,
    ) -> list[bytes]:
        return await self._records(
            records.c.kind == PodGroupFact.kind,
            among(records.c.namespace, namespaces),
            among(records.c.queue, queues),
            among(records.c.phase, phases),
        )

    async def groups_called(
        self, name: str, namespaces: Iterable[str] | None
    ) -> list[PodGroupView]:
        """The PodGroups of this name, and those of a Job of this name: `<job>-<uid>`."""
        link = records.c.link
        found = await self._records(
            records.c.kind == PodGroupFact.kind,
            among(records.c.namespace, namespaces),
            (link == name) | ((link > f"{name}-") & (link < f"{name}.")),
        )
        return [group for group in map(decode_group, found) if name in (group.name, group.fact.job)]

    async def pods_of(self, group: PodGroupView) -> list[PodFact]:
        found = await self._records(
            records.c.kind == PodFact.kind,
            records.c.namespace == group.namespace,
            records.c.link == group.name,
        )
        return [_decode_pod(record).fact for record in found]

    async def claims_of(
        self, namespace: str, pods: Iterable[PodFact]
    ) -> dict[str, ResourceClaimFact]:
        if not (names := {name for pod in pods for name in pod.claims}):
            return {}
        found = await self._records(
            records.c.kind == ResourceClaimFact.kind,
            records.c.namespace == namespace,
            among(records.c.link, names),
        )
        claims = map(decode_record, found)
        return {each.name: each.fact for each in claims if type(each.fact) is ResourceClaimFact}

    async def _records(self, *conditions: ColumnElement[bool]) -> list[bytes]:
        query = select(records.c.record).where(IS_LIVE, records.c.cluster == self.cluster)
        return list(await self.connection.scalars(query.where(*conditions)))
