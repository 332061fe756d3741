"""The log on a real broker: fencing, checkpoints, exactly-once effects, and a damaged topic."""

import asyncio
import random
import re
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest
from aiokafka import TopicPartition
from aiokafka.admin import NewTopic, RecordsToDelete

from queueledger.domain.errors import FatalError
from queueledger.eventlog.interface import MAX_EVENT_BYTES, LogError
from queueledger.eventlog.kafka_writer import KafkaLog
from queueledger.eventlog.topic import KEEP_FOR_EVER, Topic, corrections
from queueledger.projector.kafka_consumer import run_projector
from queueledger.store.database import Database
from queueledger.store.partitions import Feed, prepare_partitions
from tests.support.commands import ROOT
from tests.support.story import PARTITIONS, Ledger, Story, at
from tests.support.waiting import eventually


@pytest.fixture
def log(kafka, topic):
    return KafkaLog(Topic(kafka.bootstrap, topic, PARTITIONS))


@pytest.fixture
async def ledger(database_url):
    async with Ledger.open(database_url, Feed.KAFKA) as opened:
        yield opened


def hours(count, stem="pod"):
    story = Story()
    for number in range(count):
        story.ran(at(0), at(1), "ns", f"{stem}-{number}")
    return story.take()


@asynccontextmanager
async def projecting(log, database):
    task = asyncio.create_task(run_projector(log.topic, database))
    try:
        yield task
    finally:
        task.cancel()
        await asyncio.wait([task])


async def delete(log):
    async with log.topic.admin() as admin:
        await admin.delete_topics([log.topic.name])


async def test_a_new_term_fences_the_old_and_starts_from_its_checkpoint(log, ledger):
    async with log.term("test") as old:
        assert old.checkpoint is None
        await old.publish(hours(1), b"first")
        await old.publish([], b"second")
        async with log.term("other") as other:
            await other.publish(hours(1), b"another cluster's")
        async with log.term("test") as new:
            assert new.checkpoint == b"second"
            with pytest.raises(LogError):
                await old.publish(hours(5, "deposed"), b"third")
            await new.publish(hours(2, "new"), None)
    async with projecting(log, ledger.database):
        await eventually(ledger.gpu_hours, {"ns": 3})


async def test_the_direct_log_fences_too(database_url):
    async with Ledger.open(database_url) as ledger, ledger.log.term("test") as old:
        await old.publish(hours(1), b"first")
        async with ledger.log.term("test") as new:
            assert new.checkpoint == b"first"
            with pytest.raises(LogError, match="taken over"):
                await old.publish(hours(5, "deposed"), b"second")
        assert await ledger.gpu_hours() == {"ns": 1}
        with pytest.raises(FatalError, match="not in Kafka"):
            await prepare_partitions(ledger.database, PARTITIONS, Feed.KAFKA)
        with pytest.raises(FatalError, match="QUEUELEDGER_PARTITIONS=4"):
            await prepare_partitions(ledger.database, 2, Feed.DIRECT)


async def test_a_crash_right_after_a_commit_and_repeats_change_no_total(log, ledger, database_url):
    class Crashing(Database):
        @asynccontextmanager
        async def writing(self):
            async with super().writing() as driver:
                yield driver
            if await ledger.gpu_hours():
                raise SystemError("crashed")

    await log.append(hours(3))
    async with Crashing.open(database_url) as crashing:
        with pytest.raises(SystemError):
            await run_projector(log.topic, crashing)
    await log.append([*hours(3), *hours(1, "last")])
    async with projecting(log, ledger.database):
        await eventually(ledger.gpu_hours, {"ns": 4})
    assert await ledger.query("SELECT count(*) FROM events") == [(14,)]


