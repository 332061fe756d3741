"""What was really held, second by second, and how a ledger departs from it.

It shares no code with the fold. A write has no exact time, so each change has bounds.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

# The documented bound on how late a change is seen outside a gap, with watches of one second.
LATE_SECONDS = 9
NO_QUEUE = "(none)"


class Held(NamedTuple):
    queue: str
    gpus: int


@dataclass
class Change:
    held: Held | None
    earliest: float
    latest: float = math.inf
    """Unbounded until the write is known to have landed."""
    observed: bool = True
    """Whether the object gives no time for it, so that the collector's own has to do."""


@dataclass
class Holder:
    changes: list[Change] = field(default_factory=list)
    exact: bool = False
    """It has its own times and stayed until it was checked, so no gap excuses anything."""

    def possible(self, second, late):
        """What it may have held during this second."""
        found = set()
        for change in reversed(self.changes):
            if change.earliest < second + 1:
                found.add(change.held)
            if change.latest + late * change.observed < second + 1:
                return found
        return found | {None}


class Row(NamedTuple):
    key: tuple[str, str, str]
    """Basis, namespace and name. A namespace's guarantees are taken together, with no name."""
    start: int
    end: int
    held: Held


def compare(truth, rows, gaps, until):
    """The departures of the ledger's `rows` before `until`, and a tally of holder-seconds."""
    charged = defaultdict(lambda: defaultdict(list))
    for row in rows:
        for second in range(row.start, min(row.end, until)):
            charged[row.key][second].append(row.held)
    in_gap = {second for start, end in gaps for second in range(start, min(end, until))}
    departures, tally = [], Counter()
    for key in sorted({*truth, *charged}):
        holder, wrong = truth.get(key, Holder()), defaultdict(list)
        seconds = {*charged[key], *_life(holder, until)}
        # A PodGroup that came and went in a gap leaves its pod without a queue.
        unplaced = bool(holder.changes) and int(holder.changes[0].earliest) in in_gap
        for second in sorted(seconds):
            verdict = _judge(key, holder, second, charged[key][second], second in in_gap, unplaced)
            tally[verdict] += 1
            if verdict.startswith("wrong"):
                wrong[verdict].append(second)
        departures += [
            f"{'/'.join(key)}: {verdict} for {len(at)} s from {at[0]} to {at[-1] + 1}; "
            f"charged {charged[key][at[0]]}, truth {holder.changes[-6:]}"
            for verdict, at in wrong.items()
        ]
    del tally["idle"]
    return departures, tally


def _life(holder, until):
    if not holder.changes:
        return ()
    last = holder.changes[-1]
    end = until if last.held else min(until, last.latest + 1)
    return range(int(min(change.earliest for change in holder.changes)), int(end))


def _judge(key, holder, second, charges, in_gap, unplaced):
    if key[0] == "guaranteed" and charges:
        charges = [Held("", sum(held.gpus for held in charges))]
    if len(charges) > 1:
        return "wrong: charged twice"
    charge = charges[0] if charges else None
    possible = holder.possible(second, LATE_SECONDS)
    if charge and charge.queue == NO_QUEUE and unplaced:
        charge = next((held for held in possible if held and held.gpus == charge.gpus), charge)
    if charge in holder.possible(second, 1):
        return ("right in a gap" if in_gap else "right") if charge else "idle"
    if charge is None or any(
        held and held.queue == charge.queue and held.gpus > charge.gpus for held in possible
    ):
        if in_gap and not holder.exact:
            return "undercharged in a gap"
        return "seen late" if charge in possible else "wrong: undercharged"
    return "seen late" if charge in possible else "wrong: overcharged"
