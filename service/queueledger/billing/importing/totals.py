"""What an import's new rows add to the ledger: usage, payers and cost."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from functools import lru_cache

from msgspec.structs import replace

from queueledger.billing.pricing import Rater
from queueledger.domain.accounting.attribution import Attribution
from queueledger.domain.accounting.holdings import Basis, Holding
from queueledger.domain.accounting.object_lifecycle import ObjectUpdate, observe
from queueledger.domain.accounting.records import Record
from queueledger.domain.instants import FOREVER, Instant
from queueledger.domain.pricing.money import minor_text, money_text, parse_minor
from queueledger.domain.pricing.rate_cards import Prices, PricingError
from queueledger.store.import_staging import Alike


class Totals:
    """`namespaces` are the Namespaces' records, which decide who pays."""

    def __init__(
        self, cluster: str, namespaces: Iterable[Record], prices: Prices, now: Instant
    ) -> None:
        self.start, self.end = FOREVER, 0
        self.usage: Counter[str] = Counter()
        self.unpriced: Counter[str] = Counter()
        self.costs: dict[str, Fraction] = defaultdict(Fraction)
        """By tenant, with every tenant that has usage."""
        self.node_classes: set[tuple[str, str]] = set()
        """Each resource with each class that it is held on."""
        self.currency: str | None = None
        self.pricing_problem = ""
        self._cluster, self._now = cluster, now
        self._attribution = Attribution(namespaces)
        self._rater = Rater(prices)
        self._card_changes = prices.changes(0, FOREVER)
        self._paths = prices.paths.get(cluster)
        self._price_changes = lru_cache(4096)(self._changes_in)

    def add(self, groups: Iterable[Alike]) -> None:
        amounts: Counter[tuple[Instant, str, str, str, str]] = Counter()
        for group in groups:
            for holding, since, seconds in self._at_each_price(group):
                place = holding.account.queue, holding.account.node_class, holding.account.tenant
                for resource, amount in holding.resources.items():
                    amounts[since, resource, *place] += amount * seconds
        for key, amount in amounts.items():
            self._price(*key, amount)

    def cost_texts(self) -> tuple[str | None, dict[str, str]]:
        """The total and each tenant's part, rounded as on statements."""
        if self.pricing_problem or not (currency := self.currency):
            return None, {}
        own = {tenant: money_text(cost, currency) for tenant, cost in sorted(self.costs.items())}
        return minor_text(sum(parse_minor(each, currency) for each in own.values()), currency), own

    def _holdings(self, rows: Alike, start: Instant, end: Instant) -> list[Holding]:
        """Those that one of the rows would have, if it ran from `start` to `end`."""
        fact, now = replace(rows.fact, start=start, end=end), self._now
        record = Record(self._cluster, "", fact.kind, rows.namespace, "", now, fact)
        observe(record, ObjectUpdate(fact, False, now, None))
        return self._attribution.holdings_of(record)

    def _changes_in(self, queue: str) -> list[Instant]:
        moves = self._paths.moves(queue, 0, FOREVER) if self._paths else ()
        return sorted({0, *self._card_changes, *moves})

    def _at_each_price(self, rows: Alike) -> Iterator[tuple[Holding, Instant, int]]:
        """Who holds what, when its price began, and for how many seconds these rows have both."""
        spans = rows.spans
        start, end = min(spans)[0], max([end for _, end in spans])
        self.start, self.end = min(self.start, start), max(self.end, end)
        holdings = {each.start: each for each in self._holdings(rows, start, end)}
        changes, handovers = self._price_changes(rows.fact.queue), list(holdings)
        within = changes[bisect_right(changes, start) : bisect_left(changes, end)]
        for at, seconds in _seconds_from(sorted({*handovers, *within}), spans).items():
            yield holdings[_latest(handovers, at)], _latest(changes, at), seconds

    def _price(
        self, at: Instant, resource: str, queue: str, node_class: str, tenant: str, amount: int
    ) -> None:
        self.usage[resource] += amount
        self.node_classes.add((resource, node_class))
        rate = None
        try:
            place = self._cluster, Basis.ALLOCATED, queue, node_class, tenant
            rate = self._rater.rate(at, resource, *place)
            self.currency = self._rater.currency()
        except PricingError as error:
            self.pricing_problem = str(error)
        self.costs[tenant] += amount * rate.price if rate else 0
        if not rate:
            self.unpriced[resource] += amount


def _latest(instants: Sequence[Instant], at: Instant) -> Instant:
    return instants[bisect_right(instants, at) - 1]


def _seconds_from(
    cuts: Sequence[Instant], spans: Iterable[tuple[Instant, Instant]]
) -> dict[Instant, int]:
    """How many of the spans' seconds lie between each cut and the next, where any do."""
    seconds: dict[Instant, int] = defaultdict(int)
    for start, end in spans:
        first, last = bisect_right(cuts, start), bisect_left(cuts, end)
        since = cuts[first - 1]
        for cut in cuts[first:last]:
            seconds[since] += cut - start
            since = start = cut
        seconds[since] += end - start
    return seconds
