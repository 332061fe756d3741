"""One seed of the ledger: collectors and projectors under faults, then the checker."""

import asyncio
import random
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace
from unittest.mock import patch

import msgspec

from queueledger.collector import change_tracker, outbox, restore_detector, watch_loop
from queueledger.collector.kinds import WatchedKinds
from queueledger.collector.restore_detector import RestoreDetector, WitnessError
from queueledger.eventlog.interface import LogError
from queueledger.kube import list_watch
from queueledger.kube.client import CLUSTER_ERRORS
from queueledger.settings import Settings
from tests.simulation.api import Api, Client
from tests.simulation.capacity_checker import check_capacity
from tests.simulation.checker import WATCH_SECONDS, Checker, require
from tests.simulation.loop import START, Clock, Loop, Process
from tests.simulation.stores import Books, Log, Partition, project_batch
from tests.simulation.world import CUSTOM, World, stamp

PARTITIONS = 2
RECORDING, LAST_FAULT, LAST_ACT = 4, 75, 120
_EXPECTED = (LogError, WitnessError, *CLUSTER_ERRORS)
_NO_COMPRESSION = SimpleNamespace(compress=lambda data, level: data, decompress=bytes)
_PRODUCTION_BACKLOG_BYTES = outbox.MAX_BACKLOG_BYTES
_BILLED = ("pods", "namespaces", "resourceclaims", "nodes", *CUSTOM)


@cache
def _settings():
    return Settings(cluster_name="test", watch_seconds=WATCH_SECONDS)


