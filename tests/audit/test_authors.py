"""The author of a change that a list found, or that an earlier version recorded."""

import pytest

from queueledger.audit.authors import author_of
from queueledger.audit.field_changes import differences, fields_of
from queueledger.domain.accounting.events import Authorship, Observation
from queueledger.domain.accounting.facts import (
    BudgetFact,
    ImportFact,
    NamespaceFact,
    NamespaceQueueFact,
    RateCardFact,
)


def seen(fact, version, *, since=None, listing=1, removed=False, **evidence):
    """Without `evidence`, as versions 0.1 and 0.2 recorded it."""
    return Observation(
        "uid",
        "name",
        0,
        fact,
        listing=listing,
        resource_version=str(version),
        removed=removed,
        since=since,
        manager="kubectl",
        authorship=Authorship(**evidence) if evidence else None,
    )


def queue(gpus, **fields):
    return NamespaceQueueFact(capability={"gpu": str(gpus)}, **fields)


def budget(hours, author):
    return BudgetFact({"hours": hours}, author)


def row(**fields):
    return ImportFact("queue", 0, 1, {}, author="alice", **fields)


LISTED = {"listed": True, "since": 5, "listing": 2}
QUEUE = seen(queue(1), 10, changed_by="alice@0", generation=1)
BUDGET = seen(budget(1, "alice"), 10, generation=1)
OLD_QUEUE, OLD_BUDGET = seen(queue(1), 10), seen(budget(1, "alice"), 10)


@pytest.mark.parametrize(
    ("before", "after", "author"),
    [
        (QUEUE, seen(queue(2), 20, changed_by="bob@15", generation=2, since=5), "bob"),
        (QUEUE, seen(queue(2), 20, changed_by="bob@15", generation=3, **LISTED), "unknown"),
        (QUEUE, seen(queue(2), 20, changed_by="bob", generation=2), "unknown"),
        (None, seen(queue(1), 10, changed_by="alice@0", generation=1, **LISTED), "alice"),
        (None, seen(queue(2), 20, changed_by="alice@0", generation=2, **LISTED), "unknown"),
        (None, seen(NamespaceFact("a"), 20, changed_by="bob@15", **LISTED), "unknown"),
        (None, OLD_QUEUE, "unknown"),
        (OLD_QUEUE, seen(queue(2), 20), "unknown"),
        (OLD_QUEUE, seen(queue(2), 20, changed_by="bob@15", generation=2), "bob"),
        (OLD_QUEUE, seen(queue(2), 20, changed_by="alice@0", generation=2), "unknown"),
        (OLD_QUEUE, seen(queue(1, state="Open"), 20, changed_by="bob@15"), "unknown"),
        (BUDGET, seen(budget(2, "bob"), 20, generation=2, **LISTED), "bob"),
        (BUDGET, seen(budget(3, "bob"), 20, generation=3, **LISTED), "unknown"),
        (None, seen(budget(2, "bob"), 20, generation=2, **LISTED), "unknown"),
        (BUDGET, seen(budget(2, "alice"), 20, generation=1), "unknown"),
        (OLD_BUDGET, seen(budget(2, "alice"), 20, generation=1), "unknown"),
        (OLD_BUDGET, seen(budget(2, "bob"), 20, generation=2), "bob"),
        (OLD_BUDGET, seen(budget(2, "bob"), 20), "bob"),
        (OLD_BUDGET, seen(budget(2, "bob"), 20, since=5, listing=2), "unknown"),
        (OLD_BUDGET, seen(budget(1, "alice"), 20, removed=True), "unknown"),
        (None, seen(RateCardFact({}, "alice"), 10, since=0), "alice"),
        (seen(row(), 1), seen(row(voided_by="bob"), 2, removed=True), "bob"),
    ],
)
def test_only_a_proven_author_is_named(before, after, author):
    fields = differences(fields_of(before.fact) if before else {}, fields_of(after.fact))
    assert author_of(before, after, fields).name == author
