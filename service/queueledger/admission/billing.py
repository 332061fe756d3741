"""RateCards, Budgets and Adjustments: stamping their author, and refusing a conflicting card."""

from queueledger.admission.reviews import Answer, Review
from queueledger.cluster.client import Cluster, Object
from queueledger.cluster.resources import RATE_CARDS
from queueledger.domain.rating import Card, conflict, read_card
from queueledger.domain.references import AUTHOR_ANNOTATION


async def review_billing(cluster: Cluster, review: Review) -> Answer:
    new, old = review.object or {}, review.old_object
    if old is None and review.kind.kind == RATE_CARDS.kind:
        others = map(_card, await cluster.list(RATE_CARDS))
        if cause := conflict(_card(new), others):
            return Answer(refusal=cause)
    author: str | None = review.user_info.username
    if old and old.get("spec") == new.get("spec"):
        author = _annotations(old).get(AUTHOR_ANNOTATION)
    stamped = {key: value for key, value in _annotations(new).items() if key != AUTHOR_ANNOTATION}
    if author:
        stamped[AUTHOR_ANNOTATION] = author
    return Answer(patch=[{"op": "add", "path": "/metadata/annotations", "value": stamped}])


def _card(card: Object) -> Card:
    return read_card(card["metadata"].get("name", ""), card.get("spec"))


def _annotations(holder: Object) -> dict[str, str]:
    return holder["metadata"].get("annotations") or {}
