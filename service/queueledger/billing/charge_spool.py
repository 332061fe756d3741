"""Any number of charges, rounded by tenant without holding them all in memory."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from queueledger.billing.pricing import Charge, weights_of
from queueledger.billing.spool import Spool
from queueledger.domain.instants import Instant
from queueledger.domain.pricing.money import Rounding
from queueledger.domain.pricing.rate_cards import Rate
from queueledger.store.result_size import expect

CostedCharge = tuple[tuple[str, ...], int, Instant, Instant, str, int, Rate | None, int | None]
"""The fields of a `Charge`, then its cost in minor units if it has a rate."""
_Stored = tuple[tuple[str, ...], int, Instant, Instant, str, int, int]
"""The same fields, with the number of the rate."""


class ChargeSpool(Spool[_Stored]):
    def __init__(self) -> None:
        super().__init__()
        self.currency: str | None = None
        self._count = 0
        self._rates: dict[Rate | None, int] = {None: 0}

    async def add(self, charges: Sequence[Charge]) -> None:
        self._count += len(charges)
        await expect(rows=self._count)
        self.extend(self._stored(charges))
        await asyncio.sleep(0)  # One batch from the database can give many of these.

    def _stored(self, charges: Iterable[Charge]) -> Iterator[_Stored]:
        for each in charges:
            rate = self._rates.setdefault(each.rate, len(self._rates))
            yield each.key, each.period, each.start, each.end, each.resource, each.amount, rate

    def costed(self, tenant_at: int) -> Iterator[CostedCharge]:
        """In order. Each tenant's costs add up to its rounded total; `tenant_at` indexes a key."""
        rates = list(self._rates)
        by_rate, denominator = weights_of(filter(None, rates), self.currency)
        weights = [by_rate[rate] if rate else 0 for rate in rates]
        roundings: dict[str, Rounding] = defaultdict(lambda: Rounding(denominator))
        for key, _, _, _, _, amount, number in self if by_rate else ():
            roundings[key[tenant_at]].count(amount * weights[number])
        shares = {tenant: rounding.sharer() for tenant, rounding in roundings.items()}
        roundings.clear()
        for key, period, start, end, resource, amount, number in self:
            cost = shares[key[tenant_at]](amount * weights[number]) if number else None
            yield key, period, start, end, resource, amount, rates[number], cost
