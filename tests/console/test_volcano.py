"""The pages over the Jobs, PodGroups and messages of Volcano's own controllers and scheduler."""

import pytest
from playwright.async_api import expect

from queueledger.kube.resources import JOBS, POD_GROUPS, PODS
from queueledger.sandbox.volcano import volcano_bin_dir
from tests.acceptance.test_waiting_volcano import bound, explained, site, submit  # noqa: F401
from tests.console.browser import signed_in
from tests.console.crawl import crawl, route_of
from tests.console.test_pages import figure, rows, show
from tests.console.test_tree_pages import follow, found
from tests.support.objects import tenant_token
from tests.support.queues import gpus, job
from tests.support.waiting import eventually

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not volcano_bin_dir(), reason="VOLCANO_BIN_DIR names no Volcano binaries"),
]


async def test_a_tenant_follows_its_jobs_and_sees_nothing_of_another(site, browser):  # noqa: F811
    team, other, parent = await site.tenant(), await site.tenant(), await site.parent()
    for tenant in team, other:
        await tenant.ready("main", parent, **gpus(8))
        await submit(tenant, "train", "main", 2, each=2)
    await eventually(lambda: bound(team), ["train", "train"])
    await submit(team, "large", "main", each=8)
    await explained(team, "large", "Pending", ("QueueFull", f"{team.name}/main"))
    # This one is admitted, so the scheduler says why no Node will do.
    picky = job(team.name, "picky", "namespace/main", 1)
    picky["spec"]["tasks"][0]["template"]["spec"]["nodeSelector"] = {"zone": "none"}
    await team.client.create(JOBS, picky)

    async def messages():
        groups = await site.admin.list(POD_GROUPS, team.name)
        return [
            each["message"]
            for group in groups
            if group["metadata"]["name"].startswith("picky-")
            for each in group["status"].get("conditions", ())
        ]

    await eventually(messages)
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": "train-worker-0"},
    }
    await site.running.caught_up()
    await site.admin.request("POST", PODS.path(team.name, "train-worker-0", "eviction"), eviction)

    async def replaced():
        train = await site.running.get("job", namespace=team.name, job="train")
        return train["pod_count"], train["running_pods"], train["eviction_counts"]

    await eventually(replaced, (3, 2, {"evicted": 1}))
    await site.running.caught_up()
    uid = (await site.admin.get(JOBS, "train", team.name))["metadata"]["uid"]

    async with signed_in(browser, site.running, await tenant_token(site.admin, team.name)) as page:
        await show(page, "history")
        await follow(page, page.get_by_role("link", name=f"{team.name}/train"))
        assert [name for name, _ in await rows(page, "#waits")] == [f"train-{uid}"]
        assert [await figure(page, name) for name in ("pods", "evictions")] == ["3", "1"]
        await follow(page, page.get_by_role("link", name="All changes"))
        await expect(page.locator(".changes h2")).to_contain_text(f"train-{uid}")

        assert await found(page, "LARGE") == [f"{team.name}/large"]
        await follow(page, page.get_by_role("link", name=f"{team.name}/large"))
        await expect(page.locator("#why")).to_contain_text(f'Queue "{team.name}/main" has')
        await show(page, f"jobs/{team.name}/picky")
        await expect(page.locator("#why")).to_contain_text("The scheduler says")
        await expect(page.locator(".changes")).to_contain_text((await messages())[-1])

        texts = await crawl(page, every_link=False)
    assert {"why", "changes", "jobs/*/*"} <= set(map(route_of, texts))
    assert [url for url, text in texts.items() if other.name in text] == []
