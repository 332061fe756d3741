"""Derives holdings from records: which tenant, queue and job is charged for each second.

A holder's holdings are a pure function of its own record and those of its Namespace, its
PodGroup, its node, its ResourceClaims and its child queues. When one of these changes, they are
derived again.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import pairwise
from operator import itemgetter

import msgspec

from queueledger.domain.accounting.capacity import CAPACITY_KINDS, Capacity, capacity_context
from queueledger.domain.accounting.facts import (
    ImportFact,
    NamespaceFact,
    NamespaceQueueFact,
    NodeClassFact,
    NodeFact,
    PodFact,
    PodGroupFact,
)
from queueledger.domain.accounting.held_resources import Stretch, stretches_of
from queueledger.domain.accounting.holdings import (
    END_REASON_LABEL,
    NO_JOB,
    POD_LABEL_PREFIX,
    USER_LABEL,
    Account,
    Basis,
    Holding,
    Origin,
    TenantScope,
)
from queueledger.domain.accounting.pod_lifecycle import bound_at, pod_interval
from queueledger.domain.accounting.records import (
    ARCHIVE,
    CLAIM_USE,
    RESERVATION,
    Level,
    Record,
    RecordSelector,
    Tenancy,
    Timeline,
    changes_within,
    put,
    value_at,
)
from queueledger.domain.accounting.resource_claims import Claims, claim_context, uses_claims
from queueledger.domain.accounting.supply import is_archive
from queueledger.domain.instants import CLOCK_SKEW_SECONDS, FOREVER, Instant
from queueledger.domain.quantities import Resources, remainder
from queueledger.domain.queues.references import NO_QUEUE

HOLDER_KINDS = (PodFact.kind, PodGroupFact.kind, NamespaceQueueFact.kind, ImportFact.kind, ARCHIVE)

MAX_POD_MOVES = 64
"""The most changes of queue that apply to one pod. After that it stays in the last queue."""

_NO_QUEUES: Timeline[str] = [(0, NO_QUEUE)]


class _HoldingTemplate(msgspec.Struct, gc=False):
    """What all of one holder's holdings have in common."""

    holder: Record
    basis: Basis
    job: str
    workload: str = ""
    node_class: str = ""
    group: Record | None = None
    """A pod's PodGroup."""


def context_needed(holders: Iterable[Record]) -> list[RecordSelector]:
    """The records that the holders' holdings depend on."""
    needed: dict[tuple[str, str, str, str | None], Instant] = {}

    def need(cluster: str, namespace: str, kind: str, link: str | None, since: Instant) -> None:
        key = cluster, namespace, kind, link
        needed[key] = min(since, needed.get(key, FOREVER))

    for holder in holders:
        for selection in capacity_context(holder):
            need(*selection)
        if not holder.levels:
            continue
        cluster, namespace = holder.cluster, holder.namespace
        needed[cluster, namespace, NamespaceFact.kind, ""] = 0
        if holder.group:
            need(cluster, namespace, PodGroupFact.kind, holder.group, holder.created)
        elif holder.kind == NamespaceQueueFact.kind:
            need(cluster, namespace, holder.kind, None, holder.created)
        if holder.unclassed_node:
            needed[cluster, "", NodeClassFact.kind, holder.unclassed_node] = 0
        if uses_claims(holder):
            for selection in claim_context(holder):
                need(*selection)
    return [RecordSelector(*key, since) for key, since in needed.items()]


