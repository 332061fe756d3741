"""The pages of queues, history and jobs, over a ledger whose every figure is known."""

import time
from types import SimpleNamespace

import pytest
from playwright.async_api import expect

from queueledger.console.request_context import job_link
from queueledger.domain.instants import DAY, instant_text
from tests.console.browser import signed_in
from tests.console.crawl import crawl
from tests.console.scene import LONG, ODD, OTHER, OWN, REFUSAL, UID, at, story_in
from tests.console.test_pages import figure, rows, show
from tests.support.money import served_ledger
from tests.support.objects import GPU, tenant_token, token_of, unique


@pytest.fixture(scope="module")
async def scene(postgres, api_server, cluster, browser, tmp_path_factory):
    story, folder = await story_in(cluster), tmp_path_factory.mktemp("scene")
    async with served_ledger(postgres, api_server, folder) as (ledger, service):
        await ledger.tell(story)
        token = await tenant_token(cluster, OWN)
        async with (
            signed_in(browser, service) as admin,
            signed_in(browser, service, token) as tenant,
        ):
            yield SimpleNamespace(service=service, token=token, admin=admin, tenant=tenant)


async def test_a_schedulers_message_names_no_other_tenant_on_any_page(scene):
    hidden = f"queue <{OWN}/train> lost to <another queue>, "
    for path in "why?podgroup=stuck", f"changes?object=job/{OWN}/stuck", f"jobs/{OWN}/stuck":
        await show(scene.tenant, path)
        await expect(scene.tenant.locator("main")).to_contain_text(hidden)
        await expect(scene.tenant.locator("main")).to_contain_text(f"0/8 nodes have {GPU}")
        assert OTHER not in await scene.tenant.content(), path
        await show(scene.admin, path)
        assert f"{OTHER}/gone" in await scene.admin.inner_text("main")
    _, printed, _ = await scene.service.cli("history", "podgroup", "-n", OWN, token=scene.token)
    assert hidden in printed and OTHER not in printed


async def test_why_for_a_job_that_has_gone_leads_to_its_changes(scene):
    await show(scene.tenant, f"why?namespace={OWN}&podgroup=ray-tune-pg")
    assert scene.tenant.url.endswith(f"/changes?object=podgroup/{OWN}/ray-tune-pg")
    assert (await scene.tenant.request.get(f"why?namespace={OWN}&podgroup=never")).status == 404


async def test_a_jobs_page_has_all_its_runs_and_no_namesake(scene):
    for page in scene.admin, scene.tenant:
        await show(page, f"jobs/{OWN}/fit")
        # 2 GPUs for 2 hours and 8 for 89.5, at 2 an hour.
        assert await rows(page, "#bases") == [["Allocated", {"cost": "1440.00", GPU: "720.00"}]]
        assert [await figure(page, name) for name in ("cost", "pods")] == ["1440.00", "3"]
        assert await rows(page, "#waits") == [
            [f"fit-{UID[::-1]}", {"waited": "30m"}],
            [f"fit-{UID}", {"waited": "2h"}],
        ]
        assert await figure(page, "evictions") == "1"
        assert await rows(page, "#evictions") == [
            ["fit-worker-0", {"ran": "2h", "end": "reclaimed"}]
        ]
        pods = [name for name, _ in await rows(page, "#pods")]
        assert pods == ["fit-worker-1", "fit-worker-0", "fit-worker-0"]
        await expect(page.locator(".changes .badge")).to_have_text(
            ["created", "removed", "created"]
        )
        await page.get_by_role("link", name="Usage by pod").click()
        await expect(page.locator("#usage tfoot [data-figure=cost]")).to_have_text("1,440.00")
    assert (await scene.tenant.request.get(f"jobs/{OTHER}/fit")).status == 403
    assert (await scene.admin.request.get(f"jobs/{OWN}/fi")).status == 404


@pytest.mark.parametrize(
    ("job", "state", "cost", "group"),
    [
        ("tune", "Ended", "2.00", ["ray-tune-pg"]),
        ("web-5d9c", "Waiting", "\N{EN DASH}", [f"podgroup-{UID}"]),
        (ODD, "Ended", "6.00", []),
    ],
)
async def test_a_job_is_found_whatever_it_or_its_podgroup_is_called(scene, job, state, cost, group):
    page = scene.tenant
    await show(page, job_link(OWN, job).removeprefix("/console/"))
    assert await page.inner_text("h1") == f"{OWN}/{job}"
    assert (await page.inner_text("#state"), await figure(page, "cost")) == (state, cost)
    assert [name for name, _ in await rows(page, "#waits")] == group


