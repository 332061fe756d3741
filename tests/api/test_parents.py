import json

from queueledger.domain.queues.namespace_limits import NAMESPACE_LIMITS
from queueledger.kube.resources import QUEUE_TREES, QUEUES
from tests.support.money import served_ledger
from tests.support.objects import GPU, tenant_token
from tests.support.queues import gpus, refusal
from tests.support.waiting import eventually


async def test_a_tenant_lists_its_parents_with_the_room_that_it_can_really_get(
    site, postgres, tmp_path
):
    team, rival = await site.tenant(), await site.tenant()
    shared, busy = await site.parent(**gpus(32, 16, 8)), await site.queue()
    private = await site.parent(rival.name)
    await rival.submit(busy)
    await site.allow(busy, "*")
    await eventually(lambda: site.admin.get(QUEUE_TREES, busy))
    caps = json.dumps({"*": gpus(12, guarantee=3), rival.name: gpus(20)})
    name = shared.removeprefix("cluster/")
    await site.admin.patch(QUEUES, name, {"metadata": {"annotations": {NAMESPACE_LIMITS: caps}}})
    await site.queue(parent=name, **gpus(deserved=1))
    await rival.ready("main", shared, **gpus(None, 9, 2))
    await team.ready("main", shared, **gpus(None, 2, 1))
    token = await tenant_token(site.admin, team.name)

    async with served_ledger(postgres, site.server, tmp_path) as (_, service):
        listing = await service.cli_json("parents", "-n", team.name, token=token)
        _, table, notes = await service.cli("parents", "-n", team.name, token=token)
        theirs = await service.request(
            "GET", f"/api/v1/parents?namespace={rival.name}", token=token
        )
    assert theirs.status_code == 403
    rows = {row["parent"]: row for row in listing["rows"]}
    assert {parent: row["ready"] for parent, row in rows.items()} == {
        shared: True,
        f"cluster/{busy}": False,
    }
    assert f"{shared} True {GPU} 12 2 4 1 2" in " ".join(table.split())
    assert "opted in while in use" in notes
    for hidden in (rival.name, private):
        assert hidden not in json.dumps(listing) + table + notes

    for more in (gpus(None, 7, 3), gpus(None, 6, 4)):
        assert "ParentConstraintViolation" in await refusal(team.edit("main", **more))
    await team.edit("main", **gpus(None, 6, 3))
    await team.reaches("main", "Ready")
