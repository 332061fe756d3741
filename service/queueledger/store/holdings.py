"""Writing holdings, and the rollups that must always equal them."""

from collections.abc import Collection

import msgspec

from queueledger.domain.accounting.holdings import Account, Holding, span_class
from queueledger.domain.accounting.records import Record
from queueledger.domain.accounting.rollups import Steps, Tier
from queueledger.domain.instants import FOREVER
from queueledger.store.database import Driver, columns_of
from queueledger.store.tables import ACCOUNT_FIELDS

_FIELDS = ", ".join(ACCOUNT_FIELDS)
_ARRAYS = ", ".join(f"${number}::text[]" for number in range(1, len(ACCOUNT_FIELDS) + 1))

# A namespace has one partition and so one writer: no two transactions race for an account.
_ACCOUNT_IDS = f"""
WITH wanted AS (
    SELECT wanted.*, accounts.id
    FROM unnest({_ARRAYS}) AS wanted ({_FIELDS}) LEFT JOIN accounts USING ({_FIELDS})
), added AS (
    INSERT INTO accounts ({_FIELDS}) SELECT {_FIELDS} FROM wanted WHERE id IS NULL
    RETURNING id, {_FIELDS}
)
SELECT id, {_FIELDS} FROM wanted WHERE id IS NOT NULL UNION ALL SELECT * FROM added
"""

_DELETE = """
DELETE FROM holdings WHERE ctid = ANY (ARRAY(
    SELECT (
        SELECT ctid FROM holdings
        WHERE (account, span, start_at, holder) >= (gone.account, gone.span, gone.at, gone.holder)
          AND (account, span, start_at, holder) <= (gone.account, gone.span, gone.at, gone.holder)
        ORDER BY account, span, start_at, holder LIMIT 1
    )
    FROM unnest($1::int4[], $2::int2[], $3::int8[], $4::text[]) AS gone (account, span, at, holder)
))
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

_COLUMNS = [
    *("account", "span", "start_at", "holder"),
    *("end_at", "name", "job", "resources", "labels", "workload", "quota_offset"),
]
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


async def save_holdings(driver: Driver, changes: HoldingChanges) -> None:
    accounts = {holding.account for _, holding in (*changes.removed, *changes.added)}
    if not accounts:
        return
    shared = {account: msgspec.structs.replace(account, queue="") for account in accounts}
    ids = await _account_ids(driver, {*accounts, *shared.values()})
    if changes.removed:
        keys = [
            (ids[held.account], span_class(held.start, held.end), held.start, record.uid)
            for record, held in changes.removed
        ]
        await driver.execute(_DELETE, *columns_of(keys))
    if changes.added:
        rows = [
            (
                *(ids[held.account], span_class(held.start, held.end), held.start, record.uid),
                *(held.end, record.name, held.job),
                *(_encode(held.resources).decode(), _encode(held.labels).decode()),
                held.workload or None,
                _encode(held.quota_offset).decode()
                if held.quota_offset and held.end == FOREVER
                else None,
            )
            for record, held in changes.added
        ]
        await driver.copy_records_to_table("holdings", records=rows, columns=_COLUMNS)
    sums = [
        (resource, ids[account], ids[shared[account]], hour, step, moment)
        for account, hour, resource, step, moment in changes.steps
    ]
    if sums:
        resources, *numbers = columns_of(sums)
        # As array literals, since the driver would make a Decimal of each number first.
        literals = (f"{{{_encode(column)[1:-1].decode()}}}" for column in numbers)
        await driver.execute(_ROLL_UP, resources, *literals)


async def _account_ids(driver: Driver, accounts: Collection[Account]) -> dict[Account, int]:
    wanted = {msgspec.structs.astuple(account): account for account in accounts}
    rows = await driver.fetch(_ACCOUNT_IDS, *columns_of(wanted))
    return {wanted[row[1:]]: row[0] for row in rows}
