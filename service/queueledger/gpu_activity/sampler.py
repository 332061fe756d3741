"""Recording each hour's GPU activity, once the ledger knows what was allocated in it.

It runs beside the API, which holds no Lease. Nothing waits for it, and it keeps no checkpoint: it
reads whichever recent hours the ledger lacks.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from operator import itemgetter

from queueledger.domain.accounting.records import Span
from queueledger.domain.activity.hourly_sums import HourlySums
from queueledger.domain.errors import InputError
from queueledger.domain.instants import DAY, FOREVER, HOUR, Instant, instant_text, zone_named
from queueledger.domain.periods import boundaries
from queueledger.domain.quantities import NANO
from queueledger.eventlog.interface import Log
from queueledger.gpu_activity.dcgm import DELAY_SECONDS, activity_query, samples_by_pod
from queueledger.gpu_activity.prometheus import PrometheusClient, QueryError
from queueledger.gpu_activity.publisher import publish
from queueledger.settings import Settings
from queueledger.store.activity_queries import gpu_holdings, recorded_hours, try_sampling_lock
from queueledger.store.completeness import watermarks
from queueledger.store.database import Database
from queueledger.store.expiry import detail_since
from queueledger.supervision import describe, in_thread
from queueledger.telemetry.metrics import ACTIVITY_UNREAD

logger = logging.getLogger(__name__)

SETTLE_SECONDS = DELAY_SECONDS + 60
"""How long after its end an hour is first read, so that its last scrapes have arrived."""
_SLICE_SECONDS = 300
"""Of one query. Samples are matched with holdings slice by slice, since pods' names are reused."""
_COMPLETE = 0.99
_REREAD_SECONDS = 600

_Hour = tuple[str, Instant, Instant]
"""A cluster, a start and an end."""


@dataclass
class Sampler:
    settings: Settings
    database: Database
    log: Log
    unread: dict[str, int] = field(default_factory=dict)
    """By cluster, the hours that were due and could not be read."""
    _next_read: dict[_Hour, Instant] = field(default_factory=dict)
    _refused: set[_Hour] = field(default_factory=set)

    async def read_due_hours(self, now: Instant) -> None:
        """Newest first, so that filling in the past does not hold up the present."""
        due, settings = await self._due(now), self.settings
        assert settings.prometheus_url
        files = settings.prometheus_token_file, settings.prometheus_ca_file
        try:
            if due:
                async with PrometheusClient.open(settings.prometheus_url, *files) as prometheus:
                    while due:
                        await self._record(prometheus, due[-1], now)
                        due.pop()
        finally:
            self._refused &= self._next_read.keys()
            counts = Counter(cluster for cluster, _, _ in self._refused.union(due))
            self.unread = {cluster: counts[cluster] for cluster, _, _ in self._next_read}

    async def _due(self, now: Instant) -> list[_Hour]:
        settings, schedule = self.settings, dict[_Hour, Instant]()
        oldest = max(now - settings.prometheus_history_days * DAY, HOUR)
        async with self.database.snapshot() as connection:
            oldest = max(oldest, await detail_since(connection))
            marks = {
                cluster: min(mark.through or 0, now - SETTLE_SECONDS)
                for cluster, mark in (await watermarks(connection)).items()
                if settings.prometheus_cluster_label or cluster == settings.cluster_name
            }
            for cluster, through in marks.items():
                hours = list(whole_hours(oldest, through, settings.timezone))
                new = [hour for hour in hours if (cluster, *hour) not in self._next_read]
                if new:
                    span = new[0][0] - HOUR, new[-1][1]
                    recorded = await recorded_hours(connection, cluster, *span)
                    for hour in new:
                        self._next_read[cluster, *hour] = _first_read(hour, recorded, now)
                schedule |= {(cluster, *hour): self._next_read[cluster, *hour] for hour in hours}
        self._next_read = schedule
        return sorted((hour for hour, at in schedule.items() if at <= now), key=itemgetter(1))

    async def _record(self, prometheus: PrometheusClient, hour: _Hour, now: Instant) -> None:
        cluster, start, end = hour
        try:
            sums, allocated = await self._read(prometheus, *hour)
            await publish(self.database, self.log, cluster, sums)
        except (QueryError, InputError) as error:
            logger.warning("GPU activity from %s is unknown: %s", instant_text(start), error)
            self._refused.add(hour)
            self._next_read[hour] = _next_read(end, now)
            return
        if allocated and not sums.sampled and now - end < HOUR:
            logger.warning(
                "Prometheus has no samples of the pods that held GPUs in %s in the hour from %s; "
                "check that it scrapes the DCGM exporter, and that the series name their pods",
                *(cluster, instant_text(start)),
            )
        self._refused.discard(hour)
        is_complete = sums.sampled >= _COMPLETE * allocated
        self._next_read[hour] = FOREVER if is_complete else _next_read(end, now)

    async def _read(
        self, prometheus: PrometheusClient, cluster: str, start: Instant, end: Instant
    ) -> tuple[HourlySums, float]:
        """The hour's sums, and the GPU-seconds that were allocated in it."""
        async with self.database.snapshot() as connection:
            holdings = await gpu_holdings(connection, cluster, start, end)
        sums, matchers = HourlySums(start, end), self._matchers(cluster)
        for first, last in pairwise([*range(start, end, _SLICE_SECONDS), end]):
            if any(held.seconds_within(first, last) for held in holdings):
                query = activity_query(matchers, last - first)
                answer = await prometheus.query(query, last + DELAY_SECONDS)
                samples = await in_thread(partial(samples_by_pod, answer))
                await in_thread(partial(sums.add, holdings, samples, first, last))
        allocated = sum(sum(h.gpus.values()) * h.seconds_within(start, end) for h in holdings)
        return sums, allocated / NANO

    def _matchers(self, cluster: str) -> Sequence[str]:
        label, selector = self.settings.prometheus_cluster_label, self.settings.prometheus_selector
        return list(filter(None, (selector, label and f'{label}="{cluster}"')))