async def follow(page, link):
    async with page.expect_navigation() as navigation:
        await link.click()
    assert (await navigation.value).ok, await page.inner_text("main")


async def submit(page, label, text):
    await page.get_by_label(label).fill(text)
    async with page.expect_navigation():
        await page.keyboard.press("Enter")


async def tree(page, figure="allocated"):
    return {name: figures.get(figure) for name, figures in await rows(page, "#tree")}


async def test_history_of_a_namespace_has_whole_figures_or_says_that_it_has_not(scene):
    own = {f"{OWN}/{LONG}": "0", f"{OWN}/dev": "0", f"{OWN}/train": "8"}
    await show(scene.admin, "history")
    await submit(scene.admin, "Namespace", OWN.upper())
    assert await tree(scene.admin) == {"root": "23", "shared": "23", **own}
    assert [name for name, _ in await rows(scene.admin, "#jobs")] == [f"{OWN}/fit"]

    await show(scene.tenant, "history")
    assert await tree(scene.tenant) == {"shared": "8", **own}
    await expect(scene.tenant.locator("#tree th", has_text="*")).to_have_text("shared *")
    await expect(scene.tenant.locator("main")).to_contain_text("allocation are only yours")
    _, printed, note = await scene.service.cli("state", token=scene.token)
    assert "shared *" in printed and "only yours" in note


@pytest.mark.parametrize(
    "path", ["history?namespace={}", "queues?namespace={}", "changes?object=pod/{}/"]
)
async def test_a_mistyped_namespace_does_not_look_idle(scene, path):
    path = path.format(OWN[1:])
    assert (await scene.admin.goto(path)).status == 404
    await expect(scene.admin.get_by_role("alert")).to_contain_text(f'did you mean "{OWN}"?')
    assert (await scene.tenant.goto(path)).status == 403
    assert OWN not in await scene.tenant.content()


async def test_an_instant_that_the_ledger_does_not_cover_says_so(scene):
    page = scene.admin
    assert (await page.goto(f"history?at={instant_text(int(time.time()) + DAY)}")).status == 400
    await expect(page.get_by_role("alert")).to_contain_text("is in the future")
    for hours, note in (100.5, "This is its latest state"), (-1, "Recording began"):
        await show(page, f"history?at={instant_text(at(hours))}")
        await expect(page.locator(".notice")).to_contain_text(note)
    await show(page, f"history?at={instant_text(at(99))}")
    await follow(page, page.get_by_role("link", name="+1 day"))
    assert await page.locator("time").get_attribute("datetime") == instant_text(at(100))
    assert not await page.locator(".notice").count()
    assert (await page.goto("history?cluster=tset")).status == 404


async def test_history_leads_to_a_volcano_job_and_to_no_queue_that_is_refused(scene):
    page = scene.tenant
    await show(page, "history")
    own = [f"{OWN}/{name}" for name in (LONG, "dev", "train")]
    await expect(page.locator("#tree a")).to_have_text(own)
    await follow(page, page.get_by_role("link", name=f"{OWN}/fit"))
    await follow(page, page.get_by_role("link", name="All changes"))
    await expect(page.locator(".changes h2")).to_contain_text([UID[::-1], UID])
    found = await scene.service.get("history", object=f"podgroup/{OWN}/tune", token=scene.token)
    assert [each["name"] for each in found["objects"]] == ["ray-tune-pg"]


@pytest.mark.parametrize(
    ("text", "queues", "waiting"),
    [
        (" OPTICS ", [LONG, "dev", "train"], ["stuck", "web-5d9c"]),
        ("Trai", ["train"], []),
        ("stu", ["dev"], ["stuck"]),
    ],
)
async def test_the_filter_takes_a_part_of_any_name(scene, text, queues, waiting):
    page = scene.tenant
    await show(page, "queues")
    await submit(page, "Filter by", text)
    assert list(await tree(page)) == ["root", "shared", *(f"{OWN}/{name}" for name in queues)]
    assert sorted(name for name, _ in await rows(page, "#waiting")) == [
        f"{OWN}/{name}" for name in waiting
    ]


