"""The log and the database, in memory. The projector's own code runs on top of them."""

from collections import Counter
from contextlib import ExitStack, asynccontextmanager, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import msgspec

from queueledger.domain.accounting.events import Entry
from queueledger.domain.accounting.records import decode_record, encode_record
from queueledger.domain.instants import FOREVER
from queueledger.eventlog.interface import LogError
from queueledger.projector import batches
from queueledger.store.holdings import HoldingChanges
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
        self._term = 0

    @asynccontextmanager
    async def term(self, cluster):
        number, checkpoint = await self._send(self._begin)
        yield SimpleNamespace(
            checkpoint=checkpoint,
            publish=lambda messages, saved: self._send(self._commit, number, messages, saved),
        )

    def is_fenced(self, term):
        return term != self._term

    def _send(self, operation, *arguments):
        refuse_the_dead()
        loop, answer = self._loop, self._loop.create_future()

        def arrive():
            down = loop.now < self.down_until
            settle(answer, LogError("unavailable") if down else operation(*arguments))

        loop.at(max(loop.now + 0.005, self.slow_until), arrive)
        return answer

    def _begin(self):
        self._term += 1
        return self._term, self.checkpoint

    def _commit(self, term, messages, checkpoint):
        if self.is_fenced(term):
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


class Partition:
    """One partition's rows. It is the `driver`, and its methods stand in for the SQL."""

    def __init__(self):
        self.position = Position(0, 0, b"")
        self.events, self.gaps, self.quarantine = [], [], []
        self.records, self.marks = {}, {}
        self.holdings, self.rollups = {}, {}
        self.writes_left = -1

    def project(self, number, entries, crash_at=-1):
        """One transaction, which may die before its `crash_at`th write."""
        self.writes_left = crash_at
        before = self.begin() if crash_at >= 0 else None
        try:
            batches.project(self, number, self.position, entries).send(None)
        except CrashError:
            self.roll_back(before)
        except StopIteration:
            pass

    def begin(self):
        return {k: v.copy() if type(v) in (list, dict) else v for k, v in vars(self).items()}

    def roll_back(self, before):
        vars(self).update(before)

    def _write(self):
        self.writes_left -= 1
        if self.writes_left == -1:
            raise CrashError

    async def append_events(self, _partition, position, entries, _subjects):
        self._write()
        self.events += entries
        self.position = Position(entries[-1].offset + 1, position.sequence + len(entries), b"")
        return self.position

    async def load_records(self, keys):
        return [decode_record(self.records[key][-1]) for key in sorted(keys) if key in self.records]

    async def keys_selected(self, _partition, selections):
        return {
            key
            for _, namespace, kind, link, since in selections
            for key, row in self.records.items()
            if row[0] == kind and row[3] >= since
            if (row[1] == namespace and link in (None, row[2])) or ("", row[4]) == (namespace, link)
        }

    async def load_selected(self, partition, selections):
        return await self.load_records(await self.keys_selected(partition, selections))

    async def keys_missing(self, _partition, _cluster, listing):
        return {
            key
            for key, (kind, _, _, until, *_) in self.records.items()
            if (kind, until) == (listing.kind, FOREVER)
            and listing.after < key[1] <= (listing.through or key[1])
            and key[1] not in listing.alive
        }

    async def save_records(self, _partition, records, new=()):
        self._write()
        assert self.records.keys().isdisjoint(new)
        for r in records:
            place = r.kind, r.namespace, r.link, r.until, r.unclassed_node or False
            self.records[r.key] = *place, encode_record(r)

    async def load_marks(self, _partition):
        return dict(self.marks)

    async def save_mark(self, _partition, cluster, mark):
        self._write()
        self.marks[cluster] = msgspec.structs.replace(mark)

    async def save_gaps(self, gaps):
        self._write()
        self.gaps += [(gap.start, gap.end) for _, gap in gaps]

    async def save_quarantined(self, _partition, causes):
        self.quarantine += causes.values()

    async def ignore(self, *_):
        self._write()


class _HoldingChanges(HoldingChanges):
    async def save(self, driver):
        for record, holding in self._gone:
            del driver.holdings[record.uid, holding.start]
        for record, holding in self._come:
            assert (record.uid, holding.start) not in driver.holdings
            driver.holdings[record.uid, holding.start] = holding
        for account, _, resource, step, moment in self._steps:
            steps, moments = driver.rollups.get((account, resource), (0, 0))
            driver.rollups[account, resource] = steps + step, moments + moment


@contextmanager
def in_memory():
    stand_ins = {
        "records": Partition,
        "append_events": Partition.append_events,
        "save_control_events": Partition.ignore,
        "notifications": SimpleNamespace(announce=Partition.ignore),
        "HoldingChanges": _HoldingChanges,
    }
    with ExitStack() as patches:
        for name, stand_in in stand_ins.items():
            patches.enter_context(patch.object(batches, name, stand_in))
        yield


class Books:
    """What a reader of the ledger would be told at one moment."""

    def __init__(self, partitions):
        throughs = [mark.through for each in partitions for mark in each.marks.values()]
        complete = len(throughs) == len(partitions) and None not in throughs
        self.through = min(throughs) if complete else None
        self.holdings = [(uid, h) for each in partitions for (uid, _), h in each.holdings.items()]
        self.gaps = sorted({gap for each in partitions for gap in each.gaps})
        self.quarantine = [cause for each in partitions for cause in each.quarantine]
        self.rolled_up = Counter()
        """GPU-seconds and the like by account and resource, through the year 9999."""
        for each in partitions:
            for key, (step, moment) in each.rollups.items():
                self.rolled_up[key] += step * FOREVER - moment
