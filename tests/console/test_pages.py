"""What the pages show."""

import asyncio
import re
import time
from collections import Counter
from decimal import Decimal

import pytest
from playwright.async_api import expect

from queueledger.domain.instants import DAY, instant_text, zone_named
from queueledger.domain.periods import month_after
from queueledger.kube.resources import ADJUSTMENTS, POD_GROUPS, RATE_CARDS
from tests.support.money import card_spec, rate
from tests.support.objects import GPU

expect.set_options(timeout=30_000)

MARKUP = "<img src=x onerror=alert(1)><b>\"'{{7*7}}"
_ROWS = """rows => rows.map(row => [
    row.cells[0].firstElementChild?.textContent ?? row.cells[0].textContent,
    Object.fromEntries([...row.querySelectorAll('[data-figure]')].map(
        cell => [cell.dataset.figure, cell.textContent.replaceAll(',', '')]))])"""


async def show(page, path):
    response = await page.goto(f"./{path}")
    assert response.status == 200, await page.inner_text("body")
    assert not await page.locator("#problem, #sign-in").count()


async def rows(page, table):
    return await page.locator(f"{table} :is(tbody, tfoot) tr").evaluate_all(_ROWS)


async def figure(page, name):
    return (await page.locator(f"[data-figure='{name}']").first.inner_text()).replace(",", "")


async def downloaded(page, name):
    async with page.expect_download() as download:
        await page.get_by_role("link", name=name).click()
    return (await (await download.value).path()).read_bytes().decode()


def usage_table(text):
    """The command's table, in the shape of `rows`, without its sampled columns."""
    header, *lines = (line.split() for line in text.splitlines())
    sampled = sum(title.startswith("~") for title in header)
    names = ("cpu", "memory", GPU, "cost")
    return {
        "Total" if cells[0] == "TOTAL" else cells[-5]: dict(zip(names, cells[-4:], strict=True))
        for cells in (line[: -1 - sampled] + line[-1:] for line in lines if len(line) > 4)
    }


async def test_the_demo_prints_priced_usage_and_closes_last_month(demo):
    table = usage_table(re.search(r"^TENANT.*?^TOTAL.*?$", demo.output, re.M | re.S)[0])
    for tenant in ("vision", "speech"):
        gpu_hours, cost = (Decimal(table[tenant][name]) for name in (GPU, "cost"))
        assert 30 * 24 < gpu_hours < 31 * 24 * 15
        assert cost > 2 * gpu_hours
    assert demo.month in [close["month"] for close in (await demo.api("closes"))["closes"]]


async def test_the_overview_has_the_commands_figures(page, demo):
    table = usage_table(await demo.cli("usage", "--month", demo.month))
    await show(page, "")
    await page.get_by_label("Earlier month").click()
    await page.wait_for_url(f"**/?month={demo.month}")
    assert dict(await rows(page, "#usage")) == {
        name: {"cost": row["cost"], GPU: row[GPU]} for name, row in table.items()
    }
    assert await figure(page, "cost") == table["Total"]["cost"]
    assert await figure(page, "hours") == table["Total"][GPU]

    tenants = await page.locator(".chart .legend li").all_inner_texts()
    cells = await page.locator(".chart td").all_text_contents()
    charted = Counter()
    for place, cell in enumerate(cells):
        charted[tenants[place % 2]] += Decimal(cell.replace(",", "").replace("\N{EN DASH}", "0"))
    daily = Counter()
    for row in (await demo.api("usage", month=demo.month, step="day", **{"round-rows": True}))[
        "rows"
    ]:
        daily[row["tenant"]] += Decimal(row["cost"])
    assert charted == daily
    await page.locator(".wide [data-column='9']").hover()
    await expect(page.locator(".tip b")).to_have_text(cells[18:20])

    await show(page, "")
    budgets = (await demo.cli_json("budgets"))["rows"]
    assert len(budgets) == await page.locator(".budget").count() == 3
    for limit in (limit for budget in budgets for limit in budget["limits"]):
        wanted = f"of {Decimal(limit['limit']):,} {limit['unit']}"
        await expect(page.locator("#budgets")).to_contain_text(wanted)


