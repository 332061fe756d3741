"""Which objects have changed in the ledger since an earlier snapshot."""

from typing import NamedTuple

import msgspec

from queueledger.domain.accounting.control_events import decode_control_event
from queueledger.domain.accounting.facts import NamespaceQueueFact, PodFact, PodGroupFact, QueueFact
from queueledger.store.database import Driver
from queueledger.store.events import pages
from queueledger.store.packed_records import packed_by_key

NAMED_KINDS = (QueueFact.kind, NamespaceQueueFact.kind, PodGroupFact.kind)


class LedgerVersion(NamedTuple):
    heads: dict[int, tuple[int, bytes]]
    """Each partition's last sequence and chain hash."""
    records_table: int | None
    """The table's OID. A rebuild replaces the table and leaves the log as it was."""


class ChangedObject(NamedTuple):
    kind: str
    namespace: str
    name: str
    """Only for `NAMED_KINDS`, and for a pod that has an event."""
    uid: str = ""
    """A pod's."""


class _SeenPod(msgspec.Struct, gc=False):
    uid: str


class _PodEvent(msgspec.Struct, gc=False):
    data: _SeenPod


_decode_pod_event = msgspec.json.Decoder(_PodEvent).decode


_RANGES = "unnest($1::int2[], $2::int8[], $3::int8[]) AS span (partition, after, through)"
# OFFSET 0 keeps each lookup a scan of the primary key, whatever the statistics say.
_IN_RANGE = """
WHERE partition = span.partition AND sequence > span.after AND sequence <= span.through OFFSET 0
"""
_CONTROL_EVENTS = f"""
SELECT landmark FROM {_RANGES}, LATERAL (SELECT landmark FROM landmarks {_IN_RANGE}) AS found
"""
_BY_UID = """
SELECT DISTINCT kind, namespace, CASE WHEN kind = ANY ($3::text[]) THEN link ELSE '' END, uid
FROM records WHERE uid = ANY ($1::text[]) AND cluster = $2
"""


async def ledger_version(driver: Driver) -> LedgerVersion:
    rows = await driver.fetch(
        "SELECT partition, sequence, head, to_regclass('records')::oid FROM partitions"
    )
    return LedgerVersion({row[0]: (row[1], row[2]) for row in rows}, rows[0][3] if rows else None)


async def changed_objects(
    driver: Driver, cluster: str, old: LedgerVersion, new: LedgerVersion, max_events: int
) -> set[ChangedObject] | None:
    """None if the ledger was replaced, or has had more than `max_events` since `old`.

    An event's subject does not name its cluster, so other clusters' objects may be included.
    """
    if old.records_table != new.records_table or old.heads.keys() != new.heads.keys():
        return None
    partitions = [each for each in new.heads if new.heads[each] != old.heads[each]]
    if not partitions:
        return set()
    after, through = ([version.heads[each][0] for each in partitions] for version in (old, new))
    if sum(through) - sum(after) > max_events:
        return None
    changed: set[ChangedObject] = set()
    for partition, first, last in zip(partitions, after, through, strict=True):
        if first > last:
            return None
        async for page in pages(driver, partition, max(first - 1, 0), last):
            if page[0].sequence == first and page.pop(0).chain != old.heads[partition][1]:
                return None
            changed.update(_changed_by(row.subject, row.payload) for row in page if row.subject)
    # A listing removes objects without an event of their own. Its control event has their UIDs.
    found = await driver.fetch(_CONTROL_EVENTS, partitions, after, through)
    controls = (decode_control_event(row[0]) for row in found)
    if ended := [uid for each in controls if each.cluster == cluster for uid in each.ended]:
        changed.update(
            map(ChangedObject._make, await driver.fetch(_BY_UID, ended, cluster, NAMED_KINDS))
        )
        async for records in packed_by_key(driver, [(cluster, uid) for uid in ended]):
            for each, _ in records:
                name = each.name if each.kind in NAMED_KINDS else ""
                changed.add(ChangedObject(each.kind, each.namespace, name, each.uid))
    return changed


def _changed_by(subject: str, payload: bytes) -> ChangedObject:
    kind, namespace, name = subject.split("/", 2)
    if kind == PodFact.kind:
        return ChangedObject(kind, namespace, name, _decode_pod_event(payload).data.uid)
    return ChangedObject(kind, namespace, name if kind in NAMED_KINDS else "")
