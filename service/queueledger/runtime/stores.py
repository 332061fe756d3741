"""The database and the log that the settings choose."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

from queueledger.embedded.postgres import Postgres
from queueledger.eventlog.interface import Log
from queueledger.eventlog.kafka_security import security_of
from queueledger.eventlog.kafka_writer import KafkaLog
from queueledger.eventlog.topic import Topic
from queueledger.projector.embedded_log import DirectLog
from queueledger.settings import Settings
from queueledger.store.database import Database
from queueledger.store.migration import migrate
from queueledger.store.partitions import Feed, prepare_partitions


def topic_of(settings: Settings) -> Topic | None:
    if settings.kafka_bootstrap is None:
        return None
    return Topic(
        settings.kafka_bootstrap,
        settings.kafka_topic,
        settings.partitions,
        settings.kafka_replication,
        partial(security_of, settings),
    )


@dataclass
class Stores:
    database: Database
    log: Log
    topic: Topic | None
    embedded: Postgres | None
    prepared: asyncio.Event = field(default_factory=asyncio.Event)

    @classmethod
    @asynccontextmanager
    async def open(cls, settings: Settings) -> AsyncIterator[Stores]:
        """Nothing is started or connected yet, so that no role waits for a store it can spare."""
        given, topic = settings.database_url, topic_of(settings)
        private = Postgres(settings.data_dir / "postgres")
        url = given.get_secret_value if given else lambda: private.url
        try:
            async with Database.open(url) as database:
                prepared = asyncio.Event()
                direct = DirectLog(database, settings.partitions, prepared)
                log = KafkaLog(topic) if topic else direct
                yield cls(database, log, topic, None if given else private, prepared)
        finally:
            await private.stop()

    async def prepare(self) -> None:
        """Start the private server, if there is one, and bring the schema up to date."""
        await self.start_embedded()
        await self.prepare_schema()

    async def start_embedded(self) -> None:
        # One that runs is left alone: a command may be using it to put the ledger right.
        if self.embedded and not self.embedded.running:
            await self.embedded.stop()
            await self.embedded.start()

    async def prepare_schema(self) -> None:
        await migrate(self.database)
        feed = Feed.KAFKA if self.topic else Feed.DIRECT
        await prepare_partitions(self.database, self.log.partitions, feed)
        self.prepared.set()