async def test_usage_leads_from_tenant_to_pod_by_keyboard(page, demo):
    question = ["usage", "--month", demo.month, "--tz", "Asia/Kathmandu", "--round-rows"]

    def dearest(row):
        return -Decimal(row[1]["cost"])

    await show(page, "usage")
    await page.locator("input[name=month]").fill(demo.month)
    await page.get_by_label("Time zone").fill("Asia/Kathmandu")
    async with page.expect_navigation():
        await page.get_by_role("button", name="Show").press("Enter")
    for by in ("tenant", "queue", "job", "pod"):
        table = usage_table(await demo.cli(*question, "--by", by))
        *shown, (_, total) = (row for row in await rows(page, "#usage") if row[0] != "(rounding)")
        assert total == table.pop("Total", next(iter(table.values())))
        # Rows that cost the same to the cent may come in either order.
        assert list(map(dearest, shown)) == sorted(map(dearest, table.items()))[:50]
        assert shown == [[name, table[name]] for name, _ in shown]
        if by == "job":
            sheet = await demo.cli(*question, "--by", by, "--sort", "cost", "-o", "csv")
            assert await downloaded(page, "Download CSV") == sheet
        if by != "pod":
            largest = page.locator("#usage tbody a").first
            question += [f"--{by}", await largest.inner_text()]
            async with page.expect_navigation():
                await largest.press("Enter")


async def test_queues_show_limits_and_why_each_job_waits(page, demo):
    tree, why = await asyncio.gather(
        demo.cli_json("queues"), demo.cli_json("why", "speech/giant-run")
    )
    await show(page, "queues")
    shown = await rows(page, "#tree")
    assert [name for name, _ in shown] == [row["name"] for row in tree["rows"]]
    for (name, figures), row in zip(shown, tree["rows"], strict=True):
        # Short jobs come and go in the others.
        steady = ("allocated", "headroom") if name.endswith("/train") else ()
        for limit in ("guarantee", "deserved", "capability", *steady):
            assert figures[limit] == row[limit].get(GPU, "\N{EN DASH}"), (name, limit)
    waiting = page.locator("#waiting tr", has_text="speech/giant-run")
    await waiting.scroll_into_view_if_needed()
    await expect(waiting).to_contain_text(why["causes"][0]["message"])


async def test_statements_equal_the_commands_and_print_alone(page, demo):
    question = ("statement", demo.month, "--tenant", "vision")
    closing, sheet = await asyncio.gather(
        demo.cli_json("statement", demo.month), demo.cli(*question, "-o", "focus")
    )
    await show(page, "statements")
    assert await figure(page, "total") == closing["total"]
    bills = {each["tenant"]: each for each in closing["statements"]}
    totals = {tenant: {"total": each["total"]} for tenant, each in bills.items()}
    assert dict(await rows(page, "#statements")) == totals
    async with page.expect_navigation():
        await page.get_by_role("link", name="vision", exact=True).click()
    amounts = [figures["amount"] for _, figures in (await rows(page, "#lines"))[:-1]]
    assert amounts == [line["amount"] for line in bills["vision"]["lines"]]
    assert "-250.00" in amounts
    assert await downloaded(page, "Download FOCUS") == sheet
    await page.emulate_media(media="print")
    printed = await page.inner_text("body")
    await page.emulate_media(media="screen")
    assert printed.startswith("vision: ")


async def test_the_slider_moves_through_time(page, demo):
    await show(page, "history")
    await page.get_by_role("slider").press("PageDown")
    await page.wait_for_url("**/history?at=*")
    at = await page.locator("#moment time").get_attribute("datetime")
    assert at < instant_text(int(time.time()) - DAY)
    state = await demo.cli_json("state", "--at", at)
    wanted = {row["name"]: row["allocated"].get(GPU, "0") for row in state["queues"]}
    assert {name: row["allocated"] for name, row in await rows(page, "#tree")} == wanted
    await expect(page.get_by_role("slider")).to_be_focused()


