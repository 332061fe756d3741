"""The three commands and their routes, through the real process."""

import csv

from queueledger.kube.resources import NAMESPACES
from queueledger.queue_queries.scheduler_config import PRIORITY_CLASSES
from tests.queue_queries.scene import two_tenants, waiting
from tests.support.objects import GPU, create_namespace, tenant_token, unique
from tests.support.service import Service
from tests.support.story import Story


async def test_as_an_administrator_and_as_a_tenant(
    api_server, cluster, ledger, database_url, tmp_path
):
    vision, speech = [await create_namespace(cluster, unique(each)) for each in ("vis", "speech")]
    uids = {n: (await cluster.get(NAMESPACES, n))["metadata"]["uid"] for n in (vision, speech)}
    await cluster.create(PRIORITY_CLASSES, {"metadata": {"name": speech}, "value": 7})
    story = Story()
    two_tenants(story, vision, speech, uids)
    sla = {"volcano.sh/sla-waiting-time": "10m"}
    waiting(story, f"{vision}/job", f"{vision}/train", 4, annotations=sla, job="=1+1\x1b[2J")
    waiting(story, f"{speech}/rival", f"{speech}/secret", 4, hour=3, priority_class=speech)
    await ledger.tell(story)
    token = await tenant_token(cluster, vision)

    async with Service(api_server, tmp_path, roles=["api"], database_url=database_url) as service:
        assert await service.cli_json("queues") == await service.get("queues")
        _, table, _ = await service.cli("queues", token=token)
        assert table.splitlines()[-1].split() == (
            f"{vision}/train Open 1 1 {GPU} 5 - - - 3 research".split()
        )
        _, text, _ = await service.cli("queues", "research", "-o", "csv")
        assert next(csv.DictReader(text.splitlines()))[f"headroom:{GPU}"] == "3"

        _, line, _ = await service.cli("pending", token=token)
        assert line.splitlines()[1].split()[:3] == ["research", "2/2", f"{vision}/job"]
        assert "10m BREACHED" in line
        _, text, _ = await service.cli("pending", "-o", "csv")
        first, second = csv.DictReader(text.splitlines())
        assert (first["priority"], second["job"][:2]) == ("7", "'=")

        _, answer, _ = await service.cli("why", f"{vision}/job", token=token)
        assert "number 2 of 2" in answer
        assert "AncestorFull" in answer
        assert f"Held by: {vision}/big (5), queue {vision}/dev (2), other work (6)." in answer
        assert f"Next: Wait for 1 {GPU} to be freed" in answer
        assert speech not in table + line + answer
        status, _, error = await service.cli("why", "rival", token=token, check=False)
        assert (status, 'no PodGroup or Job "rival"' in error) == (1, True)

        async def code(path, token=None, **params):
            answer = await service.request("GET", f"/api/v1/{path}", token=token, params=params)
            return answer.status_code

        assert await code("queues", "") == 401
        assert await code("pending", token, namespace=speech) == 403
        assert await code("queues", queue="nowhere") == 404
        assert await code("pending", limit=10_001) == 400
        assert await code("why", podgroup="a\0b") == 400
