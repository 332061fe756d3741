"""Single faults of the stores that take too long, or strike too rarely, for the short run."""

import asyncio
import struct

import pytest

from queueledger.eventlog.interface import LogError
from queueledger.eventlog.kafka_writer import KafkaLog, producing
from queueledger.eventlog.partition_reader import topic_entries
from queueledger.eventlog.topic import Topic
from queueledger.sandbox.kafka import Kafka
from queueledger.store import shadow_schema
from queueledger.store.database import Database, driver_of
from queueledger.store.shadow_schema import ShadowSchema
from tests.faults.proxy import Proxy
from tests.support.story import PARTITIONS, Story, at

pytestmark = pytest.mark.slow


@pytest.fixture
async def proxied(postgres, database_url):
    async with (
        Proxy(postgres.port) as proxy,
        Database.open(database_url.replace(f":{postgres.port}/", f":{proxy.port}/")) as database,
    ):
        yield proxy, database


async def answer_of(database):
    async with database.writing() as driver:
        return await driver.fetchval("SELECT 42")


async def test_pooled_connections_that_went_silent_are_replaced(proxied):
    proxy, database = proxied
    await asyncio.gather(answer_of(database), answer_of(database))
    proxy.silence()
    assert await asyncio.wait_for(answer_of(database), 60) == 42


async def test_a_transaction_that_went_silent_is_left_at_its_first_timeout(proxied):
    proxy, database = proxied

    async def write():
        with pytest.raises(TimeoutError):
            async with database.writing() as driver:
                proxy.silence()
                await driver.execute("SELECT 1", timeout=0.1)

    done, _ = await asyncio.wait([writing := asyncio.create_task(write())], timeout=60)
    assert done
    await writing
    assert await answer_of(database) == 42


async def test_a_rebuild_whose_connections_went_silent_soon_ends(proxied, monkeypatch):
    proxy, database = proxied
    monkeypatch.setattr(shadow_schema, "_DROP_SECONDS", 1)

    async def rebuild():
        with pytest.raises(TimeoutError):
            async with ShadowSchema.open(database, ["gaps"]), database.snapshot() as connection:
                proxy.silence()
                await (await driver_of(connection)).execute("SELECT 1", timeout=0.1)

    done, _ = await asyncio.wait([rebuilding := asyncio.create_task(rebuild())], timeout=60)
    assert done
    await rebuilding


async def test_a_term_does_not_go_on_in_a_recreated_topic(kafka, topic):
    """Its next heartbeat would vouch for events that went with the old one."""

    def events():
        story = Story()
        story.ran(at(0), at(1), "ns", "pod")
        return story.take()

    log = KafkaLog(Topic(kafka.bootstrap, topic, PARTITIONS))
    async with log.term("test") as term:
        await term.publish(events(), b"before")
        async with log.topic.admin() as admin:
            await admin.delete_topics([topic])
            while topic in await admin.list_topics():
                await asyncio.sleep(0.05)
        await log.topic.prepare()
        with pytest.raises(LogError):
            await term.publish(events(), b"after")
    async with log.term("test") as term:
        assert term.checkpoint is None


def remove_last_batch(partition_folder):
    """From a stopped broker's only segment. It rebuilds the files that describe the segment."""
    [segment] = partition_folder.glob("*.log")
    data, start, end = segment.read_bytes(), 0, 0
    while end < len(data):
        start, end = end, end + 12 + struct.unpack_from(">i", data, end + 8)[0]
    segment.write_bytes(data[:start])
    for pattern in ("*.snapshot", "*index"):
        for path in partition_folder.glob(pattern):
            path.unlink()


async def test_a_commit_whose_markers_the_broker_dropped_is_completed(tmp_path, topic):
    """A broker that is shutting down can record a commit as complete without writing them."""
    story = Story()
    story.ran(at(0), at(1), "ns", "pod")
    messages = story.take()
    async with Kafka(tmp_path) as kafka:
        log = KafkaLog(Topic(kafka.bootstrap, topic, PARTITIONS))
        async with log.term("test") as term:
            await term.publish(messages, b"hanging")
        async with producing(log.topic, "collector.test"):  # Fencing waits for the markers.
            await kafka.stop()
        for name in (f"{topic}-{messages[0].partition}", f"{log.topic.checkpoints}-0"):
            remove_last_batch(tmp_path / "data" / name)
        for name in (".kafka_cleanshutdown", "recovery-point-offset-checkpoint"):
            (tmp_path / "data" / name).unlink(missing_ok=True)
        await kafka.start()
        async with log.term("test") as term:
            assert term.checkpoint == b"hanging"
        assert len([each async for each in topic_entries(log.topic, messages[0].partition)]) == 2
