"""What is suspect about rows that are each valid: misspelt names, and more than could have run."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Self

from queueledger.billing.importing.totals import Totals
from queueledger.billing.statements import closes
from queueledger.domain.accounting.facts import CloseFact, NamespaceFact, NodeFact
from queueledger.domain.accounting.records import Record
from queueledger.domain.instants import Instant, instant_text
from queueledger.domain.pricing.rate_cards import Prices
from queueledger.domain.quantities import Resources, quantity_text
from queueledger.domain.queues.node_room import is_node_resource
from queueledger.domain.suggestions import closest
from queueledger.store.database import Connection
from queueledger.store.invented_names import load_real_names
from queueledger.store.record_queries import records_of

MAX_NAMES = 200
"""The most unknown node classes, and tenants, that are compared with the known ones."""
_MAX_SHOWN = 10
_SIMILARITY = 0.85


def meant_by(name: str, known: Collection[str]) -> str | None:
    """The known name that `name` shortens, extends or misspells.

    Other hardware is no slip: NVIDIA-A100 is not NVIDIA-H100, nor amd.com/gpu nvidia.com/gpu.
    """
    words = _words(name)
    models = {word for word in words if not word.isalpha()}

    def is_near(other: str) -> bool:
        others = _words(other)
        if words <= others or others <= words or _bare(name) == _bare(other):
            return True
        # A domain that they share says nothing of how alike they are.
        domain = name.rpartition("/")[0] + "/"
        skip = len(domain) if other.startswith(domain) else 0
        ratio = SequenceMatcher(None, name[skip:].casefold(), other[skip:].casefold()).ratio()
        return models <= others and ratio >= _SIMILARITY

    near = sorted(filter(is_near, known))
    return closest(name, near) or next(iter(near), None)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", name.casefold()))


def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


@dataclass(frozen=True)
class Expectations:
    """What the cluster and its RateCards know. `capacity` is empty if no Node is known."""

    capacity: Resources
    resources: frozenset[str]
    node_classes: frozenset[str]
    prices: Prices
    tenants: frozenset[str]
    closed: list[CloseFact]

    @classmethod
    async def load(
        cls,
        connection: Connection,
        cluster: str,
        capacity: Resources,
        prices: Prices,
        namespaces: Collection[Record],
    ) -> Self:
        cards = prices.cards.get(cluster, ())
        rated = [key for card in cards for key in card.rates if key.node_class]
        nodes = [each.fact for each in await records_of(connection, NodeFact.kind, alive=True)]
        classes = {each.node_class for each in nodes if isinstance(each, NodeFact)}
        real = await load_real_names(connection)
        return cls(
            capacity,
            frozenset(
                name
                for name in (*capacity, *real)
                if "/" in name and not name.startswith(("requests.", "limits.", "count/"))
            ),
            frozenset({*classes, *(key.node_class for key in rated)} - {""}),
            prices.of(cluster),
            frozenset(each.fact.tenant for each in namespaces if type(each.fact) is NamespaceFact),
            await closes(connection),
        )

    def sized(self, totals: Totals) -> list[str]:
        """The resources whose peaks can be compared with the cluster's size."""
        return [name for name in totals.usage if self.capacity.get(name) and is_node_resource(name)]

    def misspelt(self, totals: Totals, allowed: Collection[str]) -> list[str]:
        """Names that would be billed at the wrong rate, or not at all."""
        unknown = [
            *(("resource", name, self.resources) for name in self._unknown_resources(totals)),
            *(("node class", name, self.node_classes) for name in self._unknown_classes(totals)),
        ]
        return [
            f'the {kind} "{name}" is on no Node or RateCard, but "{meant}" is; give '
            f'--rename "{name}={meant}", or --allow-name "{name}" if it is right'
            for kind, name, known in unknown
            if name not in allowed and (meant := meant_by(name, known))
        ]

    def warnings(
        self, totals: Totals, peaks: Collection[tuple[str, int, Instant]]
    ) -> Iterator[str]:
        for resource, held, at in peaks:
            if held > (size := self.capacity[resource]):
                yield (
                    f"the rows hold {quantity_text(held)} of {resource} at {instant_text(at)}, "
                    f"but the cluster has {quantity_text(size)} now"
                )
        on_nodes = filter(is_node_resource, totals.usage if self.capacity else ())
        absent = set(on_nodes).difference(self.sized(totals))
        if absent := absent.union(self._unknown_resources(totals)):
            yield f"no Node offers {_listed(absent)}"
        if self.node_classes and (unknown := self._unknown_classes(totals)):
            yield f"no Node or rate has the node class {_listed(unknown)}"
        unclassed = {name for name, node_class in totals.node_classes if not node_class}
        cards = self.prices.during(totals.start, totals.end)
        classed = {key.resource for card in cards for key in card.rates if key.node_class}
        if unclassed := unclassed & classed:
            yield f"the rate of {_listed(unclassed)} depends on the node class, which rows lack"
        for tenant in sorted(totals.costs.keys() - self.tenants)[:MAX_NAMES]:
            if meant := closest(tenant, self.tenants):
                yield f'no Namespace has the tenant "{tenant}"; did you mean "{meant}"?'
        if totals.pricing_problem:
            yield f"the rows cannot be priced: {totals.pricing_problem}"
        elif totals.unpriced:
            yield f"no rate covers some of {_listed(totals.unpriced)}, so the cost leaves it out"
        if months := [
            c.month for c in self.closed if c.start < totals.end and totals.start < c.end
        ]:
            yield f"the rows reach into {_listed(months)}, which the next close will correct"

    def _unknown_resources(self, totals: Totals) -> list[str]:
        return sorted(name for name in totals.usage.keys() - self.resources if "/" in name)

    def _unknown_classes(self, totals: Totals) -> list[str]:
        classes = {node_class for _, node_class in totals.node_classes}
        return sorted(classes - self.node_classes - {""})[:MAX_NAMES]


def _listed(names: Collection[str]) -> str:
    more = f" and {len(names) - _MAX_SHOWN:,} more" if len(names) > _MAX_SHOWN else ""
    return ", ".join(sorted(names)[:_MAX_SHOWN]) + more
