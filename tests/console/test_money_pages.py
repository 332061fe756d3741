"""The Overview, Usage and Statements pages, over the bills of `billing_scene`."""

import csv
import io
import random
import time
from contextlib import AsyncExitStack
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import pytest
from playwright.async_api import expect

from queueledger.domain.instants import DAY, instant_text
from queueledger.installation.crds import install_crds
from queueledger.kube.client import Cluster
from queueledger.kube.resources import BUDGETS, NAMESPACES
from tests.console import billing_scene
from tests.console.billing_scene import LAB, OTHER, OWN, STEADY, ZONE, local
from tests.console.browser import profile
from tests.console.test_pages import figure, rows, show
from tests.support.money import card, rate, served_ledger
from tests.support.objects import GPU, tenant_token, unique

MARCH, MAY, JUNE = "month=2026-03", "month=2026-05", "month=2026-06"


@pytest.fixture(scope="module")
async def scene(postgres, new_api_server, browser, tmp_path_factory):
    async with AsyncExitStack() as stack:
        enter, folder = stack.enter_async_context, tmp_path_factory.mktemp("money")
        api_server = await enter(new_api_server())
        cluster = await enter(Cluster.connect(api_server.kubeconfig))
        await install_crds(cluster)
        ledger, service = await enter(served_ledger(postgres, api_server, folder, timezone=ZONE))
        story = await billing_scene.tell(ledger, service, cluster)

        async def sign_in(*namespaces):
            token = await tenant_token(cluster, *namespaces) if namespaces else None
            link = await service.request("POST", "/api/v1/console/links", token=token)
            return await enter(profile(browser, service.url, service.url + link.json()["path"]))

        yield SimpleNamespace(
            ledger=ledger,
            service=service,
            cluster=cluster,
            story=story,
            sign_in=sign_in,
            admin=await sign_in(),
            tenant=await sign_in(OWN, LAB),
        )


async def click(page, target):
    async with page.expect_navigation():
        await target.click()


async def costs(page):
    return [(name, figures["cost"]) for name, figures in await rows(page, "#usage")]


async def download(page, name):
    async with page.expect_download() as started:
        await page.get_by_role("link", name=name).click()
    file = await started.value
    return file.suggested_filename, (await file.path()).read_text()


async def test_namesakes_are_ranked_apart_and_lead_to_their_own_pods(scene):
    page = scene.admin
    await show(page, f"usage?{MAY}&by=job")
    assert [name for name, _ in await costs(page)].count("job-05-0") == 3
    row = page.locator("#usage tbody tr", has_text="job-05-0").filter(has_text=LAB)
    cost = await row.locator("[data-figure=cost]").inner_text()
    await click(page, row.get_by_role("link", name="job-05-0", exact=True))
    await expect(page.locator("#usage tbody tr")).to_contain_text([LAB] * 3)
    await expect(page.locator("#usage tfoot [data-figure=cost]").last).to_have_text(cost)


_LINKED = """rows => rows.filter(row => row.querySelector('th a')).map(row => [
    row.querySelector('th a').href,
    row.querySelector('[data-figure=cost]').textContent.replaceAll(',', '')])"""


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 9))]
)
async def test_a_thing_costs_the_same_on_every_page(scene, seed):
    """A thing is what a link's filters select. Each walk follows links until there are none."""
    draw, page, seen, repeats = random.Random(seed), scene.admin, {}, 0

    def note(url, cost):
        nonlocal repeats
        thing = frozenset(each for each in parse_qsl(urlsplit(url).query) if each[0] != "by")
        repeats += thing in seen
        assert seen.setdefault(thing, cost) == cost, url

    async def read():
        *listed, (_, total) = await costs(page)
        assert sum(int(cost) for _, cost in listed) == int(total), page.url
        note(page.url, total)
        links = await page.locator("#usage tbody tr").evaluate_all(_LINKED)
        for url, cost in links:
            note(url, cost)
        return [url for url, _ in links]

    month = draw.choice([MARCH, MAY])
    others = draw.sample(["queue", "namespace", "node-class", "label:team", "job", "cluster"], 2)
    for start in f"?{month}", *(f"usage?{month}&by={by}" for by in others):
        await show(page, start)
        while links := await read():
            await page.goto(draw.choice([url for url in links if STEADY not in url] or links))
    assert repeats > 5

    await show(page, f"usage?{month}&tenant={OTHER}&by=job")
    job, cost = draw.choice([row for row in await costs(page) if row[0].startswith("job-")])
    await click(page, page.get_by_label(f"The page of the job {job}"))
    assert await figure(page, "cost") == cost

    await show(page, f"usage?{month}&tenant={OTHER}")
    [(_, cost), _] = await costs(page)
    await page.get_by_text("Figures").click()
    day = draw.choice(await page.locator(".chart tbody tr", has_not_text="\N{EN DASH}").all())
    charted = (await day.locator("td").inner_text()).replace(",", "")
    await click(page, day.get_by_role("link"))
    assert (await costs(page))[-1] == ("Total", charted)
    if month == MAY:
        await show(page, f"statements?{month}&tenant={OTHER}")
        lines = await page.locator("#lines tbody tr:has(th) [data-figure=amount]").all_inner_texts()
        assert sum(int(amount.replace(",", "")) for amount in lines) == int(cost)


