"""A close leaves out the months that nothing has touched, and that never changes a statement."""

import random
from itertools import count

import msgspec
import pytest

from queueledger.audit.known_at import at_cut
from queueledger.billing import amendments, close_computation
from queueledger.billing.close_computation import DEFAULT_TERMS, Terms, compute_draft
from queueledger.billing.close_publisher import close_month, messages
from queueledger.billing.close_review import Approval, review
from queueledger.billing.touched_months import touched_months
from queueledger.domain.accounting.events import Heartbeat
from queueledger.domain.accounting.facts import (
    GrantFact,
    ImportFact,
    NamespaceQueueFact,
    QueueFact,
    ResourceOfferFact,
    ResourceUnitFact,
)
from queueledger.domain.errors import InputError
from queueledger.domain.instants import zone_named
from queueledger.domain.periods import month_after, month_window
from queueledger.recovery.rebuild import rebuild
from queueledger.signing.close_signature import ForgeryError
from queueledger.signing.key_stores import FolderKeyStore
from queueledger.store.database import driver_of
from queueledger.store.events import cut_of, positions
from tests.support.books import Books
from tests.support.money import adjustment, card, rate
from tests.support.objects import GPU
from tests.support.story import PARTITIONS, Story, at

MONTHS = [f"2026-{number:02}" for number in range(3, 11)]
APRIL, MAY, JUNE = 31 * 24, 61 * 24, 92 * 24
SKIP = Approval(allow_skip=True)
WIDGET = "example.com/widget"
RENT = {"fixed": [{"name": "rent", "perMonth": "100"}]}


async def drafted(books, month, zone="UTC", terms=DEFAULT_TERMS, **options):
    """The draft, once the full computation has given the same. None if both refuse."""
    await books.ledger.tell(books)
    drafts, outcomes = [], []
    async with books.ledger.database.snapshot() as connection:
        for in_full in (False, True):
            try:
                draft = await compute_draft(
                    connection, month, zone, terms, in_full=in_full, **options
                )
            except InputError as error:
                outcomes.append(str(error))
            else:
                drafts.append(draft)
                statements = msgspec.json.encode(draft.closing.statements)
                outcomes.append((statements, draft.obstacles, draft.waiting))
    assert outcomes[0] == outcomes[1]
    return drafts[0] if drafts else None


async def touched(books):
    await books.ledger.tell(books)
    async with books.ledger.database.snapshot() as connection:
        return await touched_months(connection)


@pytest.fixture
async def books(ledger):
    """March to May are closed, and a pod has run through them all."""
    books = Books(ledger)
    card(books, "standard", rate(), rate(per_hour="2", queue="research", subtree=True))
    books.see(at(0), "", "cpu", ResourceOfferFact())
    books.pod(at(1), "acme", "long", scheduled_at=at(1))
    adjustment(books, "credit", "acme", "2026-03", "-5.00")
    for month in MONTHS[:3]:
        await books.close(month)
    return books


async def test_only_touched_months_are_priced_and_only_their_statements_read(books, monkeypatch):
    priced, read = [], []

    def noting(found, function, name):
        return lambda *arguments: found.append(name(arguments[1])) or function(*arguments)

    monkeypatch.setattr(close_computation, "_bill", noting(priced, close_computation._bill, str))
    reader = noting(read, amendments.statements_of, lambda close: close.month)
    monkeypatch.setattr(amendments, "statements_of", reader)

    async def close(month):
        priced.clear(), read.clear()
        return [kind for kind, _ in (await books.close(month)).get("acme", [])]

    over = {"phase": "Succeeded", "scheduled_at": at(1), "finished_at": at(JUNE)}
    books.pod(at(JUNE), "acme", "long", **over)
    card(books, "summer", rate(), rate(WIDGET), time=at(JUNE), valid_from=at(JUNE))
    books.see(at(JUNE), "", "new", QueueFact("research"))
    assert (await close("2026-06"), priced, read) == ([], ["2026-06"], [])

    books.ran(at(APRIL + 1), at(APRIL + 2), "acme", "late")
    assert await close("2026-07") == ["correction"]
    assert (priced, read) == (["2026-07", "2026-04"], ["2026-04"])
    assert (await close("2026-08"), priced, read) == ([], ["2026-08"], [])

    books.ran(at(APRIL + 3), at(APRIL + 4), "acme", "later")
    assert await close("2026-09") == ["correction"]
    assert read == ["2026-04", "2026-07"]

    # What differs only within an hour, and is undone again.
    books.see(at(9000), "acme", "old", row := ImportFact("default", at(5), at(5) + 1, {GPU: "1"}))
    assert await touched(books) == ["2026-03"]
    books.see(at(9000), "acme", "old", msgspec.structs.replace(row, voided_by="pat"), removed=True)
    assert await touched(books) == []


