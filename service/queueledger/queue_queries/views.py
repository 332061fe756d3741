"""What one caller's query selects from the index."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from queueledger.domain.errors import InputError, NotFoundError
from queueledger.domain.quantities import Resources
from queueledger.domain.queues.display import fullness
from queueledger.domain.queues.headroom import HeadroomCalculator
from queueledger.domain.queues.load_tree import QueueLoad, display_order
from queueledger.domain.queues.model import counted_as
from queueledger.domain.queues.pending_order import PodGroupEntry, Ticket
from queueledger.domain.queues.queue_nodes import QueueNode
from queueledger.domain.queues.references import QueueRef
from queueledger.domain.queues.tree import QueueTree
from queueledger.domain.queues.visibility import TenantFilter, with_ancestors
from queueledger.queue_queries.index import QueueIndex
from queueledger.queue_queries.responses import QueueRow


class _Part(NamedTuple):
    """The part of the tree that a query covers."""

    tree: QueueTree[QueueNode]
    used: set[str] | None = None
    """For a tenant, the queues that it has or uses."""
    loads: dict[str, QueueLoad] | None = None
    """For a tenant, its own load on each."""


@dataclass(frozen=True)
class IndexView:
    index: QueueIndex
    tenant: TenantFilter | None
    """None for a caller who may see everything."""
    namespace: str
    """The query's `--namespace`. A tenant's filter has been narrowed to it already."""
    search: str = ""
    """The query's `--search`, in lower case."""

    def queue_rows(
        self,
        queue: str,
        start: int,
        end: int,
        free: Resources,
        fullest_in: Collection[str] | None = None,
    ) -> tuple[int, list[QueueRow]]:
        """The number of rows, and one page of them. `free` is that of all Nodes.

        With `fullest_in` they go by how full they are of those resources, or of any if it is empty.
        """
        tree, headroom = self.index.tree, HeadroomCalculator(self.index.tree)
        part, used, loads = self._part()
        depths = tree.depths() if part is tree else display_order(part)
        names = self.subtree(part, queue) if queue else list(depths)
        if loads is not None:
            loads = _with_descendants(part, depths, loads)
        if self.search:
            found = self._matching_queues(part)
            if fullest_in is None:
                found = {each for name in found for each in part.path(name)}
            names = [name for name in names if name in found]
        if fullest_in is not None:
            held = tree.loads if loads is None else loads

            def fullest(name: str) -> tuple[bool, Fraction | float]:
                capability = tree.nodes[name].limits.capability
                share = fullness(held[name].allocated, capability, fullest_in)
                return share is None, -(share or 0)

            names.sort(key=fullest)
        rows = [
            QueueRow.of(
                tree,
                node,
                depths[node.name],
                headroom.of(node)
                if node.in_force and (used is None or node.name in used)
                else None,
                free,
                None if loads is None else loads[node.name],
            )
            for node in map(tree.nodes.__getitem__, names[start:end])
        ]
        return len(names), rows

    def waiting(self, queue: str, start: int, end: int) -> tuple[int, list[Ticket]]:
        """The number of waiting PodGroups, and one page of them."""
        tree, lines = self.index.tree, self.index.lines
        if not (self.tenant or self.namespace or self.search):
            return lines.page(start, end, set(self.subtree(tree, queue)) if queue else None)
        tickets = list(filter(None, map(lines.ticket, self._own_groups())))
        if queue and self.tenant:
            used = self.tenant.own_queues(tree) | {each.known_queue for each in tickets}
            part = with_ancestors(tree, used)
            # Another tenant's queue, a missing one and an empty one must all look the same.
            top = self._resolve(queue, part.queues)
            below = set(part.subtree(top) if top else ())
        elif queue:
            below = set(self.subtree(tree, queue))
        found = [each for each in tickets if not queue or lines.queue_name(each.group) in below]
        if self.search:
            found = [
                each
                for each in found
                if self._is_match(each.group) or self.search in lines.queue_name(each.group)
            ]
        return len(found), lines.in_order(found)[start:end]

    def find_group(self, name: str) -> PodGroupEntry:
        """`name` is a PodGroup's, its Job's, or that of one of its pods."""
        found = list(filter(self.sees, self.index.groups_named(name, self._namespaces())))
        found = found or list(filter(self.sees, self.index.groups_of_job(name)))
        if not found:
            named = self.index.groups_with_pod(name, self._namespaces())
            groups = (each for ns, group in named for each in self.index.groups_named(group, [ns]))
            found = list(filter(self.sees, groups))
        if not found:
            where = f'namespace "{self.namespace}"' if self.namespace else "a namespace you may see"
            raise NotFoundError(
                f'there is no PodGroup or Job "{name}" in {where}, and no pod of that name has a '
                "PodGroup; `queueledger pending` lists those that are waiting"
            )
        if len(names := sorted({f"{group.namespace}/{group.name}" for group in found})) > 1:
            examples = " or ".join(f'"{each}"' for each in names[:3])
            raise InputError(f'"{name}" matches several PodGroups; name one, such as {examples}')
        return max(found, key=lambda group: group.created)

    def matches(self) -> tuple[set[str], dict[tuple[str, str], str]]:
        """The queues that `search` names, and its jobs' latest phases, by job and namespace."""
        groups = sorted(filter(self._is_match, self._own_groups()), key=lambda each: each.created)
        return (
            {name for name in self._part().tree.queues if self.search in name.lower()},
            {(each.job or each.name, each.namespace): each.phase or "Pending" for each in groups},
        )

    def sees(self, group: PodGroupEntry) -> bool:
        if self.tenant:
            return self.tenant.sees(group, holds=bool(self.index.pods_of(group).on_nodes))
        return self.namespace in ("", group.namespace)

    def _namespaces(self) -> Collection[str] | None:
        """Those that the query covers. None for all."""
        if self.tenant:
            return self.tenant.tenant_since
        return [self.namespace] if self.namespace else None

    def _own_groups(self) -> Iterator[PodGroupEntry]:
        return filter(self.sees, self.index.groups_among(self._namespaces()))

    def _is_match(self, group: PodGroupEntry) -> bool:
        """By its job's name, or the whole of its own, since any digit is in some UID."""
        job = f"{group.namespace}/{group.job or group.name}"
        return self.search in job or self.search.rpartition("/")[2] == group.name

    def _matching_queues(self, part: QueueTree[QueueNode]) -> set[str]:
        """Those that `search` names, and those that hold a job that it names."""
        groups = filter(self._is_match, self._own_groups())
        used = set(map(self.index.lines.queue_name, groups))
        return {name for name in part.queues if name in used or self.search in name.lower()}

    def _part(self) -> _Part:
        tree = self.index.tree
        if self.tenant:
            loads = self._tenant_loads(self.tenant)
            used = self.tenant.own_queues(tree) | {n for n in loads if not tree.nodes[n].namespace}
            return _Part(with_ancestors(tree, used), used, loads)
        if namespace := self.namespace:
            named = (n for n in self.index.stats.get(namespace, ()) if tree.queue_of(namespace, n))
            own = (node.name for node in tree.in_namespace(namespace))
            return _Part(with_ancestors(tree, [*named, *own]))
        return _Part(tree)

    def _tenant_loads(self, tenant: TenantFilter) -> dict[str, QueueLoad]:
        """Counts only the PodGroups that the tenant may see, but every pod that it pays for."""
        tree = self.index.tree
        loads: dict[str, QueueLoad] = defaultdict(QueueLoad)
        for namespace in tenant.tenant_since:
            for queue, stats in self.index.stats.get(namespace, {}).items():
                if stats.allocated and (node := tree.queue_of(namespace, queue)):
                    loads[node.name].add(QueueLoad(allocated=stats.allocated))
        for group in self._own_groups():
            if node := tree.queue_of(group.namespace, group.queue):
                load = QueueLoad(
                    {counted_as(group.phase): 1}, admitted=self.index.demand(group).reserved
                )
                loads[node.name].add(load)
        return loads

    def subtree(self, part: QueueTree[QueueNode], queue: str) -> list[str]:
        if top := self._resolve(queue, part.queues):
            return part.subtree(top)
        raise NotFoundError(
            f'there is no queue "{queue}" that you may see; `queueledger queues` lists them'
        )

    def _resolve(self, text: str, visible: Collection[str]) -> str | None:
        """The ledger name of a visible queue, from any spelling."""
        # A listed name always works, even in a namespace that is called `cluster`.
        if text in visible:
            return text
        name = str(QueueRef.from_user(text, self.namespace, map(QueueRef.from_ledger, visible)))
        return name if name in visible else None


def _with_descendants(
    part: QueueTree[QueueNode], depths: dict[str, int], loads: dict[str, QueueLoad]
) -> dict[str, QueueLoad]:
    sums = {name: loads.get(name, QueueLoad()) for name in depths}
    for name, depth in reversed(depths.items()):
        if depth and part.queues[name].in_force:
            sums[part.parent(name)].add(sums[name])
    return sums
