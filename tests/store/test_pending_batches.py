"""What a collector without Kafka writes during a migration outlives the collector."""

import asyncio
from dataclasses import replace

import pytest

from queueledger.eventlog.interface import LogError
from queueledger.projector import embedded_log
from queueledger.projector.embedded_log import DirectLog
from queueledger.store.migration import migrate
from tests.support.story import PARTITIONS, Ledger, Story, at


@pytest.fixture
def log(first_release):
    return DirectLog(first_release, PARTITIONS, asyncio.Event())


async def execute(database, statement):
    async with database.writing() as driver:
        return await driver.fetchval(statement)


async def publish(term, tenant):
    """A pod of this tenant that held a GPU for an hour."""
    story = Story()
    story.ran(at(1), at(2), tenant, "pod")
    await term.publish(story.take(), tenant.encode())


async def finish_migration(log):
    await migrate(log.database)
    log.prepared.set()


async def billed(log):
    return await Ledger(log.database).gpu_hours()


async def has_table(log):
    return await execute(log.database, "SELECT to_regclass('pending_batches') IS NOT NULL")


async def test_a_successor_goes_on_from_the_last_batch_while_the_log_is_locked(log):
    async with log.database.writing() as migration:
        await migration.execute("LOCK partitions; LOCK checkpoints IN EXCLUSIVE MODE")
        async with log.term("test") as first:
            assert first.checkpoint == b"{}"
            await publish(first, "a")
            await publish(first, "b")
        async with log.term("test") as second:
            assert second.checkpoint == b"b"
            await publish(second, "c")
    await finish_migration(log)
    async with log.term("test") as third:
        assert third.checkpoint == b"c"
    assert await billed(log) == {"a": 1, "b": 1, "c": 1}
    assert not await has_table(log)


async def test_a_term_goes_on_past_the_migration(log):
    async with log.term("test") as term:
        await publish(term, "a")
        await finish_migration(log)
        await publish(term, "b")
    assert await billed(log) == {"a": 1, "b": 1}


async def test_of_two_collectors_only_one_adds_each_batch(log):
    async with log.term("test") as one, log.term("test") as other:
        await publish(one, "a")
        with pytest.raises(LogError, match="another collector"):
            await publish(other, "b")
        await finish_migration(log)
        with pytest.raises(LogError, match="another collector"):
            await publish(other, "b")
    assert await billed(log) == {"a": 1}


@pytest.mark.parametrize("restarts", [False, True])
async def test_batches_are_dropped_if_the_earlier_version_has_moved_the_log_on(log, restarts):
    async with log.term("test") as term:
        await publish(term, "a")
        await execute(log.database, "UPDATE checkpoints SET checkpoint = 'later'")
        with pytest.raises(LogError, match="another collector"):
            await publish(term, "c")
    if restarts:
        async with log.term("test") as term:
            assert term.checkpoint == b"later"
            await publish(term, "b")
    await finish_migration(log)
    async with log.term("test") as term:
        assert term.checkpoint == (b"b" if restarts else b"later")
    assert await billed(log) == ({"b": 1} if restarts else {})


async def test_batches_for_the_wrong_number_of_partitions_are_dropped(log):
    async with replace(log, partitions=PARTITIONS + 1).term("test") as term:
        await publish(term, "a")
    await finish_migration(log)
    async with log.term("test") as term:
        assert term.checkpoint == b"{}"
    assert await billed(log) == {}


async def test_the_table_stays_for_another_cluster_and_for_a_backup(log):
    async with log.term("other") as term:
        await publish(term, "a")
    await finish_migration(log)
    async with log.term("test"):
        assert await billed(log) == {}
    async with log.database.writing() as backup:
        await backup.execute("SELECT FROM pending_batches")
        async with log.term("other"):
            assert await billed(log) == {"a": 1}
    async with log.term("test"):
        assert not await has_table(log)


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE checkpoints SET checkpoint = NULL",  # As when the log has moved to Kafka.
        "UPDATE alembic_version SET version_num = '9999'",
    ],
)
async def test_nothing_is_accepted_for_a_ledger_that_will_never_take_it(log, change, monkeypatch):
    monkeypatch.setattr(embedded_log, "_PREPARE_SECONDS", 0)
    await execute(log.database, change)
    with pytest.raises(LogError, match="not ready"):
        async with log.term("test"):
            pass
