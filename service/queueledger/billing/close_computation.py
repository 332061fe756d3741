"""The statements of a month, as a function of the ledger alone.

Nothing here reads a clock or a setting, so replaying the log up to a close's cut and calling
`compute_closing` with its month, zone, units and terms gives its statements again.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from functools import cache
from itertools import groupby
from typing import NamedTuple

from queueledger.billing.amendments import (
    Drafts,
    Waiting,
    add_adjustments,
    add_corrections,
    already_billed,
)
from queueledger.billing.close_sharing import Bill, Sharer, bill_usage
from queueledger.billing.correction_causes import Causes
from queueledger.billing.cost_centers import label_statements
from queueledger.billing.pricing import Charge, Charges, charges, load_prices
from queueledger.billing.statements import UNREADABLE, Closing, closes
from queueledger.billing.touched_months import (
    Fingerprints,
    Recorded,
    hash_of_closes,
    without_names,
    work_for,
)
from queueledger.domain.accounting.facts import CloseFact, ResourceOfferFact, StatementLineFact
from queueledger.domain.accounting.holdings import Basis, Origin
from queueledger.domain.errors import InputError
from queueledger.domain.instants import Instant, instant_text, zone_named
from queueledger.domain.periods import month_window
from queueledger.domain.pricing.money import minor_text
from queueledger.domain.pricing.rate_cards import ANY, Card, Prices, Rate, one_currency
from queueledger.domain.quantities import decimal_text
from queueledger.domain.resource_names import OTHER, OTHERS
from queueledger.domain.units import Units, recorded_units
from queueledger.store.completeness import (
    complete_through,
    gaps_within,
    quarantined_count,
    watermarks,
)
from queueledger.store.database import Connection, driver_of
from queueledger.store.events import points_of, positions
from queueledger.store.invented_names import NamespaceKey, load_real_names, overfull_namespaces
from queueledger.store.known_names import namespace_records
from queueledger.store.record_queries import records_of
from queueledger.store.usage_figures import TooManyFiguresError
from queueledger.store.usage_queries import UsageQuery

_PAYER = ("tenant", "basis", "cluster", "namespace_uid")
_TOTALS = (*_PAYER, "origin")
_BY_NAMESPACE = (*_PAYER, "namespace", "origin")
_DETAIL = (*_PAYER, "namespace", "queue", "node_class", "origin")
_NO_RATE = Rate("(none)", "0", "1", Fraction(0))
"""For an invented resource that no rate covers. A later card corrects it like any other."""
_UNPRICED = replace(_NO_RATE)
"""In a draft, for usage that must get a rate before the month can be closed."""
_REASONS = {_NO_RATE: "no Node offers it and no rate covers it", _UNPRICED: "unpriced so far"}
_MAX_NAMED = 20


class Terms(NamedTuple):
    """What a close takes from the settings and the program's version. It records them."""

    issuer: str = ""
    cost_center_label: str = ""
    billing_rules: int = 2
    final_through: str = ""
    """Months up to this one are never corrected. Neither are those that an earlier close named."""

    @classmethod
    def of(cls, close: CloseFact) -> Terms:
        return cls(close.issuer, close.cost_center_label, close.billing_rules, close.final_through)


DEFAULT_TERMS = Terms()


class Draft(NamedTuple):
    closing: Closing
    through: Instant
    """Where its usage ends: at the month's end, or at the watermark if that is earlier."""
    obstacles: list[str]
    """Why it cannot be closed."""
    waiting: list[Waiting]
    warnings: list[str]
    """About its shared costs."""
    read: list[CloseFact]
    """The earlier closes whose statements it rests on."""


async def compute_closing(
    connection: Connection,
    month: str,
    zone: str,
    units: Units | None = None,
    overfull: list[NamespaceKey] | None = None,
    terms: Terms = DEFAULT_TERMS,
    since: Fingerprints | None = None,
) -> Closing:
    """For proving a close. Raises `InputError` with the reason if it cannot close.

    It works out every earlier month and reads every statement, so it relies on nothing that earlier
    closes recorded. With `since`, it leaves out the months that still have those fingerprints.
    """
    draft = await compute_draft(
        *(connection, month, zone, terms),
        strict=True,
        units=units,
        overfull=overfull,
        since=since,
        in_full=since is None,
    )
    return draft.closing


