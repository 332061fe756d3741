"""The statements of a month, as a function of the ledger alone.

Nothing here reads a clock or a setting, so replaying the log up to a close's cut and calling
`compute_closing` with its month, zone and units gives its statements again.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from queueledger.billing.amendments import Drafts, add_adjustments, add_corrections, already_billed
from queueledger.billing.pricing import Charge, Charges, charges, load_prices
from queueledger.billing.statements import UNREADABLE, Closing, closes
from queueledger.domain.accounting.facts import CloseFact, StatementLineFact
from queueledger.domain.accounting.holdings import Basis, Origin
from queueledger.domain.errors import InputError
from queueledger.domain.instants import Instant, instant_text, zone_named
from queueledger.domain.periods import month_window
from queueledger.domain.pricing.money import minor_text
from queueledger.domain.pricing.rate_cards import ANY, Card, Prices, one_currency
from queueledger.domain.quantities import decimal_text
from queueledger.domain.units import Units, recorded_units
from queueledger.store.completeness import (
    complete_through,
    gaps_within,
    quarantined_count,
    watermarks,
)
from queueledger.store.database import Connection, driver_of
from queueledger.store.events import points_of, positions
from queueledger.store.usage_queries import UsageQuery

_PAYER = ("tenant", "basis", "cluster", "namespace_uid")
_DETAIL = (*_PAYER, "namespace", "queue", "node_class", "origin")
_MAX_NAMED = 20


async def compute_closing(
    connection: Connection, month: str, zone: str, units: Units | None = None
) -> Closing:
    """`connection` must be a snapshot. Raises `InputError` with the reason if it cannot close.

    The close's id, time and author are left for whoever puts it on the log. `units` are
    for proving a close; a new one takes those that the ledger knows.
    """
    earlier = await closes(connection)
    if earlier and earlier[-1].number != len(earlier):
        raise InputError(f"cannot close {month}: an earlier close is missing: {UNREADABLE}")
    start, end = _window(month, zone, earlier)
    await _check_complete(connection, month, end)
    prices = await load_prices(connection, units)
    used = await _billable(connection, month, start, end, prices, _DETAIL)
    last_cards = (prices.card_at(cluster, end - 1) for cluster in sorted(prices.cards))
    currency = used.currency or one_currency(filter(None, last_cards))
    if currency is None:
        raise InputError(f"cannot close {month}: it has no usage and no RateCard")
    gaps = await gaps_within(connection, start, end)
    close = CloseFact(
        *(len(earlier) + 1, "", month, zone, start, end, currency),
        cut=points_of(await positions(await driver_of(connection))),
        gaps=[gap[:3] for gap in gaps],
        unknown_losses=[gap[:3] for gap in gaps if gap.loss_unknown],
        quarantined=await quarantined_count(connection),
        byte_resources=sorted(prices.units.names),
    )

    drafts = Drafts()
    await asyncio.to_thread(_add_usage, drafts, close, used)
    billed = await already_billed(connection, earlier)
    for past in sorted(earlier, key=lambda past: past.month):
        if past.month < month:
            its_own = replace(prices, units=recorded_units(past.byte_resources))
            now = await _billable(connection, past.month, past.start, past.end, its_own, _PAYER)
            add_corrections(drafts, close, past, now, billed)
    await add_adjustments(connection, drafts, close, billed)
    statements = drafts.statements()
    close.sizes = {statement.tenant: statement.size for statement in statements}
    return Closing(close, statements)


def _window(month: str, zone: str, earlier: Sequence[CloseFact]) -> tuple[Instant, Instant]:
    """Aligned with adjacent closed months, so a change of zone repeats or drops no hour."""
    start, end = month_window(month, zone_named(zone))
    for past in earlier:
        if past.month == month:
            raise InputError(already_closed(past))
        first, last = month_window(past.month, zone_named(zone))
        start, end = past.end if last == start else start, past.start if first == end else end
    return start, end


def already_closed(close: CloseFact) -> str:
    return f"{close.month} was closed at {instant_text(close.closed)} by {close.author}"


async def _check_complete(connection: Connection, month: str, end: Instant) -> None:
    if (await complete_through(connection) or 0) >= end:
        return
    short = [
        f'the cluster "{name}" is complete only through {instant_text(watermark.through)}'
        if watermark.through
        else f'the cluster "{name}" has not reported in full'
        for name, watermark in sorted((await watermarks(connection)).items())
        if not watermark.retired and (watermark.through or 0) < end
    ]
    cause = "; ".join(short) or "the ledger does not reach that far"
    raise InputError(f"cannot close {month}, which ends at {instant_text(end)}: {cause}")


async def _billable(
    connection: Connection,
    month: str,
    start: Instant,
    end: Instant,
    prices: Prices,
    by: Sequence[str],
) -> Charges:
    """All allocated usage, which must have a price, and the other bases where they have one."""
    bases = {Basis.ALLOCATED, *(key[1] for card in prices.during(start, end) for key in card.rates)}
    query = UsageQuery([start, end], by, {"basis": sorted(bases)})
    found = await charges(connection, query, end, prices)
    card_at = cache(prices.card_at)
    unpriced = [
        item
        for item in found.items
        if not item.rate and (item.key[1] == Basis.ALLOCATED or _lacks_unit(item, card_at))
    ]
    if unpriced:
        raise InputError(
            f"cannot close: usage in {month} is unpriced: {_describe_unpriced(unpriced, prices)}"
        )
    return Charges(found.currency, [item for item in found.items if item.rate])


def _lacks_unit(item: Charge, card_at: Callable[[str, Instant], Card | None]) -> bool:
    _, basis, cluster, *_ = item.key
    card = card_at(cluster, item.start)
    return card is not None and (item.resource, basis) in card.lacking_units


def _describe_unpriced(unpriced: Sequence[Charge], prices: Prices) -> str:
    """What has no rate, and what to do about it."""
    sums: Counter[tuple[str, str]] = Counter()
    for item in unpriced:
        sums[item.key[2], item.resource] += item.amount
    units, card_at = prices.units, cache(prices.card_at)
    amounts = [
        f'{units.hours_text(name, amount)} {units.hours_unit(name)} in the cluster "{cluster}"'
        for (cluster, name), amount in sorted(sums.items())[:_MAX_NAMED]
    ]
    if len(sums) > _MAX_NAMED:
        amounts.append(f"and {len(sums) - _MAX_NAMED:,} more")
    steps: dict[Card | None, str] = {}
    for at, cluster in sorted({(item.start, item.key[2]) for item in unpriced}):
        card = card_at(cluster, at)
        step = (
            f'replace the RateCard "{card.name}", keeping its validFrom'
            if card
            else f"create a RateCard that is valid from {instant_text(at)}"
        )
        steps.setdefault(card, step)
    if unitless := sorted({item.resource for item in unpriced if _lacks_unit(item, card_at)}):
        hint = f"{unitless[0]} is counted in bytes, so its rate needs a unit, such as 1Gi"
    else:
        hint = (
            f'The rate {{resource: "{ANY}", perHour: "0"}} makes everything that has no other '
            "rate free"
        )
    return f"{', '.join(amounts)}. To price it, {' and '.join(steps.values())}. {hint}"


def _add_usage(drafts: Drafts, close: CloseFact, used: Charges) -> None:
    """A line for each place, resource and rate."""
    groups: dict[tuple[object, ...], list[tuple[Charge, int]]] = defaultdict(list)
    costs = used.rounded(item.key[:2] for item in used.items)
    for item, cost in zip(used.items, costs, strict=True):
        tenant, basis, cluster, uid, namespace, queue, node_class, _ = item.key
        drafts.namespaces[tenant].add((cluster, uid))
        place = tenant, cluster, namespace, queue, node_class, basis, item.resource
        groups[*place, item.rate].append((item, cost))
    for group in groups.values():
        drafts.lines[group[0][0].key[0]].append(_usage_line(close, group))
    for lines in drafts.lines.values():
        lines.sort(key=lambda a: (a.cluster, a.namespace, a.queue, a.basis, a.resource, a.start))


def _usage_line(close: CloseFact, group: Sequence[tuple[Charge, int]]) -> StatementLineFact:
    first = group[0][0]
    _, basis, cluster, _, namespace, queue, node_class, _ = first.key
    assert first.rate is not None
    amounts: Counter[str] = Counter()
    for item, _ in group:
        amounts[item.key[-1]] += item.amount
    return StatementLineFact(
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
