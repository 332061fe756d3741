"""The pages of queues, history and jobs, over a ledger whose every figure is known."""

from types import SimpleNamespace

import pytest
from playwright.async_api import expect

from queueledger.console.request_context import job_link
from tests.console.browser import profile
from tests.console.scene import ODD, OTHER, OWN, UID, story_in
from tests.console.test_pages import figure, rows, show
from tests.support.money import served_ledger
from tests.support.objects import GPU, tenant_token


async def link_for(service, token=None):
    answer = await service.request("POST", "/api/v1/console/links", token=token)
    return service.url + answer.json()["path"]


@pytest.fixture(scope="module")
async def scene(postgres, api_server, cluster, browser, tmp_path_factory):
    story, folder = await story_in(cluster), tmp_path_factory.mktemp("scene")
    async with served_ledger(postgres, api_server, folder) as (ledger, service):
        await ledger.tell(story)
        token = await tenant_token(cluster, OWN)
        async with (
            profile(browser, service.url, await link_for(service)) as admin,
            profile(browser, service.url, await link_for(service, token)) as tenant,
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
