"""Retiring a cluster, so that the ledger no longer waits for it or bills for it."""

import time
from datetime import UTC, datetime

import msgspec

from queueledger.collector.outbox import Outbox
from queueledger.collector.watch_loop import Checkpoint
from queueledger.domain.accounting.events import Heartbeat, Listing
from queueledger.domain.accounting.facts import NamespaceQueueFact, PodFact, PodGroupFact, QueueFact
from queueledger.eventlog.interface import Log

# Prices are left alone: history that is imported later still needs them.
_ENDED = (PodFact.kind, PodGroupFact.kind, NamespaceQueueFact.kind, QueueFact.kind)


async def retire(log: Log, cluster: str) -> None:
    """End the cluster's holdings at its last heartbeat. Starting its collector resumes it."""
    async with log.term(cluster) as term:
        saved = msgspec.json.decode(term.checkpoint or b"{}", type=Checkpoint)
        now = time.time()
        moment = datetime.fromtimestamp(now, UTC)
        epoch = max(saved.epoch + 1, int(now * 1000))
        listing = max([epoch, *(watch.listing + 1 for watch in saved.watches.values())])
        outbox = Outbox(cluster, log.partitions, epoch)
        for partition in range(log.partitions):
            for kind in _ENDED:
                outbox.put_in(partition, Listing(kind, listing, []), moment)
            outbox.put_in(partition, Heartbeat(int(now), retired=True), moment)
        # Resuming a watch would not bring back what was ended here, so each must list again.
        for watch in saved.watches.values():
            watch.version, watch.listing = None, listing
        messages, _ = await outbox.take()
        await term.publish(messages, msgspec.json.encode(Checkpoint(epoch, saved.watches)))
