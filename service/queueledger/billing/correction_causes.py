"""What a correction is made of, and what brought it about.

Its words go on the statement, which is replayed, so changing them needs new billing rules.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from queueledger.billing.pricing import Charge
from queueledger.domain.accounting.facts import (
    CloseFact,
    ImportFileFact,
    ImportVoidFact,
    RateCardFact,
    StatementLineFact,
    UsageChange,
)
from queueledger.domain.accounting.holdings import Basis, Origin
from queueledger.domain.pricing.money import minor_text
from queueledger.domain.pricing.rate_cards import Prices
from queueledger.domain.quantities import NANO, decimal_text, parse_quantity
from queueledger.store.arrivals import Arrival, arrivals_of
from queueledger.store.database import Connection

MAX_CHANGES = 100
_MAX_NAMED = 5


class _Item(NamedTuple):
    cluster: str
    basis: str
    resource: str
    price: Fraction


class BilledUsage:
    """One tenant's usage in one month, by price."""

    def __init__(self) -> None:
        self.usage: Counter[_Item] = Counter()
        self.imported: Counter[_Item] = Counter()
        self.rates: dict[_Item, tuple[str, str]] = {}
        """The price per hour and its unit, as a card wrote them."""
        self.since: CloseFact | None = None
        """The last close that listed the usage it billed."""
        self.has_unlisted = False
        """Whether a correction under billing rules 1 has billed usage without listing it."""

    def add(self, line: StatementLineFact, close: CloseFact) -> None:
        if line.type == "correction" and close.billing_rules == 1:
            self.has_unlisted = True
            return
        self.since = close
        parts: Sequence[StatementLineFact | UsageChange] = [line] if line.usage else line.changes
        for part in parts:
            self.count(
                (part.cluster, part.basis, part.resource),
                (part.per_hour, part.unit),
                *(int(Fraction(text) * NANO) for text in (part.usage, part.imported)),
            )

    def count(
        self, what: tuple[str, str, str], rate: tuple[str, str], usage: int, imported: int = 0
    ) -> None:
        item = _Item(*what, _price(*rate))
        self.usage[item] += usage
        self.imported[item] += imported
        self.rates[item] = rate


