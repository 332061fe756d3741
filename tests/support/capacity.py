"""Random Nodes, pods and gaps: their events, and what was true in each second.

The model shares no logic with the product. It follows docs/reference/capacity.md, Node by Node.
"""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from queueledger.domain.instants import HOUR
from queueledger.domain.quantities import NANO
from tests.support.objects import GPU
from tests.support.story import at

CLASSES = ("H100", "L4")
NAMESPACES = ("vision", "speech", "search", "kube-system")
APRIL = at(31 * 24)
SECONDS = HOUR


class NodeState(NamedTuple):
    node_class: str
    resources: dict
    cordoned: bool = False
    ready: bool = True
    ready_since: int = 0


@dataclass
class Pod:
    namespace: str
    name: str
    node: str
    node_class: str
    requests: dict
    start: int
    end: int | None = None
    is_placed: bool = True
    """False for one that names its Node, and that no kubelet accepts."""


@dataclass
class Node:
    name: str
    state: NodeState | None = None
    incarnation: int = 0
    known: list = field(default_factory=lambda: [None] * SECONDS)
    """Its state in each second, as the rules for gaps have it."""


class RandomCluster:
    """Everything happens in the hour from `start`, and then stays as it is.

    By default that hour spans the start of April. Capacity is known from `since`.
    """

    def __init__(self, seed, story, start=APRIL - HOUR // 2):
        self.start, self.since, self.end = start, start + 100, start + SECONDS
        self.pods, self._nodes = [], [Node(f"node-{number}") for number in range(4)]
        self._chance, self._story = random.Random(seed), story
        self._gap, self._late, self._changed_in_gap = None, [], set()
        for name in NAMESPACES:
            story.namespace(start, name)
        for node in self._nodes[:3]:
            self._set(node, self._new_state(start), start)
        self._add_pod(start + 50)
        story.capacity_known(self.since)
        acts = [
            *[self._add_pod] * 6,
            *[self._end_pod] * 2,
            *[self._change_node] * 4,
            self._turn_gap,
        ]
        for now in sorted(self._chance.sample(range(self.since + 1, self.end - 1), 90)):
            self._chance.choice(acts)(now)
        if self._gap:
            self._turn_gap(self.end - 1)
        self._seconds = [self._second(second) for second in range(SECONDS)]

    def expected(self, start, end):
        """By node class, resource and figure, the nano-unit-seconds in [start, end)."""
        sums, start = Counter(), max(start, self.since)
        for now in range(start, min(end, self.end)):
            sums.update(self._seconds[now - self.start])
        for key, amount in self._seconds[-1].items():
            sums[key] += amount * max(end - max(start, self.end), 0)
        return {key: amount * NANO for key, amount in sums.items() if amount}

    def _second(self, second):
        figures, pods = Counter(), defaultdict(list)
        for pod in self.pods:
            if pod.start <= self.start + second < (pod.end or self.end):
                pods[pod.node].append(pod)
        for node in self._nodes:
            state = node.known[second]
            left = dict(state.resources) if state else {}
            for name, amount in left.items():
                figures[state.node_class, name, "capacity"] += amount
            for pod in pods[node.name]:
                for name, amount in pod.requests.items():
                    figures[pod.node_class, name, "allocated"] += amount
                    if pod.is_placed and name in left:
                        left[name] -= amount
                        figures[state.node_class, name, "capacity"] -= amount
                        figures[pod.node_class, name, "capacity"] += amount
                    else:
                        figures[pod.node_class, name, "overcommitted"] += amount
            for name, amount in left.items():
                free = "idle" if state.ready and not state.cordoned else "unavailable"
                figures[state.node_class, name, free if amount > 0 else "overcommitted"] += abs(
                    amount
                )
        return figures

    def _new_state(self, now):
        resources = {GPU: self._chance.choice([4, 8]), "cpu": 16}
        return NodeState(self._chance.choice(CLASSES), resources, ready_since=now)

    def _tell(self, write, now):
        """In a gap, the collector sees it only at the end."""
        if self._gap:
            self._late.append(write)
        else:
            write(now, {})

    def _turn_gap(self, now):
        for write in self._late:
            write(now, {"since": self._gap})
        self._gap, self._late, self._changed_in_gap = None if self._gap else now, [], set()

    def _change_node(self, now):
        node, pick = self._chance.choice(self._nodes), self._chance.choice
        if node.name in self._changed_in_gap:
            return
        if not (old := node.state):
            self._set(node, self._new_state(now), now)
            return
        resized = {
            name: amount for name, amount in {GPU: pick([0, 3, 7, 8]), "cpu": 16}.items() if amount
        }
        states = [
            *[old._replace(cordoned=not old.cordoned)] * 2,
            *[old._replace(ready=not old.ready, ready_since=now)] * 2,
            *[old._replace(resources=resized)] * 2,
            old._replace(node_class=pick(CLASSES)),
            None,
        ]
        self._set(node, pick(states), now)

    def _set(self, node, new, now):
        old, node.state, gap = node.state, new, self._gap
        node.incarnation += old is None
        uid, shown = f"{node.name}-{node.incarnation}", new or old
        if gap:
            self._changed_in_gap.add(node.name)

        def write(seen, late):
            self._story.node(
                *(seen, node.name),
                node_class=shown.node_class,
                allocatable={name: str(amount) for name, amount in shown.resources.items()},
                cordoned=shown.cordoned,
                not_ready=not shown.ready,
                ready_changed_at=shown.ready_since,
                **{"uid": uid, "created": now, "removed": new is None, **late},
            )
            if not gap or old is None or (new and new.ready != old.ready):
                self._know(node, now, new)  # It says when that happened.
            else:
                self._know(node, gap, new and _lesser(old, new))
                self._know(node, seen, new)

        self._tell(write, now)

    def _know(self, node, since, state):
        node.known[since - self.start :] = [state] * (self.end - since)

    def _add_pod(self, now):
        node, pick = self._chance.choice(self._nodes), self._chance.choice
        requests = pick([{GPU: 1, "cpu": 2}, {GPU: 2, "cpu": 1}, {GPU: 4}, {"cpu": 3}])
        is_placed = self._chance.random() < 0.9
        if not (state := node.state) or (is_placed and not self._fits(node, requests)):
            return
        name = f"pod-{len(self.pods)}"
        pod = Pod(
            pick(NAMESPACES), name, node.name, state.node_class, requests, now, None, is_placed
        )
        self.pods.append(pod)
        self._tell_pod(pod, now, phase="Running" if is_placed else "Pending")

    def _fits(self, node, requests):
        used = Counter(requests)
        for pod in self.pods:
            if pod.node == node.name and pod.is_placed and not pod.end:
                used.update(pod.requests)
        state = node.state
        has_room = all(used[name] <= state.resources.get(name, 0) for name in requests)
        return has_room and state.ready and not state.cordoned

    def _end_pod(self, now):
        if running := [pod for pod in self.pods if not pod.end]:
            pod = self._chance.choice(running)
            pod.end = now
            self._tell_pod(
                pod, now, phase="Succeeded" if pod.is_placed else "Failed", finished_at=now
            )

    def _tell_pod(self, pod, now, **fields):
        fields |= {
            "requests": {name: str(amount) for name, amount in pod.requests.items()},
            "node": pod.node,
            "node_class": pod.node_class,
            "scheduled_at": pod.start if pod.is_placed else None,
            "created": pod.start,
        }
        self._tell(
            lambda seen, late: self._story.pod(seen, pod.namespace, pod.name, **fields, **late), now
        )


def _lesser(old, new):
    shared = old.resources.keys() & new.resources.keys()
    resources = {name: min(old.resources[name], new.resources[name]) for name in shared}
    return old._replace(resources=resources, cordoned=old.cordoned or new.cordoned)