class Attribution:
    """Derives holdings, given at least the records that `context_needed` asked for."""

    def __init__(self, context: Iterable[Record]) -> None:
        self._namespaces: dict[tuple[str, str], list[Record]] = defaultdict(list)
        self._groups: dict[tuple[str, str, str], list[Record]] = defaultdict(list)
        self._children: dict[tuple[str, str], list[Record]] = defaultdict(list)
        self._nodes: dict[tuple[str, str], list[Record]] = defaultdict(list)
        self._claims = Claims()
        self._capacity = Capacity(self._claims)
        for record in sorted(context, key=lambda r: (r.created, r.until, r.uid)):
            if record.kind == PodGroupFact.kind:
                self._groups[record.cluster, record.namespace, record.name].append(record)
            elif record.kind == NamespaceFact.kind:
                self._namespaces[record.cluster, record.namespace].append(record)
            elif record.kind == NamespaceQueueFact.kind:
                for parent in {level.queue for _, level in record.levels}:
                    self._children[record.cluster, parent].append(record)
            elif record.kind in CAPACITY_KINDS:
                self._capacity.add(record)
                if record.kind == NodeClassFact.kind and not is_archive(record):
                    self._nodes[record.cluster, record.name].append(record)
            elif record.kind in (RESERVATION, CLAIM_USE):
                self._claims.add(record)

    def holdings_of(self, holder: Record) -> list[Holding]:
        if holder.kind == NodeFact.kind:
            return self._capacity.of_node(holder)
        if not holder.levels:
            return []
        match holder.fact:
            case PodFact():
                allocated = self._allocated(holder)
                return allocated + self._capacity.of_pod(holder, allocated)
            case ImportFact() as fact:
                return self._imported(holder, fact)
            case PodGroupFact():
                levels = holder.levels
                template = _HoldingTemplate(holder, Basis.RESERVED, holder.job, holder.workload)
            case _:
                levels = self._own_guarantee(holder)
                template = _HoldingTemplate(holder, Basis.GUARANTEED, NO_JOB)
        return [
            holding
            for stretch in _without_unsure(
                stretches_of(levels, 0, FOREVER, False), self._namespace_record(holder)
            )
            for holding in self._split(template, stretch, [(0, stretch[2].queue)])
        ]

    def scope_of(self, record: Record, at: Instant) -> TenantScope:
        uid, tenancies = self._namespace_of(record)
        return TenantScope(record.cluster, uid, value_at(tenancies, at).tenant)

    def handovers(self, record: Record) -> list[Instant]:
        """When its namespace passed to another tenant."""
        _, tenancies = self._namespace_of(record)
        return [at for (_, old), (at, new) in pairwise(tenancies) if old.tenant != new.tenant]

    def _allocated(self, pod: Record) -> list[Holding]:
        start, end, is_estimated = pod_interval(pod)
        node_class = self._node_class_of(pod) if pod.unclassed_node else pod.node_class
        template = _HoldingTemplate(
            pod, Basis.ALLOCATED, pod.job or NO_JOB, pod.workload, node_class
        )
        queues = _NO_QUEUES
        if group := self._group_of(pod):
            template.group, template.job, queues = group, group.job, group.queues
            if pod.workload and not pod.job:  # It has no controller, so its PodGroup owns it.
                template.workload = group.workload
            if len(queues) > MAX_POD_MOVES:
                first = bisect_right(queues, start, key=itemgetter(0))
                queues = queues[max(first - 1, 0) : first + MAX_POD_MOVES]
            joined = max(group.created, pod.group_named)
            if pod.rules > 1 and joined > max(bound_at(pod), pod.stamped):
                # Or a tenant could move the pod's past to a cheaper queue.
                later = [each for each in queues if each[0] > joined]
                queues = [*_NO_QUEUES, (joined, value_at(queues, joined)), *later]
        stretches: Iterable[Stretch] = stretches_of(pod.levels, start, end, is_estimated)
        if uses_claims(pod):
            stretches = self._claims.with_devices(pod, stretches)
        holdings = []
        stretches = _without_unsure(stretches, self._namespace_record(pod))
        for stretch in _without_unsure(stretches, group):
            holdings += self._split(template, stretch, queues)
        return holdings

    def _imported(self, row: Record, fact: ImportFact) -> list[Holding]:
        resources = row.levels[0][1].resources
        if fact.start >= fact.end or not resources:
            return []
        uid, tenancies = self._namespace_of(row)
        cuts = [] if fact.tenant else changes_within(tenancies, fact.start, fact.end)
        holdings = []
        for start, end in pairwise([fact.start, *cuts, fact.end]):
            tenant = fact.tenant or value_at(tenancies, start).tenant
            place = row.cluster, tenant, row.namespace, uid, fact.queue, fact.node_class
            account = Account(*place, Basis.ALLOCATED, Origin.IMPORTED)
            holdings.append(Holding(account, start, end, row.name, resources, {}))
        return holdings

    def _split(
        self, template: _HoldingTemplate, stretch: Stretch, queues: Timeline[str]
    ) -> list[Holding]:
        """Split an interval into holdings wherever its tenant, queue or labels changed."""
        start, end, level, origin = stretch
        holder, group = template.holder, template.group
        uid, tenancies = self._namespace_of(holder)
        cuts = {*changes_within(tenancies, start, end), *changes_within(queues, start, end)}
        for labelled in (holder, group):
            if labelled and labelled.relabels:
                cuts.update(changes_within(labelled.relabels, start, end))
        holdings = []
        for first, last in pairwise([start, *sorted(cuts), end]):
            tenancy = value_at(tenancies, first)
            account = Account(
                holder.cluster,
                tenancy.tenant,
                holder.namespace,
                uid,
                value_at(queues, first),
                template.node_class,
                template.basis,
                origin if last == end else Origin.OBSERVED,
            )
            labels = _labels(template, tenancy, first)
            held = Holding(account, first, last, template.job, level.resources, labels)
            held.workload = template.workload
            if group:
                held.quota_offset = holder.quota_offset
            holdings.append(held)
        return holdings

    def _node_class_of(self, pod: Record) -> str:
        """The class that its node had at binding or, if it had none yet, the first that it got."""
        bound, candidates = bound_at(pod), self._nodes[pod.cluster, pod.unclassed_node]
        earlier = [node for node in candidates if node.created <= bound]
        latest = min(pod.until, bound + CLOCK_SKEW_SECONDS)
        node = (
            earlier[-1] if earlier else next((n for n in candidates if n.created <= latest), None)
        )
        return value_at(node.node_classes, bound) if node and node.node_classes else ""

    def _namespace_of(self, holder: Record) -> tuple[str, Timeline[Tenancy]]:
        if namespace := self._namespace_record(holder):
            return namespace.uid, namespace.tenancies
        return "", [(0, Tenancy(holder.namespace, {}))]

    def _namespace_record(self, holder: Record) -> Record | None:
        """The Namespace of that name which the holder was created in."""
        candidates = self._namespaces[holder.cluster, holder.namespace]
        for namespace in reversed(candidates):
            if namespace.created <= holder.created:
                return namespace
        if candidates and candidates[0].created <= holder.created + CLOCK_SKEW_SECONDS:
            return candidates[0]
        return None

    def _group_of(self, pod: Record) -> Record | None:
        """The PodGroup of that name alive when the pod was created, else the first after it.

        From rules 2, one that replaced it before binding counts instead: that one admitted the pod.
        """
        chosen, admitted = None, bound_at(pod) if pod.rules > 1 else pod.created
        for group in self._groups[pod.cluster, pod.namespace, pod.group]:
            if group.until < pod.created or group.created > pod.until:
                continue
            if chosen is None or group.created <= admitted or chosen.until == pod.created:
                chosen = group
            else:
                break
        return chosen

    def _own_guarantee(self, queue: Record) -> Timeline[Level]:
        """A NamespaceQueue's grant less its children's, which they are charged for themselves."""
        name = f"{queue.namespace}/{queue.name}"
        children = [
            child
            for child in self._children[queue.cluster, name]
            if child.uid != queue.uid and child.until >= queue.created
        ]
        first = queue.levels[0][0]
        changes: dict[Instant, Counter[str]] = defaultdict(Counter)
        for child in children:
            before: Resources = {}
            for at, level in child.levels:
                change = changes[max(at, first)]
                change.subtract(before)
                change.update(before := level.resources if level.queue == name else {})
        estimates = {at for at, level in queue.levels if level.estimated}
        own: Timeline[Level] = []
        taken: Counter[str] = Counter()
        for at in sorted({*changes, *(at for at, _ in queue.levels)}):
            taken.update(changes.get(at))
            left = remainder(value_at(queue.levels, at).resources, taken)
            put(own, at, Level(left, name, at in estimates))
        return own


def _labels(template: _HoldingTemplate, tenancy: Tenancy, at: Instant) -> dict[str, str]:
    """The Namespace's labels are an administrator's, so they win over a tenant's."""
    own: dict[str, str] = {}
    for each in (template.group, template.holder):
        if each:
            own |= value_at(each.relabels, at) if each.relabels else each.labels
    if template.workload and own and tenancy.labels:
        own |= {POD_LABEL_PREFIX + key: own[key] for key in tenancy.labels if key in own}
    if user := template.holder.user:
        own[USER_LABEL] = user
    if reason := template.holder.end_reason:
        own[END_REASON_LABEL] = reason
    return own | tenancy.labels


def _without_unsure(stretches: Iterable[Stretch], payer: Record | None) -> Iterable[Stretch]:
    """Nobody is charged while it is unknown which of two tenants or queues was in force."""
    if payer is None or not payer.unsure:
        return stretches
    sure = []
    for start, end, level, origin in stretches:
        for first, last in payer.unsure:
            if first < end and start < last:
                sure.append((start, first, level, Origin.ESTIMATED))
                start = last
        sure.append((start, end, level, origin))
    return [stretch for stretch in sure if stretch[0] < stretch[1]]
