"""What one caller may see of the tree and of the PodGroups in it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from queueledger.domain.accounting.holdings import TenantScope
from queueledger.domain.accounting.records import Record
from queueledger.domain.instants import Instant
from queueledger.domain.queues.load_tree import LoadTree
from queueledger.domain.queues.model import ACTIVE_GROUP_PHASES
from queueledger.domain.queues.pending_order import PodGroupEntry
from queueledger.domain.queues.queue_nodes import QueueNode
from queueledger.domain.queues.tree import QueueTree


@dataclass(frozen=True)
class TenantFilter:
    """A tenant's namespaces, and since when each one's objects are the tenant's."""

    namespace_created: Mapping[str, Instant]
    tenant_since: Mapping[str, Instant]

    @classmethod
    def of(cls, scopes: Mapping[str, TenantScope], namespaces: Iterable[Record]) -> Self:
        """Leaves out a namespace if the ledger has not yet recorded its current tenant."""
        created, since = {}, {}
        for namespace in namespaces:
            tenant = namespace.tenancies[-1][1].tenant
            if scopes.get(namespace.name) != (namespace.cluster, namespace.uid, tenant):
                continue
            created[namespace.name] = since[namespace.name] = namespace.created
            previous = namespace.tenancies[0][1].tenant
            for at, tenancy in namespace.tenancies:
                if tenancy.tenant != previous:
                    since[namespace.name], previous = at, tenancy.tenant
        return cls(created, since)

    def sees(self, group: PodGroupEntry, *, holds: bool) -> bool:
        """An earlier tenant's PodGroup passes to this one as soon as this one pays for it.

        `holds` says whether it has a pod on a node.
        """
        if (since := self.tenant_since.get(group.namespace)) is None:
            return False
        if group.created >= since:
            return True
        is_charged = holds or group.phase in ACTIVE_GROUP_PHASES or group.completed >= since
        return is_charged and group.created >= self.namespace_created[group.namespace]

    def own_queues(self, tree: LoadTree) -> set[str]:
        """A NamespaceQueue passes to a new tenant with its namespace, as its charges do."""
        return {
            node.name
            for namespace, since in self.namespace_created.items()
            for node in tree.in_namespace(namespace)
            if node.created is not None and node.created >= since
        }


def with_ancestors(tree: LoadTree, names: Iterable[str]) -> QueueTree[QueueNode]:
    """The part of the tree that holds these queues and their ancestors."""
    # A tenant can name any parent. Only a granted one is revealed.
    granted = QueueTree(tree.nodes, lambda node: node.parent if node.in_force else "")
    found = {each for name in names for each in granted.path(name) if each in tree.nodes}
    return QueueTree({name: tree.nodes[name] for name in found}, lambda node: node.parent)