async def compute_draft(
    connection: Connection,
    month: str,
    zone: str,
    terms: Terms,
    *,
    strict: bool = False,
    tenants: Sequence[str] | None = None,
    units: Units | None = None,
    overfull: list[NamespaceKey] | None = None,
    since: Fingerprints | None = None,
    in_full: bool = False,
) -> Draft:
    """`connection` must be a snapshot. With `strict`, the first obstacle raises `InputError`.

    The close's id, time and author are left for whoever puts it on the log.
    """
    obstacles: list[str] = []

    def refuse(cause: str) -> None:
        if strict:
            raise InputError(cause) from None
        obstacles.append(cause)

    earlier = await closes(connection)
    if earlier and earlier[-1].number != len(earlier):
        raise InputError(f"cannot close {month}: an earlier close is missing: {UNREADABLE}")
    final_through = max([terms.final_through, *(past.final_through for past in earlier)])
    terms = terms._replace(final_through=final_through)
    start, end = aligned_window(month, zone, earlier)
    through = max(start, min(end, await complete_through(connection) or 0))
    if through < end:
        refuse(await _describe_incomplete(connection, month, end))
    prices = await load_prices(connection, units)
    if overfull is None:
        overfull = await overfull_namespaces(connection)
    filters = {} if tenants is None else {"tenant": tenants}
    query = UsageQuery(sorted({start, through}), _DETAIL, filters, overfull=overfull)
    used = await _bill(connection, month, end - start, query, prices, refuse)
    last_cards = (prices.card_at(cluster, end - 1) for cluster in sorted(prices.cards))
    currency = used.currency or one_currency(filter(None, last_cards))
    if currency is None:
        # That the month has not ended would not keep it from having a draft.
        unpriced = obstacles[through < end :]
        raise InputError(unpriced[-1] if unpriced else f"{month} has no usage and no RateCard")
    bills_capacity = any(
        period.card.sharing.shares_capacity for period in prices.sharing_periods(start, through)
    )
    gaps = await gaps_within(connection, start, end, with_capacity=bills_capacity)
    close = CloseFact(
        *(len(earlier) + 1, "", month, zone, start, end, currency),
        cut=points_of(await positions(await driver_of(connection))),
        gaps=[gap[:3] for gap in gaps],
        unknown_losses=[gap[:3] for gap in gaps if gap.loss_unknown],
        quarantined=await quarantined_count(connection),
        byte_resources=sorted(prices.units.names),
        overfull=overfull,
        follows=hash_of_closes(earlier),
        **terms._asdict(),
    )

    drafts = Drafts()
    await asyncio.to_thread(_add_usage, drafts, close, used)
    for tenant, lines in used.shares.items():
        if lines := [line for line in lines if Fraction(line.amount)]:
            drafts.lines[tenant] += lines
            drafts.namespaces[tenant] |= used.namespaces[tenant]
    recorded = Recorded({}, None) if in_full else Recorded.by(earlier)
    work = await work_for(connection, close, earlier, prices, recorded, since)
    billed = await already_billed(connection, work.read, work.months, tenants)
    causes, waived = Causes(connection, prices), {month: _has_waived(used)}
    for past in work.months.values():
        its_own = replace(prices, units=recorded_units(past.byte_resources))
        query = replace(query, boundaries=[past.start, past.end], by=_TOTALS)
        now = await _bill(connection, past.month, past.end - past.start, query, its_own, refuse)
        await add_corrections(drafts, close, past, now, billed, causes)
        waived[past.month] = _has_waived(now)
    close.fingerprints = {
        name: each if waived.get(name) else without_names(each)
        for name, each in work.fingerprints.items()
    }
    listed = recorded.adjustments or set()
    billed.adjustments.update(listed)
    waiting = await add_adjustments(connection, drafts, close, earlier, billed, refuse)
    close.adjustments = sorted(billed.adjustments - listed)
    statements = [each for each in drafts.statements() if tenants is None or each.tenant in tenants]
    if close.billing_rules > 1:
        label_statements(statements, close, await namespace_records(connection))
    close.sizes = {statement.tenant: statement.size for statement in statements}
    return Draft(Closing(close, statements), through, obstacles, waiting, used.warnings, work.read)


def aligned_window(month: str, zone: str, earlier: Sequence[CloseFact]) -> tuple[Instant, Instant]:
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


async def _describe_incomplete(connection: Connection, month: str, end: Instant) -> str:
    short = [
        f'the cluster "{name}" is complete only through {instant_text(watermark.through)}'
        if watermark.through
        else f'the cluster "{name}" has not reported in full'
        for name, watermark in sorted((await watermarks(connection)).items())
        if not watermark.retired and (watermark.through or 0) < end
    ]
    cause = "; ".join(short) or "the ledger does not reach that far"
    return f"cannot close {month}, which ends at {instant_text(end)}: {cause}"


def billed_bases(prices: Prices, start: Instant, end: Instant) -> list[str]:
    named = (key.basis for card in prices.during(start, end) for key in card.rates)
    return sorted({Basis.ALLOCATED, *named})


