"""Bounds the names that one namespace can put into the log. It does no I/O.

Real resources are always recorded. A namespace's first few invented ones are too, since one may be
a device that has no Node yet. The rest are summed as `(other)`.
"""

import hashlib
from collections.abc import Callable, Collection, Iterable

import msgspec

from queueledger.collector.metadata import capped, clean
from queueledger.domain.accounting.events import RULES, Observation
from queueledger.domain.accounting.facts import (
    Fact,
    PodFact,
    PodGroupFact,
    Quantities,
    ResourceOfferFact,
)
from queueledger.domain.accounting.invented_resources import names_in, tenant_fields
from queueledger.domain.instants import Instant
from queueledger.domain.quantities import (
    MAX_RESOURCE_NAME,
    Resources,
    decimal_texts,
    parse_quantity,
)
from queueledger.domain.resource_names import MAX_INVENTED, OTHER, other_for, real_names

MAX_MISSING_QUEUES = 100
"""The names of queues that do not exist which one namespace can have recorded."""


class Allowance(msgspec.Struct, omit_defaults=True):
    """What one namespace has used. Names are hashed, to keep the checkpoint small."""

    resources: set[str] = set()
    queues: set[str] = set()
    exceeded: set[str] = set()
    """The kinds of its objects that have had resources summed."""
    stale: set[str] = set()
    """Those of them to read again, since a name has become real."""


class NameState(msgspec.Struct, omit_defaults=True):
    """Saved in the checkpoint, so that a restart neither forgets a name nor renews a limit."""

    offered: set[str] = set()
    named: set[str] = set()
    namespaces: dict[str, Allowance] = {}


class InventedNames:
    def __init__(self, state: NameState, on_offer: Callable[[str], None]) -> None:
        """`on_offer` is called once for each resource that is ever offered."""
        self.state = state
        self.real = real_names(state.offered | state.named)
        self._on_offer = on_offer

    def offered(self, names: Iterable[str]) -> None:
        """A Node or a device driver offers these resources."""
        if new := {clean(name, MAX_RESOURCE_NAME) for name in names} - self.state.offered:
            self.state.offered |= new
            for name in sorted(new):
                self._on_offer(name)
            self._became_real(new)

    def named(self, names: Iterable[str]) -> None:
        """A rate or a Budget names these resources."""
        if new := {clean(name, MAX_RESOURCE_NAME) for name in names} - self.state.named:
            self.state.named |= new
            self._became_real(new)

    def queue_exists(self, namespace: str, queue: str) -> None:
        if allowance := self.state.namespaces.get(namespace):
            allowance.queues.discard(_hash(queue))

    def forget(self, namespace: str) -> None:
        self.state.namespaces.pop(namespace, None)

    def stale_namespaces(self, kind: str) -> list[str]:
        return sorted(name for name, each in self.state.namespaces.items() if kind in each.stale)

    def bound(self, namespace: str, fact: Fact, problems: list[str]) -> Fact:
        """Change `fact` to keep within the namespace's limits, and return it."""
        if invented := names_in(fact) - self.real:
            self._bound_resources(self._allowance(namespace), fact, invented, problems)
        if type(fact) is PodGroupFact and fact.queue_is_missing:
            used = self._allowance(namespace).queues
            if not _admit(used, [fact.queue], MAX_MISSING_QUEUES):
                fact.queue = OTHER
                problems.append(
                    f"its namespace has named {MAX_MISSING_QUEUES} other queues that do not "
                    f"exist, so this one is recorded as {OTHER}"
                )
        return fact

    def _bound_resources(
        self, allowance: Allowance, fact: Fact, invented: set[str], problems: list[str]
    ) -> None:
        # All or none, so that one padded pod does not use up its namespace's limit.
        if _admit(allowance.resources, invented, MAX_INVENTED):
            return
        if allowance.resources:
            invented = {name for name in invented if _hash(name) not in allowance.resources}
        allowance.exceeded.add(fact.kind)
        for struct, field in tenant_fields(fact):
            setattr(struct, field, _summed(getattr(struct, field), invented, problems))
        if isinstance(fact, PodFact | PodGroupFact):
            fact.invented = len(invented)
        if type(fact) is PodFact:
            listed = fact.requests.keys() | self.real if fact.shares else ()
            fact.shares = {name: share for name, share in fact.shares.items() if name in listed}
        problems.append(
            f"{len(invented):,} of its resources, such as {min(invented)!r}, are recorded as "
            f"{OTHER}: no Node offers them, no rate names them, and a namespace may have only "
            f"{MAX_INVENTED} such names"
        )

    def _allowance(self, namespace: str) -> Allowance:
        return self.state.namespaces.setdefault(namespace, Allowance())

    def _became_real(self, names: set[str]) -> None:
        if not (new := real_names(names) - self.real):
            return
        self.real |= new
        freed = set(map(_hash, new))
        for allowance in self.state.namespaces.values():
            allowance.resources -= freed
            allowance.stale |= allowance.exceeded


def offer_of(resource: str, now: Instant) -> Observation:
    """Tells the ledger's readers that a name is real."""
    uid = f"offer-{_hash(resource, 16)}"
    return Observation(uid, resource, now, ResourceOfferFact(), rules=RULES)


def _admit(used: set[str], names: Collection[str], limit: int) -> bool:
    """Add the names to `used` if they all fit."""
    if len(names) > limit or len(wanted := used.union(map(_hash, names))) > limit:
        return False
    used |= wanted
    return True


def _summed(quantities: Quantities, invented: set[str], problems: list[str]) -> Quantities:
    amounts: Resources = {}
    for name, text in quantities.items():
        key = other_for(name) if name in invented else name
        amounts[key] = amounts.get(key, 0) + parse_quantity(text)
    return decimal_texts(capped(amounts, problems))


def _hash(name: str, size: int = 8) -> str:
    return hashlib.blake2b(name.encode(), digest_size=size).hexdigest()