async def test_a_recreated_topic_stops_the_projector_and_voids_the_checkpoint(log, ledger):
    async with log.term("test") as term:
        await term.publish(hours(2), b"position")
    async with projecting(log, ledger.database) as projector:
        await eventually(ledger.gpu_hours, {"ns": 2})
        await delete(log)
        with pytest.raises(FatalError, match="`queueledger rebuild --topic`"):
            await asyncio.wait_for(projector, 60)
    await delete(log)
    await asyncio.sleep(0.5)
    with pytest.raises(FatalError, match="re-created"):
        await run_projector(log.topic, ledger.database)
    await log.append(hours(10, "longer"))
    with pytest.raises(FatalError, match="re-created"):
        await run_projector(log.topic, ledger.database)
    assert await ledger.gpu_hours() == {"ns": 2}
    async with log.term("test") as term:
        assert term.checkpoint is None


async def test_a_retention_gap_stops_the_projector(log, ledger):
    [partition] = await log.append(hours(5))
    async with log.topic.admin() as admin:
        await admin.delete_records({TopicPartition(log.topic.name, partition): RecordsToDelete(4)})
    with pytest.raises(FatalError, match="has lost offsets 0 to 3"):
        await run_projector(log.topic, ledger.database)


async def test_a_topic_that_expires_or_has_other_partitions_is_refused(log):
    async with log.topic.admin() as admin:
        await admin.create_topics([NewTopic(log.topic.name, PARTITIONS, 1)])
    with pytest.raises(FatalError, match=r"set retention\.ms=-1"):
        await log.topic.prepare()
    with pytest.raises(FatalError, match="has 4 partitions"):
        await replace(log.topic, partitions=8).prepare()


async def test_the_largest_event_fits_in_a_managed_brokers_8_mib(log):
    """Random bytes, since the broker's limit applies after compression."""
    largest = hours(1)[0]._replace(payload=random.Random(0).randbytes(MAX_EVENT_BYTES))
    await log.append([*hours(1), largest, largest])
    async with log.topic.admin() as admin:
        assert (await log.topic.config(admin))["max.message.bytes"] == "8388608"
    async with log.topic.consumer() as consumer:
        consumer.assign([partition := TopicPartition(log.topic.name, largest.partition)])
        consumer.seek(partition, len(hours(1)) + 1)
        assert (await consumer.getone()).value == largest.payload


@pytest.mark.parametrize(
    ("given", "fix"),
    [
        ({}, "max.message.bytes=8388608"),
        ({"message.timestamp.type": "LogAppendTime"}, "message.timestamp.type=CreateTime"),
    ],
)
async def test_a_topic_that_would_refuse_or_restamp_events_is_only_read(log, given, fix):
    config = KEEP_FOR_EVER | given | ({"max.message.bytes": "8388608"} if given else {})
    async with log.topic.admin() as admin:
        await admin.create_topics([NewTopic(log.topic.name, PARTITIONS, 1, topic_configs=config)])
    with pytest.raises(FatalError, match=f"set {fix} on it"):
        await log.append(hours(1))
    await log.topic.require()


def test_a_topic_of_an_earlier_release_needs_no_change():
    config = {"message.timestamp.type": "CreateTime", "max.message.bytes": "16777216"}
    assert not corrections(KEEP_FOR_EVER | config)


async def test_the_documented_topics_take_events(log):
    page = (ROOT / "docs/how-to/administrators/install.md").read_text()
    topics = [
        NewTopic(
            log.topic.name + re.search(r"queueledger\.events(\S*)", command)[1],
            int(re.search(r"--partitions (\d+)", command)[1]),
            1,
            topic_configs=dict(re.findall(r"--config (\S+)=(\S+)", command))
            | {"min.insync.replicas": "1"},
        )
        for command in re.findall(r"kafka-topics\.sh .*", page.replace("\\\n", ""))
    ]
    async with log.topic.admin() as admin:
        created = (await admin.create_topics(topics)).topic_errors
    assert {name: code for name, code, *_ in created} == {
        log.topic.name: 0,
        log.topic.checkpoints: 0,
    }
    async with log.term("test") as term:
        await term.publish(hours(1), b"position")
    async with log.term("test") as term:
        assert term.checkpoint == b"position"
