"""What a person should know of a draft before it becomes final.

These checks guard a new close. A replay does not repeat them, so they may change.
"""

import asyncio
import hashlib
from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec

from queueledger.billing.close_computation import Draft, aligned_window, billed_bases
from queueledger.billing.close_sharing import WEIGHED_BASES
from queueledger.billing.pricing import load_prices
from queueledger.billing.statements import Closing, closes
from queueledger.domain.accounting.facts import CloseFact
from queueledger.domain.accounting.holdings import TenantScope
from queueledger.domain.errors import InputError
from queueledger.domain.instants import FOREVER, Instant, zone_named
from queueledger.domain.periods import boundaries, month_of
from queueledger.domain.pricing.card_names import unknown_names, unknown_namespaces
from queueledger.domain.suggestions import unknown_name
from queueledger.store import known_names
from queueledger.store.database import Connection
from queueledger.store.usage_queries import UsageQuery, first_start, has_holdings

_MAX_NAMED = 12


class Approval(NamedTuple):
    """What whoever closes a month has agreed to."""

    draft: str | None = None
    """The id of the draft that was reviewed."""
    allow_skip: bool = False


NO_APPROVAL = Approval()


class Review(NamedTuple):
    id: str
    obstacles: list[str]
    warnings: list[str]
    skipped: list[str]
    """The earlier open months with something to bill, unless a close has already skipped them."""


async def review(connection: Connection, draft: Draft, approval: Approval = NO_APPROVAL) -> Review:
    """`draft` must be for every tenant, and from the same snapshot."""
    closing, month = draft.closing, draft.closing.close.month
    id, obstacles = await asyncio.to_thread(draft_id, closing), list(draft.obstacles)
    if approval.draft not in (None, id):
        obstacles.append(
            f"cannot close {month}: its draft is now {id}, not {approval.draft}, so the statements "
            f"differ from those that were reviewed; see `queueledger statement {month} --draft`"
        )
    obstacles += await _adjustments_for_nobody(connection, closing)
    earlier = await closes(connection)
    unbilled = await open_with_usage(
        connection, closing.close.zone, (0, closing.close.start), earlier
    )
    unbilled.discard(month)
    unbilled.update(each.month for each in draft.waiting)
    skipped = sorted(unbilled.difference(*(close.skipped for close in earlier)))
    warnings = [*await close_warnings(connection, closing), *draft.warnings]
    if skipped and not approval.allow_skip:
        obstacles.append(
            f"cannot close {month}: there is usage or an Adjustment in {_months(skipped)}, still "
            f"open and so unbilled. Close {skipped[0]} first, or add --allow-skip"
        )
        unbilled.difference_update(skipped)
    if unbilled:
        warnings.append(f"Left open, and so unbilled: {_months(unbilled)}")
    warnings += (
        f'The Adjustment "{name}" waits for the close of {its_month}'
        for name, its_month in draft.waiting[:_MAX_NAMED]
    )
    return Review(id, obstacles, warnings, skipped)


async def approved(connection: Connection, draft: Draft, approval: Approval) -> Review:
    """Raises `InputError` with the first obstacle."""
    found = await review(connection, draft, approval)
    if found.obstacles:
        raise InputError(found.obstacles[0])
    return found


def draft_id(closing: Closing) -> str:
    """It covers what the statements say, but not the cut, which moves with every heartbeat."""
    close = closing.close
    head = close.month, close.zone, close.start, close.end, close.currency, close.issuer
    digest = hashlib.sha256(msgspec.json.encode([head, close.gaps, close.unknown_losses]))
    for statement in closing.statements:
        digest.update(msgspec.json.encode(statement))
    return digest.hexdigest()[:16]


async def close_warnings(connection: Connection, closing: Closing) -> list[str]:
    """Those that can still be acted on once the month is closed."""
    close, warnings = closing.close, await _card_warnings(connection, closing)
    if final := [m for m in close.fingerprints if m <= close.final_through and m != close.month]:
        warnings.append(
            f"The usage or prices of {_months(final)} may have changed since the last close. "
            "A final month is never corrected, so bill any difference with an Adjustment"
        )
    return warnings


async def _card_warnings(connection: Connection, closing: Closing) -> list[str]:
    """About the cards that apply from its month on. Only what some rate names is looked up."""
    cards = (await load_prices(connection)).during(closing.close.start, FOREVER)
    rates = [key for card in cards for key in card.rates]
    known = {}
    if any(key.tenant for key in rates):
        known["tenant"] = await known_names.known_tenants(connection)
    if any(key.queue for key in rates):
        known["queue"] = await known_names.known_queues(connection)
    if classes := {key.node_class for key in rates if key.node_class}:
        known["node_class"] = await known_names.known_node_classes(connection, classes)
    billed = {line.resource for statement in closing.statements for line in statement.lines}
    known["resource"] = billed | await known_names.offered_resources(connection)
    warnings = [warning for card in cards for warning in unknown_names(card, known)]
    if with_system := [card for card in cards if card.sharing.system]:
        namespaces = await known_names.known_namespaces(connection)
        warnings += (each for card in with_system for each in unknown_namespaces(card, namespaces))
    return warnings


async def _adjustments_for_nobody(connection: Connection, closing: Closing) -> list[str]:
    adjustments = [
        (statement.tenant, line.adjustment)
        for statement in closing.statements
        for line in statement.lines
        if line.type == "adjustment"
    ]
    known = await known_names.known_tenants(connection) if adjustments else set()
    return [
        f'cannot close {closing.close.month}: delete or replace the Adjustment "{name}"'
        f", because {unknown_name('tenant', tenant, known)}"
        for tenant, name in adjustments
        if tenant not in known
    ]


async def open_with_usage(
    connection: Connection,
    zone_name: str,
    span: tuple[Instant, Instant],
    earlier: list[CloseFact],
    scopes: Sequence[TenantScope] | None = None,
) -> set[str]:
    """Of the months that overlap `span`, the open ones that have usage to bill."""
    if (first := await first_start(connection)) is None:
        return set()
    zone, prices = zone_named(zone_name), await load_prices(connection)
    starts = boundaries(max(first, span[0]), span[1], "month", zone)[:-1]
    months = {month_of(at, zone) for at in starts}
    found = set()
    # West of Greenwich, the first instant lies in 1969, which is no month that can be closed.
    for month in months - {"1969-12", *(past.month for past in earlier)}:
        window = aligned_window(month, zone_name, earlier)
        bases = billed_bases(prices, *window)
        if prices.sharing_periods(*window):
            bases += WEIGHED_BASES
        query = UsageQuery(window, filters={"basis": bases}, scopes=scopes)
        if await has_holdings(connection, query):
            found.add(month)
    return found


def _months(months: Collection[str]) -> str:
    more = len(months) - _MAX_NAMED
    return ", ".join(sorted(months)[:_MAX_NAMED]) + f" and {more} more" * (more > 0)