class Causes:
    def __init__(self, connection: Connection, prices: Prices) -> None:
        self._connection = connection
        self._prices = prices
        self._arrivals: dict[str, list[Arrival]] = {}

    async def explain(
        self,
        past: CloseFact,
        tenant: str,
        billed: BilledUsage,
        now: Sequence[Charge],
        pooled: Iterable[Charge],
    ) -> tuple[list[UsageChange], str]:
        """How the tenant's usage in a closed month differs from what was billed, and why.

        `pooled` is the month's usage in system namespaces, whichever tenant they belong to.
        """
        change = _difference(billed, now)
        items = [item for item in change.rates if change.usage[item] or change.imported[item]]
        # A resource that is free at every price has changed no bill.
        resources = {item.resource for item in items if item.price}
        if not (items := [item for item in items if item.resource in resources]):
            return [], "it undoes an earlier correction"
        items.sort(key=lambda item: (-abs(change.usage[item] * item.price), item))
        system = self._in_system_namespaces([*now, *(c for c in pooled if c.key[0] == tenant)])
        causes = await self._causes(past, billed.since or past, tenant, change, items, system)
        largest_first = list(dict.fromkeys(item.resource for item in items))
        why = f"{_listed(causes)} changed the charge for {_listed(largest_first)}"
        if billed.has_unlisted:
            why += ", in part before an earlier correction"
        changes = [
            UsageChange(
                *(item.cluster, item.basis, item.resource, *change.rates[item]),
                *(decimal_text(change.usage[item]), decimal_text(change.imported[item])),
            )
            for item in sorted(items[:MAX_CHANGES])
        ]
        return changes, why

    def _in_system_namespaces(self, charges: Iterable[Charge]) -> set[tuple[str, ...]]:
        """What was used in a namespace that some card shares out, which a new card can change."""
        system = {
            (cluster, name)
            for cluster, cards in self._prices.cards.items()
            for card in cards
            for name in card.sharing.namespaces
        }
        return {
            (charge.key[2], charge.key[1], charge.resource)
            for charge in charges
            if (charge.key[2], charge.key[4]) in system
        }

    async def _causes(
        self,
        past: CloseFact,
        since: CloseFact,
        tenant: str,
        change: BilledUsage,
        items: Sequence[_Item],
        system: set[tuple[str, ...]],
    ) -> list[str]:
        usage = {item: change.usage[item] for item in items}
        cards, repriced = await self._cards(past, since, usage, system)
        observed: Counter[tuple[str, ...]] = Counter()
        imported: Counter[tuple[str, ...]] = Counter()
        for item, amount in usage.items():
            # A card moves usage between prices. On other bases, and in system namespaces, it
            # also decides what is billed.
            is_always_billed = item.basis == Basis.ALLOCATED and item[:3] not in system
            if is_always_billed or item[:3] not in repriced:
                observed[item[:3]] += amount - change.imported[item]
                imported[item[:3]] += change.imported[item]
        causes = [f'the RateCard "{name}"' for name in cards]
        if any(change.imported[item] for item in items):
            # An import's own event is missing if it began before the last close, or under 0.2.
            unnamed = {"an import" if n > 0 else "a voided import" for n in imported.values() if n}
            causes += await self._imports(past, since, tenant) or sorted(unnamed)
        if any(observed.values()) or not causes:
            causes.append("events that were recorded late")
        return causes

    async def _cards(
        self,
        past: CloseFact,
        since: CloseFact,
        change: Mapping[_Item, int],
        system: set[tuple[str, ...]],
    ) -> tuple[list[str], set[tuple[str, ...]]]:
        """The new cards that priced the month differently, and the resources that they did."""
        more = {item[:3] for item, amount in change.items() if amount > 0}
        less = {item[:3] for item, amount in change.items() if amount < 0}
        moved = {
            what
            for what in more | less
            if (what in more and what in less) or what[1] != Basis.ALLOCATED or what in system
        }
        applying = {
            (cluster, card.name)
            for cluster in {what[0] for what in moved}
            for card in self._prices.of(cluster).during(past.start, past.end)
        }
        arrived = await self._since(RateCardFact.kind, since)
        new = sorted(applying.intersection((each.cluster, each.seen.name) for each in arrived))
        clusters = {cluster for cluster, _ in new}
        return [name for _, name in new], {what for what in moved if what[0] in clusters}

    async def _imports(self, past: CloseFact, since: CloseFact, tenant: str) -> list[str]:
        found = []
        for kind in (ImportFileFact, ImportVoidFact):
            for each in await self._since(kind.kind, since):
                fact, name = each.seen.fact, each.seen.name
                if not isinstance(fact, ImportFileFact | ImportVoidFact):
                    continue
                if tenant in fact.tenants and fact.start < past.end and past.start < fact.end:
                    found.append(
                        f"the voiding of the import {name} by {fact.author} ({fact.reason})"
                        if isinstance(fact, ImportVoidFact)
                        else f"the import {name} by {fact.author}"
                    )
        return found

    async def _since(self, kind: str, close: CloseFact) -> list[Arrival]:
        if kind not in self._arrivals:
            self._arrivals[kind] = await arrivals_of(self._connection, kind)
        return [each for each in self._arrivals[kind] if each.is_after(close.cut)]


def correction_of(due: int, paid: int, currency: str) -> tuple[str, str]:
    """A correction's amount, and the end of its reason."""
    right, before, amount = (minor_text(minor, currency) for minor in (due, paid, due - paid))
    return amount, f"recomputed as {right}, of which {before} was billed"


def _difference(billed: BilledUsage, now: Iterable[Charge]) -> BilledUsage:
    change = BilledUsage()
    for item, rate in billed.rates.items():
        change.count(item[:3], rate, -billed.usage[item], -billed.imported[item])
    for charge in now:
        _, basis, cluster, *_, origin = charge.key
        assert charge.rate is not None
        rate = charge.rate.per_hour, charge.rate.unit
        imported = charge.amount if origin == Origin.IMPORTED else 0
        change.count((cluster, basis, charge.resource), rate, charge.amount, imported)
    return change


@lru_cache(maxsize=4096)
def _price(per_hour: str, unit: str) -> Fraction:
    return Fraction(per_hour) / parse_quantity(unit)


def _listed(names: Sequence[str]) -> str:
    if len(names) > _MAX_NAMED:
        names = [*names[:_MAX_NAMED], f"{len(names) - _MAX_NAMED} more"]
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))
