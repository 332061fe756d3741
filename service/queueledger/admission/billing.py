"""RateCards, Budgets and Adjustments: records their author, and refuses invalid specs."""

from queueledger.admission.reviews import Answer, Review
from queueledger.domain.pricing.budgets import misnamed_limit
from queueledger.domain.pricing.rate_cards import Card, conflict, read_card
from queueledger.domain.queues.references import AUTHOR_ANNOTATION
from queueledger.domain.units import STANDARD, WELL_KNOWN, Units
from queueledger.kube.client import Cluster, Object
from queueledger.kube.resources import BUDGETS, RATE_CARDS


async def review_billing(cluster: Cluster, review: Review) -> Answer:
    new, old = review.object or {}, review.old_object
    if old is None and review.kind.kind == RATE_CARDS.kind:
        # A card of version 0.1 is in force even with rates that now need a unit.
        others = (_card(each, STANDARD) for each in await cluster.list(RATE_CARDS))
        if cause := conflict(_card(new, WELL_KNOWN), others):
            return Answer(refusal=cause)
    is_edited = not old or old.get("spec") != new.get("spec")
    if is_edited and review.kind.kind == BUDGETS.kind and (cause := misnamed_limit(_hours(new))):
        return Answer(refusal=cause)
    author: str | None = review.user_info.username
    if old and not is_edited:
        author = _annotations(old).get(AUTHOR_ANNOTATION)
    stamped = {key: value for key, value in _annotations(new).items() if key != AUTHOR_ANNOTATION}
    if author:
        stamped[AUTHOR_ANNOTATION] = author
    return Answer(patch=[{"op": "add", "path": "/metadata/annotations", "value": stamped}])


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
