"""A hash of everything that a month's bill is worked out from.

While it stays the same, working the month out again would find no correction. So whatever
`close_computation` reads for an earlier month must be in it. It should hold little else, since
each change costs the work of that month.
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from hashlib import sha256

import msgspec

from queueledger.domain.accounting.facts import CloseFact, MonthFingerprint, ResourceOfferFact
from queueledger.domain.accounting.records import Timeline, put
from queueledger.domain.instants import FOREVER, Instant
from queueledger.domain.pricing.queue_paths import QueuePaths
from queueledger.domain.pricing.rate_cards import Card, Prices
from queueledger.store.capacity_queries import capacity_since
from queueledger.store.completeness import watermarks
from queueledger.store.database import Connection
from queueledger.store.invented_names import NamespaceKey, load_real_names
from queueledger.store.known_names import first_uses
from queueledger.store.record_queries import records_of
from queueledger.store.usage_checksums import usage_checksums

_encode = msgspec.json.Encoder(order="deterministic").encode


def short_hash(value: object) -> str:
    return sha256(_encode(value)).hexdigest()[:32]


async def fingerprints_of(
    connection: Connection,
    months: Sequence[CloseFact],
    prices: Prices,
    overfull: Sequence[NamespaceKey],
    billing_rules: int,
) -> dict[str, MonthFingerprint]:
    """By month, as the ledger stands. A month's window and units are fixed by its close."""
    usage = await usage_checksums(connection, [(each.start, each.end) for each in months])
    real_names = short_hash(await load_real_names(connection))
    offers = await records_of(connection, ResourceOfferFact.kind)
    first_offer = min((offer.created for offer in offers), default=FOREVER)
    known_since, marks = await capacity_since(connection), await watermarks(connection)
    retired = {name: mark.through for name, mark in marks.items() if mark.retired and mark.through}
    subtrees, first_end = {}, min(each.end for each in months)
    for cluster, paths in prices.paths.items():
        newer = [queue for queue in paths.queues if paths.placed(queue) >= first_end]
        subtrees[cluster] = _Subtrees(paths, await first_uses(connection, cluster, newer))

    def of_cluster(cluster: str, start: Instant, end: Instant) -> object:
        timeline = prices.timeline(cluster, start, end)
        if not (cards := {card for _, latest in timeline for card in latest}):
            return None
        inputs: list[object] = [[(at, list(map(_card_hash, latest))) for at, latest in timeline]]
        if tops := frozenset(key.queue for card in cards for key in card.rates if key.subtree):
            inputs.append(subtrees[cluster].before(tops, end))
        if any(any(card.sharing.methods()) for card in cards):
            times = known_since.get(cluster, end), retired.get(cluster, end)
            inputs.append([min(max(at, start), end) for at in times])
        return inputs

    found = {}
    for close, used in zip(months, usage, strict=True):
        clusters = {name: of_cluster(name, close.start, close.end) for name in prices.cards}
        inputs = (
            *(billing_rules, used, overfull, real_names if overfull else ""),
            {name: own for name, own in clusters.items() if own},
        )
        names = short_hash((real_names, first_offer < close.end))
        found[close.month] = MonthFingerprint(short_hash(inputs), names)
    return found


@lru_cache
def _card_hash(card: Card) -> str:
    rates = sorted((key, r.per_hour, r.unit, r.lacks_unit) for key, r in card.rates.items())
    return short_hash(
        (card.name, card.valid_from, card.currency, card.problem, card.sharing, rates)
    )


class _Subtrees:
    """The priced subtrees that each of a cluster's queues has been in.

    A queue's first parent reaches back for ever. It counts only from the queue's creation or its
    first usage, or else every new queue would touch every month.
    """

    def __init__(self, paths: QueuePaths, first_used: dict[str, Instant]) -> None:
        """`first_used` may leave out the queues that are older than every month's end."""
        self._paths = paths
        self._first_used = first_used
        self._moves = cache(self._moves_among)

    def before(self, tops: frozenset[str], end: Instant) -> str:
        return short_hash([move for since, move in self._moves(tops) if since < end])

    def _moves_among(self, tops: frozenset[str]) -> list[tuple[Instant, object]]:
        """Each with the time from which it can matter."""
        moves: list[tuple[Instant, object]] = []
        for queue in sorted(self._paths.queues):
            since = min(self._paths.placed(queue), self._first_used.get(queue, FOREVER))
            timeline: Timeline[list[str]] = []
            for at, path in self._paths.timeline(queue):
                put(timeline, at, [name for name in path if name in tops])
            moves += ((max(at, since), (queue, at, path)) for at, path in timeline)
        return moves
