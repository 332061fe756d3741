"""The topic that holds the log: how to reach it, and what must be true of it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from aiokafka import AIOKafkaConsumer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.conn import collect_hosts, create_conn
from aiokafka.errors import KafkaConnectionError, KafkaError, TopicAlreadyExistsError, for_code

from queueledger.domain.errors import FatalError
from queueledger.eventlog.interface import MAX_MESSAGE_BYTES, LogError

DEADLINE_SECONDS = 30

KEEP_FOR_EVER = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
# Timestamps are in the chain, so a restored event must keep its own.
_TIMESTAMPS = {"message.timestamp.type": "CreateTime"}
_MESSAGE_SIZE = {"max.message.bytes": str(MAX_MESSAGE_BYTES)}
_IF_REMADE = "If a broker re-created it after a deletion, run `queueledger rebuild --topic`"
_CHECKPOINT_CONFIG = {"cleanup.policy": "compact", "segment.ms": "3600000"}


def corrections(config: Mapping[str, str]) -> dict[str, str]:
    """The settings that the topic needs and lacks, to take every event and keep it unchanged."""
    needed = KEEP_FOR_EVER | _TIMESTAMPS
    if int(config.get("max.message.bytes", 0)) < MAX_MESSAGE_BYTES:
        needed |= _MESSAGE_SIZE
    return {key: value for key, value in needed.items() if config.get(key) != value}


def settings_text(config: Mapping[str, object]) -> str:
    """As `kafka-configs.sh --add-config` takes them."""
    return ",".join(f"{key}={value}" for key, value in config.items())


@asynccontextmanager
async def deadline(doing: str) -> AsyncIterator[None]:
    """aiokafka retries some requests for ever, so each of our calls is bounded."""
    try:
        async with asyncio.timeout(DEADLINE_SECONDS):
            yield
    except (KafkaError, OSError) as error:
        raise LogError(f"Kafka failed while {doing}: {error!r}") from error


async def close_quietly(stop: Callable[[], Awaitable[None]]) -> None:
    """Closing a client waits for a broker that may be gone.

    It has a task of its own, since a consumer closed soon after its start raises CancelledError.
    """
    await asyncio.gather(asyncio.wait_for(stop(), 3), return_exceptions=True)


@dataclass(frozen=True)
class Topic:
    bootstrap: str
    name: str
    partitions: int
    replication: int | None = None
    security: Callable[[], Mapping[str, Any]] = field(default=dict, repr=False)
    """Gives aiokafka's TLS and SASL keywords."""
    is_restorer: bool = False
    """Set for the one client that may use the topic while it is being restored."""

    @property
    def marker(self) -> str:
        """While a topic of this name exists, the log is being restored."""
        return f"{self.name}.restoring"

    @property
    def checkpoints(self) -> str:
        return f"{self.name}.checkpoints"

    def client_options(self) -> dict[str, Any]:
        return {"bootstrap_servers": self.bootstrap, "client_id": "queueledger", **self.security()}

    @asynccontextmanager
    async def consumer(self, **options: Any) -> AsyncIterator[AIOKafkaConsumer]:
        """The library's defaults would skip lost records and read aborted ones."""
        safe = {
            "auto_offset_reset": "none",
            "enable_auto_commit": False,
            "isolation_level": "read_committed",
            "max_partition_fetch_bytes": 2**18,
        }
        consumer = AIOKafkaConsumer(**self.client_options(), **{**safe, **options})
        try:
            async with deadline("connecting"):
                await consumer.start()
            yield consumer
        finally:
            await close_quietly(consumer.stop)
            await close_quietly(
                consumer._client.close
            )  # In case `stop` timed out before this step.

    @asynccontextmanager
    async def admin(self) -> AsyncIterator[AIOKafkaAdminClient]:
        admin = AIOKafkaAdminClient(**self.client_options())
        try:
            async with deadline("checking the topic"):
                try:
                    await admin.start()
                except KafkaConnectionError:
                    # The library keeps the cause, such as a wrong password, to itself.
                    host, port, _ = collect_hosts(self.bootstrap, randomize=False)[0]
                    (await create_conn(host, port, **self.security())).close()
                    raise
                yield admin
        finally:
            await close_quietly(admin.close)

    async def prepare(self, *, to_write: bool = False) -> None:
        """Create the topics if they are missing, and refuse a log that could lose events.

        What the topic already holds can be read whatever its message size and timestamp type.
        """
        async with self.admin() as admin:
            await self._create(admin)
            while not (partitions := await self.describe(admin)):
                await asyncio.sleep(0.1)
            config = await self.config(admin)
        if len(partitions) != self.partitions:
            raise FatalError(
                f'the topic "{self.name}" has {len(partitions)} partitions, but '
                f"QUEUELEDGER_PARTITIONS is {self.partitions}; the count must never change. "
                f"{_IF_REMADE}"
            )
        needed = corrections(config)
        if needed.keys() & KEEP_FOR_EVER or (needed and to_write):
            has = settings_text({key: config.get(key) for key in needed})
            raise FatalError(
                f'the topic "{self.name}" has {has}, so it would lose or alter events; '
                f"set {settings_text(needed)} on it. {_IF_REMADE}"
            )

    async def require(self) -> None:
        """As `prepare`, for a reader: a mistyped name must not become an empty log."""
        async with self.admin() as admin:
            exists = self.name in await admin.list_topics()
        if not exists:
            raise FatalError(
                f'Kafka has no topic "{self.name}"; if it was lost, '
                "restore it from the database with `queueledger rebuild --topic`"
            )
        await self.prepare()

    async def describe(self, admin: AIOKafkaAdminClient) -> list[dict[str, Any]]:
        """Its partitions. Asking for it by name could make the broker create it, with defaults."""
        topics = {topic["topic"]: topic["partitions"] for topic in await admin.describe_topics()}
        return list(topics.get(self.name, [])) if self.checkpoints in topics else []

    async def config(self, admin: AIOKafkaAdminClient) -> dict[str, str]:
        resource = ConfigResource(ConfigResourceType.TOPIC, self.name)
        [response] = await admin.describe_configs([resource])
        [(code, _message, _type, _name, entries)] = response.resources
        if code:
            raise for_code(code)()
        return {name: value for name, value, *_ in entries}

    async def _create(self, admin: AIOKafkaAdminClient) -> None:
        existing = await admin.list_topics()
        if self.marker in existing and not self.is_restorer:
            raise LogError(
                f'the topic "{self.name}" is being restored; if that was interrupted, '
                "run `queueledger rebuild --topic` again"
            )
        replicas = self.replication or min(len((await admin.describe_cluster())["brokers"]), 3)
        durable = {
            "min.insync.replicas": str(max(replicas - 1, 1)),
            "unclean.leader.election.enable": "false",
        }
        events = KEEP_FOR_EVER | _TIMESTAMPS | _MESSAGE_SIZE | durable
        wanted = [
            NewTopic(self.name, self.partitions, replicas, topic_configs=events),
            NewTopic(self.checkpoints, 1, replicas, topic_configs=_CHECKPOINT_CONFIG | durable),
        ]
        if missing := [topic for topic in wanted if topic.name not in existing]:
            for name, code, *message in (await admin.create_topics(missing)).topic_errors:
                if code not in (0, TopicAlreadyExistsError.errno):
                    raise LogError(
                        f'cannot create the topic "{name}": {for_code(code)(*message)!r}'
                    )
