"""Drafts, the guards of a close, and what corrections say, on a real ledger."""

import pytest

from queueledger.billing import statement_documents
from queueledger.billing.close_computation import DEFAULT_TERMS, Terms, compute_draft
from queueledger.billing.close_review import Approval, review
from queueledger.domain.accounting.facts import (
    ImportFact,
    ImportFileFact,
    ImportVoidFact,
    NamespaceFact,
    NodeFact,
    QueueFact,
)
from queueledger.domain.errors import InputError
from queueledger.domain.units import WELL_KNOWN
from queueledger.domain.usage_table import change_text
from tests.support.books import Books
from tests.support.money import adjustment, card, rate
from tests.support.objects import GPU
from tests.support.story import at

APRIL, MAY = 31 * 24, 61 * 24
SKIP = Approval(allow_skip=True)
OLD = Terms(billing_rules=1)


@pytest.fixture
def books(ledger):
    """100.00 of usage in March."""
    books = Books(ledger)
    card(books, "standard", rate(per_hour="10"), rate("cpu", "1"))
    books.ran(at(1), at(11), "acme", "pod")
    return books


async def reviewed(books, month, through=9000, terms=DEFAULT_TERMS):
    await books.settle(through)
    async with books.ledger.database.snapshot() as connection:
        draft = await compute_draft(connection, month, "UTC", terms)
        return draft, await review(connection, draft)


async def correction(books, month):
    await books.close(month)
    [[line]] = (each.lines for each in (await books.stored())[month].statements)
    changes = statement_documents.line_document(line).get("changes", [])
    return line.amount, line.reason, [change_text(each, WELL_KNOWN) for each in changes]


async def test_a_month_with_usage_is_skipped_only_when_told_and_can_be_closed_later(books):
    with pytest.raises(InputError, match=r"usage or an Adjustment in 2026-03.*--allow-skip"):
        await books.close("2026-05")
    assert await books.stored() == {}
    await books.close("2026-05", approval=SKIP)
    _, found = await reviewed(books, "2026-06")
    assert (found.obstacles, found.warnings) == ([], ["Left open, and so unbilled: 2026-03"])
    books.ran(at(APRIL), at(APRIL + 1), "acme", "late")
    with pytest.raises(InputError, match="in 2026-04, still open"):
        await books.close("2026-06")
    assert await books.close("2026-03") == {"acme": [("usage", "100.00")]}


async def test_an_adjustment_waits_for_its_own_open_month(books):
    await books.close("2026-03")
    adjustment(books, "credit", "acme", "2026-04", "-20")
    with pytest.raises(InputError, match="an Adjustment in 2026-04"):
        await books.close("2026-05")
    assert await books.close("2026-05", approval=SKIP) == {}
    assert await books.close("2026-04") == {"acme": [("adjustment", "-20.00")]}
    assert await books.close("2026-06") == {}


async def test_an_adjustment_that_an_older_close_billed_early_is_not_billed_again(books):
    await books.close("2026-03")
    adjustment(books, "credit", "acme", "2026-04", "-20")
    assert await books.close("2026-05", terms=OLD) == {"acme": [("adjustment", "-20.00")]}
    assert await books.close("2026-04") == {}


async def test_an_adjustment_makes_no_new_tenant_but_reaches_one_that_has_left(books):
    adjustment(books, "typo", "acmee", "2026-03", "-20")
    with pytest.raises(InputError, match=r'"typo".*"acmee" is unknown; did you mean "acme"'):
        await books.close("2026-03")
    adjustment(books, "typo", "acmee", "2026-03", "-20", removed=True)
    books.namespace(at(0), "acme")
    books.namespace(at(20), "acme", removed=True)
    books.namespace(at(20), "idle", "newcomer")
    adjustment(books, "refund", "acme", "2026-03", "-20")
    adjustment(books, "fee", "newcomer", "2026-03", "5")
    assert list(await books.close("2026-03")) == ["acme", "newcomer"]


async def test_a_draft_warns_of_each_name_in_a_card_that_matches_nothing(books):
    books.see(at(0), "", "spot", QueueFact("root"))
    books.see(at(0), "", "node-1", NodeFact("NVIDIA-H100"))
    names = [("queue", "sopt"), ("queue", "spot"), ("nodeClass", "H100"), ("tenant", "acmee")]
    rates = [rate(**{field: name}) for field, name in names]
    card(books, "next", *rates, rate("gpu"), rate("*", "0"), valid_from=at(MAY))
    _, found = await reviewed(books, "2026-03")
    assert found.obstacles == []
    assert [warning.partition(": ")[2] for warning in found.warnings] == [
        'the tenant "acmee" is unknown; did you mean "acme"?',
        'the queue "sopt" is unknown; did you mean "spot"?',
        'the node class "H100" is unknown; did you mean "NVIDIA-H100"?',
        'the resource "gpu" is unknown; did you mean "nvidia.com/gpu"?',
    ]


