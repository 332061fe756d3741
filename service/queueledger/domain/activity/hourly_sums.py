"""From pods' holdings and samples to the events that hold an hour's sums for each job."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from queueledger.domain.accounting.events import Observation
from queueledger.domain.accounting.facts import AccountActivity, GpuActivityFact
from queueledger.domain.activity.shards import Shard, shard_of
from queueledger.domain.instants import Instant
from queueledger.domain.quantities import NANO, Resources

MAX_NAMESPACE_JOBS = 2000
"""In one hour. Those that were sampled least are summed as `OTHER_JOBS`."""
OTHER_JOBS = "(other)"

PodKey = tuple[str, str]
"""A namespace and a name."""


class GpuAccount(NamedTuple):
    tenant: str
    namespace: str
    namespace_uid: str
    queue: str
    node_class: str


class GpuHolding(NamedTuple):
    account: GpuAccount
    job: str
    workload: str
    pod: str
    start: Instant
    end: Instant
    gpus: Resources

    def seconds_within(self, start: Instant, end: Instant) -> int:
        return max(min(self.end, end) - max(self.start, start), 0)


class PodSamples(NamedTuple):
    device_seconds: float
    """The time that the samples cover, summed over the pod's devices."""
    activity: float
    """The mean, from 0 to 1."""
    per_process: bool = False
    """Whether that is the part of a shared card that this pod kept busy, and not the card's."""


class _Job(NamedTuple):
    account: GpuAccount
    resource: str
    name: str
    workload: str


class HourlySums:
    """The GPU-seconds that were sampled, and those used, in [start, end)."""

    def __init__(self, start: Instant, end: Instant) -> None:
        self.start, self.end = start, end
        self._sampled: dict[_Job, float] = defaultdict(float)
        self._used: dict[_Job, float] = defaultdict(float)

    def add(
        self,
        holdings: Iterable[GpuHolding],
        samples: Mapping[PodKey, PodSamples],
        start: Instant,
        end: Instant,
    ) -> None:
        """Add the samples of [start, end). The ledger decides what a pod held, and until when."""
        sampled = [
            (key, held, seconds)
            for held in holdings
            if (key := (held.account.namespace, held.pod)) in samples
            and (seconds := held.seconds_within(start, end))
        ]
        device_seconds: Counter[PodKey] = Counter()
        for key, held, seconds in sampled:
            device_seconds[key] += _devices(held) * seconds
        for key, held, seconds in sampled:
            pod = samples[key]
            covered = seconds * min(pod.device_seconds / device_seconds[key], 1)
            share = sum(held.gpus.values()) / NANO / _devices(held) if pod.per_process else 1
            for resource, amount in held.gpus.items():
                job = _Job(held.account, resource, held.job, held.workload)
                self._sampled[job] += (gpu_seconds := covered * amount / NANO)
                self._used[job] += gpu_seconds * min(pod.activity / share, 1)

    @property
    def sampled(self) -> float:
        return sum(self._sampled.values())

    def observations(self) -> list[Observation]:
        """One for each shard that has samples.

        Its version is its sampled GPU-seconds. So the fold ignores a repeat, and of several
        readings of one hour it keeps the most complete, in whatever order they come.
        """
        accounts: dict[tuple[GpuAccount, str], AccountActivity] = {}
        for job, sampled, used in sorted(self._rounded()):
            if (each := accounts.get(key := (job.account, job.resource))) is None:
                each = accounts[key] = AccountActivity(*job.account, job.resource, [], [], [], [])
            kind, slash, name = job.workload.partition("/")
            each.jobs.append(job.name)
            each.workloads.append(kind + slash if name == job.name else job.workload)
            each.sampled.append(sampled)
            each.used.append(used)
        shards = defaultdict(list)
        for each in accounts.values():
            shards[shard_of(each.namespace)].append(each)
        return [self._observation(number, own) for number, own in sorted(shards.items())]

    def _observation(self, number: int, accounts: list[AccountActivity]) -> Observation:
        name = Shard(self.start, self.end, number).name
        fact = GpuActivityFact(self.start, self.end, accounts)
        version = str(sum(sum(each.sampled) for each in accounts))
        return Observation(f"gpu-activity-{name}", name, self.end, fact, resource_version=version)

    def _rounded(self) -> Iterator[tuple[_Job, int, int]]:
        """Sampled time is rounded down, so that it never exceeds what was allocated."""
        counts: Counter[str] = Counter()
        totals: dict[_Job, tuple[float, float]] = {}
        for job, sampled in sorted(self._sampled.items(), key=lambda each: (-each[1], each[0])):
            used = self._used[job]
            counts[job.account.namespace] += 1
            if counts[job.account.namespace] > MAX_NAMESPACE_JOBS:
                job = job._replace(name=OTHER_JOBS, workload=OTHER_JOBS)
            before = totals.get(job, (0, 0))
            totals[job] = before[0] + sampled, before[1] + used
        for job, (sampled, used) in totals.items():
            if whole := math.floor(round(sampled, 6)):
                yield job, whole, round(whole * used / sampled)


def workload_of(job: str, stored: str) -> str:
    """An entry of `AccountActivity.workloads`, in full."""
    return stored + job if stored.endswith("/") else stored


def _devices(held: GpuHolding) -> int:
    return sum(-(-amount // NANO) for amount in held.gpus.values())
