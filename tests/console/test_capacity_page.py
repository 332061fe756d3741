"""The Capacity page: against the demo's API, and over a ledger whose every figure is known."""

from decimal import Decimal
from types import SimpleNamespace

import pytest
from playwright.async_api import expect

from queueledger.console.capacity import by_standing
from queueledger.console.template_filters import percent
from queueledger.domain.capacity_table import FIGURES
from queueledger.domain.units import STANDARD
from tests.console.browser import signed_in
from tests.console.test_pages import figure, rows, show
from tests.support.money import card, rate, served_ledger
from tests.support.objects import GPU
from tests.support.story import Story, at

PARTS = "use", "waste", "lost", "shares"


async def show_all(page, query):
    await show(page, f"capacity?{query}")
    for part in PARTS:
        await page.locator(f"#{part}, [data-inline='#{part}']").evaluate("e => e.scrollIntoView()")
        await page.locator(f"#{part}").wait_for()


def hours(amounts):
    return STANDARD.hours_of(GPU, amounts.get(GPU, "0"))


def sampled(row):
    parts = {
        name: hours(part) if GPU in part else "unknown" for name, part in row["sampled"].items()
    }
    return {"allocated": hours(row["usage"]), **parts}


async def test_the_nodes_figures_are_the_apis(page, demo):
    answer = await demo.api("capacity", month=demo.month, by="node-class")
    await show(page, f"capacity?month={demo.month}")
    assert await figure(page, "idle-cost") == answer["total"]["idle_cost"]
    shown = dict(await rows(page, "#capacity .classes"))
    assert len(shown) > 2
    for row in *answer["rows"], answer["total"]:
        cells = shown[row.get("node_class", "Total")]
        assert cells["idle-cost"] == row["idle_costs"][GPU]
        assert [cells.get(name, "0.00") for name in FIGURES] == [hours(row[n]) for n in FIGURES]

    model = answer["rows"][0]["node_class"]
    await page.locator("#capacity").get_by_role("link", name=model).click()
    await expect(page.locator("#capacity h2")).to_contain_text(model)
    days = await demo.api("capacity", month=demo.month, step="day", **{"node-class": model})
    assert [cells["idle"] for _, cells in await rows(page, "#capacity .days") if cells] == [
        hours(row["idle"]) for row in days["rows"]
    ]


@pytest.mark.parametrize("is_tenant", [False, True], ids=["administrator", "tenant"])
async def test_the_other_parts_are_the_apis_for_the_same_reader(new_page, demo, is_tenant):
    token = demo.tenant_token if is_tenant else None
    question = {"token": token, "month": demo.month}
    async with new_page(await demo.link(token)) as page:
        await show_all(page, f"month={demo.month}")
        assert await page.locator("#capacity").count() == (not is_tenant)
        assert ("speech" in await page.content()) == (not is_tenant)

        usage = await demo.api("usage", by="node-class", **question)
        assert dict(await rows(page, "#use .classes")) == {
            row.get("node_class", "Total"): sampled(row) for row in (*usage["rows"], usage["total"])
        }
        days = await demo.api("usage", by="cluster", step="day", **question)
        assert [cells["allocated"] for _, cells in await rows(page, "#use .days") if cells] == [
            hours(row["usage"]) for row in days["rows"]
        ]
        await page.locator("#use .wide .column").last.hover()
        await expect(page.locator("#use .tip")).to_contain_text("Allocated but idle")

        ends = await demo.api("usage", by="end-reason", **question, **{"round-rows": True})
        lost = {
            row["end_reason"]: {"cost": row["cost"], GPU: hours(row["usage"])}
            for row in ends["rows"]
            if row["end_reason"] in ("preempted", "reclaimed", "evicted", "node-lost")
        }
        shown = dict(await rows(page, "#lost"))
        assert (
            lost and {name: shown[name] for name in shown.keys() - {"Total", "(rounding)"}} == lost
        )

        shares = await demo.api("shares", token=token)
        shown = dict(await rows(page, "#shares"))
        assert shown.keys() == {row["name"] for row in shares["rows"]}
        assert any(row["standing"] for row in shares["rows"])
        for row in shares["rows"]:
            if row["standing"]:  # The mean moves on between the two questions.
                ratio = float(shown[row["name"]]["ratio"].removesuffix("%"))
                assert ratio == pytest.approx(100 * row["ratio"], abs=1)
        await expect(page.locator("#shares h2")).to_contain_text("now, not ")

        jobs = (await demo.api("usage/waste", top=10, **question))["rows"]
        assert await rows(page, "#waste") == [[row["job"], sampled(row)] for row in jobs]
        await page.locator("#waste tbody a").first.click()
        await expect(page.locator("h1")).to_contain_text(jobs[0]["job"])


