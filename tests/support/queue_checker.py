"""An observer that holds every state the API server ever had to the scheduler's demands."""

import asyncio
from collections import Counter

from queueledger.domain.quantities import parse_resources
from queueledger.kube.list_watch import (
    Changes,
    ListEnded,
    ListPage,
    WatchSource,
    decode_object,
    follow,
)
from queueledger.kube.resources import POD_GROUPS, QUEUES
from tests.support.objects import unique
from tests.support.waiting import eventually


def faults_in(specs, occupied=()):
    """What would stop or mislead the scheduler, given each Queue's spec by name."""

    def amounts(name, kind):
        found = specs[name].get(kind, {})
        return parse_resources(found.get("resource") if kind == "guarantee" else found, kind)

    faults, sums = [], Counter()
    for name, spec in specs.items():
        parent = spec.get("parent", "root")
        if name == "root" or parent == "root":
            continue
        if parent not in specs:
            faults.append(f"{name} has no parent {parent}")
            continue
        if parent in occupied:
            faults.append(f"a PodGroup is on {parent}, which has children")
        for kind in ("deserved", "guarantee"):
            sums.update({(parent, kind, key): value for key, value in amounts(name, kind).items()})
        seen = {name}
        while parent in specs and parent not in seen and parent != "root":
            seen.add(parent)
            above = amounts(parent, "capability")
            if any(v > above.get(key, v) for key, v in amounts(name, "capability").items()):
                faults.append(f"the capability of {name} is above that of {parent}")
            parent = specs[parent].get("parent", "root")
        if parent in seen:
            faults.append(f"{name} is in a cycle")
    for (parent, kind, key), value in sums.items():
        if value > amounts(parent, kind).get(key, 0):
            faults.append(f"{kind}[{key}] of {parent} is oversubscribed")
    return faults


class Checker:
    """Both kinds live in one etcd, so their resource versions give one exact order."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._history = []
        self._listed = 0
        self.mirror_writes = 0

    async def __aenter__(self):
        self._tasks = [asyncio.create_task(self._follow(kind)) for kind in (QUEUES, POD_GROUPS)]
        await eventually(lambda: self._listed == 2)
        return self

    async def __aexit__(self, kind, *_):
        try:
            if kind is None:
                await self._catch_up()
                assert self._listed == 2, "the checker lost part of the history"
                assert self.faults() == []
        finally:
            for task in self._tasks:
                task.cancel()

    async def _follow(self, kind):
        async for news in follow(self._cluster, WatchSource(kind, decode_object), seconds=60):
            match news:
                case ListPage(items):
                    self._history += [(0, kind, item, False) for item in items]
                case ListEnded():
                    self._listed += 1
                case Changes(items):
                    self.mirror_writes += sum(
                        o["metadata"]["name"].startswith("nq") for o, _ in items
                    )
                    self._history += [
                        (int(item["metadata"]["resourceVersion"]), kind, item, deleted)
                        for item, deleted in items
                    ]

    async def _catch_up(self):
        name = unique("marker")
        await self._cluster.create(QUEUES, {"metadata": {"name": name}, "spec": {}})
        group = {"metadata": {"namespace": "kube-system", "name": name}, "spec": {"queue": name}}
        await self._cluster.create(POD_GROUPS, group)
        await eventually(
            lambda: len({k for _, k, o, _ in self._history if o["metadata"]["name"] == name}) == 2
        )

    def faults(self):
        specs, groups, found = {}, {}, {}
        for version, kind, item, deleted in sorted(self._history, key=lambda entry: entry[0]):
            metadata = item["metadata"]
            index, key, value = (
                (specs, metadata["name"], item.get("spec", {}))
                if kind == QUEUES
                else (groups, metadata["uid"], item["spec"]["queue"])
            )
            if deleted:
                index.pop(key, None)
            elif index.get(key) == value:
                continue
            else:
                index[key] = value
            if version:
                for fault in faults_in(specs, set(groups.values())):
                    found.setdefault(fault, version)
        return [f"{fault} (at version {version})" for fault, version in found.items()]