async def test_each_input_touches_the_months_that_it_can_change_and_no_others(ledger):
    books, zone = Books(ledger), "Asia/Kathmandu"
    march, april = MONTHS[:2]
    turn, end = month_window(april, zone_named(zone))
    later = (month_after(april, zone_named(zone), number) for number in count(1))
    subtree = rate(per_hour="2", queue="research", subtree=True)
    card(books, "march", rate(), subtree)
    card(books, "april", rate(), valid_from=turn, sharing=RENT | {"idle": {}})
    books.see(at(0), "", "cpu", ResourceOfferFact())
    books.node(at(0), "node-1")
    books.see(at(0), "a", "old", ImportFact("nlp", at(1), at(2), {GPU: "1"}))
    books.ran(turn, turn + 3600, "a", "invents", requests={WIDGET: "1"})
    for month in (march, april):
        await books.close(month, zone)

    async def corrected(*expected):
        """The months that are corrected, once it is known that just `expected` were touched."""
        assert [month for month in await touched(books) if month <= april] == list(expected)
        draft = await drafted(books, month := next(later), zone)
        await close_month(ledger.database, ledger.log, month, zone, "sam")
        lines = (line for each in draft.closing.statements for line in each.lines)
        return sorted({line.month for line in lines if line.month <= april})

    books.ran(turn - 2, turn - 1, "a", "just-before", 3600)
    assert await corrected(march) == [march]
    books.ran(turn, turn + 1, "a", "first-second", 3600)
    assert await corrected(april) == [april]
    books.see(end, "", "unused", QueueFact("research"))
    books.ran(end, end + 1, "a", "afterwards")
    assert await corrected() == []
    books.see(end, "", "nlp", QueueFact("research"))
    assert await corrected(march) == [march]
    books.capacity_known(turn + 3600)
    assert await corrected(april) == [april]
    card(books, "march", rate(per_hour="3"), subtree)
    assert await corrected(march) == [march]
    books.see(end, "", WIDGET, ResourceOfferFact())
    assert await touched(books) == [april]
    assert "is unpriced" in (await drafted(books, next(later), zone)).obstacles[0]


async def test_a_touched_final_month_is_named_once(books):
    books.ran(at(5), at(6), "acme", "late")
    terms = Terms(final_through="2026-04")
    draft = await drafted(books, "2026-06", terms=terms)
    async with books.ledger.database.snapshot() as connection:
        warnings = (await review(connection, draft)).warnings
    assert warnings[-1].startswith("The usage or prices of 2026-03 may have changed")
    assert warnings[-1].endswith("with an Adjustment")
    assert await books.close("2026-06", terms=terms) == {"acme": [("usage", "720.00")]}
    assert await touched(books) == []


async def test_a_rebuild_touches_every_month_since_it_may_mend_what_a_close_read(books):
    await books.ledger.query(
        "UPDATE rollups SET resource_step = 2 * resource_step,"
        " resource_moment = 2 * resource_moment"
    )
    assert await books.close("2026-06") == {"acme": [("usage", "1440.00")]}
    await rebuild(books.ledger.database)
    assert await touched(books) == MONTHS[:4]
    amounts = await books.close("2026-07")
    assert amounts == {"acme": [("usage", "744.00"), ("correction", "-720.00")]}
    assert await touched(books) == []