async def test_a_draft_has_the_adjustment_and_the_coming_correction(scene):
    draft = await scene.service.get("statements/2026-05", draft=True, tenant=OWN)
    page = scene.tenant
    await show(page, f"?{MAY}")
    await expect(page.locator(".notice")).to_contain_text("1 Adjustment is not in these figures")
    await click(page, page.locator(".notice a"))
    assert await figure(page, "total") == draft["total"]
    credit = page.locator("#lines tr", has_text="credit for the outage")
    await expect(credit.locator("[data-figure=amount]")).to_have_text("-5,000")
    await expect(page).to_have_title(f"Draft statement of {OWN} for May 2026 · queueledger")
    name, sheet = await download(page, "Download CSV")
    assert (name, "credit for the outage" in sheet) == ("draft-statement-2026-05.csv", True)

    await show(scene.admin, f"statements?{MAY}")
    await expect(scene.admin.locator("#statements")).to_contain_text("Adjustment -5,000")
    await expect(scene.admin.locator("#review")).to_contain_text("2025-11, 2026-02")
    await click(scene.admin, scene.admin.get_by_role("link", name=STEADY))
    await expect(scene.admin.locator("#lines tr", has_text="Correction")).to_contain_text(
        ['the RateCard "late"']
    )


async def test_the_draft_of_a_month_that_has_not_ended_says_so_plainly(scene):
    await show(scene.admin, "statements")
    await click(scene.admin, scene.admin.locator(".months a").first)
    review = scene.admin.locator("#review")
    await expect(review).to_contain_text("is still running. It can be closed once it has ended.")
    await expect(review).not_to_contain_text("which ends at")


async def test_a_closed_month_says_what_was_billed_and_what_is_coming(scene):
    page = scene.admin
    billed = (await scene.service.get("statements/2026-03"))["total"]
    await show(page, f"?{MARCH}")
    await expect(page.locator(".notice")).to_contain_text("March 2026 is closed")
    await page.keyboard.press("End")
    parts = [await figure(page, name) for name in ("billed", "amended", "pending")]
    assert parts[0] == billed
    assert sum(map(int, parts)) == int(await figure(page, "cost")) > int(billed)

    # 71 hours of one GPU at 10 more, since 29 March has 23, and then 24 hours at 20 more.
    await show(page, f"statements?{MARCH}&tenant={STEADY}")
    assert [await figure(page, name) for name in ("total", "amended", "pending")] == [
        *("74300", "710", "480")
    ]
    await expect(page.locator("#signature")).to_have_text("Signature holds")
    await expect(page).to_have_title(f"Statement of {STEADY} for March 2026 · queueledger")
    _, html = await download(page, "Download HTML")
    assert f"<title>Statement of {STEADY} for 2026-03</title>" in html
    await show(page, f"usage?{MARCH}")
    await expect(page.locator(".notice")).to_contain_text("billed for the closed month March 2026")


async def test_months_before_the_first_close_and_before_recording(scene):
    for page, earliest in (scene.admin, "November 2025 Open"), (scene.tenant, "March 2026 Closed"):
        await show(page, "statements")
        await expect(page.locator(".months a").last).to_have_text(earliest)
    await expect(scene.admin.locator(".months")).to_contain_text("February 2026 Open")
    for month, verdict in {
        "2025-11": "Not recorded",
        "2026-02": "Partial",
        "2026-05": "Complete",
        "2026-06": "Behind",
        "2999-01": "Not begun",
    }.items():
        await show(scene.admin, f"?month={month}")
        await expect(scene.admin.locator("#completeness .value")).to_have_text(verdict)


