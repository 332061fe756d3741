"""Short-lived pods, and the check that each was billed for exactly its life.

A pod that is created and deleted while nothing reads the watch leaves no trace, so churn shows any
break in the recording. The API server must stay up, since no write is tried again.
"""

import asyncio
import itertools
import time
from collections import defaultdict
from datetime import datetime
from typing import NamedTuple

from queueledger.domain.instants import instant_text
from queueledger.embedded.process import Service
from queueledger.kube.resources import PODS
from tests.support.objects import GPU, pod
from tests.support.waiting import eventually


class Life(NamedTuple):
    """A pod's creation and deletion, by the API server's own timestamps."""

    start: int
    end: int


def _instant(text):
    return int(datetime.fromisoformat(text).timestamp())


class Churn(Service):
    """One 1-GPU pod `every` so many seconds, each `held` for so many and then deleted.

    ```
    async with Churn(cluster, namespace) as churn:  # Leaving waits for the last pod's deletion.
        await churn.turn_over(3)
    await churn.require_billed(service.get)
    ```
    """

    def __init__(self, cluster, namespace, *, every=1.0, held=10.0):
        self.namespace = namespace
        self.lives = {}
        """The pods that have been deleted, by name."""
        self._cluster, self._every, self._held = cluster, every, held
        self._pods = []

    @property
    def created(self):
        return len(self._pods)

    async def start(self):
        self._creating = asyncio.create_task(self._create())

    async def stop(self):
        self._creating.cancel()
        await asyncio.wait([self._creating])
        await asyncio.gather(*self._pods)

    async def turn_over(self, count=1):
        """Wait until `count` pods have been both created and deleted since this call."""
        first = len(self._pods)
        await eventually(lambda: len(self._pods) >= first + count, seconds=90 + count * self._every)
        await asyncio.gather(*self._pods[first : first + count])

    async def require_billed(self, get):
        """Wait for the ledger to pass the last deletion, and fail unless every pod is exact."""
        assert self.lives, "no pod has run"
        billed = await self.billed(get)
        wrong = {
            name: {"lived": self.lives.get(name), "billed": billed.get(name)}
            for name in sorted({*self.lives, *billed})
            if billed.get(name, []) != _seconds_of(self.lives.get(name))
        }
        lost = len(wrong.keys() - billed.keys())
        assert not wrong, (
            f"of {len(self.lives)} pods, {lost} were never billed and {len(wrong) - lost} were "
            f"billed wrongly; the first are {dict(itertools.islice(wrong.items(), 5))}"
        )

    async def billed(self, get):
        """By pod, each second for which one GPU is billed. `get` is as `Service.get`."""
        start = min(life.start for life in self.lives.values()) - 60
        end = max(life.end for life in self.lives.values()) + 1
        query = {"namespace": self.namespace, "from_": instant_text(start), "cost": "false"}

        async def complete_page():
            page = await get("usage/intervals", **query, to=instant_text(end + 3600))
            return page if (page["complete_through"] or "") >= instant_text(end) else None

        page = await eventually(complete_page, seconds=180)
        assert page["next_page"] is None
        seconds = defaultdict(list)
        for row in page["rows"]:
            if row["resource"] == GPU:
                held = range(_instant(row["from"]), _instant(row["to"]))
                seconds[row["pod"]] += [*held] * int(row["held"])
        return {name: sorted(each) for name, each in seconds.items()}

    async def _create(self):
        began = time.monotonic()
        for number in itertools.count():
            self._pods.append(asyncio.create_task(self._live(f"churn-{number:05}")))
            await asyncio.sleep(began + (number + 1) * self._every - time.monotonic())

    async def _live(self, name):
        await self._cluster.create(PODS, pod(self.namespace, name, {GPU: "1"}))
        await asyncio.sleep(self._held)
        path = PODS.path(self.namespace, name)
        deleted = await self._cluster.request("DELETE", path, {"gracePeriodSeconds": 0})
        times = map(deleted["metadata"].get, ("creationTimestamp", "deletionTimestamp"))
        self.lives[name] = Life(*map(_instant, times))


def _seconds_of(life):
    return [*range(*life)] if life else []
