"""Single faults of the stores that take too long, or strike too rarely, for the short run."""

import asyncio

import pytest

from queueledger.eventlog.interface import LogError
from queueledger.eventlog.kafka_writer import KafkaLog
from queueledger.eventlog.topic import Topic
from queueledger.store.database import Database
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
