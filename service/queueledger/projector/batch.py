"""Projecting one batch from Kafka in a transaction: in a worker if it is large, else here."""

import logging
import time

from queueledger.projector.backlog import CompressedEntries
from queueledger.projector.folding import WORKER_SCALE, project, record_batch
from queueledger.projector.workers import WorkerKilledError, Workers
from queueledger.store.database import Database
from queueledger.store.partition_tables import PartitionTables

WORKER_EVENTS = 5000
"""A smaller batch takes less time than a worker needs to start."""


async def project_batch(
    database: Database, workers: Workers, partition: int, read_from: int, entries: CompressedEntries
) -> bool:
    """Returns False, and writes nothing, if the partition has not reached offset `read_from`."""
    if len(entries) < WORKER_EVENTS or not workers.count:
        return await _project(database, partition, read_from, entries) is not None
    began = time.monotonic()
    try:
        stored, logged = await workers.run(_project, partition, read_from, entries, WORKER_SCALE)
    except WorkerKilledError as error:
        raise WorkerKilledError(
            f"{error}; if memory is short, set QUEUELEDGER_PROJECTOR_WORKERS=0"
        ) from None
    # A worker has neither our log's settings nor our metrics.
    for record in logged:
        if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
            logger.handle(record)
    if stored:
        record_batch(stored, began)
    return stored is not None


async def _project(
    database: Database, partition: int, read_from: int, entries: CompressedEntries, scale: int = 1
) -> int | None:
    async with database.writing() as driver:
        store = PartitionTables(driver, partition)
        position = await store.lock()
        if position.next_offset < read_from:
            return None
        return await project(store, position, entries, scale=scale)
