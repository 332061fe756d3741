"""What an import's new rows add to the ledger: usage, payers and cost."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable
from fractions import Fraction
from functools import lru_cache
from itertools import pairwise

from queueledger.billing.pricing import Rater
from queueledger.domain.accounting.attribution import Attribution
from queueledger.domain.accounting.holdings import Basis, Holding
from queueledger.domain.accounting.object_lifecycle import ObjectUpdate, observe
from queueledger.domain.accounting.records import Record
from queueledger.domain.instants import FOREVER, Instant
from queueledger.domain.pricing.money import minor_text, money_text, parse_minor
from queueledger.domain.pricing.rate_cards import Prices, PricingError
from queueledger.store.import_staging import Row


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

    def add(self, rows: Iterable[tuple[str, Row]]) -> None:
        amounts: Counter[tuple[Instant, str, str, str, str]] = Counter()
        for uid, row in rows:
            for holding in self._holdings(uid, row):
                account = holding.account
                self.start, self.end = min(self.start, holding.start), max(self.end, holding.end)
                for since, seconds in self._at_each_price(holding):
                    for resource, amount in holding.resources.items():
                        place = account.queue, account.node_class, account.tenant
                        amounts[since, resource, *place] += amount * seconds
        for key, amount in amounts.items():
            self._price(*key, amount)

    def cost_texts(self) -> tuple[str | None, dict[str, str]]:
        """The total and each tenant's part, rounded as on statements."""
        if self.pricing_problem or not (currency := self.currency):
            return None, {}
        own = {tenant: money_text(cost, currency) for tenant, cost in sorted(self.costs.items())}
        return minor_text(sum(parse_minor(each, currency) for each in own.values()), currency), own

    def _holdings(self, uid: str, row: Row) -> list[Holding]:
        fact, now = row.fact, self._now
        record = Record(self._cluster, uid, fact.kind, row.namespace, row.name, now, fact)
        observe(record, ObjectUpdate(fact, False, now, None))
        return self._attribution.holdings_of(record)

    def _changes_in(self, queue: str) -> list[Instant]:
        moves = self._paths.moves(queue, 0, FOREVER) if self._paths else ()
        return sorted({0, *self._card_changes, *moves})

    def _at_each_price(self, holding: Holding) -> Iterable[tuple[Instant, int]]:
        """When each price began, and for how many seconds the holding has it."""
        changes = self._price_changes(holding.account.queue)
        first, last = bisect_right(changes, holding.start), bisect_left(changes, holding.end)
        spans = pairwise([holding.start, *changes[first:last], holding.end])
        return zip(changes[first - 1 : last], (end - start for start, end in spans), strict=True)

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