def whole_hours(start: Instant, end: Instant, timezone: str) -> Iterator[Span]:
    """They are local hours, so that the service's days and months consist of whole ones."""
    return pairwise(boundaries(start - 1, end + 1, "hour", zone_named(timezone))[1:-1])


def _first_read(hour: Span, recorded: set[Span], now: Instant) -> Instant:
    if hour in recorded:
        return _next_read(hour[1], now)
    # After a move to a zone whose hours begin at other minutes, no time may count twice.
    return FOREVER if any(start < hour[1] and hour[0] < end for start, end in recorded) else now


def _next_read(end: Instant, now: Instant) -> Instant:
    """Ever more seldom. Samples can arrive late, as when remote write catches up."""
    return now + max(3 * (now - end), _REREAD_SECONDS)


async def keep_sampling(settings: Settings, database: Database, log: Log) -> None:
    """It never raises, and is no part of readiness. Without a URL it does nothing."""
    if settings.prometheus_url is None:
        return
    pause, problem = 3 * settings.watch_seconds, ""

    def note(error: Exception | None) -> None:
        nonlocal problem
        if error and describe(error) != problem:
            logger.warning("GPU activity is not being read: %s", describe(error))
        elif problem and not error:
            logger.info("GPU activity is being read again")
        problem = describe(error) if error else ""

    while True:
        # A database that was restored may lack hours, so each session starts afresh.
        sampler = Sampler(settings, database, log)
        try:
            async with database.session() as lock:
                with ACTIVITY_UNREAD.showing(partial(_unread, sampler)):
                    while True:
                        # The lock only saves work: the fold ignores what two replicas both write.
                        if await try_sampling_lock(lock, settings.cluster_name):
                            note(await _failure_of(sampler))
                        await asyncio.sleep(pause)
        except Exception as error:
            note(error)
        await asyncio.sleep(pause)


async def _failure_of(sampler: Sampler) -> Exception | None:
    try:
        await sampler.read_due_hours(int(time.time()))
    except Exception as error:
        return error
    return None


def _unread(sampler: Sampler) -> list[tuple[int, dict[str, str]]]:
    return [(hours, {"cluster": cluster}) for cluster, hours in sampler.unread.items()]
