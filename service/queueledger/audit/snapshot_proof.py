"""Which closes can be proved in a ledger that begins with a snapshot.

That ledger lacks most usage of the months up to the snapshot's, so it cannot work them out again.
But it can tell whether anything has changed them since, by their fingerprints in its own tables.
"""

from collections.abc import Sequence
from typing import NamedTuple

from queueledger.billing.month_fingerprints import fingerprints_of
from queueledger.billing.pricing import load_prices
from queueledger.billing.statements import closes
from queueledger.billing.touched_months import Fingerprints, Recorded, has_changed, without_names
from queueledger.domain.accounting.facts import CloseFact
from queueledger.domain.units import recorded_units
from queueledger.snapshots.loading import start_of
from queueledger.snapshots.reach import Reach
from queueledger.store.database import Connection
from queueledger.store.events import cut_of


class OutOfReach(NamedTuple):
    """Why a close can be neither proved nor disproved from the snapshot."""

    cause: str


def _is_within(base: CloseFact, close: CloseFact) -> bool:
    """Whether the month's usage and statements all come after the snapshot of `base`."""
    assert base.snapshot is not None
    return close.number > base.number and close.start >= base.snapshot.since


def _lacking(base: CloseFact, close: CloseFact, earlier: Sequence[CloseFact]) -> list[str]:
    """The months that `close` may have to correct, and that the snapshot has only in part."""
    return sorted(
        past.month
        for past in earlier
        if close.final_through < past.month < close.month and not _is_within(base, past)
    )


def can_work_out(base: CloseFact, close: CloseFact, earlier: Sequence[CloseFact]) -> bool:
    """By what `close` says of itself. `earlier` are the closes before it."""
    lacking = _lacking(base, close, earlier)
    return (
        _is_within(base, close)
        and close.fingerprints.keys().isdisjoint(lacking)
        and bool(close.follows)
        and Recorded.by(earlier).adjustments is not None
    )


def may_suffice(base: CloseFact, close: CloseFact, earlier: Sequence[CloseFact]) -> bool:
    """Whether `close` can be proved from the snapshot of `base`, unless an event reaches back."""
    return (
        base.snapshot is not None
        and can_work_out(base, close, earlier)
        # A later month that was closed first was not looked at by `base`.
        and all(month <= base.month for month in _lacking(base, close, earlier))
        and all(
            before.sequence <= after.sequence
            for each in earlier[base.number - 1 :]
            for before, after in zip(each.cut, close.cut, strict=False)
        )
    )


class SnapshotProof:
    """Follows the ledger from the cut of `base` to that of each later close."""

    def __init__(self, base: CloseFact, reach: Reach) -> None:
        self.base, self._reach = base, reach
        self._fingerprints: Fingerprints = {}
        """Of each month, at the cut of the last close that had to correct it."""

    async def begin(self, connection: Connection) -> None:
        self._pass(self.base, await closes(connection), await _now(connection, self.base))

    async def unchanged(
        self, connection: Connection, close: CloseFact
    ) -> Fingerprints | OutOfReach | str:
        """At the close's cut: the months that it rightly leaves alone, or what is wrong with it."""
        earlier, before = await closes(connection), self._fingerprints
        now = await _now(connection, close)
        self._pass(close, earlier, now)
        lacking, snapshot = (
            _lacking(self.base, close, earlier),
            f"the snapshot of {self.base.month}",
        )
        if not can_work_out(self.base, close, earlier):
            return OutOfReach(f"it works out a month from before {snapshot}")
        if lacking and (event := self._reach.first_within(cut_of(start_of(close.cut)))):
            return OutOfReach(
                f"event {event.sequence:,} of partition {event.partition}, about "
                f"{event.subject}, may change usage from before {snapshot}"
            )
        if unknown := [month for month in lacking if month not in before]:
            return OutOfReach(f"it may have had to correct {unknown[0]}, from before {snapshot}")
        if changed := [month for month in lacking if has_changed(before[month], now[month])]:
            return (
                f"events after {snapshot} change {', '.join(changed)}, but the close did not work "
                "that out again, so it may have left out a correction"
            )
        return {month: before[month] for month in lacking}

    def _pass(self, close: CloseFact, earlier: Sequence[CloseFact], now: Fingerprints) -> None:
        recorded = Recorded.by([*earlier, close]).fingerprints
        self._fingerprints = {
            **self._fingerprints,
            **{
                month: each if recorded.get(month, each).real_names else without_names(each)
                for month, each in now.items()
            },
        }


async def _now(connection: Connection, close: CloseFact) -> Fingerprints:
    """Of the close's month and those before it, as the close itself would have found them."""
    months = [each for each in await closes(connection) if each.month < close.month]
    prices = await load_prices(connection, recorded_units(close.byte_resources))
    return await fingerprints_of(
        connection, [*months, close], prices, close.overfull, close.billing_rules
    )
