"""What Budgets have spent and will spend, from the ledger.

The forecast is no guess at a trend: it is the spend at the period's end if everything that is
held now stays held, at the prices that will apply.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import pairwise

from sqlalchemy.ext.asyncio import AsyncConnection

from queueledger.billing.pricing import Spend, load_prices, priced
from queueledger.domain.budgets import COST, Amounts, Budget, Window
from queueledger.domain.holdings import Basis, Tenure
from queueledger.domain.instants import Instant
from queueledger.domain.rating import Prices, PricingError
from queueledger.ledger.lineage import Lineage, load_lineage
from queueledger.ledger.usage import Question

_BY = ("tenant", "namespace_uid", "queue", "basis")
_PROBES = 16

_Part = tuple[tuple[str, ...], list[Spend]]
"""The values of `_BY`, and the spend before and after the watermark."""


@dataclass(frozen=True)
class Assessment:
    budget: Budget
    window: Window
    through: Instant
    spent: Amounts
    forecast: Amounts
    currency: str | None
    unpriced: list[str]
    """The resources that a limit in money has had to leave out."""
    namespaces: dict[str, Tenure]
    """For a queue: its own namespace, or the present tenures that have used it."""
    question: Question
    prices: Prices

    async def reached(self, connection: AsyncConnection, percent: int) -> Instant | None:
        """The second at which so much was used or, by the forecast, will be."""
        if self.budget.percent(self.forecast) < percent:
            return None
        is_past = self.budget.percent(self.spent) >= percent
        low, high = self.window.start, self.through if is_past else self.window.end
        while high - low > 1:
            probes = sorted({low + (high - low) * n // _PROBES for n in range(_PROBES + 1)})
            cuts = sorted({self.window.start, *probes})
            question = replace(self.question, boundaries=cuts)
            found = (await priced(connection, question, self.through, self.prices)).spends.items()
            for count, (before, at) in enumerate(pairwise(cuts), 1):
                if at == high or self.budget.percent(_amounts(found, count)) >= percent:
                    low, high = max(low, before), at
                    break
        return high


@dataclass
class _Survey:
    """All spend in a window, since one query for all Budgets costs far less than one each."""

    prices: Prices
    currency: str | None = None
    problem: PricingError | None = None
    by_tenant: dict[str, list[_Part]] = field(default_factory=lambda: defaultdict(list))
    by_queue: dict[str, list[_Part]] = field(default_factory=lambda: defaultdict(list))


class Assessor:
    """Assesses any number of Budgets in one snapshot, as of the watermark `through`."""

    def __init__(
        self,
        connection: AsyncConnection,
        cluster: str,
        through: Instant,
        budgets: Collection[Budget],
        tenures: Mapping[str, Tenure],
    ) -> None:
        self._connection = connection
        self._through = through
        self._cluster = cluster
        self._tenures = tenures
        self._names = {(t.namespace_uid, t.tenant): name for name, t in tenures.items()}
        self._filters: dict[str, Sequence[str]] = {"cluster": [cluster]}
        if all(budget.tenant for budget in budgets):
            self._filters["tenant"] = sorted({budget.tenant for budget in budgets})
        self._lineage: Lineage | None = None
        self._surveys: dict[Window, _Survey] = {}

    async def assess(self, budget: Budget, window: Window) -> Assessment:
        """Raises `PricingError` for a limit in money while the RateCards conflict."""
        if window not in self._surveys:
            self._surveys[window] = await self._survey(window)
        survey, in_money = self._surveys[window], COST in budget.limits
        if survey.problem and in_money:
            raise survey.problem
        filters: dict[str, Sequence[str]] = {"cluster": [self._cluster]}
        own = None
        if budget.tenant:
            parts, names = survey.by_tenant[budget.tenant], set()
            filters["tenant"] = [budget.tenant]
        else:
            parts = survey.by_queue[budget.queue]
            filters["queue"] = sorted({key[2] for key, _ in parts})
            names = {self._names.get((key[1], key[0]), "") for key, _ in parts}
        if budget.namespace:
            # What an earlier tenant of the namespace spent is not this one's to see or answer for.
            names = {budget.namespace}
            own = [self._tenures[name] for name in names & self._tenures.keys()]
            parts = [p for p in parts if self._names.get((p[0][1], p[0][0])) == budget.namespace]
        unpriced = {
            resource
            for key, spends in parts
            if in_money and key[-1] == Basis.ALLOCATED
            for spend in spends
            for resource in spend.unpriced
        }
        through = min(self._through, window.end)
        return Assessment(
            *(budget, window, through),
            spent=_amounts(parts, int(through > window.start)),
            forecast=_amounts(parts, 2),
            currency=survey.currency or self._currency(survey.prices, window),
            unpriced=sorted(unpriced),
            namespaces={name: self._tenures[name] for name in names & self._tenures.keys()},
            question=Question((), ("basis",), filters, own),
            prices=survey.prices if in_money else Prices({}),
        )

    def _currency(self, prices: Prices, window: Window) -> str | None:
        cards = prices.cards.get(self._cluster, ())
        return next((card.currency for card in cards if card.removed > window.start), None)

    async def _survey(self, window: Window) -> _Survey:
        cuts = sorted({*window, min(self._through, window.end)})
        question = Question(cuts, _BY, self._filters)
        survey = _Survey(await load_prices(self._connection))
        try:
            found = await priced(self._connection, question, self._through, survey.prices)
        except PricingError as error:
            survey.problem = error
            found = await priced(self._connection, question, self._through, Prices({}))
        survey.currency = found.currency
        if self._lineage is None and "tenant" not in self._filters:
            self._lineage = await load_lineage(self._connection)
        for part in found.spends.items():
            tenant, _, queue, _ = part[0]
            survey.by_tenant[tenant].append(part)
            for above in self._lineage.path(self._cluster, queue) if self._lineage else ():
                survey.by_queue[above].append(part)
        return survey


def _amounts(parts: Iterable[_Part], periods: int) -> Amounts:
    """The sum of the first periods. Hours are those allocated; money is whatever has a rate."""
    hours: dict[str, int] = defaultdict(int)
    cost = Fraction(0)
    for key, spends in parts:
        for spend in spends[:periods]:
            cost += spend.cost
            for resource, amount in spend.usage.items() if key[-1] == Basis.ALLOCATED else ():
                hours[resource] += amount
    return {**{name: Fraction(amount) for name, amount in hours.items()}, COST: cost}
