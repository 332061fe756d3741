"""The API over large ledgers, each built on first use."""

import asyncpg
import httpx

from benchmarks.common import scratch
from benchmarks.large_ledger import Shape, fill
from queueledger.embedded.postgres import Postgres
from queueledger.sandbox.api_server import ApiServer
from queueledger.sandbox.etcd import Etcd
from tests.support.service import Service
from tests.support.story import Ledger

NOW = 1_795_096_661
"""2026-11-19T13:57:41Z, well into a month and an hour."""


async def servers(stack, keep):
    """Returns `serve(holdings, months)`, which gives a service. `keep` is for the database."""
    enter, folder = stack.enter_async_context, stack.enter_context(scratch())
    postgres = await enter(Postgres(keep or folder / "pg", durable=False))
    etcd = await enter(Etcd(folder / "etcd", durable=False))
    api_server = await enter(ApiServer(folder / "kube", etcd))

    async def serve(holdings, months, nodes=Shape.nodes):
        url = await _ledger(postgres, holdings, months, nodes)
        return await enter(Service(api_server, folder, roles=["api"], database_url=url))

    return serve


def client_of(service):
    headers = {"Authorization": f"Bearer {service.api_server.token}"}
    return httpx.AsyncClient(base_url=service.url, headers=headers, trust_env=False, timeout=120)


async def _ledger(postgres, holdings, months, nodes):
    name = f"ledger_{holdings}_{months}_{nodes}"
    admin = await asyncpg.connect(postgres.url)
    if not await admin.fetchval("SELECT true FROM pg_database WHERE datname = $1", name):
        print(f"Building a ledger of {holdings:,} holdings.", flush=True)
        await admin.execute("DROP DATABASE IF EXISTS building")
        await admin.execute("CREATE DATABASE building")
        async with Ledger.open(postgres.url_of("building")) as ledger:
            await fill(ledger, Shape(holdings, months, nodes=nodes, now=NOW))
        await admin.execute(f"ALTER DATABASE building RENAME TO {name}")
    await admin.close()
    return postgres.url_of(name)
