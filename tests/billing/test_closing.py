"""Closing months, on a real ledger."""

import asyncio

import msgspec
import pytest

from queueledger.billing import close_publisher
from queueledger.billing.close_publisher import close_month, messages
from queueledger.billing.close_review import Approval
from queueledger.billing.statements import Closing, statements_of
from queueledger.domain.accounting.facts import GrantFact, NamespaceQueueFact
from queueledger.domain.errors import InputError
from tests.support.books import Books
from tests.support.money import adjustment, card, rate
from tests.support.objects import GPU
from tests.support.story import at

APRIL = 31 * 24


@pytest.fixture
def books(ledger):
    """100.00 of usage in March."""
    books = Books(ledger)
    card(books, "standard", rate(per_hour="10"))
    books.ran(at(1), at(11), "a", "pod")
    return books


async def test_a_credit_against_a_closed_month_goes_on_the_next_statement_once(books):
    assert await books.close("2026-03") == {"a": [("usage", "100.00")]}
    march = (await books.stored())["2026-03"]
    adjustment(books, "outage", "a", "2026-03", "-20", "the node failed")
    adjustment(books, "withdrawn", "a", "2026-03", "-5")
    adjustment(books, "withdrawn", "a", "2026-03", "-5", removed=True)
    adjustment(books, "later", "a", "2026-06", "7.5")
    assert await books.close("2026-04") == {"a": [("adjustment", "-20.00")]}
    april = (await books.stored())["2026-04"]
    [line] = april.statements[0].lines
    assert (line.month, line.author, line.reason) == ("2026-03", "pat", "the node failed")

    adjustment(books, "outage", "a", "2026-03", "-20", "the node failed", removed=True)
    assert await books.close("2026-05") == {}
    adjustment(books, "outage", "a", "2026-03", "-20", "the node failed", uid="restored")
    assert await books.close("2026-06") == {"a": [("adjustment", "7.50")]}
    stored = await books.stored()
    assert (stored["2026-03"], stored["2026-04"]) == (march, april)


async def test_late_usage_and_backdated_prices_become_corrections(books):
    await books.close("2026-03")
    books.ran(at(20), at(21), "b", "late")
    card(books, "cheaper", rate(per_hour="4"), valid_from=at(6), time=at(APRIL + 5))
    assert await books.close("2026-04") == {
        "a": [("correction", "-30.00")],
        "b": [("correction", "4.00")],
    }
    assert await books.close("2026-05") == {}
    books.ran(at(30), at(32), "b", "later")
    assert await books.close("2026-06") == {"b": [("correction", "8.00")]}
    assert await books.amounts("2026-03") == {"a": [("usage", "100.00")]}


async def test_deleting_a_card_does_not_reprice_the_past(books):
    await books.close("2026-03")
    card(books, "standard", rate(per_hour="10"), time=at(APRIL + 1), removed=True)
    card(books, "next", rate(per_hour="1"), valid_from=at(APRIL + 1))
    books.ran(at(APRIL), at(APRIL + 2), "a", "across")
    assert await books.close("2026-04") == {"a": [("usage", "10.00"), ("usage", "1.00")]}


async def test_close_refuses_with_the_reason(books):
    with pytest.raises(InputError, match='cluster "test" is complete only through 2026-03-31T23'):
        await books.close("2026-03", through=APRIL - 1)
    books.ran(at(0), at(2), "a", "odd", requests={"example.com/fpga": "1"})
    with pytest.raises(InputError, match=r"unpriced: 2\.00 example\.com/fpga-hours"):
        await books.close("2026-03", through=APRIL)
    card(books, "full", rate(per_hour="10"), rate("example.com/fpga", "0"), valid_from=1)
    adjustment(books, "fine", "a", "2026-03", "0.005")
    with pytest.raises(InputError, match=r'Adjustment "fine" .* more decimals than USD'):
        await books.close("2026-03")
    adjustment(books, "fine", "a", "2026-03", "0.005", removed=True)
    assert await books.stored() == {}
    assert await books.close("2026-03") == {"a": [("usage", "0.00"), ("usage", "100.00")]}
    with pytest.raises(InputError, match=r"2026-03 was closed at .* by sam"):
        await books.close("2026-03")


async def test_a_correction_never_crosses_currencies(books):
    await books.close("2026-03")
    card(books, "euros", rate(per_hour="9"), valid_from=at(APRIL), currency="EUR")
    assert await books.close("2026-04") == {}
    books.ran(at(20), at(21), "a", "late")
    with pytest.raises(InputError, match="would mix EUR and USD"):
        await books.close("2026-05")


async def test_other_bases_are_billed_only_where_a_rate_names_them(books):
    card(
        books, "more", rate(per_hour="10"), rate(per_hour="0.25", basis="guaranteed"), valid_from=1
    )
    books.group(at(0), "a", "job", gpus=8)
    granted = GrantFact("default", {GPU: "2", "cpu": "8"})
    books.see(at(APRIL - 10), "a", "own", NamespaceQueueFact(granted=granted))
    assert await books.close("2026-03") == {"a": [("usage", "100.00"), ("usage", "5.00")]}


