"""Cost itemized by holder, interval and rate."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import pairwise

from queueledger.billing.pricing import Charge, Rater
from queueledger.domain.instants import FOREVER
from queueledger.store.interval_queries import Held


def interval_charges(holdings: Iterable[Held], basis: str, rater: Rater) -> Iterator[Charge]:
    """Each holding, cut where its price may change. The keys are the holdings' places."""
    prices = rater.prices

    @cache
    def changes(cluster: str, queue: str) -> Sequence[int]:
        paths = prices.paths.get(cluster)
        moves = paths.moves(queue, 0, FOREVER) if paths else ()
        return sorted({0, *prices.of(cluster).changes(0, FOREVER), *moves})

    for place, first, last, resources in holdings:
        cluster, tenant, _, queue, _, _, node_class, _ = place
        times = changes(cluster, queue)
        after = bisect_right(times, first)
        cuts = pairwise([first, *times[after : bisect_left(times, last)], last])
        for index, (start, end) in enumerate(cuts, after - 1):
            for resource, amount in sorted(resources.items()):
                rate = rater.rate(times[index], resource, cluster, basis, queue, node_class, tenant)
                yield Charge(place, 0, start, end, resource, amount * (end - start), rate)
