"""Writing holdings, and the rollups that must always equal them."""

from hashlib import sha256
from typing import Any

import msgspec

from queueledger.domain.accounting.end_reasons import EVICTIONS
from queueledger.domain.accounting.holdings import END_REASON_LABEL, Holding, span_class
from queueledger.domain.accounting.records import Record
from queueledger.domain.accounting.rollups import Steps, Tier
from queueledger.domain.instants import FOREVER
from queueledger.store.database import Driver, columns_of
from queueledger.store.holding_sets import ids_of

_COLUMNS = {
    **{"account": "int4", "start_at": "int8", "holder_hash": "int8", "holder": "text"},
    **{"span": "int2", "end_at": "int8", "resource_set": "int8", "label_set": "int8"},
    **{"evicted": "bool", "name": "text", "job": "text", "workload": "text"},
    "quota_offset": "jsonb",
}
_CHANGEABLE = list(_COLUMNS)[4:]

# As a range in the key's order, so that no other index can serve, whatever the statistics say.
_KEY = "account, span, start_at, holder_hash"
_OLD_KEY = "given.account, old_span, given.start_at, given.holder_hash"
_FIND = f"""(
    SELECT ctid FROM holdings WHERE ({_KEY}) >= ({_OLD_KEY}) AND ({_KEY}) <= ({_OLD_KEY})
    ORDER BY {_KEY} LIMIT 1
)"""

_DELETE = f"""
DELETE FROM holdings WHERE ctid = ANY (ARRAY(
    SELECT {_FIND} FROM unnest($1::int4[], $2::int8[], $3::int8[], $4::int2[])
        AS given (account, start_at, holder_hash, old_span)
))
"""

# A holding that ends is updated, not replaced: its page then has room for the next one that ends.
_UPDATE = f"""
WITH found AS MATERIALIZED (
    SELECT *, {_FIND} AS place FROM unnest(
        {", ".join(f"${at}::{kind}[]" for at, kind in enumerate([*_COLUMNS.values(), "int2"], 1))}
    ) WITH ORDINALITY AS given ({", ".join(_COLUMNS)}, old_span, number)
), updated AS (
    UPDATE holdings SET {", ".join(f"{name} = found.{name}" for name in _CHANGEABLE)}
    FROM found WHERE holdings.ctid = place
)
SELECT number - 1 FROM found WHERE place IS NULL
"""

_ROLL_UP = f"""
INSERT INTO rollups AS old (tier, bucket, account, resource, step, moment)
SELECT tier, bucket, account, resource, sum(step), sum(moment)
FROM unnest(
    $1::text[], $2::text::int4[], $3::text::int4[], $4::text::int8[], $5::text::numeric[],
    $6::text::numeric[]
) AS hourly (resource, own, shared, hour, step, moment),
LATERAL (
    SELECT date_part('epoch', date_trunc('month', to_timestamp(hour)))::int8,
        date_part('epoch', date_trunc('year', to_timestamp(hour)))::int8
    OFFSET 0
) AS calendar (month, year),
LATERAL (VALUES
    ({Tier.HOUR}, hour, own),
    ({Tier.DAY}, hour - hour % 86400, own),
    ({Tier.MONTH}, month, own),
    ({Tier.YEAR}, year, own),
    ({Tier.MONTH_OF_ALL_QUEUES}, month, shared),
    ({Tier.YEAR_OF_ALL_QUEUES}, year, shared)
) AS tiers (tier, bucket, account)
GROUP BY tier, bucket, account, resource
ORDER BY tier, bucket, account
ON CONFLICT (tier, bucket, account, resource)
DO UPDATE SET step = old.step + excluded.step, moment = old.moment + excluded.moment
"""

_encode = msgspec.json.Encoder().encode


class HoldingChanges:
    """The holdings to delete and to insert, and what that adds to the rollups."""

    def __init__(self) -> None:
        self.removed: list[tuple[Record, Holding]] = []
        self.added: list[tuple[Record, Holding]] = []
        self.steps = Steps()

    def replace(self, record: Record, holdings: list[Holding]) -> bool:
        """Give the record these holdings. Returns whether they differ from its earlier ones."""
        if record.holdings == holdings:
            return False
        before = {(holding.start, holding.account): holding for holding in record.holdings}
        for holding in holdings:
            if before.get(key := (holding.start, holding.account)) == holding:
                del before[key]
            else:
                self.added.append((record, holding))
                self.steps.add(holding, 1)
        for holding in before.values():
            self.removed.append((record, holding))
            self.steps.add(holding, -1)
        record.holdings = holdings
        return True


def holder_hash(uid: str) -> int:
    """Stands for the holder in the key, at a fifth of the size. The same as `hash_sql` gives."""
    return int.from_bytes(sha256(uid.encode()).digest()[:8], signed=True)


async def save_holdings(driver: Driver, changes: HoldingChanges) -> None:
    accounts = {holding.account for _, holding in (*changes.removed, *changes.added)}
    if not accounts:
        return
    shared = {account: msgspec.structs.replace(account, queue="") for account in accounts}
    resource_texts = [_encode(held.resources) for _, held in changes.added]
    label_texts = [_encode(held.labels) for _, held in changes.added]
    ids, resource_ids, label_ids = await ids_of(
        driver, {*accounts, *shared.values()}, set(resource_texts), set(label_texts)
    )
    old_spans = {
        (ids[held.account], held.start, record.uid): span_class(held.start, held.end)
        for record, held in changes.removed
    }
    new: list[tuple[Any, ...]] = []
    changed: list[tuple[Any, ...]] = []
    for (record, held), resources, labels in zip(
        changes.added, resource_texts, label_texts, strict=True
    ):
        account, start, end, uid = ids[held.account], held.start, held.end, record.uid
        row = (
            account,
            start,
            holder_hash(uid),
            uid,
            span_class(start, end),
            end,
            resource_ids[resources],
            label_ids[labels],
            held.labels.get(END_REASON_LABEL) in EVICTIONS,
            record.name,
            held.job,
            held.workload or None,
            _encode(held.quota_offset).decode() if held.quota_offset and end == FOREVER else None,
        )
        if (old_span := old_spans.pop((account, start, uid), None)) is None:
            new.append(row)
        else:
            changed.append((*row, old_span))
    if old_spans:
        keys = [(id, start, holder_hash(uid), span) for (id, start, uid), span in old_spans.items()]
        await driver.execute(_DELETE, *columns_of(keys))
    if changed:
        # An overlay has only the rows that were written to it.
        new += (changed[at][:-1] for (at,) in await driver.fetch(_UPDATE, *columns_of(changed)))
    if new:
        await driver.copy_records_to_table("holdings", records=new, columns=list(_COLUMNS))
    sums = [
        (resource, ids[account], ids[shared[account]], hour, step, moment)
        for account, hour, resource, step, moment in changes.steps
    ]
    if sums:
        names, *numbers = columns_of(sums)
        # As array literals, since the driver would make a Decimal of each number first.
        literals = (f"{{{_encode(column)[1:-1].decode()}}}" for column in numbers)
        await driver.execute(_ROLL_UP, names, *literals)
