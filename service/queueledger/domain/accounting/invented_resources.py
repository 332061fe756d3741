"""Facts whose invented resources were summed as `(other)`, and what happens if one proves real."""

from itertools import starmap

import msgspec

from queueledger.domain.accounting.facts import (
    Fact,
    GrantFact,
    NamespaceQueueFact,
    PodFact,
    PodGroupFact,
    Quantities,
    ResourceClaimFact,
)
from queueledger.domain.accounting.held_resources import held
from queueledger.domain.accounting.records import Level, Record
from queueledger.domain.resource_names import OTHERS

_RESIZABLE = ("cpu", "memory")


def tenant_fields(fact: Fact) -> list[tuple[Fact | GrantFact, str]]:
    """The maps of quantities whose names a tenant chooses, each as its struct and field."""
    match fact:
        case PodFact():
            return [(fact, "requests")]
        case PodGroupFact():
            return [(fact, "min_resources")]
        case ResourceClaimFact():
            return [(fact, "requested")]
        case NamespaceQueueFact():
            limits = ("capability", "deserved", "guarantee")
            granted = [(fact.granted, "guarantee")] if fact.granted else []
            return [*((fact, field) for field in limits), *granted]
    return []


def names_in(fact: Fact) -> set[str]:
    return set().union(*starmap(getattr, tenant_fields(fact)))


def names_more(before: Fact, after: Fact) -> bool:
    """Whether `after` can be the same version of an object, with a name taken out of `(other)`."""
    old = names_in(before)
    return not OTHERS.isdisjoint(old) and names_in(after) - OTHERS > old - OTHERS


def name_from_start(pod: Record, fact: PodFact) -> None:
    """Charge a resource that has left `(other)` under its own name, for the pod's whole life.

    Only CPU and memory can be resized, so the pod has always held it.
    """
    before = pod.fact
    if type(before) is not PodFact or OTHERS.isdisjoint(before.requests):
        return
    named: Quantities = {
        name: amount
        for name, amount in fact.requests.items()
        if name in OTHERS or not (name in before.requests or name in _RESIZABLE)
    }
    if named.keys() <= OTHERS:
        return
    kept = {name: amount for name, amount in before.requests.items() if name not in OTHERS}
    pod.fact = msgspec.structs.replace(before, requests=kept | named)
    amounts = held({k: v for k, v in named.items() if k not in pod.shares}, "requests")
    for index, (at, level) in enumerate(pod.levels):
        if not OTHERS.isdisjoint(level.resources):
            rest = {name: amount for name, amount in level.resources.items() if name not in OTHERS}
            pod.levels[index] = at, Level(rest | amounts, level.queue, level.estimated)
