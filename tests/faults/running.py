"""A run: rounds of overlapping faults, each followed by recovery and a check of everything."""

import asyncio
import copy
import json
import random
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

import asyncpg
import httpx

from queueledger.domain.instants import instant_text
from queueledger.kube.client import CLUSTER_ERRORS
from queueledger.kube.resources import NAMESPACE_QUEUES, POD_GROUPS
from queueledger.sandbox.initial_objects import ensure
from queueledger.supervision import first_of, together
from tests.faults.faults import FAULTS, IMPORTED_ROWS, PADDED
from tests.faults.history import LAG_SECONDS, History
from tests.faults.old_months import OldMonths
from tests.faults.rig import Rig
from tests.faults.truth import Held, Row, compare
from tests.faults.workload import NOISY, TENANTS, Workload, insist
from tests.support.heavy_queries import import_rows, reader_tokens
from tests.support.objects import GPU, create_namespace
from tests.support.queues import Tenant, gpus
from tests.support.waiting import eventually

MAX_MEGABYTES = 300
MAX_FILES = 200
RECOVERY_SECONDS = 300
_PROBE = "probe"

_HOLDINGS = f"""
SELECT basis, namespace, name, tenant, queue, start_at, end_at,
    (resources ->> '{GPU}')::numeric / 1e9 AS gpus
FROM holdings JOIN accounts ON accounts.id = holdings.account
    JOIN resource_sets ON resource_sets.id = resource_set
WHERE origin <> 'imported' AND cluster = 'test' AND namespace NOT IN ('', '{PADDED}')
"""


@dataclass
class Plan:
    seed: int
    rounds: list[list[str]]
    roles: tuple[str, ...]
    """One for each process."""
    lease_seconds: int = 3
    pauses: tuple[int, ...] = (1, 5, 14)
    spacing_seconds: float = 2.5
    """The mean time from one fault's start to the next one's."""

    @property
    def fills_disks(self):
        """If so, each store gets a small tmpfs, which needs root."""
        return any(name.startswith("fill-") for names in self.rounds for name in names)


def _instant(text):
    return int(datetime.fromisoformat(text).timestamp())