@pytest.mark.parametrize("follows", ["", "another close"], ids=["older version", "lost rival"])
async def test_nothing_is_known_after_a_close_that_does_not_follow_the_others(books, follows):
    books.see(at(9000), "acme", "old", row := ImportFact("default", at(5), at(6), {GPU: "1"}))
    adjustment(books, "fee", "acme", "2026-06", "7.00")
    await books.ledger.tell(books)
    closing = await books.draft("2026-06", "old")
    closing.close.follows, closing.close.fingerprints, closing.close.adjustments = follows, {}, []
    if follows:
        closing.close.fingerprints = (await drafted(books, "2026-06")).closing.close.fingerprints
    await books.ledger.log.append(list(messages(closing)))
    books.see(at(9000), "acme", "old", msgspec.structs.replace(row, voided_by="pat"), removed=True)
    amounts = await books.close("2026-07")
    assert amounts == {"acme": [("usage", "744.00"), ("correction", "-1.00")]}
    draft = await drafted(books, "2026-08")
    assert (draft.read, len(draft.closing.statements[0].lines)) == ([], 1)


async def test_an_earlier_ledger_has_the_checksums_of_its_own_time(books):
    async with books.ledger.database.snapshot() as connection:
        before = cut_of(await positions(await driver_of(connection)))
    books.ran(at(5), at(6), "acme", "late")
    assert await touched(books) == ["2026-03"]
    async with at_cut(books.ledger.database, before) as connection:
        assert await touched_months(connection) == []
    assert await touched(books) == ["2026-03"]


async def test_a_close_checks_the_signature_of_each_statement_that_it_reads(ledger, tmp_path):
    books, keys = Books(ledger), FolderKeyStore(tmp_path)
    card(books, "standard", rate())
    books.ran(at(1), at(2), "acme", "pod")
    for month in MONTHS[:2]:
        await books.close(month, keys=keys)
    await ledger.query(
        "UPDATE records SET record = convert_to(replace(convert_from(record, 'UTF8'),"
        """ '"1.00"', '"9.00"'), 'UTF8') WHERE kind = 'Statement'"""
    )
    books.ran(at(3), at(4), "acme", "late")
    with pytest.raises(ForgeryError, match="2026-03 fails its signature check"):
        await books.close("2026-05", keys=keys)


