"""What one caller may see of the tree and of the PodGroups in it."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

from queueledger.domain.accounting.holdings import TenantScope
from queueledger.domain.accounting.records import Record
from queueledger.domain.instants import Instant
from queueledger.domain.queues.headroom import HeadroomTree, QueueNode, depth_first
from queueledger.domain.queues.pending_order import PodGroupView

_NAME = re.compile(r"[a-z0-9](?:[a-z0-9./-]*[a-z0-9])?")


@dataclass(frozen=True)
class TenantFilter:
    """A tenant's. By namespace, when it was made and when its present tenant took it."""

    made: Mapping[str, Instant]
    taken: Mapping[str, Instant]

    @classmethod
    def of(cls, tenures: Mapping[str, TenantScope], namespaces: Iterable[Record]) -> Self:
        """Leaves out a namespace whose present tenure the ledger has yet to hear of."""
        made, taken = {}, {}
        for namespace in namespaces:
            tenant = namespace.tenancies[-1][1].tenant
            if tenures.get(namespace.name) != (namespace.cluster, namespace.uid, tenant):
                continue
            made[namespace.name] = taken[namespace.name] = namespace.created
            previous = namespace.tenancies[0][1].tenant
            for at, tenancy in namespace.tenancies:
                if tenancy.tenant != previous:
                    taken[namespace.name], previous = at, tenancy.tenant
        return cls(made, taken)

    def sees(self, group: PodGroupView) -> bool:
        return group.namespace in self.taken and group.created >= self.taken[group.namespace]

    def owns(self, namespace: str, created: Instant) -> bool:
        """A NamespaceQueue passes to a new tenant with its namespace, as its charges do."""
        return namespace in self.made and created >= self.made[namespace]


def part_of(tree: HeadroomTree, own: Collection[str]) -> dict[str, QueueNode]:
    """Copies of these queues and their ancestors, depth first."""
    part: dict[str, QueueNode] = {}
    for name in own:
        while name in tree.nodes and name not in part:
            node = part[name] = replace(tree.nodes[name])
            # Merely naming a parent, without being let in, does not show it.
            name = node.parent if node.in_force else name
    return {node.name: node for node in depth_first(part)}


def redact(message: str, tree: HeadroomTree, namespace: str | None) -> str:
    """A message of Volcano's without mirrors' names, or other queues than this namespace's."""

    def rename(word: re.Match[str]) -> str:
        node = tree.nodes.get(tree.mirrors.get(word[0], word[0]))
        if node is None or not node.namespace:
            return word[0]
        return node.name if namespace in (None, node.namespace) else "another queue"

    return _NAME.sub(rename, message)
