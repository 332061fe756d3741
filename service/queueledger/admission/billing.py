"""RateCards, Budgets and Adjustments: records their author, and refuses invalid specs.

An unknown tenant or queue is only a warning, since GitOps may create it a moment later.
"""

from queueledger.admission.cluster_names import namespaces_in, queues_in, tenants_in
from queueledger.admission.reviews import Answer, Review
from queueledger.domain.pricing.budgets import misnamed_limit
from queueledger.domain.pricing.card_names import (
    impossible_resource,
    unknown_names,
    unknown_namespaces,
)
from queueledger.domain.pricing.rate_cards import Card, conflict, read_card
from queueledger.domain.queues.references import AUTHOR_ANNOTATION
from queueledger.domain.suggestions import unknown_name
from queueledger.domain.units import STANDARD, WELL_KNOWN, Units
from queueledger.kube.cache import ClusterCache
from queueledger.kube.client import Object
from queueledger.kube.resources import ADJUSTMENTS, BUDGETS, RATE_CARDS


async def review_billing(cache: ClusterCache, review: Review) -> Answer:
    new, old = review.object or {}, review.old_object
    warnings: list[str] = []
    if old is None and review.kind.kind == RATE_CARDS.kind:
        # A card of version 0.1 is in force even with rates that now need a unit.
        others = (_card(each, STANDARD) for each in await cache.cluster.list(RATE_CARDS))
        card = _card(new, WELL_KNOWN)
        if cause := conflict(card, others) or impossible_resource(card):
            return Answer(refusal=cause)
        warnings = unknown_names(card, {"tenant": tenants_in(cache), "queue": queues_in(cache)})
        warnings += unknown_namespaces(card, namespaces_in(cache))
    if old is None and review.kind.kind == ADJUSTMENTS.kind:
        warnings = _unknown_tenant(new, cache)
    if old is None and review.kind.kind == BUDGETS.kind:
        warnings = _unknown_subject(new, cache)
    is_edited = not old or old.get("spec") != new.get("spec")
    if is_edited and review.kind.kind == BUDGETS.kind and (cause := misnamed_limit(_hours(new))):
        return Answer(refusal=cause)
    author: str | None = review.user_info.username
    if old and not is_edited:
        author = _annotations(old).get(AUTHOR_ANNOTATION)
    stamped = {key: value for key, value in _annotations(new).items() if key != AUTHOR_ANNOTATION}
    if author:
        stamped[AUTHOR_ANNOTATION] = author
    patch = [{"op": "add", "path": "/metadata/annotations", "value": stamped}]
    return Answer(patch=patch, warnings=warnings)


def _unknown_tenant(adjustment: Object, cache: ClusterCache) -> list[str]:
    """A tenant that has left can still be adjusted, but only the ledger knows of it."""
    match adjustment:
        case {"spec": {"tenant": str() as tenant}}:
            if cause := unknown_name("tenant", tenant[:63], tenants_in(cache)):
                return [
                    f"No month closes with an Adjustment for a tenant that never existed: {cause}"
                ]
    return []


def _unknown_subject(budget: Object, cache: ClusterCache) -> list[str]:
    cause = None
    match budget:
        case {"spec": {"tenant": str() as tenant}}:
            cause = unknown_name("tenant", tenant[:63], tenants_in(cache))
        case {"spec": {"queue": str() as queue}}:
            cause = unknown_name("queue", queue[:317], queues_in(cache))
    return [cause] if cause else []


def _card(card: Object, units: Units) -> Card:
    return read_card(card["metadata"].get("name", ""), card.get("spec"), units=units)


def _hours(budget: Object) -> Object:
    """The schema is checked after this webhook, and refuses any other shape."""
    match budget:
        case {"spec": {"limits": {"hours": dict() as hours}}}:
            return hours
    return {}


def _annotations(holder: Object) -> dict[str, str]:
    return holder["metadata"].get("annotations") or {}