async def test_the_command_says_that_a_month_is_closed_or_unrecorded(scene):
    _, _, notes = await scene.service.cli("usage", "--from=2026-02-01", "--to=2026-04-01")
    assert "Recording began at 2026-02-10 00:00:00" in notes
    assert "`queueledger statement 2026-03` shows what was billed" in notes


async def test_budgets_at_risk_are_counted_and_only_under_this_month(scene):
    cluster, now = scene.cluster, int(time.time())
    uid = (await cluster.get(NAMESPACES, OWN))["metadata"]["uid"]
    period = {"from": instant_text(now - DAY), "to": instant_text(now + DAY)}
    money = {"name": "cost", "unit": "JPY", "limit": "1000", "spent": "850", "forecast": "900"}
    hours = {"name": GPU, "unit": "GPU-hours", "limit": "10", "spent": "12", "forecast": "20"}
    past = {"exhaustedAt": instant_text(now - 60)}
    own, shared = {"tenant": OWN}, {"queue": "shared"}
    budgets = {
        unique("two"): (own, {"state": "Exhausted", "limits": [hours | past, money], **past}),
        unique("warned"): (own, {"state": "Warning", "limits": [money]}),
        unique("fine"): (own, {"state": "OK", "limits": [money | {"spent": "1"}]}),
        unique("shared"): (shared, {"state": "Exhausted", "limits": [hours | past], **past}),
    }
    async with AsyncExitStack() as stack:
        for name, (subject, status) in budgets.items():
            spec = {**subject, "limits": {"cost": "1000"}}
            made = await cluster.create(BUDGETS, {"metadata": {"name": name}, "spec": spec})
            stack.push_async_callback(cluster.delete, BUDGETS, name)
            status |= {**period, "through": instant_text(now), "observedGeneration": 1}
            status["namespaces"] = [{"name": OWN, "uid": uid, "tenant": OWN}]
            await cluster.replace(BUDGETS, made | {"status": status}, "status")
        page = scene.tenant
        await show(page, "")
        assert await figure(page, "budgets") == "3"
        limits = page.locator(".budget", has_text="two-").locator(".small.between")
        assert ["ran out" in text for text in await limits.all_inner_texts()] == [True, False]
        await show(page, f"?{MAY}")
        assert not await page.locator("#budgets, [data-figure=budgets]").count()


async def test_until_includes_its_day_in_a_month_whose_clocks_change(scene):
    page = scene.admin
    await show(page, f"usage?tenant={STEADY}")
    await page.get_by_label("Or from").fill("2026-03-01")
    await page.get_by_label("Until").fill("2026-03-31")
    await click(page, page.get_by_role("button", name="Show"))
    assert await figure(page, GPU) == "743.00"
    days = await page.locator(".chart td").all_text_contents()
    assert days == ["2,400"] * 28 + ["2,530", "2,640", "3,120"]
    name, _ = await download(page, "Download CSV")
    assert name == f"usage-allocated-by-tenant-{STEADY}-2026-03.csv"

    await show(page, f"usage?tenant={STEADY}&from=2026-03-29&to=2026-03-30")
    await expect(page.get_by_label("Until")).to_have_value("2026-03-29")
    assert await page.locator(".chart tbody tr").count() == 23


async def test_a_running_window_keeps_its_figures_in_links_and_the_download(scene):
    page, story = scene.admin, scene.story
    story.ran(local("06-11"), local("06-12"), OWN, "small")
    story.heartbeat(local("06-13"))
    await scene.ledger.tell(story)
    await show(page, f"usage?{JUNE}")
    shown = (await costs(page))[:-1]
    assert shown == [(STEADY, "37440"), (OWN, "3120")]
    story.heartbeat(local("06-14"))
    await scene.ledger.tell(story)

    name, sheet = await download(page, "Download CSV")
    assert [(row["tenant"], row["cost"]) for row in csv.DictReader(io.StringIO(sheet))] == shown
    assert name == "usage-allocated-by-tenant-2026-06-01-until-2026-06-12.csv"
    await click(page, page.locator("#usage").get_by_role("link", name=STEADY))
    assert await figure(page, "cost") == "37440"
    await click(page, page.get_by_role("link", name="Show the latest"))
    assert await figure(page, "cost") == "40560"


