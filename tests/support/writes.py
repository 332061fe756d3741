"""Counting writes where they land: in the API server's own metrics."""

from queueledger.kube.client import Cluster


async def writes(server):
    """How many writes to Volcano's kinds and ours the API server has been asked for."""
    async with (
        Cluster.connect(server.kubeconfig) as client,
        await client.open("GET", "/metrics") as response,
    ):
        lines = (await response.text()).splitlines()
    return sum(
        float(line.rpartition(" ")[2])
        for line in lines
        if line.startswith("apiserver_request_total")
        and ('group="queueledger.io"' in line or 'group="scheduling.volcano.sh"' in line)
        and any(f'verb="{verb}"' in line for verb in ("APPLY", "PATCH", "PUT", "POST", "DELETE"))
    )


async def writes_nothing(service):
    """Whether there is no such write while the ledger moves on twice."""
    before = await writes(service.api_server)
    await service.caught_up()
    await service.caught_up()
    return await writes(service.api_server) == before
