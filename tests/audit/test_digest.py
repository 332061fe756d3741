"""The digest depends on the events, on every ledger row, and on nothing else."""

import pytest

from queueledger.domain.accounting.events import Message
from queueledger.domain.errors import QueueledgerError
from queueledger.store.digest import DIGESTED, ledger_digest
from queueledger.store.tables import SETS
from tests.support.story import Story, at

EMPTY = (
    "TRUNCATE events, event_blocks,"
    " records, holdings, rollups, marks, gaps, quarantine, landmarks;"
    "UPDATE partitions SET sequence = 0"
)


def messages():
    story = Story()
    story.ran(at(1), at(3), "ns", "early", 2, group="job", labels={"team": "a", "project": "b"})
    story.namespace(at(0), "ns", "vision")
    story.group(at(0), "ns", "job", gpus=2)
    story.pod(at(2), "other", "lost")
    story.heartbeat(at(4))
    story.listing = 2
    story.relisted(at(6), "Pod", [], since=at(4))
    return [*story.take(), Message(0, b"", b"not an event")]


async def digest(ledger):
    async with ledger.database.snapshot() as connection:
        return await ledger_digest(connection)


async def execute(ledger, statements):
    async with ledger.database.writing() as driver:
        await driver.execute(statements)


async def test_batches_offsets_and_account_ids_do_not_count(ledger):
    await ledger.log.append(messages())
    whole = await digest(ledger)
    await execute(ledger, f"{EMPTY}; DELETE FROM accounts")
    assert await digest(ledger) != whole
    for message in messages():
        await ledger.log.append([message])
    assert await digest(ledger) == whole


async def test_every_column_of_every_row_counts(ledger):
    await ledger.log.append(messages())
    edits = {
        "smallint": "{} + 100",
        "integer": "{} + 100",
        "bigint": "coalesce({}, 0) + 1000",
        "numeric": "{} + 1",
        "text": "coalesce({}, '') || 'x'",
        "boolean": "NOT {}",
        "jsonb": """coalesce({}, '[]') || '{{"x": 1}}'""",
        "bytea": "'{{}}'",
    }
    columns = await ledger.query(
        "SELECT table_name, column_name, data_type FROM information_schema.columns"
        " WHERE table_name = ANY ($1) AND table_schema = 'public' "
        " AND column_name NOT IN ('id', 'hash') ORDER BY array_position($1, table_name)",
        ["accounts", *SETS, *DIGESTED],
    )
    seen = {await digest(ledger)}
    for table, column, kind in columns:
        await execute(ledger, f"UPDATE {table} SET {column} = {edits[kind].format(column)}")
        now = await digest(ledger)
        assert now not in seen, f"{table}.{column}"
        seen.add(now)
    assert len(seen) > 40


async def test_a_record_that_is_not_json_is_named(ledger):
    await ledger.log.append(messages())
    await execute(ledger, "UPDATE records SET record = 'x'")
    with pytest.raises(QueueledgerError, match="the table records holds a row"):
        await digest(ledger)