async def test_a_change_of_zone_bills_every_hour_once(books):
    books.pod(at(0), "b", "always", scheduled_at=at(0))
    await books.close("2026-03")
    await books.close("2026-05", "Asia/Tokyo", approval=Approval(allow_skip=True))
    await books.close("2026-04", "America/New_York")
    march, april, may = (closing.close for _, closing in sorted((await books.stored()).items()))
    assert (april.start, april.end) == (march.end, may.start)
    assert await books.amounts("2026-04") == {"b": [("usage", f"{(720 - 9) * 10}.00")]}


async def test_the_first_close_wins_whole_when_two_interleave(books, monkeypatch):
    monkeypatch.setattr(close_publisher, "PART_LINES", 2)
    for n in range(5):
        books.group(at(0), "b", f"job-{n}", f"queue-{n}")
        books.ran(at(0), at(n + 1), "b", f"pod-{n}", group=f"job-{n}")
    await books.settle()
    loser = await books.draft("2026-03", "loser")
    books.ran(at(20), at(21), "a", "late")
    await books.settle()
    winner, april = await books.draft("2026-03", "winner"), await books.draft("2026-04", "april")
    *parts, last = messages(loser)
    assert len(parts) == 4
    await books.ledger.log.append([*parts, *messages(winner), last, *messages(april)])
    assert await books.stored() == {"2026-03": winner}


async def test_of_two_closers_one_is_told_that_it_lost(books):
    await books.settle()
    stores = books.ledger.database, books.ledger.log
    results = await asyncio.gather(
        *(close_month(*stores, "2026-03", "UTC", name) for name in ("ann", "bob")),
        return_exceptions=True,
    )
    [won] = [result for result in results if isinstance(result, Closing)]
    [lost] = [result for result in results if isinstance(result, InputError)]
    assert f"by {won.close.author}" in str(lost)
    assert await books.stored() == {"2026-03": won}


async def test_a_close_records_the_cut_that_it_read(books):
    await books.settle()
    query = (
        "SELECT partition, sequence, next_offset, encode(head, 'hex') FROM partitions ORDER BY 1"
    )
    before = await books.ledger.query(query)
    close, _ = await close_month(books.ledger.database, books.ledger.log, "2026-03", "UTC", "sam")
    assert list(map(msgspec.structs.astuple, close.cut)) == before


def unreadable(message):
    return message._replace(payload=message.payload.replace(b"object.v1", b"object.v9"))


@pytest.mark.parametrize(
    ("lost", "harmed", "spared"), [(0, "a", "b"), (1, "b", "a"), (2, "b", "a")]
)
async def test_a_statement_that_lacks_a_part_is_refused(books, monkeypatch, lost, harmed, spared):
    monkeypatch.setattr(close_publisher, "PART_LINES", 1)
    for namespace in "b1", "b2":
        books.namespace(at(0), namespace, "b")
        books.ran(at(0), at(1), namespace, "pod")
    await books.settle()
    march = await books.draft("2026-03", "march")
    sent = list(messages(march))
    sent[lost] = unreadable(sent[lost])
    await books.ledger.log.append(sent)
    cause = f'statement of "{harmed}" for 2026-03 is incomplete.*audit quarantine'
    async with books.ledger.database.snapshot() as connection:
        for tenants in None, [harmed]:
            with pytest.raises(InputError, match=cause):
                await statements_of(connection, march.close, tenants)
        [whole] = await statements_of(connection, march.close, [spared])
    assert whole in march.statements
    # What is missing would be billed again, as a correction.
    with pytest.raises(InputError, match=cause):
        await books.close("2026-04")


async def test_no_month_closes_while_an_earlier_close_is_unreadable(books):
    await books.settle()
    march, april = await books.draft("2026-03", "march"), await books.draft("2026-04", "april")
    april.close.number = 2
    await books.ledger.log.append([*map(unreadable, messages(march)), *messages(april)])
    with pytest.raises(InputError, match="an earlier close is missing"):
        await books.draft("2026-05", "may")


async def test_one_catch_all_rate_ends_any_number_of_invented_resources(books):
    books.ran(at(0), at(1), "b", "odd", requests={f"x.io/r{n:02}": "1" for n in range(25)})
    cause = 'and 5 more.*RateCard "standard".*{resource: "\\*", perHour: "0"}'
    with pytest.raises(InputError, match=cause):
        await books.close("2026-03")
    card(books, "standard", rate(per_hour="10"), time=at(APRIL + 1), removed=True)
    card(books, "standard", rate(per_hour="10"), rate("*", "0"), time=at(APRIL + 1), uid="again")
    books.ran(at(0), at(1), "c", "odder", requests={"x.io/new": "1", "hugepages-3Mi": "3Mi"})
    amounts = await books.close("2026-03")
    assert (amounts["a"], amounts["c"]) == ([("usage", "100.00")], [("usage", "0.00")] * 2)