class Run:
    """Writes what it does to `progress.log` in `folder`, and its figures to `report.json`."""

    def __init__(self, plan, folder):
        self.plan = plan
        self.truth = {}
        self.turns = defaultdict(asyncio.Lock)
        self.expected_commands = set()
        self.checked_through = 0
        self.report = {"seed": plan.seed, "faults": Counter(), "recovery_seconds": []}
        self._problems = {}
        self._folder = folder
        self._probes = 0
        self.rig = Rig(folder, plan, self.note)

    def note(self, text):
        with (self._folder / "progress.log").open("a") as log:
            print(time.strftime("%T"), int(time.time()), text, file=log)

    async def run(self):
        """Raises AssertionError at the end if any check failed, or at once without recovery."""
        self.note(f"seed {self.plan.seed}")
        async with self.rig as rig, History(rig.etcd, self.truth) as self.history:
            await first_of(self._drive(), rig.run())
        assert not self._problems, "\n".join([*self._problems, f"gaps: {self.report['gaps']}"])
        return self.report

    async def _drive(self):
        rig = self.rig
        for name in (*TENANTS, NOISY, PADDED, _PROBE):
            await create_namespace(rig.cluster, name, f"tenant-{name}")
        self._parent = await rig.site.parent(**gpus(40, 16, 10))
        # Too small for all that the tenants ask of it.
        parents = self._parent, await rig.site.parent(**gpus(14, 9, 4))
        self.spare_queue, self.readers = await rig.site.queue(), await reader_tokens(rig.cluster, 3)
        await self._until(self._is_ready)
        if any("large-queries" in names for names in self.plan.rounds):
            await import_rows(rig.api, IMPORTED_ROWS)
        self.old_months = None
        if any("expire-month" in names for names in self.plan.rounds):
            self.old_months = OldMonths(rig)
            await self.old_months.record()
        await self._caught_up()
        self.note("started")
        self._began = int(time.time()) - LAG_SECONDS
        async with Workload(rig.cluster, self.truth, parents, self.plan.seed) as self.workload:
            await self._bear_noise()
            for number, names in enumerate(self.plan.rounds):
                await self._inject(names, random.Random(f"{self.plan.seed}/{number}"))
                await self._recover()
                await self._check()
        self.note((await rig.api.cli("audit", "verify"))[1].strip())

    async def _inject(self, names, rng):
        async def inject(name, delay, seed):
            await asyncio.sleep(delay)
            async with self.turns[FAULTS[name].component]:
                self.report["faults"][name] += 1
                self.note(f"fault {self.report['faults'].total()}: {name}")
                await FAULTS[name].inject(self, random.Random(seed))
                self.note(f"over: {name}")

        span = len(names) * self.plan.spacing_seconds
        await together(*(inject(name, rng.uniform(0, span), rng.random()) for name in names))

    async def _until(self, condition):
        async def holds():
            for store in (self.rig.postgres, self.rig.kafka):
                await store.start()  # One may halt a while after its disk was full.
            with suppress(httpx.TransportError, *CLUSTER_ERRORS):
                if await condition():
                    return True
            await asyncio.sleep(0.3)
            return False

        try:
            async with asyncio.timeout(RECOVERY_SECONDS):
                await eventually(holds, seconds=RECOVERY_SECONDS + 1)
        except TimeoutError:
            raise AssertionError(f"no recovery: {condition.__name__} stays false") from None

    async def _is_ready(self):
        for replica in self.rig.replicas:
            if not await replica.answers("/readyz"):
                return False
        return not self.rig.wanted

    async def _caught_up(self):
        now = time.time()

        async def ledger_is_current():
            response = await self.rig.api.request("GET", "/api/v1/status")
            through = response.is_success and response.json()["complete_through"]
            return through and _instant(through) > now

        await self._until(ledger_is_current)

    async def _probe(self):
        """A new queue, a PodGroup on it and its count need every role but the API."""
        self._probes += 1
        cluster, name = self.rig.cluster, f"probe-{self._probes}"
        tenant = Tenant(self.rig.site, _PROBE, cluster)
        metadata = {"namespace": _PROBE, "name": name}
        spec = {"minMember": 1, "queue": f"namespace/{name}"}

        async def queue_is_ready():
            body = {"metadata": metadata, "spec": {"parent": self._parent}}
            await ensure(cluster, NAMESPACE_QUEUES, body)
            return (await tenant.condition(name)).get("reason") == "Ready"

        async def group_is_counted():
            body = {"metadata": metadata, "spec": spec, "status": {"phase": "Inqueue"}}
            await ensure(cluster, POD_GROUPS, body)
            return (await tenant.get(name))["status"].get("inqueue") == 1

        await self._until(queue_is_ready)
        await self._until(group_is_counted)
        await insist(lambda: cluster.delete(POD_GROUPS, name, _PROBE))
        await insist(lambda: tenant.delete(name))

    async def _recover(self):
        began = time.monotonic()
        await together(self._caught_up(), self._probe(), self._until(self._is_ready))
        self.report["recovery_seconds"].append(round(time.monotonic() - began))
        if self.old_months:
            await self._until(self._old_months_have_expired)
        self.note("recovered")

    async def _old_months_have_expired(self):
        """After many failures the service waits long, so an operator does it now."""
        closed, self.report["expired"] = await self.old_months.progress()
        if closed != self.report["expired"]:
            _, out, err = await self.rig.api.cli("compact", check=False)
            self.note(f"ran compact: {(out + err).strip()[-300:]}")
        return closed == self.report["expired"]

    async def _bear_noise(self):
        """The others are served while one tenant flaps a PodGroup as fast as it is answered."""
        flaps, began = self.workload.flaps, time.monotonic()
        self.workload.flat_out = True
        await eventually(lambda: self.workload.flaps > flaps + 100, seconds=RECOVERY_SECONDS)
        asked = time.monotonic()
        await together(self._caught_up(), self._probe())
        self.workload.flat_out = False
        self.report["noise"] = {
            "flaps_a_second": round((self.workload.flaps - flaps) / (time.monotonic() - began)),
            "others_served_in_seconds": round(time.monotonic() - asked, 1),
        }

    async def _check(self):
        until = int(time.time()) - LAG_SECONDS
        truth, kept = copy.deepcopy(self.truth), self.workload.take_kept()
        await self._caught_up()
        rows, gaps, problems = await self._read_ledger(until)
        departures, tally = compare(truth, rows, gaps, until)
        rig = self.rig
        self.history.require_whole()
        problems += await self.old_months.problems() if self.old_months else []
        problems += departures + [f"{f} at {at}" for f, at in self.history.invalid.items()]
        problems += [f"{r} took {n} MB" for r, n in rig.peak_megabytes.items() if n > MAX_MEGABYTES]
        problems += [f"{r} had {n} files open" for r, n in rig.peak_files.items() if n > MAX_FILES]
        problems += [f"`{c}` was needed" for c in rig.commands.keys() - self.expected_commands]
        self._problems |= dict.fromkeys(problems)
        self.report |= {
            "checked_faults": self.report["faults"].total(),
            "seconds": until - self._began,
            "seconds_in_gaps": sum(min(end, until) - start for start, end in gaps),
            "holders": len(truth),
            "holders_exact_despite_gaps": sum(holder.exact for holder in truth.values()),
            "holder_seconds": tally,
            "tree_states": self.history.states,
            "commands": rig.commands,
            "peak_megabytes": rig.peak_megabytes,
            "peak_files": rig.peak_files,
            "gaps": gaps,
            "problems": list(self._problems),
        }
        (self._folder / "report.json").write_text(json.dumps(self.report, indent=1))
        self.note(f"checked: {dict(tally)}, {len(problems)} problems, {rig.peak_megabytes}")
        self.checked_through = until
        self.workload.discard(kept)

    async def _read_ledger(self, until):
        """The holdings, the gaps that the API reports, and where its totals differ from them."""
        connection = await asyncpg.connect(self.rig.postgres.url)
        try:
            found = await connection.fetch(_HOLDINGS)
        finally:
            await connection.close()
        rows, totals = [], Counter()
        problems = [
            f"wrong tenant: {r}" for r in found if r["tenant"] != f"tenant-{r['namespace']}"
        ]
        for basis, namespace, name, _, queue, start, end, count in found:
            key = basis, namespace, "" if basis == "guaranteed" else name
            rows.append(Row(key, start, end, Held(queue, int(count))))
            totals[basis] += int(count) * max(min(end, until) - max(start, self._began), 0)
        window = {"from_": instant_text(self._began), "to": instant_text(until)}
        for basis, total in totals.items():
            answer = await self.rig.api.get("usage", basis=basis, **window)
            if int(answer["total"]["usage"].get(GPU, 0)) != total:
                problems.append(f"{basis}: the API says {answer['total']}, the holdings {total}")
        # A padded pod is reported there, and nothing else may be.
        quarantined = (await self.rig.api.get("audit/quarantine", limit=100_000))["events"]
        problems += [
            f"quarantined: {each}"
            for each in quarantined
            if f"/{PADDED}/" not in (each["object"] or "") or "(other)" not in each["cause"]
        ]
        return rows, [(_instant(g["from"]), _instant(g["to"])) for g in answer["gaps"]], problems