async def test_a_tenant_sees_nothing_of_another(new_page, demo):
    own = (
        *("", "queues", "usage?by=namespace", "usage?by=queue", "history"),
        *("statements", f"statements?month={month_after(demo.month, zone_named('UTC'))}"),
        *("why?podgroup=big-model", "changes?object=namespacequeue/vision/train"),
    )
    others = {
        "queues?namespace=speech": 403,
        "queues?queue=speech/train": 404,
        "why?podgroup=giant-run": 404,
        "usage?namespace=speech": 403,
        "usage.csv?namespace=speech": 403,
        "statements?tenant=speech": 403,
        f"statements/export?month={demo.month}&tenant=speech": 403,
        "history?namespace=speech": 403,
        "changes?object=podgroup/speech/giant-run": 403,
        "changes?object=podgroup": 403,
    }
    async with new_page(await demo.link(demo.tenant_token)) as page:
        await page.set_viewport_size({"width": 360, "height": 740})
        for path in own:
            await show(page, path)
            content = await page.content()
            assert "vision" in await page.inner_text("main")
            assert "speech" not in content, path
            assert await page.evaluate("document.documentElement.scrollWidth") == 360, path
        for path in ("usage.csv", f"statements/export?month={demo.month}"):
            sheet = await (await page.request.get(path)).text()
            assert ("vision" in sheet, "speech" in sheet) == (True, False)
        assert {path: (await page.request.get(path)).status for path in others} == others
        await show(page, "usage?tenant=speech")
        await expect(page.locator(".empty")).to_contain_text("No usage")


async def test_markup_stays_text_and_corrections_are_shown(page, demo, tmp_path):
    """In two months from before the demo's own."""
    zone, cluster = zone_named("UTC"), demo.cluster
    first, second = (month_after(demo.month, zone, later) for later in (-4, -3))
    spec = card_spec(rate(GPU, "2"), valid_from=int(time.time()) - 400 * DAY)
    await cluster.create(RATE_CARDS, {"metadata": {"name": "earlier"}, "spec": spec})
    spec = {"tenant": "lab", "month": second, "amount": "1.00", "reason": MARKUP}
    await cluster.create(ADJUSTMENTS, {"metadata": {"name": "markup"}, "spec": spec})
    condition = {"type": "Unschedulable", "status": "True", "message": MARKUP}
    group = {
        "metadata": {"name": "markup", "namespace": "default"},
        "spec": {
            "queue": "default",
            "minMember": 1,
            "minResources": {GPU: "9999"},
            "priorityClassName": MARKUP,
        },
        "status": {"phase": "Pending", "conditions": [condition]},
    }
    await cluster.create(POD_GROUPS, group)
    await demo.caught_up()
    await demo.api("closes", "POST", month=first)
    late = tmp_path / "late.csv"
    late.write_text(
        f"name,namespace,queue,start,end,{GPU}\n"
        f"late,lab,default,{first}-10T00:00:00Z,{first}-10T10:00:00Z,3\n"
    )
    await demo.cli("import", late)
    await demo.api("closes", "POST", month=second)

    for path in (
        "queues?namespace=default",
        "why?podgroup=markup",
        "changes?object=podgroup/default/markup",
        "changes?object=adjustment/markup",
        f"usage?label=project={MARKUP}",
        f"usage?job={MARKUP}",
        f"statements?month={second}",
    ):
        await show(page, path)
        if path.startswith("queues"):
            await expect(page.locator("#waiting .causes")).to_contain_text(MARKUP)
        assert MARKUP in await page.inner_text("main"), path
        assert not await page.locator("main :is(img, b)").count(), path
    await expect(page.locator("#lines tr", has_text="Correction")).to_contain_text("60.00")
    assert await figure(page, "total") == "61.00"


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [
        ("?month=March", 400, "'March' is not a month"),
        ("usage?tz=Mars", 400, "unknown time zone 'Mars'"),
        ("usage?tennant=vision", 400, "tennant"),
        ("usage?step=day", 400, "step"),
        ("usage?from=2026-03-02&to=2026-03-01", 400, "from must be before to"),
        ("queues?offset=-1", 400, "not a number of rows"),
        ("statements?month=../status", 400, "is not a month"),
        ("history?at=yesterday", 400, "'yesterday' is not a date"),
        ("changes?object=queue/none", 404, "no history of &#34;queue/none&#34;"),
        ("nowhere", 404, "no such page"),
    ],
)
async def test_a_wrong_url_names_the_cause(page, path, status, cause):
    answer = await page.request.get(f"./{path}")
    assert answer.status == status
    assert cause.replace("'", "&#39;") in await answer.text()