class Run:
    earliest_check = 20
    upgrade_rate = 0.4
    """How many of the new leaders are of a new release."""

    def __init__(
        self,
        seed,
        say=lambda *_: None,
        *,
        projector=project_batch,
        wrap_log=None,
        detector=RestoreDetector,
        faults=(),
    ):
        """The options let a test take a safeguard away, and choose the faults that need it."""
        self.loop, self.chance, self.say = Loop(), random.Random(seed), say
        self.api = Api(self.loop, self.chance)
        self.log = Log(self.loop, self.chance, PARTITIONS)
        self.partitions = [Partition(number) for number in range(PARTITIONS)]
        self.world = World(self.api, random.Random(f"world {seed}"))
        self._nodes_chance = random.Random(f"nodes {seed}")
        self._upgrades_chance = random.Random(f"upgrades {seed}")
        self.release = 0
        """A collector of a new release lists every kind again, or those in `relisted`."""
        self.relisted = None
        self.skew = self.chance.choice([0, 0, 0, 1, 3])
        self.is_compressed = seed % 10 == 0
        self.faults = Counter()
        self._kinds_of_fault = faults or _FAULTS
        self._calm_at = 0
        self._processes = []
        self._projector, self._detector = projector, detector
        self._collectors_log = wrap_log(self.log) if wrap_log else self.log

    def play(self):
        with self._patched():
            midway = self.loop.play(self._main())
        self.books = Books(self.partitions)
        self._say_all()
        for partition, entries in zip(self.partitions, self.log.entries, strict=True):
            require(partition.events == entries, "the event table is not the log")
        behind = START + self.loop.now - (self.books.through or 0)
        require(behind <= 3 * WATCH_SECONDS + 3 + self.skew, f"the watermark is {behind} s old")
        require(self.faults or not self.books.gaps, "a gap without a fault")
        seen = defaultdict(list)
        for entries in self.log.entries:
            for entry in entries:
                if "manager" in (data := msgspec.json.decode(entry.payload)["data"]):
                    seen[data["uid"]].append(int(data["manager"]))
        known = {"since": RECORDING, "skew": self.skew, "delayed": self.api.delayed, "seen": seen}
        tally = Checker(self.world, self.books, **known, final=True).check()
        check_capacity(self.world, self.books, self.skew, faultless=not self.faults)
        if midway.through and midway.through > START + RECORDING:
            Checker(self.world, midway, **known, final=False).check()
        return tally + Counter(faults=self.faults.total(), events=sum(map(len, self.log.entries)))

    @contextmanager
    def _patched(self):
        kinds, chance = WatchedKinds.kinds, self.chance

        def all_kinds(catalogue):
            found = kinds(catalogue)
            for name in self.relisted or found:
                found[name] = replace(found[name], scope=found[name].scope + "+" * self.release)
            return found

        def billed_kinds(catalogue):
            found = all_kinds(catalogue).items()
            return {name: kind for name, kind in found if kind.source.resource.plural in _BILLED}

        with ExitStack() as stack:
            for owner, name, value in (
                (list_watch, "time", Clock),
                (watch_loop, "time", Clock),
                (restore_detector, "lease_time", lambda: stamp(int(self.loop.now))),
                # Small enough for a small world to reach.
                (outbox, "MAX_BACKLOG_BYTES", chance.choice([3000, _PRODUCTION_BACKLOG_BYTES])),
                (outbox, "BATCH_BYTES", chance.choice([1000, 2**21])),
                # Compression takes a tenth of a run.
                (outbox, "zstd", outbox.zstd if self.is_compressed else _NO_COMPRESSION),
                (change_tracker, "LISTING_UIDS", chance.choice([2, 5000])),
                # The four idle watches would double a run's cost.
                (WatchedKinds, "kinds", all_kinds if chance.random() < 0.1 else billed_kinds),
            ):
                stack.enter_context(patch.object(owner, name, value))
            yield

    def _schedule(self):
        loop, chance = self.loop, self.chance
        for _ in range(12):
            self.world.act()
        # Early in each second, so that a prompt delivery falls within the same one.
        for second in chance.sample(range(1, LAST_ACT), 90):
            loop.at(second + 0.1 + chance.random() * 0.4, self.world.act)
        self._schedule_faults(chance.choice([0, 1, 2, 3, 4, 6, 9]))
        loop.at(chance.uniform(1, LAST_ACT), self.world.put_node, "late")
        for second in self._nodes_chance.sample(range(1, LAST_ACT), 4):
            loop.at(second + 0.3, self.world.change_node, self._nodes_chance)

    def _schedule_faults(self, count):
        for _ in range(count):
            self.loop.at(self.chance.uniform(RECORDING, LAST_FAULT), self._strike)
        if not count:
            # A burst fills a small backlog, which is rightly a gap. `_patched` undoes this.
            outbox.MAX_BACKLOG_BYTES = _PRODUCTION_BACKLOG_BYTES

    async def _main(self):
        loop, chance = self.loop, self.chance
        for plural in CUSTOM:
            self.world.add_crd(plural)
        self._schedule()
        self.start_collector()
        try:
            await asyncio.sleep(chance.uniform(self.earliest_check, LAST_ACT))
            self._project(everything=chance.random() < 0.7)
            midway = Books(self.partitions)
            await asyncio.sleep(LAST_ACT + 15 - loop.now)
            await asyncio.sleep(self._calm_at + 45 - loop.now)
            self._project(everything=True)
        finally:
            for process in self._processes:
                process.kill()
        return midway

    def _project(self, *, everything):
        """In batches of any size, from projectors that crash or have read from an old offset."""
        chance = self.chance
        for partition, entries in zip(self.partitions, self.log.entries, strict=True):
            end = len(entries) if everything else chance.randint(0, len(entries))
            while (start := (partition.position.next_offset + 1) // 2) < end:
                stop = min(start + chance.choice([1, 1, 2, 5, 30]), end)
                start = max(start - chance.choice([0, 0, 0, 3]), 0)
                crash_at = chance.randrange(6) if chance.random() < 0.1 else -1
                partition.deliver(entries[start:stop], self._projector, crash_at)

    def start_collector(self, skew=None):
        """A leader that has lost its Lease goes on until it finds out."""
        for old in self._processes:
            end = max(self.loop.now, old.paused_until) + self.chance.choice([0.1, 4, 12])
            self._calm_at = max(self._calm_at, end - 20)
            self.loop.at(end, old.kill)
        if self._processes and self._upgrades_chance.random() < self.upgrade_rate:
            self.release += 1
        client, log = Client(self.api), self._collectors_log
        witness = self._detector(client, "queueledger")
        work = partial(watch_loop.run_collector, client, log, _settings(), witness=witness)
        skew = self.chance.randint(-self.skew, self.skew) if skew is None else skew
        self._processes.append(Process(self.loop, work, _EXPECTED, skew))

    def _strike(self):
        fault = self.chance.choice(self._kinds_of_fault)
        seconds = self.chance.choice([0.3, 2, 6, 11, 17, 30]) * self.chance.uniform(0.8, 1.2)
        self.say(f"{self.loop.now:7.2f} {fault.__name__} {seconds:.2f}")
        self._calm_at = max(self._calm_at, self.loop.now + seconds + 5)
        fault(self, seconds)
        self.faults[fault.__name__] += 1

    def _later(self, seconds, callback, *arguments):
        self.loop.at(self.loop.now + seconds, callback, *arguments)

    def _at_some_step(self, action):
        process = self._processes[-1]
        if process.alive:
            process.after_steps(self.chance.randrange(12), partial(action, process))

    def _pause(self, process, seconds):
        self.say(f"{self.loop.now:7.2f} paused")
        self._calm_at = max(self._calm_at, self.loop.now + seconds)
        self.api.delayed.append((self.loop.now, self.loop.now + seconds))
        process.pause(seconds)

    def crash(self, seconds):
        def die(process):
            self.say(f"{self.loop.now:7.2f} killed")
            self._calm_at = max(self._calm_at, self.loop.now + seconds)
            process.kill()
            self._later(seconds, self.start_collector)

        self._at_some_step(die)

    def pause(self, seconds):
        self._at_some_step(lambda process: self._pause(process, seconds))

    def depose(self, seconds):
        """A rival takes over from a paused leader, which wakes and carries on for a while."""

        def take_over(process):
            self._pause(process, seconds)
            self._later(seconds * self.chance.random(), self.start_collector)

        self._at_some_step(take_over)

    def break_watch(self, _):
        how = self.chance.choice(["early", "cut", "reset", "silent"])
        self.api.break_watches(how, self.chance.choice([None, *_BILLED]))

    def delay(self, seconds):
        plural = self.chance.choice([*_BILLED, "queues", "leases"])
        self.api.delays[plural] = self.chance.choice([0.8, 3, 7, 12])
        self._calm_at += self.api.delays[plural]
        self._later(seconds, self.api.delays.pop, plural, None)

    def compact(self, _):
        self.api.compact()

    def api_outage(self, seconds):
        self.api.down_until = max(self.api.down_until, self.loop.now + seconds)
        self.api.break_watches(self.chance.choice(["early", "reset", "silent"]))

    def api_restart(self, seconds):
        self.api_outage(seconds)
        self.api.compact()

    def lose_history(self, seconds):
        self.crash(seconds)
        self._later(seconds * self.chance.random(), self.api.compact)

    def restore_etcd(self, seconds):
        def restore():
            self.api_outage(3)
            # No trace is left of a restore that undoes no write of the detector.
            saved = msgspec.json.decode(self.log.checkpoint or b"{}", type=watch_loop.Checkpoint)
            is_witnessed = saved.witnessed > self.world.witnessed_in_backup
            luck = self.chance.random()
            self.world.restore(bump=luck < 0.2, hidden=luck > 0.5 and is_witnessed)

        if not self.faults["restore_etcd"]:
            self.world.back_up()
            self._later(seconds, restore)

    def drop_crd(self, seconds, plural=None):
        def add(plural):
            self.world.add_crd(plural)
            # A kind without a CRD is looked for once a watch period.
            self.api.delayed.append((self.loop.now, self.loop.now + WATCH_SECONDS))

        if not self.faults["drop_crd"]:
            plural = plural or self.chance.choice(CUSTOM)
            # Its objects go early in a second, like every other change.
            fraction = self.loop.now % 1
            wait = 1.1 - fraction if fraction > 0.5 else 0
            self._later(wait, self.world.drop_crd, plural)
            self._later(wait + seconds, add, plural)

    def log_outage(self, seconds):
        self.log.down_until = self.loop.now + seconds

    def log_stall(self, seconds):
        self.log.slow_until = self.loop.now + seconds
        self.api.delayed.append((self.loop.now, self.loop.now + seconds))

    def lose_answers(self, _):
        self.log.unanswered += 2

    def repeat_events(self, seconds):
        self.log.repeats_until = self.loop.now + seconds

    def lose_checkpoint(self, seconds):
        """As when the topic is restored from the database, which takes longer than any skew."""
        self.log.down_until = max(self.log.down_until, self.loop.now + seconds + 7)
        self._calm_at += 7
        self.log.checkpoint = None
        self.log._begin()

    def _say_all(self):
        self.say("skew", self.skew, "gaps", [(a - START, b - START) for a, b in self.books.gaps])
        for uid, life in self.world.lives.items():
            self.say("truth", uid, life)
        for uid, held in self.books.holdings:
            self.say(
                "ledger", uid, held.start - START, held.end - START, held.resources, held.account
            )
        for entries in self.log.entries:
            for entry in entries:
                self.say("log", entry.payload.decode())


class Scenario(Run):
    """A run in which nothing happens but what a test schedules with `at`."""

    upgrade_rate = 0

    def __init__(self, **options):
        super().__init__(0, **options)
        self.skew = 0
        self.faults["scheduled by the test"] = 1
        self.at = self.loop.at

    def pause_collector(self, seconds):
        self._pause(self._processes[-1], seconds)

    def kill_collector(self):
        self._processes[-1].kill()

    def upgrade_collector(self):
        self.release += 1
        self.start_collector()

    def _schedule(self):
        pass

    def billed(self, thing):
        """Start, end and tenant of each of its holdings, in seconds of the run."""
        return sorted(
            (held.start - START, min(held.end, self.books.through) - START, held.account.tenant)
            for uid, held in self.books.holdings
            if uid == thing.uid
        )


_FAULTS = [
    *(Run.crash, Run.pause, Run.depose, Run.break_watch, Run.delay, Run.lose_history) * 2,
    *(Run.compact, Run.api_outage, Run.api_restart, Run.restore_etcd, Run.drop_crd),
    *(Run.log_outage, Run.log_stall, Run.lose_answers, Run.repeat_events, Run.lose_checkpoint),
]
