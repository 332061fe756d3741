"""Pods that come into scope are charged from then, and a closed month gains nothing."""

import time

import pytest

from queueledger.domain.instants import instant_text
from queueledger.kube.resources import PODS, RATE_CARDS
from tests.support.money import card_spec, rate
from tests.support.objects import GPU, create_namespace, run_pod
from tests.support.service import Service
from tests.support.story import at


@pytest.mark.slow
async def test_no_closed_month_gains_a_correction(server, cluster, database_url, tmp_path):
    other = {"schedulerName": "default-scheduler"}
    await cluster.create(RATE_CARDS, {"metadata": {"name": "card"}, "spec": card_spec(rate())})
    await create_namespace(cluster, "ns")
    await run_pod(cluster, "ns", "billed", {GPU: "1"}, at(0), at(1))
    await run_pod(cluster, "ns", "running", {GPU: "1"}, at(0), **other)
    await run_pod(cluster, "ns", "ended", {GPU: "1"}, at(0), at(1), **other)
    settings = {"database_url": database_url, "roles": ["collector", "api"], "namespace": "ns"}
    async with Service(server, tmp_path, scheduler_names="volcano", **settings) as narrow:
        await narrow.caught_up()
        await narrow.cli("close", "2026-03")
        last_complete = (await narrow.get("status"))["complete_through"]

    start = int(time.time())
    await run_pod(cluster, "ns", "brief", {GPU: "1"}, start - 1, start, **other)
    await cluster.delete(PODS, "brief", "ns")
    async with Service(server, tmp_path, **settings) as service:
        await service.caught_up()
        await service.caught_up()
        began = instant_text(int(time.time()))
        await service.cli("close", "2026-04")
        assert (await service.cli_json("statement", "2026-03"))["total"] == "1.00"
        assert (await service.cli_json("statement", "2026-04"))["statements"] == []
        rows = (await service.get("usage/intervals", from_="2026-03-01"))["rows"]
        starts = {row["pod"]: row["from"] for row in rows}
        assert starts.keys() == {"billed", "running", "brief"}
        assert last_complete <= starts["running"] <= began
        await service.cli("audit", "verify")
