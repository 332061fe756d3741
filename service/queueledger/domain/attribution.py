"""From records to holdings: whose each second was.

A holder's holdings are a pure function of its own record and those of its Namespace, its
PodGroup and its child queues. When one of these changes, they are derived again.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise

from queueledger.domain.facts import (
    ImportFact,
    NamespaceFact,
    NamespaceQueueFact,
    PodFact,
    PodGroupFact,
)
from queueledger.domain.holdings import NO_JOB, Account, Basis, Holding, Origin, Tenure
from queueledger.domain.instants import FOREVER, Instant
from queueledger.domain.lifecycles import CLOCK_SKEW_SECONDS, pod_interval
from queueledger.domain.quantities import Resources, remainder
from queueledger.domain.records import (
    ARCHIVE,
    Level,
    Record,
    Selection,
    Tenancy,
    Timeline,
    changes_within,
    put,
    value_at,
)
from queueledger.domain.references import NO_QUEUE

HOLDER_KINDS = (PodFact.kind, PodGroupFact.kind, NamespaceQueueFact.kind, ImportFact.kind, ARCHIVE)

Stretch = tuple[Instant, Instant, Level, Origin]

_NO_QUEUES: Timeline[str] = [(0, NO_QUEUE)]


def context_needed(holders: Iterable[Record]) -> list[Selection]:
    """The records that the holders' holdings depend on."""
    needed: dict[tuple[str, str, str, str | None], Instant] = {}
    key: tuple[str, str, str, str | None]
    for holder in holders:
        if not holder.levels:
            continue
        needed[holder.cluster, holder.namespace, NamespaceFact.kind, ""] = 0
        if holder.group:
            key = holder.cluster, holder.namespace, PodGroupFact.kind, holder.group
        elif holder.kind == NamespaceQueueFact.kind:
            key = holder.cluster, holder.namespace, holder.kind, None
        else:
            continue
        needed[key] = min(holder.created, needed.get(key, FOREVER))
    return [Selection(*key, since) for key, since in needed.items()]


class Attribution:
    """Derives holdings, given at least the records that `context_needed` asked for."""

    def __init__(self, context: Iterable[Record]) -> None:
        self._namespaces: dict[tuple[str, str], list[Record]] = defaultdict(list)
        self._groups: dict[tuple[str, str, str], list[Record]] = defaultdict(list)
        self._children: dict[tuple[str, str], list[Record]] = defaultdict(list)
        for record in sorted(context, key=lambda r: (r.created, r.until, r.uid)):
            if record.kind == PodGroupFact.kind:
                self._groups[record.cluster, record.namespace, record.name].append(record)
            elif record.kind == NamespaceFact.kind:
                self._namespaces[record.cluster, record.namespace].append(record)
            elif record.kind == NamespaceQueueFact.kind:
                for parent in {level.queue for _, level in record.levels}:
                    self._children[record.cluster, parent].append(record)

    def holdings_of(self, holder: Record) -> list[Holding]:
        if not holder.levels:
            return []
        match holder.fact:
            case PodFact():
                return self._allocated(holder)
            case ImportFact() as fact:
                return self._imported(holder, fact)
            case PodGroupFact():
                levels, basis, job = holder.levels, Basis.RESERVED, holder.job
            case _:
                levels, basis, job = self._own_guarantee(holder), Basis.GUARANTEED, NO_JOB
        stretches = _less(_stretches(levels, 0, FOREVER, False), self._home_of(holder))
        return [
            holding
            for start, end, level, origin in stretches
            for holding in self._split(
                holder, start, end, level, [(0, level.queue)], basis, origin, job, holder.labels
            )
        ]

    def tenure_of(self, record: Record, at: Instant) -> Tenure:
        uid, tenancies = self._namespace_of(record)
        return Tenure(record.cluster, uid, value_at(tenancies, at).tenant)

    def _allocated(self, pod: Record) -> list[Holding]:
        if group := self._group_of(pod):
            queues, job, labels = group.queues, group.job, group.labels | pod.labels
        else:
            queues, job, labels = _NO_QUEUES, NO_JOB, pod.labels
        holdings = []
        stretches = _less(_stretches(pod.levels, *pod_interval(pod)), self._home_of(pod))
        for start, end, level, origin in _less(stretches, group):
            holdings += self._split(
                pod, start, end, level, queues, Basis.ALLOCATED, origin, job, labels
            )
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
        self,
        holder: Record,
        start: Instant,
        end: Instant,
        level: Level,
        queues: Timeline[str],
        basis: Basis,
        origin: Origin,
        job: str,
        labels: dict[str, str],
    ) -> list[Holding]:
        """One stretch, cut wherever its tenant or queue changed."""
        uid, tenancies = self._namespace_of(holder)
        cuts = {*changes_within(tenancies, start, end), *changes_within(queues, start, end)}
        holdings = []
        for first, last in pairwise([start, *sorted(cuts), end]):
            tenancy = value_at(tenancies, first)
            account = Account(
                holder.cluster,
                tenancy.tenant,
                holder.namespace,
                uid,
                value_at(queues, first),
                holder.node_class,
                basis,
                origin if last == end else Origin.OBSERVED,
            )
            # The Namespace's labels are an administrator's, so they win over a tenant's.
            holdings.append(
                Holding(account, first, last, job, level.resources, labels | tenancy.labels)
            )
        return holdings

    def _namespace_of(self, holder: Record) -> tuple[str, Timeline[Tenancy]]:
        if home := self._home_of(holder):
            return home.uid, home.tenancies
        return "", [(0, Tenancy(holder.namespace, {}))]

    def _home_of(self, holder: Record) -> Record | None:
        """The Namespace of that name which the holder was created in."""
        namesakes = self._namespaces[holder.cluster, holder.namespace]
        for namespace in reversed(namesakes):
            if namespace.created <= holder.created:
                return namespace
        if namesakes and namesakes[0].created <= holder.created + CLOCK_SKEW_SECONDS:
            return namesakes[0]
        return None

    def _group_of(self, pod: Record) -> Record | None:
        """The PodGroup of that name alive when the pod was created, else the first after it."""
        chosen = None
        for group in self._groups[pod.cluster, pod.namespace, pod.group]:
            if group.until < pod.created or group.created > pod.until:
                continue
            if chosen is None or group.created <= pod.created or chosen.until == pod.created:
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


def _stretches(
    levels: Timeline[Level], start: Instant, end: Instant, end_is_estimated: bool
) -> Iterator[Stretch]:
    """The parts of [start, end) in which something was held."""
    for index, (at, level) in enumerate(levels, 1):
        until, estimated = end, end_is_estimated
        if index < len(levels) and levels[index][0] < end:
            until, estimated = levels[index][0], levels[index][1].estimated
        if level.resources and max(at, start) < until:
            yield max(at, start), until, level, Origin.ESTIMATED if estimated else Origin.OBSERVED


def _less(stretches: Iterable[Stretch], payer: Record | None) -> Iterable[Stretch]:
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
