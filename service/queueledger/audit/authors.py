"""Who made a change. The author is unknown unless the event proves it."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from queueledger.audit.field_changes import Difference
from queueledger.domain.accounting.events import Authorship, Observation
from queueledger.domain.accounting.facts import (
    AdjustmentFact,
    BudgetFact,
    ImportFact,
    NamespaceFact,
    NamespaceQueueFact,
    RateCardFact,
)
from queueledger.domain.accounting.records import Record
from queueledger.domain.authors import ChangedBy
from queueledger.domain.instants import CLOCK_SKEW_SECONDS, Instant

_STATUS = ("state", "conditions", "mirror", "granted", "reservedNodes", "reservation")
"""A NamespaceQueue's fields that only its controller writes."""
_NO_EVIDENCE = Authorship()


class Author(NamedTuple):
    name: str
    source: Literal["admission", "api", "none"]


UNKNOWN = Author("unknown", "none")


def author_of(
    before: Observation | None, seen: Observation, fields: Sequence[Difference]
) -> Author:
    """`before` is the object's previous event, and `fields` are what differs from it."""
    fact, evidence = seen.fact, seen.authorship or _NO_EVIDENCE
    if is_deletion(seen, fields):
        if isinstance(fact, ImportFact):
            return _known(fact.voided_by or "", "api")
        return _known(evidence.deleted_by, "admission")
    if isinstance(fact, RateCardFact | BudgetFact | AdjustmentFact):
        return _known(fact.author if _is_one_write(before, seen) else "", "admission")
    if isinstance(fact, NamespaceQueueFact | NamespaceFact):
        changed_by = ChangedBy.parse(evidence.changed_by)
        if changed_by and _made_by(changed_by, before, seen, fields):
            return Author(changed_by.user, "admission")
        return UNKNOWN
    return _known(_fact_author(seen), "api")


def is_deletion(seen: Observation, fields: Sequence[Difference]) -> bool:
    """An object with finalizers is deleted in two events: the request, and its removal."""
    return seen.removed or [each.field for each in fields] == ["deletionAt"]


def went_with_namespace(
    queue: Record, at: Instant, seen: Observation, namespaces: Iterable[Record]
) -> bool:
    """In a terminating namespace no policy checks a deletion's mark, so it proves nothing."""
    deleted = getattr(seen.fact, "deletion_at", None) or at + CLOCK_SKEW_SECONDS
    return any(
        isinstance(each.fact, NamespaceFact)
        and (each.cluster, each.name) == (queue.cluster, queue.namespace)
        and each.fact.deletion_at is not None
        and queue.created <= each.fact.deletion_at <= deleted
        for each in namespaces
    )


def _known(name: str, source: Literal["admission", "api"]) -> Author:
    return Author(name, source) if name else UNKNOWN


def _fact_author(seen: Observation) -> str:
    return getattr(seen.fact, "author", "")


def _is_one_write(before: Observation | None, seen: Observation) -> bool:
    """A spec's `author` wrote it last, but a list may have skipped other users' writes."""
    if evidence := seen.authorship:
        last = (before.authorship or _NO_EVIDENCE).generation if before else 0
        if before and not last:
            return not evidence.listed and _fact_author(before) != _fact_author(seen)
        # A new default in the CRD changes a spec with no write, and so within a generation.
        writes = evidence.generation - last
        return writes == 1 if evidence.listed else writes > 0
    # Versions 0.1 and 0.2 recorded no generation. Of these kinds, only a Budget can be edited.
    if before:
        return seen.since is None or seen.listing == before.listing
    return seen.since is None or not isinstance(seen.fact, BudgetFact)


def _made_by(
    changed_by: ChangedBy,
    before: Observation | None,
    seen: Observation,
    fields: Sequence[Difference],
) -> bool:
    """The annotation stays through writes that admission does not see, so it must be new."""
    evidence = seen.authorship or _NO_EVIDENCE
    if before is None:
        # Labels and annotations can change within a generation.
        is_as_created = evidence.generation == 1 and not any(
            each.field.startswith(("labels.", "annotations.")) for each in fields
        )
        return changed_by.replaced == 0 and (is_as_created or not evidence.listed)
    return (
        not evidence.listed
        and evidence.changed_by != (before.authorship or _NO_EVIDENCE).changed_by
        and int(before.resource_version) <= changed_by.replaced < int(seen.resource_version)
        and not all(each.field.startswith(_STATUS) for each in fields)
    )
