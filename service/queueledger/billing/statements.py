"""Closed months and their statements, as the ledger has them from the log."""

import sys
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from queueledger.domain.accounting.facts import (
    CloseFact,
    Share,
    StatementFact,
    StatementLineFact,
    Texts,
    UsageChange,
)
from queueledger.domain.accounting.holdings import TenantScope
from queueledger.domain.accounting.validation import check_line
from queueledger.domain.errors import InputError
from queueledger.domain.pricing.money import minor_text, parse_minor
from queueledger.domain.quantities import check_decimal, parse_quantity
from queueledger.domain.units import Units, recorded_units
from queueledger.store.database import Connection
from queueledger.store.record_queries import records_of, records_under
from queueledger.store.result_size import expect
from queueledger.supervision import in_thread

PARTITION = 0
"""Of the closes' events."""

UNREADABLE = (
    "an event of the close is unreadable or lost. `queueledger audit quarantine` lists the "
    "unreadable ones; after an upgrade run `queueledger audit retry`, "
    "else rebuild from an intact copy"
)
_REPEATED = (
    *("month", "cluster", "namespace", "queue", "node_class", "basis", "resource"),
    *("card", "per_hour", "unit"),
)


class Closing(NamedTuple):
    close: CloseFact
    statements: list[StatementFact]
    """Whole, and in order of tenant."""

    @property
    def units(self) -> Units:
        return recorded_units(self.close.byte_resources)

    @property
    def is_draft(self) -> bool:
        return not self.close.id

    @property
    def has_shares(self) -> bool:
        return any(line.share for statement in self.statements for line in statement.lines)

    def total(self, lines: Iterable[StatementLineFact] | None = None) -> str:
        """Of these lines, or else of every statement."""
        currency = self.close.currency
        if lines is None:
            lines = (line for statement in self.statements for line in statement.lines)
        return minor_text(sum(parse_minor(line.amount, currency) for line in lines), currency)

    def reference(self, statement: StatementFact) -> str:
        return f"{self.close.month}-{statement.tenant}" + " (draft)" * self.is_draft


def part_name(close: CloseFact, tenant: str) -> str:
    return f"{close.id}/{tenant}"


async def closes(connection: Connection) -> list[CloseFact]:
    """The closes that won, in the order in which they were made."""
    facts = (record.fact for record in await records_of(connection, CloseFact.kind))
    return sorted((f for f in facts if isinstance(f, CloseFact)), key=lambda close: close.number)


async def statements_of(
    connection: Connection, close: CloseFact, tenants: Sequence[str] | None = None
) -> list[StatementFact]:
    """Whole, and in order of tenant."""
    sizes = close.sizes.values() if tenants is None else (close.sizes.get(t, 0) for t in tenants)
    await expect(rows=sum(sizes))
    names = None if tenants is None else [part_name(close, tenant) for tenant in tenants]
    parts = [
        _compact(record.fact)
        async for record in records_under(
            connection, StatementFact.kind, part_name(close, ""), names
        )
        if isinstance(record.fact, StatementFact)
    ]
    whole: dict[str, StatementFact] = {}
    for part in sorted(parts, key=lambda part: (part.tenant, part.part)):
        empty = StatementFact(part.tenant, [], cost_center=part.cost_center)
        statement = whole.setdefault(part.tenant, empty)
        statement.lines += part.lines
        statement.tenures += part.tenures
    for tenant in close.sizes if tenants is None else close.sizes.keys() & tenants:
        if tenant not in whole or whole[tenant].size != close.sizes[tenant]:
            raise InputError(
                f'the statement of "{tenant}" for {close.month} is incomplete: {UNREADABLE}'
            )
    await in_thread(lambda: _check(close, whole.values()))
    return list(whole.values())


def _compact(part: StatementFact) -> StatementFact:
    """Most of a line's size is text that other lines have too."""
    tags: dict[object, Texts] = {}
    for line in part.lines:
        line.tags = tags.setdefault(tuple(line.tags.items()), line.tags)
        for name in _REPEATED:
            setattr(line, name, sys.intern(getattr(line, name)))
    return part


def _check(close: CloseFact, statements: Iterable[StatementFact]) -> None:
    """Checked here, not in the fold, where quarantining a part would leave a smaller bill."""
    for statement in statements:
        try:
            for line in statement.lines:
                check_line(line, close.currency)
                for change in line.changes:
                    _check_change(change)
                if line.share or line.type == "shared":
                    _check_share(line.share)
        except InputError as error:
            raise InputError(
                f'the statement of "{statement.tenant}" for {close.month} is damaged: {error}'
            ) from None


def _check_change(change: UsageChange) -> None:
    for figure in (change.usage, change.imported, change.per_hour):
        check_decimal(figure)
    if not parse_quantity(change.unit):
        raise InputError("a correction has a unit of zero")


def _check_share(share: Share | None) -> None:
    if share is None:
        raise InputError("a shared line lacks its working")
    for figure in (share.pool, share.weight, share.total_weight):
        check_decimal(figure)


def may_read(statement: StatementFact, visible: Collection[TenantScope]) -> bool:
    """A caller may read only its own tenant's statement, and must see every namespace on it."""
    own = {(cluster, uid) for cluster, uid, tenant in visible if tenant == statement.tenant}
    return bool(own) and own.issuperset(statement.tenures)
