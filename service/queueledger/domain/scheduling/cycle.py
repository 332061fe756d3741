"""One cycle of the scheduler: the actions enqueue, allocate and reclaim.

It takes the first Node that has room, matches the nodeSelector and is not cordoned.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cmp_to_key
from itertools import chain

from queueledger.domain.quantities import Resources, common, remainder, total
from queueledger.domain.scheduling.queue_policy import QueuePolicy
from queueledger.domain.scheduling.state import PODS, ClusterState, Group, Key, Node, Pod

_OVERCOMMIT_FACTOR = 1.2


@dataclass(eq=False)
class Job:
    """A PodGroup and its pods."""

    group: Group
    phase: str
    pods: list[Pod] = field(default_factory=list)
    waiting: list[Pod] = field(default_factory=list)
    held: Counter[str] = field(default_factory=Counter)
    ready: int = 0
    """Its pods that have a Node or have succeeded."""
    is_held_up: bool = False

    @property
    def is_starving(self) -> bool:
        return self.ready < self.group.min_member


class Cycle:
    def __init__(self, state: ClusterState) -> None:
        self.bindings: list[tuple[Pod, str]] = []
        self.evictions: list[tuple[Pod, Group]] = []
        """Each with the PodGroup that needs its room."""
        self.jobs = {g.key: Job(g, g.phase) for g in state.groups if g.queue in state.queues}
        self._state, self._config = state, state.config
        self._free = {node.name: Counter(node.allocatable) for node in state.nodes}
        """Once the terminating pods are gone."""
        self._releasing: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._evictable: defaultdict[str, dict[Key, Pod]] = defaultdict(dict)
        self._full: dict[object, int] = {}
        """For each shape of pod, how many Nodes at the start of the list have no room for it."""
        self._hopeless: set[object] = set()
        """The queues and shapes of pod for which reclaim has found no room."""
        self._cleared = 0
        for pod in state.pods:
            self._add(pod)
        held: defaultdict[str, Counter[str]] = defaultdict(Counter)
        requested: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for job in self.jobs.values():
            held[job.group.queue].update(job.held)
            requested[job.group.queue].update(total([job.held, *(p.request for p in job.waiting)]))
        self.policy = QueuePolicy(state, held, requested)

    def _add(self, pod: Pod) -> None:
        if pod.holds and pod.node in self._free:
            if pod.deleted:
                self._releasing[pod.node].update(pod.request)
            else:
                self._free[pod.node].subtract(pod.request)
        job = self.jobs.get((pod.key[0], pod.group))
        if job is None or (pod.deleted and not pod.finished):
            return
        job.pods.append(pod)
        job.ready += pod.holds or pod.phase == "Succeeded"
        if pod.waits:
            job.waiting.append(pod)
        elif pod.holds:
            job.held.update(pod.request)
            is_reclaimable = self._state.queues[job.group.queue].policy.reclaimable
            if pod.phase == "Running" and pod.preemptable and is_reclaimable:
                self._evictable[pod.node][pod.key] = pod

    def job_of(self, pod: Pod) -> Job:
        return self.jobs[pod.key[0], pod.group]

    def run(self) -> Cycle:
        self._enqueue()
        self._in_order(filter(self._can_start, self.jobs.values()), self._allocate)
        if self._config.reclaims and self._config.starving_plugins:
            self._in_order(filter(self._can_start, self.jobs.values()), self._reclaim)
        for job in self.jobs.values():
            job.phase = _phase_of(job)
        return self

    def _can_start(self, job: Job) -> bool:
        has_gang = job.ready + len(job.waiting) >= job.group.min_member
        return job.phase != "Pending" and bool(job.waiting) and has_gang

    def _in_order(self, jobs: Iterable[Job], act: Callable[[Job], bool]) -> None:
        """Give the first queue's first job a turn, and so on. `act` says if it wants another."""
        rank = cmp_to_key(lambda a, b: -1 if self.policy.precedes(str(a), str(b)) else 1)
        by_queue: defaultdict[str, list[tuple[object, ...]]] = defaultdict(list)
        found = {job.group.key: job for job in jobs}
        for job in found.values():
            heapq.heappush(by_queue[job.group.queue], self._job_rank(job))
        queues = sorted((rank(name), name) for name in by_queue)
        while queues:
            _, queue = turn = heapq.heappop(queues)
            job = found[heapq.heappop(by_queue[queue])[-1]]  # type: ignore[index]
            if act(job):
                heapq.heappush(by_queue[queue], self._job_rank(job))
            if by_queue[queue]:
                heapq.heappush(queues, turn)

    def _job_rank(self, job: Job) -> tuple[object, ...]:
        enables, size = self._config.enables, self._state.size
        shares = (amount / size[name] for name, amount in job.held.items() if size.get(name))
        return (
            -job.group.priority * enables("priority", "enableJobOrder"),
            not job.is_starving and enables("gang", "enableJobOrder"),
            max(shares, default=0) * enables("drf", "enableJobOrder"),
            job.group.created,
            job.group.key,
        )

    def _enqueue(self) -> None:
        gates = self._config.enqueue_gates
        factor = max(self._config.argument("overcommit", "overcommit-factor") or 0, 0)
        factor = factor if factor >= 1 else _OVERCOMMIT_FACTOR
        idle = Counter({name: int(each * (factor - 1)) for name, each in self._state.size.items()})
        for free in self._free.values():
            idle.update(free)
        # Pods beyond a job's minimum can be evicted, so they do not count against its queue here.
        promised: defaultdict[str, Counter[str]] = defaultdict(Counter)

        def promise(job: Job) -> None:
            minimum = job.group.min_resources
            is_admitted = job.phase == "Inqueue" or (job.phase == "Running" and not job.is_starving)
            idle.subtract(remainder(minimum, job.held) if is_admitted else {})
            for name in self.policy.path(job.group.queue):
                promised[name].update(minimum if is_admitted else common(minimum, job.held))

        def admit(job: Job) -> bool:
            queue, minimum = job.group.queue, remainder(job.group.min_resources, {})
            for gate in gates if minimum else ():
                if gate == "overcommit":
                    if remainder(minimum, idle).keys() - {PODS}:
                        return False
                elif self.policy.full_queue(queue, minimum, promised) or not self.policy.is_open(
                    queue
                ):
                    return False
            job.phase = "Inqueue"
            promise(job)
            return False

        for job in self.jobs.values():
            promise(job)
        self._in_order((job for job in self.jobs.values() if job.phase == "Pending"), admit)

    def _allocate(self, job: Job) -> bool:
        """Place the job's gang or, if that has its Nodes, one more pod."""
        placed: list[tuple[Pod, str]] = []
        # Its earlier pods may still wait for their room.
        is_held_up = job.is_held_up
        for pod in job.waiting:
            if self.policy.may_allocate(job.group.queue, pod.request) and (
                node := self._node_for(pod)
            ):
                is_held_up |= not self._fits_now(pod, node)
                self._move(pod, node, 1)
                placed.append((pod, node))
                if not job.is_starving:
                    break
        if job.is_starving or not placed:
            for pod, node in placed:
                self._move(pod, node, -1)
            return False
        # A gang that needs the room of terminating pods keeps it, and is bound in a later cycle.
        if not is_held_up:
            self.bindings += placed
        taken = {pod.key for pod, _ in placed}
        job.waiting = [pod for pod in job.waiting if pod.key not in taken]
        job.is_held_up |= is_held_up
        return bool(job.waiting)

    def _move(self, pod: Pod, node: str, sign: int) -> None:
        """Put a pod on a Node, or with a negative sign take it off."""
        job = self.job_of(pod)
        job.ready += sign
        self.policy.charge(job.group.queue, pod.request, sign)
        for resource, amount in pod.request.items():
            job.held[resource] += sign * amount
            self._free[node][resource] -= sign * amount
        if sign < 0:
            self._full.clear()

    def _fits(self, pod: Pod, node: str) -> bool:
        free = self._free[node]
        return all(not amount or amount <= free[name] for name, amount in pod.request.items())

    def _fits_now(self, pod: Pod, node: str) -> bool:
        releasing = common(self._releasing[node], pod.request)
        return not remainder(total([pod.request, releasing]), self._free[node])

    def _nodes_for(self, pod: Pod, start: int = 0) -> Iterator[tuple[int, Node]]:
        for at in range(start, len(self._state.nodes)):
            node = self._state.nodes[at]
            if node.schedulable and pod.selector.items() <= node.labels.items():
                yield at, node

    def _node_for(self, pod: Pod) -> str:
        shape = _shape_of(pod)
        start, later = self._full.get(shape, 0), ""
        self._full[shape] = len(self._state.nodes)
        for at, node in self._nodes_for(pod, start):
            if self._fits(pod, node.name):
                self._full[shape] = min(self._full[shape], at)
                if self._fits_now(pod, node.name):
                    return node.name
                later = later or node.name
        return later

    def _reclaim(self, job: Job) -> bool:
        """Evict pods of other queues, but only if the job's whole gang then has room."""
        moves: list[tuple[Pod, str, int]] = []
        # What fails beside this job's own pods may yet work for another job.
        hopeless = self._hopeless
        only_minimum = "gang" in self._config.starving_plugins
        for pod in job.waiting:
            attempt = job.group.queue, _shape_of(pod)
            if (only_minimum and not job.is_starving) or attempt in hopeless:
                continue
            if self.policy.may_reclaim(job.group.queue, pod.request):
                if made := self._make_room(pod, job.group.queue):
                    moves += made
                elif moves:
                    hopeless = hopeless | {attempt}
                else:
                    hopeless.add(attempt)
        if job.is_starving:
            for pod, node, sign in reversed(moves):
                self._move(pod, node, -sign)
                if sign < 0:
                    self._evictable[node][pod.key] = pod
        else:
            self.evictions += [(pod, job.group) for pod, _, sign in moves if sign < 0]
        return False

    def _make_room(self, pod: Pod, queue: str) -> list[tuple[Pod, str, int]]:
        verdicts: dict[object, bool] = {}

        def may_lose(other: Pod) -> bool:
            """Judging each kind of pod once spares most Nodes the whole choice of victims."""
            own = self.job_of(other).group.queue
            if own == queue or self._config.overriding_plugins:
                return own != queue
            if (kind := (own, *other.request.items())) not in verdicts:
                verdicts[kind] = bool(self.policy.victims(queue, pod.request, [(other, own)]))
            return verdicts[kind]

        # Volcano has no fixed order of Nodes. The search goes on from the last one cleared.
        for at, node in chain(self._nodes_for(pod, self._cleared), self._nodes_for(pod)):
            if not (others := list(filter(may_lose, self._evictable[node.name].values()))):
                continue
            victims = self.victims(queue, pod.request, others)
            room = total([self._free[node.name], *(victim.request for victim in victims)])
            if remainder(remainder(pod.request, {}), room):
                continue
            moves, self._cleared = [], at
            for victim in victims:
                if not self._fits(pod, node.name):
                    self._move(self._evictable[node.name].pop(victim.key), node.name, -1)
                    moves.append((victim, node.name, -1))
            self._move(pod, node.name, 1)
            return [*moves, (pod, node.name, 1)]
        return []

    def evictable(self) -> Iterator[Pod]:
        """The running pods that neither they nor their queues exempt from reclaim."""
        return (pod for pods in self._evictable.values() for pod in pods.values())

    def victims(self, queue: str, request: Resources, candidates: list[Pod]) -> list[Pod]:
        """Those that a pod of `queue` may evict, the first to go first."""

        def rank(pod: Pod) -> tuple[object, ...]:
            own = self.job_of(pod).group.queue
            kinship = len(set(self.policy.path(own)) & set(self.policy.path(queue)))
            return kinship, self.policy.share(own), self._job_rank(self.job_of(pod)), pod.key

        candidates = sorted(candidates, key=rank, reverse=True)
        for tier in self._config.victim_tiers:
            agreed = [{p.key for p in self._chosen(n, queue, request, candidates)} for n in tier]
            if victims := [pod for pod in candidates if all(pod.key in each for each in agreed)]:
                return victims
        return []

    def _chosen(self, plugin: str, queue: str, request: Resources, pods: list[Pod]) -> list[Pod]:
        if plugin in ("capacity", "proportion"):
            queued = ((pod, self.job_of(pod).group.queue) for pod in pods)
            return self.policy.victims(queue, request, queued)
        if plugin == "gang":
            taken: Counter[Job] = Counter()
            spare = []
            for pod in pods:
                taken[job := self.job_of(pod)] += 1
                spare += [pod] if job.ready - taken[job] >= job.group.min_member else []
            return spare
        return [pod for pod in pods if not (plugin == "conformance" and pod.critical)]


def _shape_of(pod: Pod) -> object:
    return frozenset(pod.request.items()), frozenset(pod.selector.items())


def _phase_of(job: Job) -> str:
    """Waiting pods do not count, so a PodGroup can be Completed and still have one."""
    scheduled = [pod for pod in job.pods if not pod.waits]
    if len(scheduled) >= job.group.min_member:
        return "Completed" if all(pod.finished for pod in scheduled) else "Running"
    return "Inqueue" if job.phase == "Inqueue" else "Pending"
