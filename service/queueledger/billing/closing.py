"""The statements of a month, as a function of the ledger alone.

Nothing here reads a clock or a setting, so replaying the log up to a close's cut and calling
`compute_closing` with its month and zone gives its statements again.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import msgspec
from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncConnection

from queueledger.billing.pricing import Charge, Charges, charges, load_prices
from queueledger.billing.statements import UNREADABLE, Closing, closes, statements_of
from queueledger.domain.errors import InputError
from queueledger.domain.facts import AdjustmentFact, CloseFact, CutPoint, Line, Short, StatementFact
from queueledger.domain.holdings import Basis, Origin
from queueledger.domain.instants import Instant, instant_text, zone_named
from queueledger.domain.money import minor_text, parse_minor
from queueledger.domain.periods import month_window
from queueledger.domain.quantities import check_decimal, decimal_text
from queueledger.domain.rating import ANY, Card, Prices, one_currency
from queueledger.domain.units import hours_text, hours_unit
from queueledger.ledger.completeness import (
    complete_through,
    gaps_within,
    quarantined_count,
    watermarks,
)
from queueledger.ledger.objects import records_of
from queueledger.ledger.tables import partitions
from queueledger.ledger.usage import Question

_PAYER = ("tenant", "basis", "cluster", "namespace_uid")
_DETAIL = (*_PAYER, "namespace", "queue", "node_class", "origin")
_MAX_NAMED = 20


class _AdjustmentSpec(msgspec.Struct, forbid_unknown_fields=True):
    tenant: Short
    month: str
    amount: str
    reason: str


class _Billed(NamedTuple):
    """What the earlier closes have billed."""

    amounts: dict[str, Counter[str]]
    """For usage and its corrections: by month, then tenant."""
    tenures: dict[tuple[str, str], set[tuple[str, str]]]
    """By month and tenant."""
    adjustments: set[tuple[str, ...]]


class _Drafts:
    def __init__(self) -> None:
        self.lines: dict[str, list[Line]] = defaultdict(list)
        self.tenures: dict[str, set[tuple[str, str]]] = defaultdict(set)

    def statements(self) -> list[StatementFact]:
        return [
            StatementFact(tenant, lines, sorted(self.tenures[tenant]))
            for tenant, lines in sorted(self.lines.items())
        ]


async def compute_closing(connection: AsyncConnection, month: str, zone: str) -> Closing:
    """`connection` must be a snapshot. Raises `InputError` with the reason if it cannot close.

    The close's id, time and author are left for whoever puts it on the log.
    """
    earlier = await closes(connection)
    if earlier and earlier[-1].number != len(earlier):
        raise InputError(f"cannot close {month}: an earlier close is missing: {UNREADABLE}")
    start, end = _window(month, zone, earlier)
    await _check_complete(connection, month, end)
    prices = await load_prices(connection)
    used = await _billable(connection, month, start, end, prices, _DETAIL)
    last_cards = (prices.card_at(cluster, end - 1) for cluster in sorted(prices.cards))
    currency = used.currency or one_currency(filter(None, last_cards))
    if currency is None:
        raise InputError(f"cannot close {month}: it has no usage and no RateCard")
    cut = await connection.execute(
        select(*(partitions.c[name] for name in CutPoint.__struct_fields__)).order_by("partition")
    )
    close = CloseFact(
        *(len(earlier) + 1, "", month, zone, start, end, currency),
        cut=[CutPoint(number, count, offset, head.hex()) for number, count, offset, head in cut],
        gaps=[(g.cluster, g.start, g.end) for g in await gaps_within(connection, start, end)],
        quarantined=await quarantined_count(connection),
    )

    drafts = _Drafts()
    await asyncio.to_thread(_add_usage, drafts, close, used)
    billed = await _billed(connection, earlier)
    for past in sorted(earlier, key=lambda past: past.month):
        if past.month < month:
            now = await _billable(connection, past.month, past.start, past.end, prices, _PAYER)
            _add_corrections(drafts, close, past, now, billed)
    await _add_adjustments(connection, drafts, close, billed)
    statements = drafts.statements()
    close.sizes = {statement.tenant: statement.size for statement in statements}
    return Closing(close, statements)


def _window(month: str, zone: str, earlier: Sequence[CloseFact]) -> tuple[Instant, Instant]:
    """It meets its closed neighbours, so a change of zone bills no hour twice and drops none."""
    start, end = month_window(month, zone_named(zone))
    for past in earlier:
        if past.month == month:
            raise InputError(already_closed(past))
        first, last = month_window(past.month, zone_named(zone))
        start, end = past.end if last == start else start, past.start if first == end else end
    return start, end


def already_closed(close: CloseFact) -> str:
    return f"{close.month} was closed at {instant_text(close.closed)} by {close.author}"


async def _check_complete(connection: AsyncConnection, month: str, end: Instant) -> None:
    if (await complete_through(connection) or 0) >= end:
        return
    short = [
        f"the cluster {name} is complete only through {instant_text(mark.through)}"
        if mark.through
        else f"the cluster {name} has not reported in full"
        for name, mark in sorted((await watermarks(connection)).items())
        if not mark.retired and (mark.through or 0) < end
    ]
    cause = "; ".join(short) or "the ledger does not reach that far"
    raise InputError(f"cannot close {month}, which ends at {instant_text(end)}: {cause}")


async def _billable(
    connection: AsyncConnection,
    month: str,
    start: Instant,
    end: Instant,
    prices: Prices,
    by: Sequence[str],
) -> Charges:
    """All allocated usage, which must have a price, and the other bases where they have one."""
    bases = {Basis.ALLOCATED, *(key[1] for card in prices.during(start, end) for key in card.rates)}
    question = Question([start, end], by, {"basis": sorted(bases)})
    found = await charges(connection, question, end, prices)
    unpriced = [item for item in found.items if not item.rate and item.key[1] == Basis.ALLOCATED]
    if unpriced:
        raise InputError(f"cannot close: usage in {month} is unpriced: {_lack(unpriced, prices)}")
    return Charges(found.currency, [item for item in found.items if item.rate])


def _lack(unpriced: Sequence[Charge], prices: Prices) -> str:
    """What has no rate, and what to do about it."""
    sums: Counter[tuple[str, str]] = Counter()
    for item in unpriced:
        sums[item.key[2], item.resource] += item.amount
    amounts = [
        f"{hours_text(resource, amount)} {hours_unit(resource)} in the cluster {cluster}"
        for (cluster, resource), amount in sorted(sums.items())[:_MAX_NAMED]
    ]
    if len(sums) > _MAX_NAMED:
        amounts.append(f"and {len(sums) - _MAX_NAMED:,} more")
    steps: dict[Card | None, str] = {}
    for at, cluster in sorted({(item.start, item.key[2]) for item in unpriced}):
        card = prices.card_at(cluster, at)
        step = (
            f"replace the RateCard {card.name}, keeping its validFrom"
            if card
            else f"create a RateCard that is valid from {instant_text(at)}"
        )
        steps.setdefault(card, step)
    return (
        f"{', '.join(amounts)}. To price it, {' and '.join(steps.values())}. The rate "
        f'{{resource: "{ANY}", perHour: "0"}} makes everything that has no other rate free'
    )


def _add_usage(drafts: _Drafts, close: CloseFact, used: Charges) -> None:
    """A line for each place, resource and rate."""
    groups: dict[tuple[object, ...], list[tuple[Charge, int]]] = defaultdict(list)
    costs = used.rounded(item.key[:2] for item in used.items)
    for item, cost in zip(used.items, costs, strict=True):
        tenant, basis, cluster, uid, namespace, queue, node_class, _ = item.key
        drafts.tenures[tenant].add((cluster, uid))
        place = tenant, cluster, namespace, queue, node_class, basis, item.resource
        groups[*place, item.rate].append((item, cost))
    for group in groups.values():
        drafts.lines[group[0][0].key[0]].append(_usage_line(close, group))
    for lines in drafts.lines.values():
        lines.sort(key=lambda a: (a.cluster, a.namespace, a.queue, a.basis, a.resource, a.start))


def _usage_line(close: CloseFact, group: Sequence[tuple[Charge, int]]) -> Line:
    first = group[0][0]
    _, basis, cluster, _, namespace, queue, node_class, _ = first.key
    assert first.rate is not None
    amounts: Counter[str] = Counter()
    for item, _ in group:
        amounts[item.key[-1]] += item.amount
    return Line(
        "usage",
        close.month,
        min(item.start for item, _ in group),
        max(item.end for item, _ in group),
        minor_text(sum(cost for _, cost in group), close.currency),
        *(cluster, namespace, queue, node_class, basis, first.resource),
        usage=decimal_text(amounts.total()),
        estimated=decimal_text(amounts[Origin.ESTIMATED]),
        imported=decimal_text(amounts[Origin.IMPORTED]),
        card=first.rate.card,
        per_hour=first.rate.per_hour,
        unit=first.rate.unit,
    )


async def _billed(connection: AsyncConnection, earlier: Sequence[CloseFact]) -> _Billed:
    billed = _Billed(defaultdict(Counter), defaultdict(set), set())

    def add(past: CloseFact, statements: Sequence[StatementFact]) -> None:
        for statement in statements:
            tenant = statement.tenant
            for line in statement.lines:
                if line.type == "adjustment":
                    billed.adjustments.add(_identity(tenant, line))
                else:
                    billed.amounts[line.month][tenant] += parse_minor(line.amount, past.currency)
            billed.tenures[past.month, tenant].update(statement.tenures)

    for past in earlier:
        await asyncio.to_thread(add, past, await statements_of(connection, past))
    return billed


def _add_corrections(
    drafts: _Drafts, close: CloseFact, past: CloseFact, now: Charges, billed: _Billed
) -> None:
    """What a closed month costs by today's ledger, less all that has been billed for it."""
    due: Counter[str] = Counter()
    tenures = defaultdict(set)
    for item, cost in zip(now.items, now.rounded(i.key[:2] for i in now.items), strict=True):
        tenant, _, cluster, uid = item.key
        due[tenant] += cost
        tenures[tenant].add((cluster, uid))
    paid = billed.amounts[past.month]
    changed = sorted(tenant for tenant in {*due, *paid} if due[tenant] != paid[tenant])
    currencies = {past.currency, now.currency or past.currency, *([close.currency] * bool(changed))}
    if len(currencies) > 1:
        raise InputError(
            f"cannot close {close.month}: correcting {past.month}, which was billed in "
            f"{past.currency}, would mix {' and '.join(sorted(currencies))}"
        )
    for tenant in changed:
        right, before, amount = (
            minor_text(minor, close.currency)
            for minor in (due[tenant], paid[tenant], due[tenant] - paid[tenant])
        )
        reason = f"recomputed as {right}, of which {before} was billed"
        line = Line("correction", past.month, past.start, past.end, amount, reason=reason)
        drafts.lines[tenant].append(line)
        drafts.tenures[tenant] |= tenures[tenant] | billed.tenures[past.month, tenant]


