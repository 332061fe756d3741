"""The topic, the database, and how far behind the ledger is."""

import time

from aiokafka import TopicPartition

from queueledger.doctor.findings import Check, CheckResult, Finding
from queueledger.domain.errors import InputError
from queueledger.domain.instants import instant_text
from queueledger.eventlog.topic import Topic, corrections, deadline, settings_text
from queueledger.runtime.store_access import open_stores, port_in_use
from queueledger.settings import Settings
from queueledger.store.completeness import quarantined_count, watermarks
from queueledger.store.database import Database, driver_of
from queueledger.store.events import positions
from queueledger.store.migration import head_revision

_SAFE_REPLICAS = 3
_TOLERABLE_BACKLOG = 100_000


async def log_topic(topic: Topic) -> Check:
    async with topic.admin() as admin:
        described = await topic.describe(admin)
        config = await topic.config(admin) if described else {}
    if not described:
        fix = "start the collector, which creates them"
        yield Finding(
            CheckResult.FAILED, f'the topic "{topic.name}" or "{topic.checkpoints}" is missing', fix
        )
        return
    if len(described) != topic.partitions:
        detail = f'the topic "{topic.name}" has {len(described)} partitions, not {topic.partitions}'
        yield Finding(
            CheckResult.FAILED, detail, "set QUEUELEDGER_PARTITIONS to the ledger's count"
        )
    if lacking := corrections(config):
        has = settings_text({key: config.get(key) for key in lacking})
        detail = f'the topic "{topic.name}" would lose or alter events: {has}'
        fix = f"kafka-configs.sh --alter --topic {topic.name} --add-config {settings_text(lacking)}"
        yield Finding(CheckResult.FAILED, detail, fix)
    else:
        yield Finding(CheckResult.OK, f'the topic "{topic.name}" keeps its events for ever')
    replicas = min(len(each["replicas"]) for each in described)
    in_sync = min(len(each["isr"]) for each in described)
    needed = int(config["min.insync.replicas"])
    detail = f"replicas: {replicas}, in sync: {in_sync}, needed for a write: {needed}"
    if in_sync < replicas or in_sync < needed:
        result = CheckResult.FAILED if in_sync < needed else CheckResult.WARNING
        yield Finding(result, detail, "bring the missing brokers back")
    elif replicas < _SAFE_REPLICAS or needed < _SAFE_REPLICAS - 1:
        fix = "give it 3 replicas and min.insync.replicas=2, to survive the loss of a broker"
        yield Finding(CheckResult.WARNING, detail, fix)
    else:
        yield Finding(CheckResult.OK, detail)


async def schema(settings: Settings) -> Check:
    """It starts no private server, which would keep the service from starting its own."""
    if settings.database_url is None and not await port_in_use(settings.data_dir / "postgres"):
        fix = "run this where the service's settings are, such as its pod"
        yield Finding(CheckResult.SKIPPED, "no database is set or running", fix)
        return
    try:
        async with open_stores(settings):
            yield Finding(CheckResult.OK, f"revision {head_revision()}")
    except InputError as error:
        cause, _, fix = str(error).partition("; ")
        yield Finding(CheckResult.FAILED, cause, fix or "run `queueledger migrate`")


async def lag(database: Database, settings: Settings) -> Check:
    async with database.snapshot() as connection:
        recorded = await watermarks(connection)
        quarantined = await quarantined_count(connection)
    start = "see that its collector runs and reaches the log, and that a projector runs"
    if settings.cluster_name not in recorded:
        yield Finding(
            CheckResult.FAILED,
            f'nothing is recorded of the cluster "{settings.cluster_name}"',
            start,
        )
    for name, watermark in sorted(recorded.items()):
        behind = int(time.time()) - (watermark.through or 0)
        if watermark.retired:
            yield Finding(CheckResult.OK, f'the cluster "{name}" is retired')
        elif behind <= settings.behind_seconds:
            yield Finding(CheckResult.OK, f'the cluster "{name}" is complete up to {behind} s ago')
        else:
            since = (
                f"since {instant_text(watermark.through)}"
                if watermark.through
                else "from the start"
            )
            fix = f"{start}; if it is gone for good, run `queueledger clusters retire {name}`"
            yield Finding(CheckResult.FAILED, f'the cluster "{name}" is incomplete {since}', fix)
    if quarantined:
        fix = "`queueledger audit quarantine` lists them"
        yield Finding(CheckResult.WARNING, f"{quarantined} events are quarantined", fix)


async def backlog(database: Database, topic: Topic) -> Check:
    async with database.snapshot() as connection:
        projected = await positions(await driver_of(connection))
    reached = {TopicPartition(topic.name, at): end.next_offset for at, end in projected.items()}
    async with topic.consumer() as consumer, deadline("reading offsets"):
        ends = await consumer.end_offsets(list(reached))
    if any(ends[at] < offset for at, offset in reached.items()):
        fix = "run `queueledger rebuild --topic`"
        yield Finding(CheckResult.FAILED, "the topic holds less than has been projected", fix)
    elif (waiting := sum(ends.values()) - sum(reached.values())) > _TOLERABLE_BACKLOG:
        fix = "add projectors, up to one a partition, or speed up the database"
        yield Finding(CheckResult.WARNING, f"{waiting} offsets wait to be projected", fix)
    else:
        yield Finding(CheckResult.OK, f"{waiting} offsets wait to be projected")