async def _bill(
    connection: Connection,
    month: str,
    month_seconds: int,
    query: UsageQuery,
    prices: Prices,
    refuse: Callable[[str], None],
) -> Bill:
    """It has only the tenants that `query` asks for, but shares are of what all have used."""
    periods = prices.sharing_periods(query.boundaries[0], query.boundaries[-1])
    by_namespace = replace(query, by=_BY_NAMESPACE)
    if prices.has_sharing and query.by == _TOTALS:
        query = by_namespace
    used = await _billable(connection, month, query, prices, refuse)
    bill = await asyncio.to_thread(bill_usage, used, periods)
    if not periods:
        return bill
    whole = bill
    if tenants := query.filters.get("tenant"):
        used = await _billable(connection, month, replace(by_namespace, filters={}), prices, refuse)
        whole = await asyncio.to_thread(bill_usage, used, periods)
    sharer = Sharer(connection, prices, month, month_seconds, query.overfull, refuse)
    await sharer.add_shares(whole, periods)
    shares = {name: own for name, own in whole.shares.items() if not tenants or name in tenants}
    return replace(whole, usage=bill.usage, pooled=bill.pooled, shares=shares)


async def _billable(
    connection: Connection,
    month: str,
    query: UsageQuery,
    prices: Prices,
    refuse: Callable[[str], None],
) -> Charges:
    """All allocated usage, which must have a price, and the other bases where they have one."""
    start, end = query.boundaries[0], query.boundaries[-1]
    filters = {**query.filters, "basis": billed_bases(prices, start, end)}
    found = await _charges(connection, replace(query, filters=filters), prices)
    card_at = cache(prices.card_at)
    unpriced = [
        item
        for item in found.items
        if not item.rate and (item.key[1] == Basis.ALLOCATED or _lacks_unit(item, card_at))
    ]
    if unpriced:
        await _waive_invented(connection, unpriced, found, end)
    if unpriced := [item for item in unpriced if not item.rate]:
        refuse(
            f"cannot close: usage in {month} is unpriced: {_describe_unpriced(unpriced, prices)}"
        )
        for item in unpriced:
            item.rate = _UNPRICED
    return Charges(found.currency, [item for item in found.items if item.rate])


async def _charges(connection: Connection, query: UsageQuery, prices: Prices) -> Charges:
    """A tenant that has too many queues to list is billed for them all together."""
    end = query.boundaries[-1]
    with suppress(TooManyFiguresError):
        return await charges(connection, query, end, prices)
    items, totals = [], await charges(connection, replace(query, by=["tenant"]), end, prices)
    for tenant in sorted({item.key[0] for item in totals.items}):
        own = replace(query, filters={**query.filters, "tenant": [tenant]})
        try:
            items += (await charges(connection, own, end, prices)).items
        except TooManyFiguresError:
            at = query.by.index("queue")
            coarse = replace(own, by=[name for name in query.by if name != "queue"])
            for item in (await charges(connection, coarse, end, prices)).items:
                item.key = *item.key[:at], OTHER, *item.key[at:]
                items.append(item)
    return Charges(totals.currency, items)


async def _waive_invented(
    connection: Connection, unpriced: Sequence[Charge], found: Charges, end: Instant
) -> None:
    """Give invented resources `_NO_RATE`, so that no tenant can hold up everyone's close.

    Until a Node's offers are on record, a name is surely invented only in a namespace that has
    exceeded its limit.
    """
    real = await load_real_names(connection)
    offers = await records_of(connection, ResourceOfferFact.kind)
    knows_offers = any(offer.created < end for offer in offers)
    exceeded = {(item.key[0], *item.key[2:4]) for item in found.items if item.resource in OTHERS}
    for item in unpriced:
        is_unknown = item.resource not in real and item.key[-1] != Origin.IMPORTED
        if is_unknown and (knows_offers or (item.key[0], *item.key[2:4]) in exceeded):
            item.rate = _NO_RATE


def _has_waived(bill: Bill) -> bool:
    return any(item.rate is _NO_RATE for item in (*bill.pooled, *(item for item, _ in bill.usage)))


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
    tenants = sorted({item.key[0] for item in unpriced})
    users = ", ".join(f'"{name}"' for name in tenants[:_MAX_NAMED])
    if len(tenants) > _MAX_NAMED:
        users += f" and {len(tenants) - _MAX_NAMED:,} more"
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
    return (
        f"{', '.join(amounts)}, used by {users}. "
        f"To price it, {' and '.join(steps.values())}. {hint}"
    )


def _add_usage(drafts: Drafts, close: CloseFact, used: Bill) -> None:
    """A line for each place, resource and rate."""
    # The items are in order of tenant, so only one tenant's groups are in memory at a time.
    for tenant, own in groupby(used.usage, lambda pair: pair[0].key[0]):
        groups: dict[tuple[object, ...], list[tuple[Charge, int]]] = defaultdict(list)
        for item, cost in own:
            _, basis, cluster, uid, namespace, queue, node_class, _ = item.key
            drafts.namespaces[tenant].add((cluster, uid))
            place = cluster, namespace, queue, node_class, basis, item.resource
            groups[*place, item.rate].append((item, cost))
        drafts.lines[tenant] += (_usage_line(close, group) for group in groups.values())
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
        reason=_REASONS.get(first.rate, ""),
    )
