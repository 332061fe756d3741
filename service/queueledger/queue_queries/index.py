"""The in-memory index of one cluster's queues and PodGroups."""

from collections.abc import Iterable, Mapping
from operator import itemgetter

from sortedcontainers import SortedList

from queueledger.domain.queues.load_tree import LoadTree, QueueLoad
from queueledger.domain.queues.pending_order import PodGroupEntry, PodGroupView, WaitingLines
from queueledger.domain.queues.queue_nodes import QueueDefinition, QueueRecord
from queueledger.domain.queues.references import QueueRef
from queueledger.store.queue_stats import QueueStats


class QueueIndex:
    def __init__(self) -> None:
        self.tree = LoadTree()
        self.lines = WaitingLines(self.tree)
        self.stats: dict[str, Mapping[str, QueueStats]] = {}
        """By namespace, then the queue that its workloads name."""
        self._by_name = SortedList()
        self._by_namespace: dict[str, dict[str, PodGroupEntry]] = {}

    def groups_in(self, namespace: str) -> Iterable[PodGroupEntry]:
        return self._by_namespace.get(namespace, {}).values()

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
                        self.tree.add_load(namespace, queue, load, sign)

    def replace_queues(self, names: Iterable[tuple[str, str]], live: Iterable[QueueRecord]) -> None:
        """Of `names`, those that are not in `live` have been removed."""
        changes: dict[str, QueueDefinition | None] = {str(QueueRef(*each)): None for each in names}
        definitions = ((record.created, QueueDefinition.of(record)) for record in live)
        # If a removal was missed, two live records share a name. The newer one counts.
        for _, definition in sorted(definitions, key=itemgetter(0)):
            changes[definition.node.name] = definition
        self.lines.requeue(self.tree.update(changes))

    def remove_groups(self, names: Iterable[tuple[str, str]]) -> None:
        for namespace, name in names:
            for group in self.groups_named(name, [namespace]):
                self._by_name.remove(group)
                del self._by_namespace[namespace][group.uid]
                if not self._by_namespace[namespace]:
                    del self._by_namespace[namespace]
                self.lines.remove(group)
                self._reserve(group, -1)

    def add_groups(self, groups: Iterable[PodGroupView]) -> None:
        for group in map(PodGroupEntry.of, groups):
            self._by_name.add(group)
            self._by_namespace.setdefault(group.namespace, {})[group.uid] = group
            self.lines.add(group)
            self._reserve(group, 1)

    def _reserve(self, group: PodGroupEntry, sign: int) -> None:
        if group.admitted:
            load = QueueLoad(admitted=group.admitted)
            self.tree.add_load(group.namespace, group.queue, load, sign)
