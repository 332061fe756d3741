"""Alerts as an administrator sets them up: the real service, and receivers on loopback."""

import asyncio
import json
import re
import time
from collections import defaultdict

import httpx
import pytest
import yaml
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from queueledger.embedded.process import free_port
from queueledger.kube.resources import BUDGETS, EVENTS
from tests.support.objects import GPU, run_pod
from tests.support.queues import Site
from tests.support.waiting import eventually

SECRET = "hunter2"


class Webhooks:
    """One server for every receiver. `down` answers 503, and `silent` nothing, until `recover`."""

    def __init__(self):
        self.received, self.tried = defaultdict(list), set()
        self.recover = asyncio.Event()

    async def handle(self, request):
        name, body = request.match_info["name"], await request.json()
        self.tried.add(name)
        if name in ("down", "silent") and not self.recover.is_set():
            if name == "silent":
                await self.recover.wait()
            return web.Response(status=503, text=f"no such hook: {request.path}")
        self.received[name].append(body)
        return web.Response()


@pytest.fixture
async def webhooks():
    hooks, app = Webhooks(), web.Application()
    app.router.add_post(f"/{{name}}/{SECRET}", hooks.handle)
    async with Server(app, host="127.0.0.1") as server:
        hooks.port = server.port
        yield hooks
        hooks.recover.set()


@pytest.mark.slow
async def test_each_receiver_gets_an_alert_once_across_a_restart(
    new_api_server, database_url, tmp_path, webhooks
):
    def receiver(name, **fields):
        url = f"json://127.0.0.1:{webhooks.port}/{name}/{SECRET}?rto=50"
        return {"name": name, "url": url, **fields}

    receivers = [
        *map(receiver, ("silent", "down", "finance")),
        *(receiver(name, tenants=[name]) for name in ("vision", "speech")),
    ]
    (path := tmp_path / "receivers.yaml").write_text(yaml.safe_dump(receivers))
    metrics_port = free_port()
    (token := tmp_path / "token").write_text(scraper := "s" * 40)
    settings = {"alert_receivers_file": path, "log_level": "DEBUG"}
    settings |= {"metrics_port": metrics_port, "metrics_token_file": token}
    async with new_api_server() as server, Site(server, tmp_path) as site:
        admin, team = site.admin, await site.tenant("vision")
        now = int(time.time())
        await run_pod(admin, "vision", "pod", {GPU: "720"}, now - 20, now - 10)
        for tenant in ("vision", "visoin"):
            spec = {"tenant": tenant, "period": "Year", "limits": {"hours": {GPU: "2.25"}}}
            await admin.create(BUDGETS, {"metadata": {"name": tenant}, "spec": spec})

        async def done():
            status = (await admin.get(BUDGETS, "vision")).get("status", {})
            return [alert.get("done") for alert in status.get("outbox", ())]

        async with site.service(database_url=database_url, **settings) as service:
            await eventually(done, [["(events)", "finance", "vision"]])
            await eventually(lambda: webhooks.tried, {"silent", "down", "finance", "vision"})
            await eventually(lambda: "cannot send an alert to down" in service.log.read_text())
            assert await service.answers("/readyz")
            async with httpx.AsyncClient(
                trust_env=False, headers={"Authorization": f"Bearer {scraper}"}
            ) as http:
                metrics = (await http.get(f"http://127.0.0.1:{metrics_port}/metrics")).text
            assert re.search(r'queueledger_budget_alerts_undelivered{.*"down".*} 1', metrics)
            assert re.search(r'queueledger_budget_state{.*"Warning",tenant="vision"} 1', metrics)
            status = json.dumps(await admin.get(BUDGETS, "vision"))
            _, table, notes = await service.cli("budgets")
            assert [line.split()[4] for line in table.splitlines()[1:]] == ["Warning", "Unknown"]
            assert 'the tenant "visoin" is unknown; did you mean "vision"?' in notes

            await service.stop()
            webhooks.recover.set()
            await service.start()
            await eventually(done, [])
            await service.caught_up()

        assert {name: len(got) for name, got in webhooks.received.items()} == dict.fromkeys(
            ("silent", "down", "finance", "vision"), 1
        )
        [notification] = webhooks.received["finance"]
        assert notification["title"] == "Budget vision: 80% used"
        assert f"{GPU}: 2.00 of 2.25 GPU-hours, forecast 2.00" in notification["message"]
        [event] = await team.client.list(EVENTS, "vision")
        assert event["message"].startswith("80% of the Budget vision of tenant vision was used")
        assert SECRET not in service.log.read_text() + status + json.dumps(await admin.list(EVENTS))
