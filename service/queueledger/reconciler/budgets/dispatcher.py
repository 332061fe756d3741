"""Delivers the alerts in each Budget's `status.outbox`, and notes there who has had them.

Each destination has a task of its own, so a dead one delays no other, and no Budget's status. An
alert is noted after it is sent: a crash between the two repeats it, and never loses it.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import count

from queueledger.domain.errors import InputError
from queueledger.domain.instants import instant_text
from queueledger.kube.cache import ClusterCache
from queueledger.kube.client import CLUSTER_ERRORS, Object, lost_race
from queueledger.kube.resources import BUDGETS
from queueledger.reconciler.budgets.events import record_events
from queueledger.reconciler.budgets.notifier import INVALID_URL, Notification, notify
from queueledger.reconciler.budgets.receivers import Receiver, read_receivers
from queueledger.supervision import backoff_seconds, describe, report, wait_at_most
from queueledger.telemetry.metrics import ALERTS_UNDELIVERED, Reading

logger = logging.getLogger(__name__)

EVENTS = "(events)"
"""The destination that every alert has. No receiver can have this name."""
RETRY_SECONDS = 3 * 24 * 3600
_MAX_PAUSE_SECONDS = 300


class Dispatcher:
    def __init__(self, cache: ClusterCache) -> None:
        self._cache, self._budgets, self._settings = cache, cache.budgets, cache.settings
        self._receivers: dict[str, Receiver] = {}
        self._knows_receivers = False
        """While the file is unreadable, an alert may have receivers that we do not know of."""
        self._problem: str | None = None
        self._wake = asyncio.Event()
        self._busy: set[str] = set()
        self._undelivered: list[Reading] = []
        self._writing = asyncio.Lock()
        # Each send is a process. Receivers that are failing must not take the others' slots.
        self._slots, self._retry_slots = asyncio.Semaphore(4), asyncio.Semaphore(1)

    async def run(self, on_working: Callable[[], None]) -> None:
        await self._budgets.synced.wait()
        await self._cache.namespaces.synced.wait()
        on_working()
        with (
            self._budgets.listeners.added(self._changed),
            ALERTS_UNDELIVERED.showing(lambda: self._undelivered),
        ):
            async with asyncio.TaskGroup() as tasks:
                while True:
                    self._wake.clear()
                    await self._load_receivers()
                    owed = await self._tidy()
                    self._undelivered = [
                        (owed[name], {"receiver": name}) for name in (EVENTS, *self._receivers)
                    ]
                    for name in owed.keys() - self._busy:
                        self._busy.add(name)
                        tasks.create_task(self._serve(name))
                    await asyncio.sleep(0.2)
                    await wait_at_most(self._wake, self._settings.watch_seconds)

    def _changed(self, before: Object | None, after: Object | None) -> None:
        if after and _outbox(after) != _outbox(before or {}):
            self._wake.set()

    async def _load_receivers(self) -> None:
        """Kubernetes updates a mounted Secret in place, so the file is read again and again."""
        path = self._settings.alert_receivers_file
        try:
            found = await asyncio.to_thread(read_receivers, path) if path else []
        except InputError as error:
            self._knows_receivers = False
            return self._report(str(error))
        receivers = {each.name: each for each in found}
        if not self._knows_receivers or receivers != self._receivers:
            self._receivers, self._knows_receivers = receivers, True
            causes = await notify([each.url for each in found], None) if found else []
            problems = (
                f"the receiver {name}: {cause}"
                for name, cause in zip(receivers, causes, strict=True)
                if cause == INVALID_URL
            )
            self._report("; ".join(problems) or None)
        return None

    def _report(self, problem: str | None) -> None:
        if problem and problem != self._problem:
            logger.warning("alerts cannot be sent: %s", problem)
        self._problem = problem
        report("receivers", problem)

    def _waiting(self, budget: Object, alert: Object) -> set[str]:
        """The destinations that have yet to get it."""
        about = budget["metadata"]["name"], alert["tenant"]
        wanted = {EVENTS, *(name for name, each in self._receivers.items() if each.wants(*about))}
        return wanted.difference(alert.get("done", ()))

    def _alerts(self) -> Iterator[tuple[Object, Object]]:
        for budget in list(self._budgets.objects.values()):
            for alert in _outbox(budget):
                yield budget, alert

    async def _tidy(self) -> Counter[str]:
        """Remove the alerts that nobody waits for, and count the rest by destination."""
        owed: Counter[str] = Counter()
        for budget, alert in self._alerts():
            owed.update(waiting := self._waiting(budget, alert))
            if not waiting and self._knows_receivers:
                await self._note(budget, alert)
        return owed

    async def _serve(self, name: str) -> None:
        """Until the destination is owed nothing."""
        tries: Counter[str] = Counter()
        failures, last_cause = 0, None
        while owed := [each for each in self._alerts() if name in self._waiting(*each)]:
            # An alert that a destination keeps refusing must not hold up those behind it.
            budget, alert = min(owed, key=lambda each: (tries[each[1]["id"]], each[1]["raisedAt"]))
            cause = await self._send(name, budget, alert, is_retry=failures > 0)
            if cause and cause != last_cause:
                logger.warning("cannot send an alert to %s, and will retry: %s", name, cause)
            failures, last_cause = failures + 1 if cause else 0, cause
            is_old = alert["raisedAt"] < instant_text(int(time.time()) - RETRY_SECONDS)
            if cause and is_old:
                logger.error("gave up sending to %s: %s", name, alert["message"])
            if not cause or is_old:
                await self._note(budget, alert, name)
            if cause:
                tries[alert["id"]] += 1
                # Events fail by namespace, so a long pause would delay other tenants' alerts.
                first = self._settings.watch_seconds
                most = first if name == EVENTS else _MAX_PAUSE_SECONDS
                await asyncio.sleep(backoff_seconds(failures - 1, first, most))
        self._busy.remove(name)

    async def _send(
        self, name: str, budget: Object, alert: Object, *, is_retry: bool
    ) -> str | None:
        if name == EVENTS:
            return await record_events(self._cache, budget, alert)
        url, threshold = self._receivers[name].url, alert["threshold"]
        title = f"Budget {budget['metadata']['name']}: {threshold}% used"
        cluster = self._settings.cluster_name
        body = f"{alert['message']}.\n\n{alert['details']}\nCluster: {cluster}"
        async with self._retry_slots if is_retry else self._slots:
            return (await notify([url], Notification(title, body, threshold >= 100)))[0]

    async def _note(self, budget: Object, alert: Object, *done: str) -> None:
        """It tries until it succeeds, or the alert would be sent again."""
        for failures in count():
            try:
                async with self._writing:
                    return await self._write(budget["metadata"]["name"], alert["id"], done)
            except CLUSTER_ERRORS as error:
                if not failures and not lost_race(error):
                    logger.warning("cannot note that an alert was sent: %s", describe(error))
                await asyncio.sleep(backoff_seconds(failures))
        return None

    async def _write(self, name: str, alert_id: str, done: tuple[str, ...]) -> None:
        if (budget := await self._cache.cluster.get(BUDGETS, name)) is None:
            # The cache would go on offering the alert until its watch has seen this.
            while any(each["id"] == alert_id for each in _outbox(self._budgets.get(name) or {})):
                await asyncio.sleep(0.1)
            return
        for alert in _outbox(budget):
            if alert["id"] == alert_id:
                alert["done"] = sorted({*alert.get("done", ()), *done})
                if self._knows_receivers and not self._waiting(budget, alert):
                    budget["status"]["outbox"].remove(alert)
                budget = await self._cache.cluster.replace(BUDGETS, budget, "status")
                break
        self._budgets.remember(budget)


def _outbox(budget: Object) -> list[Object]:
    return list(budget.get("status", {}).get("outbox", ()))
