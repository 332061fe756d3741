"""Retiring a cluster, so that the ledger no longer waits for it or bills for it."""

import time
from datetime import UTC, datetime

import msgspec

from queueledger.collector.checkpoint import Checkpoint
from queueledger.collector.outbox import Outbox
from queueledger.domain.accounting.events import Heartbeat, Listing
from queueledger.domain.accounting.facts import (
    NamespaceQueueFact,
    NodeClassFact,
    NodeFact,
    PodFact,
    PodGroupFact,
    QueueFact,
)
from queueledger.eventlog.interface import Log

# Prices are left alone: history that is imported later still needs them.
_ENDED = (
    PodFact.kind,
    PodGroupFact.kind,
    NamespaceQueueFact.kind,
    QueueFact.kind,
    NodeFact.kind,
    NodeClassFact.kind,
)


async def retire(log: Log, cluster: str) -> None:
    """End the cluster's holdings at its last heartbeat. Starting its collector resumes it."""
    async with log.term(cluster) as term:
        saved = Checkpoint.read(term.checkpoint)
        now = time.time()
        moment = datetime.fromtimestamp(now, UTC)
        epoch = saved.next_epoch(now)
        listing = max([epoch, *(watch.listing + 1 for watch in saved.watches.values())])
        outbox = Outbox(cluster, log.partitions, epoch)
        for partition in range(log.partitions):
            for kind in _ENDED:
                outbox.put_in(partition, Listing(kind, listing, []), moment)
            outbox.put_in(partition, Heartbeat(int(now), retired=True), moment)
        # Resuming a watch would not bring back what was ended here, so each must list again.
        for watch in saved.watches.values():
            watch.version, watch.listing = None, listing
        outbox.set_checkpoint(msgspec.json.encode(Checkpoint(epoch, saved.watches)))
        batch = await outbox.oldest()
        await term.publish(batch.messages(), batch.checkpoint)
