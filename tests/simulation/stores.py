"""The log and the database, in memory. The projector's own code runs on top of them."""

from collections import Counter
from contextlib import asynccontextmanager, contextmanager, suppress
from types import SimpleNamespace

import msgspec

from queueledger.domain.accounting.capacity import CAPACITY_KINDS
from queueledger.domain.accounting.events import Entry
from queueledger.domain.accounting.records import decode_record, encode_record
from queueledger.domain.batches import batches
from queueledger.domain.instants import FOREVER
from queueledger.eventlog.interface import LogError
from queueledger.projector.folding import project
from queueledger.store.partitions import Position
from tests.simulation.loop import refuse_the_dead, settle


class Log:
    """A write lands whole or not at all, but its writer may not learn which."""

    def __init__(self, loop, chance, partitions):
        self.partitions = partitions
        self.entries = [[] for _ in range(partitions)]
        self.checkpoint = None
        self.down_until = self.slow_until = self.repeats_until = 0
        self.unanswered = 0
        """How many of the next writes land without an acknowledgement."""
        self._loop, self._chance = loop, chance
        self.terms = 0

    @asynccontextmanager
    async def term(self, cluster):
        number, checkpoint = await self._send(self._begin)
        yield SimpleNamespace(
            checkpoint=checkpoint,
            publish=lambda messages, saved: self._send(self._commit, number, messages, saved),
        )

    def _send(self, operation, *arguments):
        refuse_the_dead()
        loop, answer = self._loop, self._loop.create_future()

        def arrive():
            down = loop.now < self.down_until
            settle(answer, LogError("unavailable") if down else operation(*arguments))

        loop.at(max(loop.now + 0.005, self.slow_until), arrive)
        return answer

    def _begin(self):
        self.terms += 1
        return self.terms, self.checkpoint

    def _commit(self, term, messages, checkpoint):
        if term != self.terms:
            return LogError("fenced")
        for partition, _, payload in messages:
            entries = self.entries[partition]
            payloads = [payload]
            if self._loop.now < self.repeats_until:
                payloads += [payload, *(e.payload for e in entries[-self._chance.randint(1, 9) :])]
            for each in payloads:
                # Kafka's offsets have holes, where transactions leave their markers.
                entries.append(Entry(2 * len(entries), 0, each))
        self.checkpoint = checkpoint or self.checkpoint
        if self.unanswered:
            self.unanswered -= 1
            return LogError("no answer")
        return None


class CrashError(Exception):
    pass


async def project_batch(partition, entries, **options):
    """As the projector does: a batch's events, effects and position commit together."""
    with partition.transaction():
        await project(partition, partition.position, entries, **options)


class Partition:
    """The projector's `PartitionStore`, in memory."""

    def __init__(self, number=0):
        self.partition = number
        self.position = Position(0, 0, b"")
        self.events, self.gaps, self.capacity_gaps, self.quarantine = [], [], [], []
        self.records, self.watermarks = {}, {}
        self.holdings, self.capacity, self.rollups = {}, {}, {}
        self._writes_left = -1

    def deliver(self, entries, projector=project_batch, crash_at=-1):
        """Hand a batch to a projector, which may die before its `crash_at`th write."""
        self._writes_left = crash_at
        with suppress(CrashError, StopIteration):
            projector(self, entries).send(None)
            raise AssertionError("the projector waited for something other than its store")

    @contextmanager
    def transaction(self):
        rows = vars(self).items() if self._writes_left >= 0 else ()
        before = {name: v.copy() if type(v) in (list, dict) else v for name, v in rows}
        try:
            yield
        except CrashError:
            vars(self).update(before)
            raise

    def _write(self):
        self._writes_left -= 1
        if self._writes_left == -1:
            raise CrashError

    async def append_events(self, position, entries, _subjects):
        self._write()
        self.events += entries
        self.position = Position(entries[-1].offset + 1, position.sequence + len(entries), b"")
        return self.position

    async def load_records(self, keys):
        return [decode_record(self.records[key][-1]) for key in sorted(keys) if key in self.records]

    async def load_within(self, keys, max_bytes):
        stored, size = sorted(self.records.keys() & keys), lambda key: len(self.records[key][-1])
        first = next(batches(stored, size, max_bytes), [])
        return await self.load_records(first), sum(map(size, first)), stored[len(first) :]

    async def keys_selected(self, selectors):
        return {
            key
            for _, namespace, kind, link, since in selectors
            for key, row in self.records.items()
            if row[0] == kind and row[3] >= since
            if (row[1] == namespace and link in (None, row[2]))
            or (not namespace and row[4] and link in (None, row[4]))
        }

    async def load_selected(self, selectors):
        return await self.load_records(await self.keys_selected(selectors))

    async def keys_missing(self, _cluster, listing):
        return {
            key
            for key, (kind, _, _, until, *_) in self.records.items()
            if (kind, until) == (listing.kind, FOREVER)
            and listing.after < key[1] <= (listing.through or key[1])
            and key[1] not in listing.alive
        }

    async def save_records(self, records, new=()):
        self._write()
        assert self.records.keys().isdisjoint(new)
        for r in records:
            place = r.kind, r.namespace, r.link, r.until, r.node_link
            self.records[r.key] = *place, encode_record(r)

    async def save_holdings(self, changes):
        for record, holding in changes.removed:
            del self._table_of(holding)[_key(record, holding)]
        for record, holding in changes.added:
            assert _key(record, holding) not in self._table_of(holding)
            self._table_of(holding)[_key(record, holding)] = holding
        for account, buckets in changes.steps.buckets.items():
            for sums in buckets.values():
                for resource, (step, moment) in sums.items():
                    steps, moments = self.rollups.get((account, resource), (0, 0))
                    self.rollups[account, resource] = steps + step, moments + moment

    def _table_of(self, holding):
        return self.holdings if holding.account.namespace else self.capacity

    async def load_watermarks(self):
        return dict(self.watermarks)

    async def save_watermark(self, cluster, new):
        self._write()
        self.watermarks[cluster] = msgspec.structs.replace(new)

    async def save_gaps(self, gaps):
        self._write()
        for _, gap in gaps:
            is_of_capacity = gap.kind in CAPACITY_KINDS
            (self.capacity_gaps if is_of_capacity else self.gaps).append((gap.start, gap.end))

    async def save_control_events(self, _events):
        self._write()

    async def save_quarantined(self, causes):
        self.quarantine += causes.values()

    async def announce(self, _namespaces):
        self._write()


def _key(record, holding):
    """Of the holdings of capacity, one holder can have several at once."""
    return record.uid, holding.start, *([] if holding.account.namespace else [holding.account])


class Books:
    """What a reader of the ledger would be told at one moment."""

    def __init__(self, partitions):
        throughs = [w.through for each in partitions for w in each.watermarks.values()]
        complete = len(throughs) == len(partitions) and None not in throughs
        self.through = min(throughs) if complete else None
        self.holdings = [(uid, h) for each in partitions for (uid, _), h in each.holdings.items()]
        self.capacity = [(key[0], h) for each in partitions for key, h in each.capacity.items()]
        self.capacity_gaps = sorted({gap for each in partitions for gap in each.capacity_gaps})
        self.gaps = sorted({gap for each in partitions for gap in each.gaps})
        self.quarantine = [cause for each in partitions for cause in each.quarantine]
        self.rolled_up = Counter()
        """GPU-seconds and the like by account and resource, through the year 9999."""
        for each in partitions:
            for key, (step, moment) in each.rollups.items():
                self.rolled_up[key] += step * FOREVER - moment
