"""Which close the ledger may expire to."""

from collections.abc import Sequence
from typing import NamedTuple

from queueledger.billing.close_review import open_with_usage
from queueledger.billing.statements import closes
from queueledger.billing.touched_months import touched_months
from queueledger.domain.accounting.facts import CloseFact
from queueledger.domain.instants import Instant, month_start, zone_named
from queueledger.store.database import Connection, driver_of
from queueledger.store.events import positions
from queueledger.store.expiry import load_expiry, log_start

_UTC = zone_named("UTC")


class Plan(NamedTuple):
    close: CloseFact | None
    obstacle: str
    """Why a later month, which is old enough, cannot expire yet."""


def expires_at(close: CloseFact, months: int) -> Instant:
    """From the close and not the month's end, since the events up to the close go too."""
    return month_start(close.closed, _UTC, months) + close.closed - month_start(close.closed, _UTC)


async def plan_expiry(connection: Connection, months: int, now: Instant) -> Plan:
    driver, found = await driver_of(connection), await closes(connection)
    current, start, ends = (
        await load_expiry(driver),
        await log_start(driver),
        await positions(driver),
    )
    due = [
        close
        for close in sorted(found, key=lambda close: close.month)
        if expires_at(close, months) <= now and not (current and close.month <= current.month)
    ]
    if not due:
        return Plan(None, "")
    unsettled = await unsettled_months(connection, due[-1], found)

    def obstacle(close: CloseFact) -> str:
        if first := min((month for month in unsettled if month <= close.month), default=""):
            return unsettled[first]
        if close.snapshot is None:
            return "its close has no snapshot, so it expires with the next month that has one"
        if any(each.month < close.month and each.number > close.number for each in found):
            return "an earlier month was closed after it, so it expires with a later month"
        if [at.partition for at in close.cut] != list(ends) or not all(
            start[at.partition].sequence <= at.sequence <= ends[at.partition].sequence
            for at in close.cut
        ):
            return "its cut is not within the database's log"
        return ""

    close = next((close for close in reversed(due) if not obstacle(close)), None)
    if close is due[-1]:
        return Plan(close, "")
    return Plan(close, f"{due[-1].month} cannot expire yet: {obstacle(due[-1])}")


async def unsettled_months(
    connection: Connection, last: CloseFact, found: Sequence[CloseFact]
) -> dict[str, str]:
    """Up to the month of `last`, those that may have something left to bill, and why.

    A month that expires is final, so that would never be billed.
    """
    current = await load_expiry(await driver_of(connection))
    final = current.month if current else ""
    span = current.end if current else 0, last.end
    causes = {
        month: f"{month} has usage and is still open"
        for month in await open_with_usage(connection, last.zone, span, list(found))
    }
    for month in await touched_months(connection):
        causes[month] = f"{month} may need a correction, which the next close works out"
    return {month: cause for month, cause in causes.items() if final < month <= last.month}
