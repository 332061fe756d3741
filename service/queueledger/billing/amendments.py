"""What a close adds for earlier months: corrections and Adjustments, each billed once."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import NamedTuple

import msgspec

from queueledger.billing.close_sharing import Bill
from queueledger.billing.correction_causes import BilledUsage, Causes, correction_of
from queueledger.billing.month_fingerprints import short_hash
from queueledger.billing.share_corrections import BilledShares
from queueledger.billing.statements import statements_of
from queueledger.domain.accounting.facts import (
    AdjustmentFact,
    CloseFact,
    Short,
    StatementFact,
    StatementLineFact,
)
from queueledger.domain.errors import InputError
from queueledger.domain.instants import zone_named
from queueledger.domain.periods import month_window
from queueledger.domain.pricing.money import minor_text, parse_minor
from queueledger.domain.quantities import check_decimal
from queueledger.store.database import Connection
from queueledger.store.record_queries import records_of


class _AdjustmentSpec(msgspec.Struct, forbid_unknown_fields=True):
    tenant: Short
    month: str
    amount: str
    reason: str


class Billed(NamedTuple):
    """What the earlier closes have billed."""

    amounts: dict[str, Counter[str]]
    """For usage and its corrections: by month, then tenant."""
    namespaces: dict[tuple[str, str], set[tuple[str, str]]]
    """By month and tenant: the cluster and UID of each Namespace on the statement."""
    adjustments: set[str]
    usage: dict[tuple[str, str], BilledUsage]
    """By month and tenant."""
    shares: dict[str, BilledShares]
    """By month."""


class Waiting(NamedTuple):
    """An Adjustment for an earlier month that is still open."""

    name: str
    month: str


class Drafts:
    def __init__(self) -> None:
        self.lines: dict[str, list[StatementLineFact]] = defaultdict(list)
        self.namespaces: dict[str, set[tuple[str, str]]] = defaultdict(set)

    def statements(self) -> list[StatementFact]:
        return [
            StatementFact(tenant, lines, sorted(self.namespaces[tenant]))
            for tenant, lines in sorted(self.lines.items())
        ]


async def already_billed(
    connection: Connection,
    earlier: Sequence[CloseFact],
    months: Container[str],
    tenants: Sequence[str] | None,
) -> Billed:
    """On the statements of `earlier`: every Adjustment, and all else for these `months`."""
    billed = Billed(
        defaultdict(Counter),
        defaultdict(set),
        set(),
        defaultdict(BilledUsage),
        defaultdict(BilledShares),
    )

    def add(past: CloseFact, statements: Sequence[StatementFact]) -> None:
        for statement in statements:
            tenant = statement.tenant
            for line in statement.lines:
                if line.type == "adjustment":
                    billed.adjustments.add(_identity(tenant, line))
                elif line.month not in months:
                    continue
                elif line.share:
                    billed.shares[line.month].add(tenant, line, past.currency)
                else:
                    billed.amounts[line.month][tenant] += parse_minor(line.amount, past.currency)
                    billed.usage[line.month, tenant].add(line, past)
            billed.namespaces[past.month, tenant].update(statement.tenures)

    for past in earlier:
        await asyncio.to_thread(add, past, await statements_of(connection, past, tenants))
    return billed


async def add_corrections(
    drafts: Drafts, close: CloseFact, past: CloseFact, now: Bill, billed: Billed, causes: Causes
) -> None:
    """What a closed month costs by today's ledger, less all that has been billed for it."""
    due: Counter[str] = Counter()
    namespaces, items = defaultdict(set), defaultdict(list)
    for item, cost in now.usage:
        tenant, _, cluster, uid, *_ = item.key
        due[tenant] += cost
        items[tenant].append(item)
        namespaces[tenant].add((cluster, uid))
    paid = billed.amounts[past.month]
    changed = sorted(tenant for tenant in {*due, *paid} if due[tenant] != paid[tenant])
    shares = billed.shares[past.month].corrections(now, now.currency or past.currency)
    currencies = {past.currency, now.currency or past.currency}
    if changed or shares:
        currencies.add(close.currency)
    if len(currencies) > 1:
        raise InputError(
            f"cannot close {close.month}: correcting {past.month}, which was billed in "
            f"{past.currency}, would mix {' and '.join(sorted(currencies))}"
        )
    for tenant in changed:
        amount, reason = correction_of(due[tenant], paid[tenant], close.currency)
        line = StatementLineFact(
            "correction", past.month, past.start, past.end, amount, reason=reason
        )
        if close.billing_rules > 1:
            usage = billed.usage[past.month, tenant]
            line.changes, why = await causes.explain(past, tenant, usage, items[tenant], now.pooled)
            line.reason = f"{why}; {reason}"
        drafts.lines[tenant].append(line)
        drafts.namespaces[tenant] |= namespaces[tenant] | billed.namespaces[past.month, tenant]
    for tenant, line in shares:
        drafts.lines[tenant].append(line)
        drafts.namespaces[tenant] |= now.namespaces[tenant] | billed.namespaces[past.month, tenant]


async def add_adjustments(
    connection: Connection,
    drafts: Drafts,
    close: CloseFact,
    earlier: Sequence[CloseFact],
    billed: Billed,
    refuse: Callable[[str], None],
) -> list[Waiting]:
    """Those for this month or a closed one. Returns those that wait for their own month's close."""
    waiting, months = [], {close.month, *(past.month for past in earlier)}
    for record in await records_of(connection, AdjustmentFact.kind):
        if record.removed is not None or not isinstance(fact := record.fact, AdjustmentFact):
            continue
        try:
            spec = msgspec.convert(fact.spec, _AdjustmentSpec)
            if spec.month > close.month:
                continue
            check_decimal(spec.amount)
            line = StatementLineFact(
                *("adjustment", spec.month, close.start, close.end, spec.amount, record.cluster),
                adjustment=record.name,
                author=fact.author,
                reason=spec.reason,
            )
            if spec.month != close.month:
                line.start, line.end = month_window(spec.month, zone_named(close.zone))
            if (identity := _identity(spec.tenant, line)) in billed.adjustments:
                continue
            if close.billing_rules > 1 and spec.month not in months:
                waiting.append(Waiting(record.name, spec.month))
                continue
            line.amount = minor_text(parse_minor(spec.amount, close.currency), close.currency)
        except ValueError as error:
            refuse(
                f'cannot close {close.month}: the Adjustment "{record.name}" '
                f"cannot be used: {error}"
            )
            continue
        billed.adjustments.add(identity)
        drafts.lines[spec.tenant].append(line)
    return waiting


async def adjusted_months(connection: Connection, tenants: Sequence[str] | None) -> Counter[str]:
    """How many Adjustments name each month. A close reports those that cannot be read."""
    months: Counter[str] = Counter()
    for record in await records_of(connection, AdjustmentFact.kind):
        if record.removed is None and isinstance(record.fact, AdjustmentFact):
            with suppress(ValueError):
                spec = msgspec.convert(record.fact.spec, _AdjustmentSpec)
                month_window(spec.month, zone_named("UTC"))
                if tenants is None or spec.tenant in tenants:
                    months[spec.month] += 1
    return months


def _identity(tenant: str, line: StatementLineFact) -> str:
    """Not the UID: an Adjustment that is restored or applied again must not be billed again.

    Closes record it, so it must never change.
    """
    amount = str(Fraction(line.amount))
    return short_hash((line.cluster, line.adjustment, tenant, line.month, amount))