async def test_the_fullest_queue_comes_first_and_an_overfull_one_stands_out(scene):
    page = scene.admin
    await show(page, "queues")
    await follow(page, page.get_by_role("link", name="Fullest first"))
    full = list((await tree(page, "full")).items())
    assert full[:3] == [(f"{OWN}/train", "200%"), (f"{OTHER}/train", "75%"), ("shared", "35%")]
    assert full[-1] == ("root", None)
    for path in "queues", "history":
        await show(page, path)
        over = page.locator("#tree tr", has_text="over capability")
        await expect(over.locator("th")).to_have_text(f"{OWN}/train")
        await expect(over.locator(".part.bad")).to_have_attribute("width", "50.0%")
        await expect(page.locator("#tree tr", has_text="EditRefused")).to_contain_text(f"{OWN}/dev")
    await show(page, "queues")
    await expect(page.locator("#tree th", has_text=f"{OWN}/dev")).to_contain_text(REFUSAL)
    await page.get_by_role("button", name="EditRefused").click()
    await expect(page.locator(":popover-open")).to_contain_text("ParentConstraintViolation")

    _, printed, note = await scene.service.cli("queues", "--sort=fullness", "--search=OPTICS")
    assert [line.split()[:2] for line in printed.splitlines()[1:]] == [
        [f"{OWN}/train", "Open"],
        [f"{OWN}/{LONG}", "Open"],
        [f"{OWN}/dev", "EditRefused"],
    ]
    assert f"{OWN}/train holds more than its capability of {GPU}" in note


@pytest.mark.parametrize("path", ["queues", "history"])
async def test_a_phone_keeps_names_and_titles_in_view(scene, path):
    page, size = scene.admin, scene.admin.viewport_size
    await page.set_viewport_size({"width": 360, "height": 740})
    try:
        await show(page, path)
        row = page.locator("#tree tr", has_text=LONG)
        await row.locator("th").scroll_into_view_if_needed()
        await expect(row.locator("[data-figure=allocated]")).to_be_in_viewport(ratio=1)
        await page.locator(".scroll:has(#tree)").evaluate(
            "table => { table.scrollIntoView(); table.scrollTo(9999, 9999) }"
        )
        titles = page.locator("#tree thead th")
        for cell in titles.first, titles.last, page.locator("#tree tbody th").last:
            await expect(cell).to_be_in_viewport(ratio=0.9)
        assert await page.evaluate("document.documentElement.scrollWidth") == 360
    finally:
        await page.set_viewport_size(size)


async def test_a_token_without_rights_is_told_what_to_ask_for(scene, browser, cluster):
    token = await token_of(cluster, unique("nobody"))
    async with signed_in(browser, scene.service, token) as page:
        problem = page.get_by_role("alert")
        shown = await problem.inner_text()
        assert 'ask an administrator for "view"' in shown and "namespaceusages" not in shown
        await page.get_by_text("Details for the administrator").click()
        assert "may not get namespaceusages" in await problem.inner_text()


async def found(page, text):
    await submit(page, "Search tenants", text)
    return await page.locator(".matches li > :first-child").all_inner_texts()


async def test_one_box_finds_tenants_queues_and_jobs(scene):
    admin, tenant = scene.admin, scene.tenant
    for page in admin, tenant:
        await show(page, "queues")
    assert await found(admin, "FIT") == [f"{OTHER}/fit", f"{OWN}/fit"]
    assert await found(tenant, "FIT") == [f"{OWN}/fit"]
    assert await found(tenant, "uck") == [f"{OWN}/stuck"]
    assert await found(tenant, "retired") == ["retired"]
    assert await found(tenant, "%") == await found(tenant, "hush") == []
    assert (await found(tenant, "optic"))[:2] == [OWN, f"{OWN}/{LONG}"]
    assert len(await found(admin, OTHER)) == 1 + 20 + 1
    await expect(admin.locator("#queues h2")).to_contain_text("only the first 20")
    # It is no longer in the cluster.
    assert await found(tenant, f"{OWN}/tu") == await found(tenant, "Tun") == [f"{OWN}/tune"]
    await follow(tenant, tenant.get_by_role("link", name=f"{OWN}/tune"))
    assert await figure(tenant, "cost") == "2.00"


@pytest.mark.slow
async def test_every_link_of_the_scene(scene):
    assert any(OTHER in text for text in (await crawl(scene.admin, every_link=True)).values())
    texts = await crawl(scene.tenant, every_link=True)
    assert [url for url, text in texts.items() if OTHER in text] == []
