"""The demo's tenants and their jobs. They depend only on the seed and the time."""

import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from zoneinfo import ZoneInfo

from queueledger.domain.accounting.end_reasons import EndReason
from queueledger.domain.instants import DAY, HOUR, Instant, moment_of, month_start
from queueledger.domain.queues.references import DEFAULT_QUEUE, QueueRef

DAYS = 35
MAX_TENANTS = 500
SEED = 2026

A100, H100 = "A100", "H100"
TEAM, TRAIN, DEV = "team", "train", "dev"
URGENT = "urgent"

# These get a tree of queues and a busy month. Any further tenant gets one queue and a few jobs.
_FEATURED = ("vision", "speech", "search", "robotics", "genomics", "forecasting")
_DEPARTMENTS = ("research", "product")
_PROJECTS = ("atlas", "borealis", "cirrus")
_QUIET_JOBS = 600
_CYCLE = 12
"""In each so many jobs of a series, one is wasteful, and one on H100s gets an autoscaled Node."""
_WASTEFUL, _AUTOSCALED = 9, 4


@dataclass(frozen=True)
class Share:
    """A queue's limits, in GPUs."""

    capability: int
    deserved: int
    guarantee: int


@dataclass(frozen=True)
class Tenant:
    name: str
    number: int

    @property
    def featured(self) -> bool:
        return self.name in _FEATURED

    @property
    def department(self) -> str:
        return _DEPARTMENTS[self.number % len(_DEPARTMENTS)]

    @property
    def queues(self) -> dict[str, Share]:
        """The first is under its department's Queue, and the parent of the others."""
        if self.featured:
            # Every other tenant trains more than it deserves.
            train = Share(12, 4 if self.number % 2 else 8, 4)
            return {TEAM: Share(15, 10, 5), TRAIN: train, DEV: Share(4, 2, 1)}
        return {TEAM: Share(8, 4, 1)}

    def node(self, model: str) -> str:
        """Each tenant's history has a Node of each model to itself, so none is ever overfull."""
        return f"{model.lower()}-{self.number + 1}"


@dataclass(frozen=True)
class DemoJob:
    tenant: Tenant
    name: str
    queue: str
    model: str
    pods: int
    gpus: int
    """The GPUs of each pod."""
    project: str = _PROJECTS[0]
    start: Instant | None = None
    """None for a job that has yet to be scheduled."""
    end: Instant | None = None
    ending: EndReason = EndReason.COMPLETED
    waited: int = 0
    """The seconds from its creation to its start."""
    role: str = "pipeline"
    """The submitter's part in the tenant's team."""
    activity: float = 0
    """How busy it keeps its GPUs, from 0 to 1."""
    autoscaled: bool = False
    """Whether it ran on a Node that was added for it, and removed afterwards."""
    seconds: int | None = None
    """How long it will run, once scheduled."""
    sla: str = ""
    priority_class: str = ""

    @property
    def user(self) -> str:
        return f"{self.tenant.name}-{self.role}"

    @property
    def node(self) -> str:
        own = self.tenant.node(self.model)
        return f"{own}-for-{self.name}" if self.autoscaled else own

    @property
    def queue_name(self) -> str:
        """As the ledger spells it."""
        return str(QueueRef(self.tenant.name, self.queue)) if self.queue else DEFAULT_QUEUE


@dataclass(frozen=True)
class _JobSeries:
    """A series of similar jobs. `shapes` are (pods, GPUs); the running job has the last shape."""

    stem: str
    queue: str
    model: str
    shapes: tuple[tuple[int, int], ...]
    hours: tuple[float, float]
    idle_hours: float
    role: str = "pipeline"
    activity: float = 0.6
    wait_seconds: int = 60
    endings: Mapping[int, EndReason] = field(default_factory=dict)
    """For the jobs with these numbers, modulo `_CYCLE`."""


_JOB_SERIES = (
    _JobSeries(
        *("pretrain", TRAIN, H100, ((1, 4), (2, 2), (2, 4)), (8, 44), 5),
        role="trainer",
        activity=0.85,
        wait_seconds=2400,
        endings={3: EndReason.NODE_LOST, 6: EndReason.RECLAIMED, 8: EndReason.EVICTED},
    ),
    _JobSeries(
        *("finetune", TRAIN, A100, ((1, 1), (1, 2), (1, 4)), (2, 14), 4),
        role="researcher",
        wait_seconds=600,
        endings={5: EndReason.PREEMPTED, 10: EndReason.RECLAIMED},
    ),
    _JobSeries(
        *("notebook", DEV, A100, ((1, 1),), (3, 9), 12),
        role="researcher",
        activity=0.05,
        endings=dict.fromkeys(range(0, _CYCLE, 2), EndReason.DELETED),
    ),
    _JobSeries("prepare-data", "", A100, ((1, 0),), (1, 5), 20),
)