async def test_a_draft_shows_a_running_month_whatever_keeps_it_from_closing(books):
    books.pod(at(20), "acme", "running", scheduled_at=at(20), requests={GPU: "1", "memory": "1Gi"})
    adjustment(books, "credit", "acme", "2026-03", "-20")
    adjustment(books, "fine", "acme", "2026-03", "0.005")
    draft, found = await reviewed(books, "2026-03", through=25)
    [statement] = draft.closing.statements
    assert [(line.resource, line.amount, line.reason) for line in statement.lines] == [
        ("memory", "0.00", "unpriced so far"),
        (GPU, "150.00", ""),
        ("", "-20.00", "goodwill"),
    ]
    causes = ["complete only through", "unpriced", "more decimals"]
    assert all(cause in text for cause, text in zip(causes, found.obstacles, strict=True))
    future, _ = await reviewed(books, "2026-07", through=25)
    assert future.closing.statements == []


async def test_a_pinned_close_gives_the_reviewed_statements_or_none(books):
    _, first = await reviewed(books, "2026-03", through=APRIL)
    adjustment(books, "credit", "acme", "2026-03", "-20")
    with pytest.raises(InputError, match="differ from those that were reviewed"):
        await books.close("2026-03", through=APRIL + 1, approval=Approval(first.id))
    draft, second = await reviewed(books, "2026-03", through=APRIL + 2)
    books.ran(at(APRIL + 2), at(APRIL + 3), "acme", "next-month")
    await books.close("2026-03", approval=Approval(second.id))
    assert (await books.stored())["2026-03"].statements == draft.closing.statements


async def test_each_correction_names_its_own_cause_and_resources(books):
    await books.close("2026-03")
    books.ran(at(20), at(22), "acme", "late", requests={"cpu": "4"})
    card(books, "next-year", rate(per_hour="99"), valid_from=at(8999))
    assert await correction(books, "2026-04") == (
        "8.00",
        "events that were recorded late changed the charge for cpu; "
        "recomputed as 108.00, of which 100.00 was billed",
        ["+8.00 CPU-hours allocated at 1"],
    )
    card(books, "cheaper", rate(per_hour="4"), rate("cpu", "1.0"), valid_from=at(6))
    assert await correction(books, "2026-05") == (
        "-30.00",
        f'the RateCard "cheaper" changed the charge for {GPU}; '
        "recomputed as 78.00, of which 108.00 was billed",
        ["+5.00 GPU-hours allocated at 4", "-5.00 GPU-hours allocated at 10"],
    )
    row, whose = ("default", at(30), at(32), {GPU: "1"}), (at(30), at(32), ["acme"])
    books.see(at(40), "acme", "old", ImportFact(*row))
    books.see(at(40), "", "1f", ImportFileFact("ann", *whose))
    books.see(at(40), "", "2e", ImportFileFact("bob", at(30), at(32), ["another"]))
    amount, reason, _ = await correction(books, "2026-06")
    assert (amount, reason.partition(" changed")[0]) == ("8.00", "the import 1f by ann")
    books.see(at(41), "acme", "old", ImportFact(*row, voided_by="pat"), removed=True)
    books.see(at(41), "", "1f", ImportVoidFact("pat", *whose, "wrong file"))
    amount, reason, changes = await correction(books, "2026-07")
    assert reason.startswith("the voiding of the import 1f by pat (wrong file) changed")
    assert (amount, changes) == ("-8.00", ["-2.00 GPU-hours allocated at 4"])


async def test_a_correction_after_an_older_one_bills_only_the_rest(books):
    await books.close("2026-03", terms=OLD)
    books.ran(at(20), at(21), "acme", "late")
    await books.close("2026-04", terms=OLD)
    books.ran(at(22), at(23), "acme", "later")
    amount, reason, _ = await correction(books, "2026-05")
    assert (amount, "in part before an earlier correction" in reason) == ("10.00", True)


async def test_the_cost_centre_is_that_of_the_months_end_or_else_added_since(books):
    for time, name, center in [(0, "acme", "A"), (APRIL + 1, "acme", "B"), (0, "lab", None)]:
        labels = {"cost-center": center} if center else {}
        books.see(at(time), name, name, NamespaceFact(name, labels))
    books.see(at(APRIL + 1), "lab", "lab", NamespaceFact("lab", {"cost-center": "C"}))
    books.ran(at(1), at(2), "lab", "pod")
    await books.close("2026-03", terms=Terms("Example Corp", "cost-center"))
    statements = (await books.stored())["2026-03"].statements
    assert [(each.cost_center, each.lines[0].tags) for each in statements] == [
        ("A", {"cost-center": "A"}),
        ("C", {"cost-center": "C"}),
    ]


async def test_a_final_month_is_never_corrected_but_takes_an_adjustment_once(books):
    await books.close("2026-03")
    books.ran(at(20), at(21), "acme", "late")
    adjustment(books, "late-pod", "acme", "2026-03", "10.00")
    amounts = await books.close("2026-04", terms=Terms(final_through="2026-03"))
    assert amounts == {"acme": [("adjustment", "10.00")]}
    assert await books.close("2026-05") == {}
    assert (await books.stored())["2026-05"].close.final_through == "2026-03"