async def test_a_pasted_link_back_and_the_ranked_column(scene):
    page = scene.admin
    await show(page, f"usage?{MAY}%20&tenant={STEADY}%20&tz={ZONE}%20&utm_source=mail")
    assert await figure(page, GPU) == "744.00"
    await expect(page.locator(".notice")).to_contain_text("no such parameter: utm_source")
    assert not await page.locator("a[href*=utm_source]").count()

    await page.get_by_label("Group by").select_option("queue")
    await page.locator("input[name=month]").fill("2026-03")
    await click(page, page.get_by_role("button", name="Show"))
    await page.go_back()
    await expect(page.locator("#usage thead")).to_contain_text("Tenant")
    await expect(page.get_by_label("Group by")).to_have_value("tenant")
    await expect(page.locator("input[name=month]")).to_have_value("2026-05")

    await show(page, f"?{MAY}&show=cpu")
    hours = [float(figures["cpu"]) for name, figures in (await rows(page, "#usage"))[:3]]
    assert hours == sorted(hours, reverse=True)
    assert len(set(hours)) == 3


async def test_prices_and_imports_and_what_a_tenant_sees_of_them(scene):
    page = scene.admin
    await show(page, f"statements?{MARCH}")
    await click(page, page.get_by_role("link", name="Prices"))
    await expect(page.locator(".prices h2")).to_contain_text(
        ["list 1 Mar 2026 00:00 to 29 Mar", "spring 29 Mar 2026 00:00 to 31 Mar", "late 31 Mar"]
    )
    assert await page.locator(".prices").first.locator("tbody tr").count() == 6
    await click(page, page.get_by_role("link", name="Imports"))
    await expect(page.locator("#imports tbody tr")).to_contain_text(["slurm.csv"])

    page = scene.tenant
    await show(page, f"statements/prices?{MAY}")
    offered = await page.locator("[data-figure=price]").all_inner_texts()
    assert offered == ["130", "3.37", "411.7", "0.1"]
    assert not await page.get_by_role("link", name="Imports").count()
    for path in "statements/prices", "statements/amendments", "statements":
        await show(page, f"{path}?{MARCH}")
        assert OTHER not in await page.content()

    sharing = {"system": {"namespaces": [OTHER]}, "fixed": [{"name": "power", "perMonth": "9000"}]}
    card(scene.story, "summer", rate(), valid_from=local("08-01"), currency="JPY", sharing=sharing)
    await scene.ledger.tell(scene.story)
    await show(page, "statements/prices?month=2026-08")
    await expect(page.locator(".prices .foot")).to_contain_text(
        "system namespaces (by allocation), power at 9,000 JPY a month"
    )
    assert OTHER not in await page.content()
    await show(page, f"statements/amendments?{MARCH}")
    assert await figure(page, "pending") == "0"


async def test_a_reader_of_part_of_a_tenant_gets_usage_but_no_draft(scene):
    page = await scene.sign_in(LAB)
    await show(page, f"statements?{MAY}")
    await expect(page.locator(".sheet")).to_contain_text("There is no draft to show")
    assert "credit for the outage" not in await page.content()
    usage = await scene.service.get("usage", month="2026-05", namespace=LAB)
    assert await figure(page, "allocated") == usage["total"]["cost"]
    assert (await page.request.get(f"statements/amendments?{MARCH}")).status == 403


async def test_a_chart_of_many_tenants_adds_up_to_each_days_total(scene):
    story, page = scene.story, scene.admin
    for number in range(24):
        story.namespace(local("06-11"), f"many-{number}")
        story.ran(local("06-11"), local("06-11") + 1001 * (number + 1), f"many-{number}", "pod")
    story.heartbeat(local("06-14"))
    await scene.ledger.tell(story)
    for by in "tenant", "namespace":
        await show(page, f"usage?{JUNE}&by={by}")
        await click(page, page.get_by_role("link", name="All 2"))
        await expect(page.locator(".chart .legend li").nth(7)).to_have_text("All others")
        await page.get_by_text("Figures").click()
        before, day = (page.locator(".chart tbody tr").nth(place) for place in (9, 10))
        assert await before.locator("td").last.inner_text() == "\N{EN DASH}"
        cells = [cell.replace(",", "") for cell in await day.locator("td").all_inner_texts()]
        await click(page, day.get_by_role("link"))
        assert (await costs(page))[-1] == ("Total", str(sum(map(int, cells))))
