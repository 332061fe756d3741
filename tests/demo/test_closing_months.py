"""The demo's 35 days can touch two past months, and it must bill both."""

import time
from types import SimpleNamespace

from queueledger.demo import scenario
from queueledger.demo.runner import close_past_months
from queueledger.domain.instants import month_start, zone_named
from tests.support.money import card, rate, served_ledger
from tests.support.story import Story


async def test_the_demo_skips_no_month(postgres, api_server, tmp_path):
    story, now = Story(), int(time.time())
    began = month_start(now, zone_named("UTC"), -1)
    card(story, "standard", rate())
    story.ran(began - 3600, began + 3600, "vision", "across")
    story.heartbeat(now)
    async with served_ledger(postgres, api_server, tmp_path) as (ledger, service):
        await ledger.tell(story)

        async def ask(path, method="GET"):
            return (await service.request(method, path)).raise_for_status().json()

        await close_past_months(SimpleNamespace(ask=ask))
        closed = [close["month"] for close in (await service.get("closes"))["closes"]]
    assert closed == [scenario.last_month(began), scenario.last_month(now)]
