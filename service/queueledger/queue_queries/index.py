"""The in-memory index of one cluster's queues, PodGroups, pods and Nodes."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from operator import itemgetter

from sortedcontainers import SortedList

from queueledger.domain.quantities import NANO
from queueledger.domain.queues.admission_pass import MAX_WAITING, corrected_order
from queueledger.domain.queues.group_pods import (
    NO_PODS,
    PODS,
    Demand,
    GroupPods,
    PodView,
    Shape,
    demand_of,
)
from queueledger.domain.queues.load_tree import LoadTree, QueueLoad
from queueledger.domain.queues.node_room import NodeRoom, NodeState
from queueledger.domain.queues.pending_order import (
    PodGroupEntry,
    PodGroupView,
    Priorities,
    WaitingLines,
)
from queueledger.domain.queues.queue_nodes import QueueDefinition, QueueRecord
from queueledger.domain.queues.references import QueueRef
from queueledger.domain.queues.scheduler_plugins import SchedulerPlugins
from queueledger.domain.queues.shortages import ShortageFinder
from queueledger.store.queue_stats import QueueStats

Names = Iterable[tuple[str, str]]
"""Namespaces and names."""


class QueueIndex:
    """Call `settle` after any change."""

    def __init__(self) -> None:
        self.tree = LoadTree()
        self.lines = WaitingLines(self.tree)
        self.nodes = NodeRoom()
        self.stats: dict[str, Mapping[str, QueueStats]] = {}
        """By namespace, then the queue that its workloads name."""
        self._by_name = SortedList()
        self._by_namespace: dict[str, dict[str, PodGroupEntry]] = {}
        self._pods: dict[str, dict[str, GroupPods]] = {}
        """By namespace, then the name of the PodGroup, which need not exist."""
        self._unbound: dict[str, dict[str, str]] = {}
        """By namespace and name, the PodGroup of each pod that has no Node."""
        self._ungrouped: dict[str, tuple[str, Shape]] = {}
        """By UID, where each pod without a PodGroup takes room."""
        self._new_loads: dict[tuple[str, str], QueueLoad] = defaultdict(QueueLoad)

    def groups_in(self, namespace: str) -> Iterable[PodGroupEntry]:
        return self._by_namespace.get(namespace, {}).values()

    def groups_among(self, namespaces: Iterable[str] | None) -> Iterator[PodGroupEntry]:
        """None means every namespace."""
        chosen = self._by_namespace if namespaces is None else namespaces
        return chain.from_iterable(map(self.groups_in, chosen))

    def groups_named(self, name: str, namespaces: Iterable[str] | None) -> list[PodGroupEntry]:
        """None searches every namespace."""
        if namespaces is None:
            return list(self._by_name.irange((name,), (f"{name}\0",)))
        between = self._by_name.irange
        return [
            group for each in namespaces for group in between((name, each), (name, f"{each}\0"))
        ]

    def groups_of_job(self, job: str) -> list[PodGroupEntry]:
        """Volcano names a Job's PodGroup `<job>-<uid>`."""
        prefixed = self._by_name.irange((f"{job}-",), (f"{job}.",))
        return [group for group in prefixed if group.job == job]

    def groups_with_pod(self, pod: str, namespaces: Iterable[str] | None) -> list[tuple[str, str]]:
        """The names of the PodGroups that have a pod of this name. It reads all in `namespaces`."""
        return [
            (namespace, group)
            for namespace in (self._pods if namespaces is None else namespaces)
            for group, pods in self._pods.get(namespace, {}).items()
            if "/" not in pod and pods.has(pod)
        ]

    def former_groups(self, pods: Names) -> Names:
        """The PodGroups that these pods may have left. Only an unbound pod can change its group."""
        for namespace, pod in pods:
            if group := self._unbound.get(namespace, {}).get(pod):
                yield namespace, group

    def pods_of(self, group: PodGroupEntry) -> GroupPods:
        return self._pods.get(group.namespace, {}).get(group.name, NO_PODS)

    def demand(self, group: PodGroupEntry) -> Demand:
        pods = self.pods_of(group)
        return demand_of(group.gang, group.phase, pods.bound, pods.succeeded, pods.waiting)

    def configure(self, plugins: SchedulerPlugins, priorities: Priorities) -> None:
        self.tree.plugins = plugins
        self.lines.reconfigure(priorities)

    def replace_stats(
        self, namespaces: Iterable[str], stats: Mapping[str, Mapping[str, QueueStats]]
    ) -> None:
        for namespace in namespaces:
            old, new = self.stats.pop(namespace, {}), stats.get(namespace, {})
            if new:
                self.stats[namespace] = new
            for sign, queues in ((-1, old), (1, new)):
                for queue, each in queues.items():
                    if old.get(queue) != new.get(queue):
                        load = QueueLoad(each.counts, each.allocated)
                        self._new_loads[namespace, queue].add(load, sign)

    def replace_queues(self, names: Names, live: Iterable[QueueRecord]) -> None:
        """Of `names`, those that are not in `live` have been removed."""
        changes: dict[str, QueueDefinition | None] = {str(QueueRef(*each)): None for each in names}
        definitions = ((record.created, QueueDefinition.of(record)) for record in live)
        # If a removal was missed, two live records share a name. The newer one counts.
        for _, definition in sorted(definitions, key=itemgetter(0)):
            changes[definition.node.name] = definition
        self.lines.requeue(*self.tree.update(changes))

    def remove_groups(self, names: Names) -> None:
        """With their pods."""
        for namespace, name in names:
            for group in self.groups_named(name, [namespace]):
                self._by_name.remove(group)
                _discard(self._by_namespace, namespace, group.uid)
                self.lines.remove(group)
                self._add_load(group, self.demand(group), -1)
            pods = self._pods.get(namespace, {}).get(name, NO_PODS)
            _discard(self._pods, namespace, name)
            self.nodes.hold(pods.on_nodes, -1)
            for pod in pods.names.split("/"):
                if self._unbound.get(namespace, {}).get(pod) == name:
                    _discard(self._unbound, namespace, pod)

    def remove_ungrouped(self, uids: set[str]) -> None:
        self.nodes.hold(map(self._ungrouped.pop, self._ungrouped.keys() & uids), -1)

    def add_pods(self, pods: Iterable[PodView]) -> None:
        """Before their PodGroups are added."""
        by_group = defaultdict(list)
        for pod in pods:
            if pod.group:
                by_group[sys.intern(pod.namespace), sys.intern(pod.group)].append(pod)
            elif on_node := pod.on_node:
                self._ungrouped[pod.uid] = on_node
                self.nodes.hold([on_node], 1)
        for (namespace, group), members in by_group.items():
            of_namespace = self._pods.setdefault(namespace, {})
            old = of_namespace.get(group, NO_PODS)
            new = of_namespace[group] = old.plus(members)
            self.nodes.hold(new.on_nodes[len(old.on_nodes) :], 1)
            if unbound := {pod.name: group for pod in members if not pod.fact.node}:
                self._unbound.setdefault(namespace, {}).update(unbound)

    def add_groups(self, groups: Iterable[PodGroupView]) -> None:
        for group in map(PodGroupEntry.of, groups):
            self._by_name.add(group)
            self._by_namespace.setdefault(group.namespace, {})[group.uid] = group
            self.lines.add(group, demand := self.demand(group))
            self._add_load(group, demand, 1)

    def settle(self, nodes: Mapping[str, NodeState]) -> None:
        while self._new_loads:
            (namespace, queue), load = self._new_loads.popitem()
            self.tree.add_load(namespace, queue, load)
        self.nodes.update(nodes)
        self.lines.resize(self.nodes.size)
        self.lines.settle()
        if len(lines := self.lines) <= MAX_WAITING:
            _, tickets = lines.page(0, MAX_WAITING, None)
            lines.corrected = corrected_order(self.tree, self.shortages(), lines.order, tickets)

    def shortages(self) -> ShortageFinder:
        return ShortageFinder(self.tree, self.nodes, self.lines.order)

    def _add_load(self, group: PodGroupEntry, demand: Demand, sign: int) -> None:
        pods = demand.held.get(PODS, 0) // NANO
        if pods or demand.reserved or demand.requested:
            load = QueueLoad({}, {}, demand.reserved, demand.elastic, demand.requested, pods)
            self._new_loads[group.namespace, group.queue].add(load, sign)


def _discard[T](by_namespace: dict[str, dict[str, T]], namespace: str, key: str) -> None:
    if (inner := by_namespace.get(namespace)) is not None:
        inner.pop(key, None)
        if not inner:
            del by_namespace[namespace]
