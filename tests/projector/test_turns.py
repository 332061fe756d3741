"""Which partitions with a long backlog are projected, and when."""

import asyncio
from types import SimpleNamespace

from aiokafka import TopicPartition

from queueledger.domain.accounting.events import Entry
from queueledger.projector import backlog, kafka_consumer
from queueledger.supervision import first_of
from tests.support.waiting import eventually


async def test_only_one_partition_keeps_its_turn(monkeypatch):
    """Two long backlogs that are the longest in turn must not hold both turns until they end."""
    monkeypatch.setattr(backlog, "MAX_BATCH_BYTES", 1)
    monkeypatch.setattr(kafka_consumer, "_LARGE_EVENTS", 0)
    order = []

    async def project_batch(_database, _workers, partition, _read_from, _entries):
        order.append(partition)
        # Each is refilled when its batch ends, so that it is the longest just then.
        await asyncio.sleep(0.001)
        if partition < 2 and len(order) < 100:
            add(partition, len(order) * 10)
        return True

    def add(partition, count):
        projector._backlog.add(partition, [Entry(0, 0, b"{}")] * count)

    monkeypatch.setattr(kafka_consumer, "project_batch", project_batch)
    projector = kafka_consumer._Projector(None, None, SimpleNamespace(count=2), None)
    monkeypatch.setattr(projector, "_measure_lag", lambda: None)
    partitions = [TopicPartition("events", number) for number in range(3)]
    projector._read_from = dict.fromkeys(partitions, 0)
    for number in range(3):
        add(number, 1)
    done = eventually(lambda: len(order) >= 100 and 2 in order)
    await first_of(done, *map(projector._project, partitions))
    assert order.index(2) < 10
