"""Gauges of the cluster's capacity, in the last second before its watermark."""

from queueledger.billing.capacity_report import capacity_report
from queueledger.billing.pricing import load_prices
from queueledger.domain.capacity_table import FIGURES
from queueledger.domain.instants import HOUR
from queueledger.domain.pricing.rate_cards import Prices, PricingError
from queueledger.domain.quantities import NANO
from queueledger.store.completeness import complete_through
from queueledger.store.database import Connection
from queueledger.telemetry import metrics
from queueledger.telemetry.metrics import Gauge, Reading


async def capacity_readings(connection: Connection, cluster: str) -> dict[Gauge, list[Reading]]:
    through = await complete_through(connection, [cluster])
    window, filters = [through - 1, through] if through else [], {"cluster": [cluster]}
    query = connection, window, through or 0
    try:
        prices = await load_prices(connection)
        report = await capacity_report(*query, prices, ["node_class"], filters)
    except PricingError:
        report = await capacity_report(*query, Prices({}), ["node_class"], filters)
    readings: dict[Gauge, list[Reading]] = {gauge: [] for gauge in metrics.CAPACITY_GAUGES}
    # Tenants can invent resources, but only those that a Node has get a series.
    offered = +report.total.amounts["capacity"]
    for _, (node_class,), tally in report.rows:
        for resource in offered.keys() & tally.amounts["capacity"].keys():
            labels = {"cluster": cluster, "node_class": node_class, "resource": resource}
            for name in FIGURES:
                gauge = metrics.CAPACITY_FIGURES[name]
                readings[gauge].append((tally.amounts[name][resource] / NANO, labels))
            if resource in tally.idle_costs:
                cost = float(tally.idle_costs[resource] * HOUR)
                currency = {"currency": report.currency or ""}
                readings[metrics.IDLE_COST].append((cost, labels | currency))
    return readings
