"""Finds a Budget's misspelt tenant, queue or resource, on which nothing would ever be spent."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from cachetools import TTLCache, cached

from queueledger.domain.accounting.holdings import TenantScope
from queueledger.domain.pricing.budgets import COST, Budget, BudgetAmounts
from queueledger.domain.suggestions import unknown_name


@dataclass(frozen=True)
class KnownNames:
    scopes: Mapping[str, TenantScope]
    """By namespace."""
    tenants: Collection[str]
    queues: Collection[str]
    resources: Collection[str]

    def unknown_in(
        self, budget: Budget, has_accounts: bool, forecast: BudgetAmounts
    ) -> tuple[str, str] | None:
        """A condition's reason and message. Whatever has been used is known."""
        if budget.tenant and budget.tenant not in self.tenants:
            if scope := self.scopes.get(budget.tenant):
                return "UnknownTenant", (
                    f'"{budget.tenant}" is a namespace, not a tenant; '
                    f'did you mean its tenant "{scope.tenant}"?'
                )
            return "UnknownTenant", _unknown("tenant", budget.tenant, self.tenants)
        if budget.queue and not has_accounts and budget.queue not in self.queues:
            return "UnknownQueue", _unknown("queue", budget.queue, self.queues)
        for name in budget.limits:
            if name != COST and not forecast.get(name) and name not in self.resources:
                return "UnknownResource", _unknown("resource", name, self.resources)
        return None


# Comparing with thousands of names is too slow to repeat in every pass.
@cached(TTLCache(1024, 300), key=lambda kind, name, known: (kind, name, len(known)))
def _unknown(kind: str, name: str, known: Collection[str]) -> str:
    return unknown_name(kind, name, known) or ""
