"""A projector that is far behind folds in worker processes, and ends with the same ledger."""

import asyncio
import multiprocessing

import pytest

from queueledger.domain.accounting.events import Message
from queueledger.eventlog.kafka_writer import KafkaLog
from queueledger.eventlog.topic import Topic
from queueledger.projector import batch, workers
from queueledger.projector.kafka_consumer import run_projector
from queueledger.store.database import DATABASE_ERRORS
from queueledger.store.partitions import Feed
from tests.support.story import PARTITIONS, Ledger, Story, at
from tests.support.waiting import eventually

HOURS = {f"ns-{number}": 300 for number in range(5)}
WAITING = """
SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'
"""


@pytest.fixture
async def ledger(database_url):
    async with Ledger.open(database_url, Feed.KAFKA) as opened:
        yield opened


@pytest.fixture
async def project(kafka, topic, ledger, monkeypatch):
    """Starts a projector on a topic of 1,500 pods and one bad event. Every batch is large."""
    monkeypatch.setattr(batch, "WORKER_EVENTS", 1)
    log, story, tasks = KafkaLog(Topic(kafka.bootstrap, topic, PARTITIONS)), Story(), []
    for namespace, count in HOURS.items():
        for number in range(count):
            story.ran(at(0), at(1), namespace, f"pod-{number}")
    await log.append([Message(0, b"", b"not an event"), *story.take()])

    def start():
        tasks.append(asyncio.create_task(run_projector(log.topic, ledger.database, workers=1)))
        return tasks[-1]

    yield start
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    await eventually(multiprocessing.active_children, [])


async def test_a_worker_projects_reports_and_ends_when_idle(project, ledger, monkeypatch, caplog):
    monkeypatch.setattr(workers, "IDLE_SECONDS", 1)
    projector = project()
    await eventually(multiprocessing.active_children)
    await eventually(ledger.gpu_hours, HOURS)
    await eventually(multiprocessing.active_children, [])
    assert "quarantined 1 in partition 0" in caplog.text
    assert not projector.done()


async def test_a_lost_connection_or_a_killed_worker_changes_no_total(project, ledger):
    async with ledger.database.writing() as gate:
        await gate.execute("LOCK holdings IN SHARE MODE")
        projector = project()
        await eventually(lambda: ledger.query(WAITING))
        await ledger.query(f"SELECT pg_terminate_backend(pid) FROM ({WAITING}) AS waiting")
        with pytest.raises(DATABASE_ERRORS):
            await projector
        await eventually(multiprocessing.active_children, [])

        projector = project()
        await eventually(lambda: ledger.query(WAITING))
        [worker] = await eventually(multiprocessing.active_children)
        worker.kill()
        with pytest.raises(workers.WorkerKilledError, match="QUEUELEDGER_PROJECTOR_WORKERS=0"):
            await projector
    project()
    await eventually(ledger.gpu_hours, HOURS)