class History:
    """Random events that can change a month's bill, each at a random time before `end`."""

    def __init__(self, books, seed):
        self.books, self.random, self.numbers = books, random.Random(seed), count()
        self.zone = self.random.choice(["UTC", "Asia/Kathmandu", "America/New_York"])
        self.end = at(APRIL)
        self.cards, self.imports, self.running = {}, {}, {}
        self.sharing = self.random.choice([None, RENT, RENT | {"idle": {}, "unavailable": {}}])
        self.other = Story("other")
        card(books, "first", *self.rates(), sharing=self.sharing)
        card(self.other, "first", rate(), sharing=RENT)
        books.see(at(0), "", "cpu", ResourceOfferFact())
        books.node(at(0), "node-1", 4, shared=[GPU])
        books.group(at(0), "a", "job", "a/team")
        books.pod(at(0), "a", "steady", scheduled_at=at(0), group="job")
        books.ran(at(1), at(2), "b", "invents", requests={WIDGET: "1"})
        self.other.ran(at(1), at(9000), "b", "pod")

    def name(self):
        return f"name-{next(self.numbers)}"

    def time(self):
        """Often within seconds of a month's start."""
        edges = [month_window(month, zone_named(self.zone))[0] for month in MONTHS]
        edge = self.random.choice([at(0), *(edge for edge in edges if edge <= self.end)])
        near = edge + self.random.choice([-901, -1, 0, 1, 899])
        return max(self.random.choice([near, self.random.randrange(at(0), self.end)]), at(0))

    def span(self):
        start = self.time()
        return start, start + self.random.choice([1, 600, 86_400, 40 * 86_400])

    def rates(self):
        price = str(self.random.randrange(1, 9) * 3600)
        extra = [
            rate(per_hour="99000", queue="research", subtree=True),
            rate(per_hour="1800", basis="guaranteed"),
            rate("*", "360"),
        ]
        return [rate(per_hour=price), *self.random.sample(extra, self.random.randrange(3))]

    def tenant(self):
        return self.random.choice("abc")

    def late_pod(self):
        self.books.ran(*self.span(), self.tenant(), self.name(), self.random.randrange(1, 6))

    def pod_starts(self):
        self.running[name := self.name()] = start = self.time()
        self.books.pod(start, "b", name, scheduled_at=start)

    def pod_ends(self):
        if self.running:
            name, start = self.running.popitem()
            end = max(self.time(), start + 1)
            self.books.pod(end, "b", name, phase="Succeeded", scheduled_at=start, finished_at=end)

    def imported(self):
        queue = self.random.choice(["default", "a/team", "nlp"])
        row = self.imports[name := self.name()] = ImportFact(queue, *self.span(), {GPU: "2"})
        self.books.see(self.end, "a", name, row)

    def voided(self):
        if self.imports:
            name, row = self.imports.popitem()
            row = msgspec.structs.replace(row, voided_by="pat")
            self.books.see(self.end, "a", name, row, removed=True)

    def backdated_card(self):
        system = {"system": {"namespaces": ["c"]}}
        options = {"valid_from": self.time(), "sharing": self.random.choice([self.sharing, system])}
        self.cards[name := self.name()] = options
        card(self.books, name, *self.rates(), time=self.time(), **options)

    def edited_or_deleted_card(self):
        if self.cards:
            name, options = self.cards.popitem()
            removed = self.random.random() < 0.5
            card(self.books, name, *self.rates(), time=self.time(), removed=removed, **options)

    def moved_queue(self):
        parent = self.random.choice(["research", "nlp", "root"])
        grant = GrantFact(parent, {GPU: str(self.random.randrange(2))})
        self.books.see(self.time(), "a", "team", NamespaceQueueFact(granted=grant))

    def new_queue(self):
        self.books.see(self.end + 1, "", "nlp", QueueFact("research"))

    def new_tenant(self):
        self.books.namespace(self.time(), self.tenant(), self.tenant())

    def node_changes(self):
        gpus, cordoned = self.random.randrange(1, 9), self.random.random() < 0.3
        self.books.node(self.time(), "node-1", gpus, shared=[GPU], cordoned=cordoned)

    def capacity_known(self):
        self.books.capacity_known(self.time())

    def real_name(self):
        fact = self.random.choice([ResourceOfferFact(), ResourceUnitFact()])
        self.books.see(self.time(), "", self.random.choice([WIDGET, "example.com/other"]), fact)

    def adjusted(self):
        name = self.random.choice(["credit", self.name()])
        month = self.random.choice(MONTHS)
        adjustment(self.books, name, "a", month, "-1.00", uid=self.name())

    def retired(self):
        through, retired = self.random.choice([(self.time(), True), (at(9000), False)])
        for partition in range(PARTITIONS):
            self.other.put(Heartbeat(through, retired=retired), at(9000), partition=partition)

    async def step(self):
        happen = self.random.choice(
            [
                *(self.late_pod, self.pod_starts, self.pod_ends, self.imported, self.voided),
                *(self.backdated_card, self.edited_or_deleted_card, self.moved_queue),
                *(self.new_queue, self.new_tenant, self.node_changes, self.capacity_known),
                *(self.real_name, self.adjusted, self.retired),
            ]
        )
        happen()
        await self.books.ledger.tell(self.other)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 40))]
)
async def test_leaving_months_out_gives_the_statements_of_the_full_computation(ledger, seed):
    history = History(books := Books(ledger), seed)
    zone, months, left_out = history.zone, list(MONTHS), 0
    if seed % 3 == 2:
        months[1:4] = history.random.sample(months[1:4], 3)
    history.other.heartbeat(at(9000))
    await ledger.tell(history.other)
    await books.settle()
    for number, month in enumerate(months):
        history.end = max(history.end, month_window(month, zone_named(zone))[1])
        terms = Terms(billing_rules=1 if seed % 5 == 4 and number < 3 else 2)
        for _ in range(2 * bool(number)):
            await history.step()
            await drafted(books, month, zone, terms, tenants=history.random.choice([None, ["a"]]))
        draft = await drafted(books, month, zone, terms)
        if draft is None or draft.obstacles:
            # A name has become real, and needs a price.
            for name, options in {"first": {"sharing": history.sharing}, **history.cards}.items():
                card(books, name, rate(), rate("*", "7"), **options)
            draft = await drafted(books, month, zone, terms)
        if draft and not draft.obstacles:
            left_out += draft.closing.close.number - len(draft.closing.close.fingerprints)
            await close_month(
                ledger.database, ledger.log, month, zone, "sam", terms=terms, approval=SKIP
            )
    assert left_out
