"""The names in a RateCard that match nothing, and so may be misspelt."""

from collections.abc import Collection, Mapping
from itertools import islice

from queueledger.domain.pricing.rate_cards import ANY, Card
from queueledger.domain.resource_names import OTHERS, real_names
from queueledger.domain.suggestions import unknown_name
from queueledger.domain.units import is_resource

MAX_REPORTED = 10


def unknown_names(card: Card, known: Mapping[str, Collection[str]]) -> list[str]:
    """`known` has the names that exist for some fields of a `Selector`, such as `queue`."""
    unknown = (
        (field, name)
        for field, names in known.items()
        for name in dict.fromkeys(getattr(key, field) for key in card.rates)
        if name and name not in names and (field, name) != ("resource", ANY)
    )
    return [
        f'The RateCard "{card.name}" has a rate that matches nothing so far: '
        f"{unknown_name(field.replace('_', ' '), name, known[field])}"
        for field, name in islice(unknown, MAX_REPORTED)
    ]


def unknown_namespaces(card: Card, known: Collection[str]) -> list[str]:
    """A misspelt system namespace leaves the real one with a bill of its own."""
    unknown = sorted(card.sharing.namespaces.difference(known))
    return [
        f'The RateCard "{card.name}" has a system namespace that matches nothing so far: '
        f"{unknown_name('namespace', name, known)}"
        for name in unknown[:MAX_REPORTED]
    ]


def impossible_resource(card: Card) -> str | None:
    """Why a rate or a weight is for a resource that can never exist, whatever is created later."""
    built_in = real_names(()) | OTHERS | {ANY}
    weighed = [method.resource for _, method in card.sharing.methods() if method.resource]
    if ANY in weighed:
        return f'a share cannot be weighed by "{ANY}"; to weigh all resources, name none'
    for name in dict.fromkeys([*(key.resource for key in card.rates), *weighed]):
        if not is_resource(name) and (cause := unknown_name("resource", name, built_in)):
            return f"no pod can request a device without a domain, so {cause}"
    return None