def tenants_of(size: int) -> list[Tenant]:
    names = [*_FEATURED, *(f"team-{number:03}" for number in range(len(_FEATURED) + 1, size + 1))]
    return [Tenant(name, number) for number, name in enumerate(names[:size])]


def last_month(now: Instant) -> str:
    return f"{moment_of(month_start(now, ZoneInfo('UTC'), -1)):%Y-%m}"


def history(tenants: list[Tenant], now: Instant) -> Iterator[DemoJob]:
    """Jobs that have ended, and those still running. They stay within their queues' limits."""
    quiet = sum(not tenant.featured for tenant in tenants)
    # However many quiet tenants there are, they share about the same number of jobs.
    hours = DAYS * 24 / max(min(_QUIET_JOBS / max(quiet, 1), 40), 2)
    for tenant in tenants:
        rng = random.Random(f"{SEED} {tenant.name}")
        shapes = tuple((1, rng.choice((1, 1, 2, 4, 6))) for _ in range(2))
        own = _JobSeries(
            "job", TEAM, rng.choice((A100, H100)), shapes, (hours / 3, hours), hours / 3
        )
        for series in _JOB_SERIES if tenant.featured else (own,):
            yield from _jobs_in(series, tenant, rng, now)


def _jobs_in(
    series: _JobSeries, tenant: Tenant, rng: random.Random, now: Instant
) -> Iterator[DemoJob]:
    """Generate a series' jobs backward from the present, and yield them oldest first."""
    calm = 1 + tenant.number * 0.8 if tenant.featured else 1
    first = now - DAYS * DAY
    jobs: list[DemoJob] = []
    end = now
    while end > first:
        start = max(end - int(rng.uniform(*series.hours) * HOUR), first)
        pods, gpus = rng.choice(series.shapes) if jobs else series.shapes[-1]
        job = DemoJob(
            tenant, "", series.queue, series.model, pods, gpus, rng.choice(_PROJECTS), start
        )
        if jobs:
            ending = EndReason.FAILED if rng.random() < 0.06 else EndReason.COMPLETED
            job = replace(job, end=end, ending=ending)
        jobs.append(job)
        weekend = moment_of(start).weekday() >= 5
        end = start - int(rng.expovariate(1 / series.idle_hours) * calm * (1 + 2 * weekend) * HOUR)
    for number, job in enumerate(reversed(jobs), 1):
        turn = number % _CYCLE
        yield replace(
            job,
            name=f"{series.stem}-{number}",
            ending=series.endings.get(turn, job.ending),
            waited=int(min(rng.expovariate(1 / series.wait_seconds), 12 * HOUR)),
            role=series.role,
            activity=0.03 if turn == _WASTEFUL else series.activity * rng.uniform(0.85, 1.1),
            autoscaled=turn == _AUTOSCALED and series.model == H100 and job.end is not None,
        )


def waiting(tenants: list[Tenant]) -> Iterator[DemoJob]:
    """Jobs that cannot start while those of `history` run, each for its own reason."""
    for tenant in tenants:
        if not tenant.featured:
            if tenant.number % 4 == 0:
                yield DemoJob(tenant, "scale-up", TEAM, H100, 1, 8, seconds=HOUR)
            continue
        yield DemoJob(tenant, "big-model", TRAIN, H100, 2, 4, seconds=HOUR, sla="15s")
        if tenant.number % 3 == 0:
            yield DemoJob(tenant, "ablation", DEV, A100, 3, 1, seconds=HOUR, sla="4h")
        elif tenant.number % 3 == 1:
            yield DemoJob(tenant, "giant-run", TRAIN, H100, 4, 8, seconds=HOUR)
        else:
            yield DemoJob(tenant, "hotfix", TRAIN, A100, 1, 2, seconds=HOUR, priority_class=URGENT)


def arrivals(tenants: list[Tenant], now: Instant) -> Iterator[DemoJob]:
    """An endless stream of short jobs that fit beside the running ones."""
    rng = random.Random(SEED)
    for number in count(1):
        tenant = rng.choice(tenants)
        queue, project = DEV if tenant.featured else TEAM, rng.choice(_PROJECTS)
        name, seconds = f"eval-{now % 100_000}-{number}", rng.randint(10, 40)
        yield DemoJob(tenant, name, queue, A100, 1, 1, project, seconds=seconds)
