"""Taking the topic out of service, so that it can be deleted without losing a write."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from aiokafka.admin import NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import TopicAlreadyExistsError, for_code

from queueledger.eventlog.interface import LogError
from queueledger.eventlog.kafka_writer import producing
from queueledger.eventlog.topic import KEEP_FOR_EVER, Topic, corrections

# A transaction's closing marker fits in this, and no event does.
_FROZEN = {**KEEP_FOR_EVER, "max.message.bytes": "100"}
_SETTLE_SECONDS = 1


class TopicShape(NamedTuple):
    partitions: int
    """0 if there is no such topic."""
    is_usable: bool
    """Whether its settings and partition count are those that the log needs."""
    has_marker: bool


async def shape_of(topic: Topic) -> TopicShape:
    async with topic.admin() as admin:
        counts = {each["topic"]: len(each["partitions"]) for each in await admin.describe_topics()}
        config = await topic.config(admin) if topic.name in counts else {}
    count = counts.get(topic.name, 0)
    usable = not corrections(config)
    return TopicShape(count, usable and count == topic.partitions, topic.marker in counts)


async def create_marker(topic: Topic) -> None:
    """From now on, no collector, importer or projector starts on the topic."""
    async with topic.admin() as admin:
        [(_, code, *_)] = (await admin.create_topics([NewTopic(topic.marker, 1, 1)])).topic_errors
        if code not in (0, TopicAlreadyExistsError.errno):
            raise LogError(f'cannot create the topic "{topic.marker}": {for_code(code)()!r}')
        while topic.marker not in await admin.list_topics():
            await asyncio.sleep(0.05)


async def fence(topic: Topic, clusters: Iterable[str]) -> None:
    """Fence the transactional producers of the running collectors."""
    for cluster in clusters:
        async with producing(topic, f"collector.{cluster}", prepare=False):
            pass


async def freeze(topic: Topic) -> None:
    """Have the brokers refuse every further event, whoever sends it."""
    async with topic.admin() as admin:
        resource = ConfigResource(ConfigResourceType.TOPIC, topic.name, _FROZEN)
        [response] = await admin.alter_configs([resource])
        [(code, *_)] = response.resources
        if code:
            raise LogError(
                f'cannot close the topic "{topic.name}" to writers: {for_code(code)()!r}'
            )
        while not _FROZEN.items() <= (await topic.config(admin)).items():
            await asyncio.sleep(0.05)
    await asyncio.sleep(_SETTLE_SECONDS)  # For the other brokers to hear of it.


async def delete(topic: Topic, name: str) -> None:
    async with topic.admin() as admin:
        [(_, code)] = (await admin.delete_topics([name])).topic_error_codes
        if code:
            raise LogError(f'cannot delete the topic "{name}": {for_code(code)()!r}')
        # A reader's request may make a broker create it again at once, so do not wait for long.
        with suppress(TimeoutError):
            async with asyncio.timeout(_SETTLE_SECONDS):
                while name in await admin.list_topics():
                    await asyncio.sleep(0.01)
