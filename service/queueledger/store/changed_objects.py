"""Which objects have changed in the ledger since an earlier snapshot."""

from typing import NamedTuple

import msgspec

from queueledger.domain.accounting.control_events import decode_control_event
from queueledger.domain.accounting.facts import NamespaceQueueFact, PodFact, PodGroupFact, QueueFact
from queueledger.store.database import Driver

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
_SUBJECTS = f"""
SELECT DISTINCT split_part(subject, '/', 1), split_part(subject, '/', 2),
    CASE WHEN split_part(subject, '/', 1) = ANY ($4::text[]) THEN split_part(subject, '/', 3)
    ELSE '' END
FROM {_RANGES}, LATERAL (SELECT subject FROM events {_IN_RANGE}) AS found WHERE subject IS NOT NULL
"""
_POD_EVENTS = f"""
SELECT split_part(subject, '/', 2), split_part(subject, '/', 3), payload
FROM {_RANGES}, LATERAL (SELECT subject, payload FROM events {_IN_RANGE}) AS found
WHERE subject LIKE '{PodFact.kind}/%'
"""
_CONTROL_EVENTS = f"""
SELECT landmark FROM {_RANGES}, LATERAL (SELECT landmark FROM landmarks {_IN_RANGE}) AS found
"""
_BY_UID = """
SELECT DISTINCT kind, namespace, CASE WHEN kind = ANY ($3::text[]) THEN link ELSE '' END, uid
FROM records WHERE uid = ANY ($1::text[]) AND cluster = $2
"""
_CHAINS = """
SELECT (SELECT chain FROM events WHERE partition = at.partition AND sequence = at.sequence)
FROM unnest($1::int2[], $2::int8[]) WITH ORDINALITY AS at (partition, sequence, number)
ORDER BY number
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
    chains = await driver.fetch(_CHAINS, partitions, after)
    for partition, sequence, (chain,) in zip(partitions, after, chains, strict=True):
        if sequence and chain != old.heads[partition][1]:
            return None
    rows = await driver.fetch(_SUBJECTS, partitions, after, through, NAMED_KINDS)
    changed = {ChangedObject(*row) for row in rows if row[0] != PodFact.kind}
    if len(changed) < len(rows):
        events = driver.cursor(_POD_EVENTS, partitions, after, through, prefetch=2000)
        async for namespace, name, payload in events:
            pod = _decode_pod_event(payload).data
            changed.add(ChangedObject(PodFact.kind, namespace, name, pod.uid))
    # A listing removes objects without an event of their own. Its control event has their UIDs.
    found = await driver.fetch(_CONTROL_EVENTS, partitions, after, through)
    controls = (decode_control_event(row[0]) for row in found)
    if ended := [uid for each in controls if each.cluster == cluster for uid in each.ended]:
        changed.update(
            map(ChangedObject._make, await driver.fetch(_BY_UID, ended, cluster, NAMED_KINDS))
        )
    return changed
