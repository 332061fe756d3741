"""Cost itemized by holder, interval and rate."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from queueledger.billing.pricing import Charge, Rater
from queueledger.domain.instants import FOREVER
from queueledger.domain.pricing.rate_cards import Prices
from queueledger.store.interval_queries import Held


def interval_charges(holdings: Iterable[Held], basis: str, rater: Rater) -> Iterator[Charge]:
    """Each holding, cut where its cluster's card changes. The keys are the holdings' places."""
    changes: dict[str, Sequence[int]] = {
        cluster: sorted({0, *Prices({cluster: cards}).changes(0, FOREVER)})
        for cluster, cards in rater.prices.cards.items()
    }
    for place, first, last, resources in holdings:
        cluster, _, _, queue, _, _, node_class, _ = place
        times = changes.get(cluster, (0,))
        after = bisect_right(times, first)
        cuts = pairwise([first, *times[after : bisect_left(times, last)], last])
        for index, (start, end) in enumerate(cuts, after - 1):
            for resource, amount in sorted(resources.items()):
                rate = rater.rate(times[index], resource, cluster, basis, queue, node_class)
                yield Charge(place, 0, start, end, resource, amount * (end - start), rate)
