"""The status that a namespace's objects should show. No I/O."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from queueledger.billing.pricing import Spend
from queueledger.domain.accounting.holdings import TenantScope
from queueledger.domain.instants import Instant, instant_text
from queueledger.domain.pricing.budgets import BudgetState, summary_for
from queueledger.domain.pricing.money import money_text
from queueledger.domain.quantities import quantity_texts, total
from queueledger.domain.queues.references import QueueRef
from queueledger.domain.queues.tree import upward
from queueledger.domain.units import WELL_KNOWN, Units
from queueledger.kube.client import Object
from queueledger.store.queue_stats import PHASES, QueueStats

QUEUE_FIELDS = (*PHASES, "allocated", "usage")
"""The fields of a NamespaceQueue's status that are ours to write."""


@dataclass(frozen=True)
class MonthToDate:
    """One namespace's usage, by queue, as of a refresh boundary."""

    start: Instant
    through: Instant
    by_queue: Mapping[str, Spend] = field(default_factory=dict)
    currency: str | None = None
    units: Units = WELL_KNOWN


@dataclass(frozen=True)
class StatusFigures:
    standings: Mapping[str, QueueStats]
    month: MonthToDate

    def of(self, queues: Iterable[str]) -> Object:
        """The sum over these queues."""
        counts: Counter[str] = Counter()
        allocated, used = [], []
        for queue in queues:
            used.append(self.month.by_queue.get(queue) or Spend())
            if standing := self.standings.get(queue):
                counts += standing.counts
                allocated.append(standing.allocated)
        status: Object = {phase: counts[phase] for phase in PHASES}
        status["allocated"] = quantity_texts(total(allocated))
        if usage := total(spend.usage for spend in used):
            status["usage"] = {
                "from": instant_text(self.month.start),
                "through": instant_text(self.month.through),
                "hours": {
                    name: self.month.units.hours_text(name, usage[name]) for name in sorted(usage)
                },
            }
            unpriced = total(spend.unpriced for spend in used)
            if unpriced:
                status["usage"]["unpriced"] = sorted(unpriced)
            if (currency := self.month.currency) and unpriced != usage:
                cost = sum((spend.cost for spend in used), Fraction(0))
                status["usage"] |= {"cost": money_text(cost, currency), "currency": currency}
        return status

    def of_namespace(self, tenant: str) -> Object:
        queues = sorted({*self.standings, *self.month.by_queue})
        each = [{"name": queue, **self.of([queue])} for queue in queues]
        return {"tenant": tenant, **self.of(queues), "queues": each}


def budgets_of(tenure: TenantScope, budgets: Iterable[Object], now: Instant) -> Object:
    """The Budgets that bear on a namespace, and the worst of their states."""
    summaries = filter(None, (summary_for(budget, [tenure], now) for budget in budgets))
    shown = [
        {key: value for key, value in summary.items() if key not in ("alerts", "unpriced")}
        for summary in sorted(summaries, key=lambda summary: summary["name"])
    ]
    states = [state.value for state in BudgetState if any(each["state"] == state for each in shown)]
    return {"budget": states[-1], "budgets": shown} if shown else {}


def subtrees(namespace: str, references: Mapping[str, str]) -> dict[str, list[str]]:
    """From each NamespaceQueue's parent, the ledger's names of itself and all below it."""
    parents = {
        f"{namespace}/{name}": str(QueueRef.from_parent(namespace, parent))
        for name, parent in references.items()
    }
    below: dict[str, list[str]] = {queue: [] for queue in parents}
    for name in parents:
        for above in upward(name, parents.get):
            if above in below:
                below[above].append(name)
    return {name.partition("/")[2]: names for name, names in below.items()}


def differs(shown: object, wanted: object) -> bool:
    """Whether a write is needed. An idle queue is not rewritten just to move `through` on."""
    if isinstance(shown, dict) and isinstance(wanted, dict):
        return shown.keys() != wanted.keys() or any(
            not wanted["from"] <= shown[key] <= value
            if key == "through"
            else differs(shown[key], value)
            for key, value in wanted.items()
        )
    if isinstance(shown, list) and isinstance(wanted, list):
        return len(shown) != len(wanted) or any(map(differs, shown, wanted))
    return shown != wanted
