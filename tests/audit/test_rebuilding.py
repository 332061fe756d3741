"""Every store can be checked against the others, and rebuilt from any of them."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from queueledger.audit.archive import Archive, verify_archive
from queueledger.audit.replay import replay
from queueledger.audit.summaries import quarantine_document
from queueledger.audit.verification import verify_live
from queueledger.domain.accounting.events import Message, route
from queueledger.domain.accounting.hash_chain import GENESIS, link
from queueledger.domain.errors import FatalError, InputError, IntegrityError, QueueledgerError
from queueledger.eventlog import topic_replacement
from queueledger.eventlog.interface import LogError
from queueledger.eventlog.kafka_writer import KafkaLog
from queueledger.eventlog.partition_reader import topic_entries
from queueledger.eventlog.topic import Topic
from queueledger.projector import folding
from queueledger.projector.kafka_consumer import run_projector
from queueledger.recovery import topic_restore
from queueledger.recovery.rebuild import DifferentLogError, rebuild
from queueledger.recovery.topic_restore import restore_topic
from queueledger.store.partitions import Feed
from queueledger.store.rebuild_lock import sole_use
from tests.audit.support import billed_march, digest_of, execute, export, new_database, unruly
from tests.support.story import PARTITIONS, Ledger, Story, at
from tests.support.waiting import eventually

HOME = route("test", "ns", PARTITIONS)[0]
WORKER = (
    f"partition = {HOME} AND sequence ="
    " (SELECT min(sequence) FROM events WHERE subject = 'Pod/ns/worker')"
)


async def log_of(ledger):
    return [event._replace(offset=0) for event in await ledger.events()]


@pytest.fixture
def log(kafka, topic):
    return KafkaLog(Topic(kafka.bootstrap, topic, PARTITIONS))


async def count(ledger):
    return (await ledger.query("SELECT sum(sequence) FROM partitions"))[0][0]


async def project(ledger, log, events):
    task = asyncio.create_task(run_projector(log.topic, ledger.database))
    try:
        await eventually(lambda: count(ledger), events, seconds=40)
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


async def flaws(ledger, topic=None):
    return (await verify_live(ledger.database, topic)).problems


@asynccontextmanager
async def empty_ledger(postgres, feed):
    async with new_database(postgres) as database, Ledger.open(database.url, feed) as ledger:
        yield ledger


async def test_the_live_ledger_three_rebuilds_and_a_replay_have_one_digest(postgres, log, tmp_path):
    messages = unruly(7, 400)
    for start in range(0, len(messages), 300):
        await log.append(messages[start : start + 300])
    async with empty_ledger(postgres, Feed.KAFKA) as ledger:
        await project(ledger, log, len(messages))
        digest, events = await digest_of(ledger.database), await log_of(ledger)
        archive = await export(ledger.database, tmp_path / "a")
        assert await flaws(ledger, log.topic) == []
        for source in (None, log.topic, archive):
            await execute(ledger.database, "DELETE FROM holdings; UPDATE events SET subject = NULL")
            assert await rebuild(ledger.database, source) == (len(messages), None)
            assert await digest_of(ledger.database) == digest
            assert await log_of(ledger) == events

    async with new_database(postgres) as scratch:
        with Archive.open(archive) as opened:
            assert (await replay(opened, scratch))[:3] == (digest, [], [])
    for source in (log.topic, archive):
        async with empty_ledger(postgres, Feed.KAFKA) as lost:
            await rebuild(lost.database, source)
            assert await digest_of(lost.database) == digest
            assert await flaws(lost, log.topic) == []


@pytest.mark.parametrize("from_archive", [False, True])
async def test_writers_and_readers_go_on_through_a_rebuild(ledger, tmp_path, from_archive):
    story = await billed_march(ledger)
    source = await export(ledger.database, tmp_path / "a") if from_archive else None
    await execute(ledger.database, "GRANT SELECT ON holdings TO pg_monitor")
    seen, written = [], 0

    async def write():
        nonlocal written
        while not rebuilt.done():
            story.ran(at(800), at(801), "busy", f"pod-{written}")
            await ledger.tell(story)
            written += 1

    async def read():
        while not rebuilt.done():
            seen.append(await ledger.gpu_hours())

    rebuilt = asyncio.ensure_future(rebuild(ledger.database, source))
    await asyncio.gather(rebuilt, write(), read())
    assert {(hours["vision"], hours["speech"]) for hours in seen} == {(6, 6)}
    busy = [hours.get("busy", 0) for hours in seen]
    assert busy == sorted(busy)
    assert (await ledger.gpu_hours())["busy"] == written
    assert await flaws(ledger) == []
    may = "SELECT has_table_privilege('pg_monitor', 'holdings', 'SELECT')"
    assert await ledger.query(may) == [(True,)]
    assert await ledger.query("SELECT FROM pg_namespace WHERE nspname LIKE 'queueledger%'") == []


async def test_a_long_reader_delays_the_switch_and_keeps_its_view(ledger):
    await billed_march(ledger)
    async with ledger.database.snapshot() as reader:
        await reader.exec_driver_sql("SELECT FROM marks")
        rebuilt = asyncio.ensure_future(rebuild(ledger.database))
        waiting = "SELECT FROM pg_locks WHERE NOT granted AND mode = 'AccessExclusiveLock'"
        await eventually(lambda: ledger.query(waiting))
        assert (await reader.exec_driver_sql("SELECT count(*) FROM holdings")).scalar() == 3
        assert not rebuilt.done()
    await rebuilt
    async with sole_use(ledger.database):
        with pytest.raises(QueueledgerError, match="another rebuild"):
            await rebuild(ledger.database)


@pytest.mark.parametrize(
    "damage",
    [
        f"UPDATE events SET payload = payload || ' ' WHERE {WORKER}",
        f"DELETE FROM events WHERE {WORKER}",
        f"DELETE FROM events WHERE {WORKER.replace('sequence =', 'sequence >=')}",
    ],
    ids=["edited", "removed", "truncated"],
)
async def test_a_damaged_event_table_is_named_and_repaired_from_an_archive(
    ledger, tmp_path, damage
):
    await billed_march(ledger)
    [(offset,)] = await ledger.query(f"SELECT entry_offset FROM events WHERE {WORKER}")
    archive, events = await export(ledger.database, tmp_path / "a"), await log_of(ledger)
    await execute(ledger.database, damage)
    [flaw] = await flaws(ledger)
    assert flaw.startswith(f"partition {HOME}, offset {offset} ")
    with pytest.raises(IntegrityError, match=f"^partition {HOME}, offset {offset} "):
        await rebuild(ledger.database)
    await rebuild(ledger.database, archive)
    assert await log_of(ledger) == events


async def test_an_edited_ledger_row_is_named_and_rebuilt(ledger):
    await billed_march(ledger)
    digest = await digest_of(ledger.database)
    for damage, expected in {
        "UPDATE holdings SET end_at = end_at - 1 WHERE name = 'worker'": f"partition {HOME}, ",
        "UPDATE accounts SET tenant = 'speech'": "the table holdings has a row",
        "DELETE FROM rollups WHERE tier = 1": "the table rollups lacks a row",
        "UPDATE records SET record = 'x'": "the table records holds a row",
        f"UPDATE events SET subject = NULL WHERE {WORKER}": "filed under the wrong object",
    }.items():
        await execute(ledger.database, damage)
        assert expected in (await flaws(ledger))[0]
        await rebuild(ledger.database)
        assert await digest_of(ledger.database) == digest
    assert await flaws(ledger) == []


@pytest.mark.parametrize("feed", [Feed.DIRECT, Feed.KAFKA])
async def test_a_log_begun_after_a_loss_follows_the_archive(postgres, ledger, log, tmp_path, feed):
    story = await billed_march(ledger)
    archive = await export(ledger.database, tmp_path / "a")
    story.ran(at(800), at(801), "ns", "after")
    story.heartbeat(at(802))
    await ledger.log.append(story.messages)
    async with empty_ledger(postgres, feed) as new:
        if feed is Feed.KAFKA:
            await log.append(story.take())
            await rebuild(new.database, log.topic)
        else:
            await new.tell(story)
        await rebuild(new.database, archive)
        if feed is Feed.KAFKA:
            await restore_topic(new.database, log.topic, "test")
        assert await digest_of(new.database) == await digest_of(ledger.database)
        assert await flaws(new, log.topic if feed is Feed.KAFKA else None) == []
        verify_archive(await export(new.database, tmp_path / "b"))


async def test_a_rebuild_retries_what_an_earlier_version_could_not_read(ledger, monkeypatch):
    def cannot_read(payload):
        raise InputError("a later version's event")

    async def quarantined():
        async with ledger.database.snapshot() as connection:
            return await quarantine_document(connection, 1)

    story = Story()
    story.ran(at(0), at(1), "ns", "worker")
    with monkeypatch.context() as earlier:
        earlier.setattr(folding, "read_event", cannot_read)
        await ledger.tell(story)
    found = await quarantined()
    assert (found["count"], [event["offset"] for event in found["events"]]) == (2, [1])
    await rebuild(ledger.database)
    assert await quarantined() == {"count": 0, "events": []}
    assert await ledger.gpu_hours() == {"ns": 1}
    assert await ledger.query("SELECT DISTINCT subject FROM events") == [("Pod/ns/worker",)]


async def forge(ledger):
    """Edit an event in the table, and put the chain and the ledger right after it."""
    await execute(ledger.database, f"UPDATE events SET recorded_ms = 1 WHERE {WORKER}")
    head = GENESIS
    for partition, sequence, _, recorded_ms, payload, *_ in await log_of(ledger):
        if partition == HOME:
            head = link(head, recorded_ms, payload)
            update = "UPDATE events SET chain = $1 WHERE (partition, sequence) = ($2, $3)"
            await ledger.query(update, head, HOME, sequence)
    await ledger.query("UPDATE partitions SET head = $1 WHERE partition = $2", head, HOME)


async def test_a_recomputed_chain_differs_from_kafka_and_from_the_close(ledger, log):
    await billed_march(ledger)
    await restore_topic(ledger.database, log.topic, "test")
    [(offset,)] = await ledger.query(f"SELECT entry_offset FROM events WHERE {WORKER}")
    events = await log_of(ledger)
    await forge(ledger)
    assert "differs from that in the close of 2026-03" in (await flaws(ledger))[0]
    [flaw] = await flaws(ledger, log.topic)
    assert flaw.startswith(f"partition {HOME}, offset {offset} ")
    with pytest.raises(DifferentLogError, match=f"^partition {HOME}, offset {offset}:"):
        await rebuild(ledger.database, log.topic)
    former = (await rebuild(ledger.database, log.topic, force=True)).former_schema
    assert await log_of(ledger) == events
    assert await ledger.query(f"SELECT min(recorded_ms) FROM {former}.events") == [(1,)]


async def test_an_embedded_ledger_moves_to_kafka(ledger, log):
    story = await billed_march(ledger)
    events = await log_of(ledger)
    assert await restore_topic(ledger.database, log.topic, "test") == (len(events), 0, False)
    assert await log_of(ledger) == events
    assert (await restore_topic(ledger.database, log.topic, "test")).was_whole

    story.ran(at(800), at(801), "ns", "after")
    with pytest.raises(FatalError, match="fed from Kafka"):
        await ledger.log.append(story.messages)
    await log.append(story.take())
    await project(ledger, log, len(events) + 2)
    assert await flaws(ledger, log.topic) == []
    assert (await ledger.gpu_hours())["vision"] == 7


async def test_a_lost_topic_is_restored_around_a_running_collector_despite_interruptions(
    ledger, log, monkeypatch
):
    story = await billed_march(ledger)
    await restore_topic(ledger.database, log.topic, "test")
    before = await count(ledger)
    await topic_replacement.delete(log.topic, log.topic.name)
    acknowledged = []

    async def collect():
        while True:
            try:
                async with log.term("test") as term:
                    while True:
                        story.pod(at(800), f"ns-{len(acknowledged) % 5}", f"p{len(acknowledged)}")
                        [message] = story.take()
                        await term.publish([message], b"{}")
                        acknowledged.append(message.payload)
                        await asyncio.sleep(0.05)
            except LogError, FatalError:
                await asyncio.sleep(0.2)

    def stop_after(owner, name):
        real = getattr(owner, name)

        async def stop(*arguments):
            await real(*arguments)
            raise InterruptedError

        monkeypatch.setattr(owner, name, stop)

    collector = asyncio.create_task(collect())
    try:
        await eventually(lambda: len(acknowledged) > 5)
        for step in (
            (topic_restore, "project"),
            (topic_restore._Restorer, "_rescue"),
            (topic_replacement, "delete"),
            (topic_restore._Restorer, "_write"),
        ):
            stop_after(*step)
            with pytest.raises(InterruptedError):
                await restore_topic(ledger.database, log.topic, "test")
            monkeypatch.undo()
        await restore_topic(ledger.database, log.topic, "test")
        resumed = len(acknowledged)
        await eventually(lambda: len(acknowledged) > resumed + 2)
    finally:
        collector.cancel()
        await asyncio.gather(collector, return_exceptions=True)

    await topic_replacement.fence(log.topic, ["test"])
    held = [e.payload for p in range(PARTITIONS) async for e in topic_entries(log.topic, p)]
    await project(ledger, log, len(held))
    assert all(held.count(payload) == 1 for payload in acknowledged)
    assert before + len(acknowledged) <= len(held) <= before + len(acknowledged) + 2
    assert await flaws(ledger, log.topic) == []


async def test_a_topic_that_is_not_this_ledgers_is_left_alone(ledger, log):
    await billed_march(ledger)
    with pytest.raises(FatalError, match="Kafka has no topic"):
        await verify_live(ledger.database, log.topic)
    await log.append([Message(0, b"", b"someone else's record")])
    with pytest.raises(InputError, match="Is this the ledger's own topic"):
        await restore_topic(ledger.database, log.topic, "test")
    assert [e.payload async for e in topic_entries(log.topic, 0)] == [b"someone else's record"]
    assert await ledger.query("SELECT DISTINCT feed FROM partitions") == [("direct",)]


async def test_owners_and_every_kind_of_privilege_carry_over(ledger):
    await billed_march(ledger)
    await execute(
        ledger.database,
        "ALTER TABLE accounts OWNER TO pg_checkpoint;"
        "GRANT SELECT ON ALL SEQUENCES IN SCHEMA public TO pg_monitor;"
        "GRANT SELECT (tenant) ON accounts TO PUBLIC;"
        "GRANT SELECT ON rollups TO pg_monitor WITH GRANT OPTION",
    )
    await rebuild(ledger.database)
    assert await ledger.query(
        "SELECT has_sequence_privilege('pg_monitor', 'accounts_id_seq', 'SELECT'),"
        " has_column_privilege('pg_monitor', 'accounts', 'tenant', 'SELECT'),"
        " has_column_privilege('pg_monitor', 'accounts', 'queue', 'SELECT'),"
        " has_table_privilege('pg_monitor', 'rollups', 'SELECT WITH GRANT OPTION'),"
        " relowner::regrole::text FROM pg_class WHERE oid = 'accounts'::regclass"
    ) == [(True, True, False, True, "pg_checkpoint")]
