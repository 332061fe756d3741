"""With full sharing, the statements add up to the cluster's cost, whatever happened in it."""

import math
import random
from collections import Counter, defaultdict
from fractions import Fraction
from itertools import pairwise

import pytest

from queueledger.domain.accounting.facts import GrantFact, ImportFact, NamespaceQueueFact
from tests.support.books import Books
from tests.support.money import card, rate
from tests.support.objects import GPU
from tests.support.story import Story, at

START, END = at(0), at(31 * 24)
TENANTS = {"a": "vision", "a2": "vision", "b": "speech", "c": "text", "kube-system": "vision"}
CLASSES = ["", "H100", "L4"]
MINOR_UNITS = {"USD": 100, "JPY": 1, "KWD": 1000}


class RandomCluster(Story):
    """Events at random, and beside them a plain record of what the cluster cost."""

    def __init__(self, name, chance, currency):
        super().__init__(name)
        self.chance = chance
        self.cards, self.supplies, self.pods = [], [], 0
        self.classes = {"first": "", "absent": "H100"}
        self.capacity_known(START)
        for namespace, tenant in TENANTS.items():
            self.namespace(START, namespace, tenant)
            if chance.random() < 0.4:
                grant = GrantFact("root", {GPU: str(chance.randint(1, 9))})
                self.see(self.moment(), namespace, "own", NamespaceQueueFact(granted=grant))
        for valid_from in [START, *self.moments(chance.randrange(3))]:
            self.add_card(valid_from, currency)
        # One that is always there, so that every resource is offered under every card.
        self.node(START, "first", allocatable={GPU: "1", "cpu": "1"})
        self.supplies.append((START, END, "", {GPU: 1, "cpu": 1}))
        for _ in range(chance.randrange(4)):
            self.add_node(goes_in_a_gap=chance.random() < 0.5)
        for _ in range(chance.choice([0, 1, 12, 12])):
            self.add_pod()
        self.lose_history()

    def moment(self):
        return self.chance.randrange(START + 1, END)

    def moments(self, count):
        return sorted(self.chance.sample(range(START + 1, END), count))

    def price(self):
        return f"{self.chance.randrange(5)}.{self.chance.randrange(10**4):04}"

    def method(self):
        by = self.chance.choice(["allocation", "guarantee", "evenly"])
        return {"by": by} | (
            {"resource": GPU} if by != "evenly" and self.chance.random() < 0.3 else {}
        )

    def add_card(self, valid_from, currency):
        general = {(GPU, ""): self.price(), (GPU, "H100"): self.price(), ("cpu", ""): self.price()}
        rates = [rate(name, price, nodeClass=on) for (name, on), price in general.items()]
        special = [
            rate("cpu", self.price(), tenant="speech"),
            rate(GPU, self.price(), basis="guaranteed"),
        ]
        rates += self.chance.sample(special, self.chance.randrange(3))
        amounts = [self.chance.randrange(10**4) for _ in range(self.chance.randrange(3))]
        sharing = {
            "idle": self.method(),
            "unavailable": self.method(),
            "system": {"namespaces": ["kube-system"], **self.method()},
            "fixed": [
                {"name": f"fixed-{n}", "perMonth": str(amount), **self.method()}
                for n, amount in enumerate(amounts)
            ],
        }
        name = f"card-{len(self.cards)}"
        card(self, name, *rates, valid_from=valid_from, currency=currency, sharing=sharing)
        self.cards.append((valid_from, general, sum(amounts)))

    def add_node(self, *, goes_in_a_gap=False):
        """It changes size and health, and goes; perhaps in a gap, which is seen an hour later."""
        chance, name = self.chance, f"node-{len(self.supplies)}"
        node_class, times = chance.choice(CLASSES), self.moments(chance.randint(2, 5))
        self.classes[name] = node_class
        for start, end in pairwise(times):
            gpus, cpus = chance.randint(1, 8), chance.randint(1, 64)
            fields = {"node_class": node_class, "allocatable": {GPU: str(gpus), "cpu": str(cpus)}}
            self.node(start, name, cordoned=chance.random() < 0.3, **fields)
            self.supplies.append((start, end, node_class, {GPU: gpus, "cpu": cpus}))
        if goes_in_a_gap:
            self.node(times[-1] + 3600, name, removed=True, since=times[-1], **fields)
        else:
            self.node(times[-1], name, removed=True, **fields)

    def add_pod(self):
        """It need not fit its Node, which need not exist."""
        chance, (start, end) = self.chance, self.moments(2)
        self.pods += 1
        namespace, name = chance.choice(list(TENANTS)), f"pod-{self.pods}"
        requests = {GPU: str(chance.randint(1, 3)), "cpu": f"{chance.randint(1, 9999) / 1000}"}
        node = chance.choice(list(self.classes))
        fields = {"requests": requests, "node": node, "node_class": self.classes[node]}
        match chance.randrange(5):
            case 0:
                self.see(end, namespace, name, ImportFact("default", start, end, requests))
            case 1:
                self.pod(start, namespace, name, scheduled_at=start, **fields)
            case _:
                self.ran(start, end, namespace, name, **fields)

    def lose_history(self):
        """The pods that were running have gone at some unknown time."""
        self.listing += 1
        self.relisted(END + 60, "Pod", [], since=self.moment())

    def cost(self):
        total, ends = Fraction(0), [*(each[0] for each in self.cards[1:]), END]
        for (first, prices, fixed), last in zip(self.cards, ends, strict=True):
            total += Fraction(fixed * (last - first), END - START)
            for start, end, node_class, resources in self.supplies:
                hours = Fraction(max(min(end, last) - max(start, first), 0), 3600)
                for name, amount in resources.items():
                    total += (
                        hours * amount * Fraction(prices.get((name, node_class), prices[name, ""]))
                    )
        return total


def check_workings(closing, minor_units):
    pools = defaultdict(list)
    for line in (line for each in closing.statements for line in each.lines):
        assert line.namespace != "kube-system"
        if line.type == "shared":
            share = line.share
            exact = Fraction(share.pool) * Fraction(share.weight) / Fraction(share.total_weight)
            assert abs(Fraction(line.amount) - exact) * minor_units < 1
            pools[line.cluster, line.start, share.cost, share.name, share.pool].append(line)
    for (*_, pool), lines in pools.items():
        assert Fraction(closing.total(lines)) == Fraction(pool)


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 30))]
)
async def test_the_statements_add_up_to_the_clusters_cost(ledger, seed):
    chance, books = random.Random(seed), Books(ledger)
    currency, minor_units = list(MINOR_UNITS.items())[seed % 3]
    clusters = [RandomCluster(name, chance, currency) for name in ("test", "edge")[: seed % 2 + 1]]

    async def close(month):
        for cluster in clusters:
            cluster.heartbeat(at(9000))
            await ledger.tell(cluster)
        await books.close(month)
        return (await books.stored())[month]

    def costs():
        return {
            each.cluster: math.floor(each.cost() * minor_units + Fraction(1, 2))
            for each in clusters
        }

    def for_march(closing):
        return [
            line for each in closing.statements for line in each.lines if line.month == "2026-03"
        ]

    march, billed = await close("2026-03"), Counter()
    check_workings(march, minor_units)
    for line in for_march(march):
        billed[line.cluster] += Fraction(line.amount) * minor_units
    assert billed == costs()
    assert for_march(await books.draft("2026-04", "unchanged")) == []

    for cluster in clusters:
        cluster.add_node()
        cluster.add_pod()
    april = await close("2026-04")
    corrected = Fraction(april.total([*for_march(march), *for_march(april)]))
    assert corrected * minor_units == sum(costs().values())
