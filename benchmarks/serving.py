"""The API over large ledgers, each built on first use."""

import asyncpg
import httpx

from benchmarks.common import run_in, scratch
from benchmarks.large_ledger import Shape, fill
from queueledger.embedded.postgres import Postgres
from queueledger.sandbox.api_server import ApiServer
from queueledger.sandbox.etcd import Etcd
from tests.support.service import Service
from tests.support.story import Ledger

NOW = 1_795_096_661
"""2026-11-19T13:57:41Z, well into a month and an hour."""

_FILL = """
import asyncio, sys
from benchmarks.large_ledger import Shape, fill
from tests.support.story import Ledger

async def main(url, holdings, months, now):
    async with Ledger.open(url) as ledger:
        await fill(ledger, Shape(holdings, months, now=now))

asyncio.run(main(sys.argv[1], *map(int, sys.argv[2:])))
"""


async def servers(stack, keep):
    """Returns `serve(holdings, months)`, which gives a service. `keep` is for the database."""
    enter, folder = stack.enter_async_context, stack.enter_context(scratch())
    postgres = await enter(Postgres(keep or folder / "pg", durable=False))
    etcd = await enter(Etcd(folder / "etcd", durable=False))
    api_server = await enter(ApiServer(folder / "kube", etcd))

    async def serve(holdings, months, nodes=Shape.nodes, baseline=None):
        """With `baseline`, that checkout's code makes the ledger and serves it."""
        url = await _ledger(postgres, holdings, months, nodes, baseline)
        service = Service(api_server, folder, roles=["api"], database_url=url)
        if baseline:
            service.env["PYTHONPATH"] = str(baseline / "service")
        return await enter(service)

    return serve


def client_of(service):
    headers = {"Authorization": f"Bearer {service.api_server.token}"}
    return httpx.AsyncClient(base_url=service.url, headers=headers, trust_env=False, timeout=120)


async def _ledger(postgres, holdings, months, nodes, baseline):
    name = f"ledger_{holdings}_{months}_{'baseline' if baseline else nodes}"
    admin = await asyncpg.connect(postgres.url)
    if not await admin.fetchval("SELECT true FROM pg_database WHERE datname = $1", name):
        print(f"Building a ledger of {holdings:,} holdings.", flush=True)
        await admin.execute("DROP DATABASE IF EXISTS building")
        await admin.execute("CREATE DATABASE building")
        url = postgres.url_of("building")
        if baseline:
            await run_in(baseline, _FILL, url, holdings, months, NOW)
        else:
            async with Ledger.open(url) as ledger:
                await fill(ledger, Shape(holdings, months, nodes=nodes, now=NOW))
        await admin.execute(f"ALTER DATABASE building RENAME TO {name}")
    await admin.close()
    return postgres.url_of(name)
