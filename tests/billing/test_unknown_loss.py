"""Every place that reports a gap says whether pods may have come and gone in it unseen.

March lost the pods' history, April only saw their changes late, and May lost the PodGroups'.
"""

import csv
import io

import httpx
import pytest

from queueledger.api.statement_models import Statements
from queueledger.api.usage_models import UsagePage
from queueledger.domain.accounting.events import Gap
from queueledger.domain.instants import instant_text
from tests.support.money import card, rate, served_ledger
from tests.support.story import Story, at

APRIL, MAY = 31 * 24, 61 * 24
UNKNOWN = "The loss is unknown: pods or jobs may have come and gone unseen in it."
NONE_UNSEEN = "Nothing can have come and gone unseen in it."


@pytest.fixture(scope="module")
async def service(postgres, api_server, tmp_path_factory):
    story = Story()
    card(story, "standard", rate(per_hour="1"))
    story.pod(at(0), "a", "steady", scheduled_at=at(0))
    story.pod(at(1), "a", "vanished", scheduled_at=at(1))
    story.heartbeat(at(2))
    story.listing = 2
    story.put(Gap("Namespace", at(1), at(3), replayed=True), at(3))
    story.relisted(at(5), "Pod", ["Pod-a-steady"], since=at(2))
    story.put(Gap("Pod", at(APRIL + 2), at(APRIL + 5), replayed=True), at(APRIL + 5))
    story.relisted(at(MAY + 5), "PodGroup", [], since=at(MAY + 2))
    story.heartbeat(at(3000))
    async with served_ledger(postgres, api_server, tmp_path_factory.mktemp("loss")) as both:
        await both[0].tell(story)
        yield both[1]


async def console_page(service, path):
    async with httpx.AsyncClient(base_url=f"{service.url}/console", trust_env=False) as browser:
        browser.timeout = 120
        token = {"Authorization": f"Bearer {service.api_server.token}"}
        (await browser.post("/session", headers=token)).raise_for_status()
        return (await browser.get(path)).raise_for_status().text


def losses_in(text):
    return {row.get("loss") for row in csv.DictReader(io.StringIO(text))}


@pytest.mark.parametrize(
    ("month", "basis", "unknown"),
    [
        ("2026-03", "allocated", True),
        ("2026-03", "reserved", False),
        ("2026-04", "allocated", False),
        ("2026-05", "allocated", False),
        ("2026-05", "reserved", True),
    ],
)
async def test_the_loss_is_unknown_where_the_holders_history_was_lost(
    service, month, basis, unknown
):
    page = await service.get("usage", month=month, basis=basis)
    UsagePage.model_validate(page)
    assert [page["loss_unknown"], *(gap["loss_unknown"] for gap in page["gaps"])] == [unknown] * 2


@pytest.mark.parametrize(
    ("month", "hour", "note", "loss"),
    [("2026-03", 4, UNKNOWN, "unknown"), ("2026-04", APRIL + 4, NONE_UNSEEN, None)],
)
async def test_commands_pages_and_statements_say_so(service, month, hour, note, loss):
    instant = instant_text(at(hour))
    _, sheet, notes = await service.cli("usage", "--month", month, "-o", "csv")
    assert (losses_in(sheet), note in notes) == ({loss}, True)
    assert note in (await service.cli("state", "--at", instant))[2]
    for page in (f"{each}?month={month}" for each in ("/", "/usage", "/statements")):
        assert note in await console_page(service, page), page
    assert note in await console_page(service, f"/history?at={instant}")

    assert note in (await service.cli("close", month))[2]
    document = await service.get(f"statements/{month}")
    assert Statements.model_validate(document).loss_unknown == bool(loss)
    assert note in await console_page(service, f"/statements?month={month}")

    async def statement_as(output):
        path = f"/api/v1/statements/{month}"
        return (await service.request("GET", path, params={"output": output})).text

    assert note in await statement_as("html")
    assert losses_in(await statement_as("csv")) == {loss}
