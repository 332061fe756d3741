"""Which closed months something has touched, and which statements correcting them takes.

Each close records the fingerprint of every month that it worked out, and the Adjustments that it
billed. So the next one need not price or read an earlier month to know that it is billed in full.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import msgspec

from queueledger.billing.month_fingerprints import fingerprints_of, short_hash
from queueledger.billing.pricing import load_prices
from queueledger.billing.statements import closes
from queueledger.domain.accounting.facts import CloseFact, MonthFingerprint
from queueledger.domain.pricing.rate_cards import Prices
from queueledger.store.database import Connection
from queueledger.store.invented_names import overfull_namespaces

Fingerprints = Mapping[str, MonthFingerprint]
"""By month."""


class Recorded(NamedTuple):
    """What the closes so far have recorded."""

    fingerprints: dict[str, MonthFingerprint]
    adjustments: set[str] | None
    """The hash of each that has been billed. None if only the statements can tell."""

    @classmethod
    def by(cls, earlier: Sequence[CloseFact]) -> Recorded:
        fingerprints: dict[str, MonthFingerprint] = {}
        adjustments: set[str] | None = set()
        for at, close in enumerate(earlier):
            if close.follows == hash_of_closes(earlier[:at]):
                fingerprints |= close.fingerprints
                adjustments = adjustments or set()
                adjustments.update(close.adjustments)
            else:
                # An older version made it, or it took account of a close that has since lost.
                fingerprints, adjustments = {}, None
        return cls(fingerprints, adjustments)


class Work(NamedTuple):
    """What a close must do for the months before its own."""

    months: dict[str, CloseFact]
    """Those to work out again, in order."""
    read: list[CloseFact]
    """The closes whose statements it needs."""
    fingerprints: Fingerprints
    """Of its own month and of each touched one, even if that is final."""


async def work_for(
    connection: Connection,
    close: CloseFact,
    earlier: Sequence[CloseFact],
    prices: Prices,
    recorded: Recorded,
    since: Fingerprints | None = None,
) -> Work:
    """`since` stands in for the recorded fingerprints."""
    since = recorded.fingerprints if since is None else since
    before = sorted((past for past in earlier if past.month < close.month), key=lambda c: c.month)
    now = await fingerprints_of(
        connection, [*before, close], prices, close.overfull, close.billing_rules
    )
    touched = [past for past in before if has_changed(since.get(past.month), now[past.month])]
    months = {past.month: past for past in touched if past.month > close.final_through}
    return Work(
        months,
        list(earlier) if recorded.adjustments is None else _closes_billing(months, earlier),
        {each.month: now[each.month] for each in (*touched, close)},
    )


def hash_of_closes(earlier: Sequence[CloseFact]) -> str:
    return short_hash([close.id for close in earlier])


def has_changed(before: MonthFingerprint | None, now: MonthFingerprint) -> bool:
    return before not in (now, without_names(now))


def without_names(fingerprint: MonthFingerprint) -> MonthFingerprint:
    return msgspec.structs.replace(fingerprint, real_names="")


def may_amend(close: CloseFact, month: str) -> bool:
    """Whether its statements can have a correction or an Adjustment for that earlier month."""
    return not close.follows or month in close.fingerprints or bool(close.adjustments)


def _closes_billing(months: Collection[str], earlier: Sequence[CloseFact]) -> list[CloseFact]:
    """The closes of these months, and those that may have corrected them."""
    found: list[CloseFact] = []
    for close in earlier:
        worked_out = {close.month, *close.fingerprints}
        if not worked_out.isdisjoint(months) or (found and not close.follows):
            found.append(close)
    return found


async def touched_months(connection: Connection) -> list[str]:
    """The closed months whose bills may have changed since a close last worked them out."""
    if not (earlier := await closes(connection)):
        return []
    prices, overfull = await load_prices(connection), await overfull_namespaces(connection)
    now = await fingerprints_of(connection, earlier, prices, overfull, earlier[-1].billing_rules)
    recorded = Recorded.by(earlier).fingerprints
    return sorted(month for month in now if has_changed(recorded.get(month), now[month]))
