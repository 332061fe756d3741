"""Writing holdings, and the rollups that must always equal them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from hashlib import sha256

import msgspec

from queueledger.domain.accounting.end_reasons import EVICTIONS
from queueledger.domain.accounting.holdings import END_REASON_LABEL, Account, Holding, span_class
from queueledger.domain.accounting.records import Record
from queueledger.domain.accounting.rollups import Steps, Tier
from queueledger.domain.instants import FOREVER, Instant
from queueledger.store.database import Driver, columns_of
from queueledger.store.holding_sets import Ids, ids_of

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

# Each tier is summed from the one before, which has far fewer rows than the hours.
_ROLL_UP = f"""
WITH hourly AS MATERIALIZED (
    SELECT resource COLLATE "C", own, shared, hour, step, moment FROM unnest(
        $1::text[], $2::text::int4[], $3::text::int4[], $4::text::int8[], $5::text::numeric[],
        $6::text::numeric[]
    ) AS given (resource, own, shared, hour, step, moment)
), daily (day, own, shared, resource, step, moment) AS MATERIALIZED (
    SELECT hour - hour % 86400, own, shared, resource, sum(step), sum(moment)
    FROM hourly GROUP BY 1, 2, 3, 4
), monthly (month, own, shared, resource, step, moment) AS (
    SELECT date_trunc('month', to_timestamp(day)), own, shared, resource, sum(step), sum(moment)
    FROM daily GROUP BY 1, 2, 3, 4
)
INSERT INTO rollups AS old (tier, bucket, account, resource, step, moment)
(SELECT {Tier.HOUR}, hour, own, resource, step, moment FROM hourly ORDER BY hour, own)
UNION ALL (SELECT {Tier.DAY}, day, own, resource, step, moment FROM daily ORDER BY day, own)
UNION ALL (
    SELECT tier, date_part('epoch', bucket)::int8, account, resource, sum(step), sum(moment)
    FROM monthly, LATERAL (VALUES
        ({Tier.MONTH}, month, own),
        ({Tier.YEAR}, date_trunc('year', month), own),
        ({Tier.MONTH_OF_ALL_QUEUES}, month, shared),
        ({Tier.YEAR_OF_ALL_QUEUES}, date_trunc('year', month), shared)
    ) AS tiers (tier, bucket, account)
    GROUP BY 1, 2, 3, 4 ORDER BY 1, 2, 3
)
ON CONFLICT (tier, bucket, account, resource)
DO UPDATE SET step = old.step + excluded.step, moment = old.moment + excluded.moment
"""

_encode = msgspec.json.Encoder().encode
_EVICTIONS = frozenset(EVICTIONS)

HourlySum = tuple[Account, Instant, str, int, int]
"""As `Steps` gives them."""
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
    shared = _without_queues(accounts)
    added = [
        (record, held, _encode(held.resources), _encode(held.labels))
        for record, held in changes.added
    ]
    ids = await ids_of(
        driver, {*accounts, *shared.values()}, {a[2] for a in added}, {a[3] for a in added}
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
    await _roll_up(driver, changes.steps, ids.accounts, shared)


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


async def save_steps(driver: Driver, steps: Collection[HourlySum]) -> None:
    """Add to the rollups alone, for holdings that have expired. No two may share a bucket."""
    shared = _without_queues({account for account, *_ in steps})
    ids = await ids_of(driver, {*shared, *shared.values()}, (), ())
    await _roll_up(driver, steps, ids.accounts, shared)


def _without_queues(accounts: Iterable[Account]) -> dict[Account, Account]:
    return {account: msgspec.structs.replace(account, queue="") for account in accounts}


async def _roll_up(
    driver: Driver,
    steps: Iterable[HourlySum],
    ids: Mapping[Account, int],
    shared: Mapping[Account, Account],
) -> None:
    sums = [
        (resource, ids[account], ids[shared[account]], hour, step, moment)
        for account, hour, resource, step, moment in steps
    ]
    if sums:
        names, *numbers = columns_of(sums)
        # As array literals, since the driver would make a Decimal of each number first.
        literals = (f"{{{_encode(column)[1:-1].decode()}}}" for column in numbers)
        await driver.execute(_ROLL_UP, names, *literals)