@pytest.fixture(scope="module")
async def scene(postgres, api_server, browser, tmp_path_factory):
    """Capacity is known for 2 March alone, and there are no samples."""
    story, folder = Story(), tmp_path_factory.mktemp("capacity")
    story.heartbeat(at(0))
    card(story, "standard", rate(per_hour="2"))
    story.namespace(at(0), "optics")
    story.node(at(24), "node-1", 8, "H100")
    story.node(at(24), "node-2", 4, "L4", cordoned=True)
    story.capacity_known(at(24))
    story.ran(at(25), at(35), "optics", "cut-short", 2, node_class="H100", end_reason="reclaimed")
    story.ran(at(40), at(41), "optics", "too-large", 10, node_class="H100")
    story.heartbeat(at(48))
    async with served_ledger(postgres, api_server, folder) as (ledger, service):
        await ledger.tell(story)
        async with signed_in(browser, service) as page:
            yield SimpleNamespace(page=page, ledger=ledger, story=story)


async def test_it_says_what_is_overcommitted_and_what_is_not_known(scene):
    page = scene.page
    await show_all(page, "month=2026-03")
    assert dict(await rows(page, "#capacity .classes"))["Total"] == {
        **{"capacity": "288.00", "allocated": "30.00", "idle": "164.00", "unavailable": "96.00"},
        **{"overcommitted": "2.00", "full": "10%", "idle-cost": "328.00"},
    }
    await expect(page.locator(".notice")).to_contain_text("known only since 2 Mar 2026 00:00")
    await expect(page.locator(".notice")).to_contain_text("Overcommitted: pods held 2.00 GPU-hours")
    assert (await rows(page, "#capacity .days"))[0][1] == {}
    assert await page.locator("#capacity .wide .unrecorded").count() == 1
    assert await figure(page, "lost") == "20.00"
    for part in "use", "waste":
        await expect(page.locator(f"#{part} h3")).to_have_text("Unknown")

    await show_all(page, "month=2026-02")
    await expect(page.locator("#capacity")).to_contain_text("No capacity is recorded for February")


async def test_conflicting_prices_leave_the_hours(scene):
    card(scene.story, "rival", rate(per_hour="3"), time=at(48))
    await scene.ledger.tell(scene.story)
    await show_all(scene.page, "month=2026-03")
    await expect(scene.page.locator(".notice")).to_contain_text("Idle time has no cost here")
    assert [await figure(scene.page, name) for name in ("idle", "lost")] == ["164.00", "20.00"]


def test_a_percentage_is_not_rounded_to_all_or_nothing():
    shown = [percent(Decimal(part), "1000") for part in (0, 1, 500, 999, 1000, 1001)]
    assert shown == ["0%", "<1%", "50%", ">99%", "100%", "100%"]


def test_a_long_list_of_queues_keeps_both_ends():
    queues = [{"standing": "at" if ratio else None, "ratio": ratio} for ratio in range(1001)]
    ratios = [row["ratio"] for row in by_standing(queues, every=False)]
    assert ratios == [*range(1000, 990, -1), *range(10, 0, -1)]
    assert by_standing(queues, every=True) == queues[::-1]
