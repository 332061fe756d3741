"""Writing holdings, and the rollups that must always equal them."""

from collections.abc import Sequence
from hashlib import sha256

import msgspec

from queueledger.domain.accounting.end_reasons import EVICTIONS
from queueledger.domain.accounting.holdings import END_REASON_LABEL, Holding, span_class
from queueledger.domain.accounting.records import Record
from queueledger.domain.accounting.rollups import Steps
from queueledger.domain.instants import FOREVER
from queueledger.store.database import Driver, columns_of
from queueledger.store.holding_sets import Ids, ids_of
from queueledger.store.rollup_rows import add_steps, with_all_queues

_COLUMNS = [
    *("account", "span", "start_at", "holder_hash", "holder", "end_at", "resource_set"),
    *("label_set", "evicted", "name", "job", "workload", "quota_offset"),
]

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
_END = f"""
WITH found AS MATERIALIZED (
    SELECT *, {_FIND} AS place FROM unnest(
        $1::int4[], $2::int8[], $3::int8[], $4::int2[], $5::int2[], $6::int8[], $7::int8[],
        $8::bool[]
    ) WITH ORDINALITY AS given (
        account, start_at, holder_hash, old_span, span, end_at, label_set, evicted, number
    )
), updated AS (
    UPDATE holdings SET span = found.span, end_at = found.end_at, label_set = found.label_set,
        evicted = found.evicted, quota_offset = NULL
    FROM found WHERE holdings.ctid = place
)
SELECT number - 1 FROM found WHERE place IS NULL
"""

_encode = msgspec.json.Encoder().encode
_EVICTIONS = frozenset(EVICTIONS)

_Added = tuple[Record, Holding, bytes, bytes]
"""With the JSON of its resources and of its labels."""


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
    added = [
        (record, held, _encode(held.resources), _encode(held.labels))
        for record, held in changes.added
    ]
    ids = await ids_of(
        driver, with_all_queues(accounts), {a[2] for a in added}, {a[3] for a in added}
    )
    removed = {(record.uid, held.start, held.account): held for record, held in changes.removed}
    new, ended = [], []
    for each in added:
        held = each[1]
        old = removed.get(key := (each[0].uid, held.start, held.account)) if removed else None
        if old and _only_ends(old, held):
            ended.append((removed.pop(key), each))
        else:
            new.append(each)
    if removed:
        keys = [
            (ids.accounts[account], start, holder_hash(uid), span_class(start, held.end))
            for (uid, start, account), held in removed.items()
        ]
        await driver.execute(_DELETE, *columns_of(keys))
    if ended:
        # An overlay has only the rows that were written to it.
        new += await _end(driver, ids, ended)
    if new:
        await _insert(driver, ids, new)
    await add_steps(driver, changes.steps, ids.accounts)


def _only_ends(old: Holding, new: Holding) -> bool:
    """Whether it has an end, and nothing else but its labels may have changed."""
    return (
        new.end != FOREVER
        and old.job == new.job
        and old.workload == new.workload
        and old.resources == new.resources
    )


async def _end(driver: Driver, ids: Ids, ended: Sequence[tuple[Holding, _Added]]) -> list[_Added]:
    """Returns those whose old holding has no row."""
    accounts, _, label_sets = ids
    rows = [
        (
            accounts[held.account],
            held.start,
            holder_hash(record.uid),
            span_class(old.start, old.end),
            span_class(held.start, held.end),
            held.end,
            label_sets[labels],
            held.labels.get(END_REASON_LABEL) in _EVICTIONS,
        )
        for old, (record, held, _, labels) in ended
    ]
    return [ended[at][1] for (at,) in await driver.fetch(_END, *columns_of(rows))]


async def _insert(driver: Driver, ids: Ids, added: Sequence[_Added]) -> None:
    accounts, resource_sets, label_sets = ids
    rows = [
        (
            accounts[held.account],
            span_class(held.start, held.end),
            held.start,
            holder_hash(record.uid),
            record.uid,
            held.end,
            resource_sets[resources],
            label_sets[labels],
            held.labels.get(END_REASON_LABEL) in _EVICTIONS,
            record.name,
            held.job,
            held.workload or None,
            _encode(held.quota_offset).decode()
            if held.quota_offset and held.end == FOREVER
            else None,
        )
        for record, held, resources, labels in added
    ]
    await driver.copy_records_to_table("holdings", records=rows, columns=_COLUMNS)