async def _add_adjustments(
    connection: AsyncConnection, drafts: _Drafts, close: CloseFact, billed: _Billed
) -> None:
    for record in await records_of(connection, AdjustmentFact.kind):
        if record.removed is not None or not isinstance(fact := record.fact, AdjustmentFact):
            continue
        try:
            spec = msgspec.convert(fact.spec, _AdjustmentSpec)
            if spec.month > close.month:
                continue
            check_decimal(spec.amount)
            line = Line(
                *("adjustment", spec.month, close.start, close.end, spec.amount, record.cluster),
                adjustment=record.name,
                author=fact.author,
                reason=spec.reason,
            )
            if spec.month != close.month:
                line.start, line.end = month_window(spec.month, zone_named(close.zone))
            if (identity := _identity(spec.tenant, line)) in billed.adjustments:
                continue
            line.amount = minor_text(parse_minor(spec.amount, close.currency), close.currency)
        except ValueError as error:
            raise InputError(
                f"cannot close {close.month}: the Adjustment {record.name} cannot be used: {error}"
            ) from None
        billed.adjustments.add(identity)
        drafts.lines[spec.tenant].append(line)


def _identity(tenant: str, line: Line) -> tuple[str, ...]:
    """Not the UID: an Adjustment that is restored or applied again must not be billed again."""
    return line.cluster, line.adjustment, tenant, line.month, str(Fraction(line.amount))
