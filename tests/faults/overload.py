"""Large queries and padded pods at once, under churn, against a default `queueledger run`."""

import asyncio
import http.client
import json
import ssl
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context

import psutil

from queueledger.installation.certificates import CERTIFICATE, certificate_folder
from queueledger.kube.resources import BUDGETS, LEASES
from queueledger.supervision import first_of, together
from tests.support.churn import Churn
from tests.support.heavy_queries import ask_in_parallel, import_rows, reader_tokens
from tests.support.invented_names import create_padded_pods, move_padded_pods
from tests.support.objects import GPU, create_namespace, run_pod, unique
from tests.support.queues import refusal
from tests.support.waiting import eventually

QUEUE = "namespace/train"
IDLE_SECONDS = 15


async def overload(site, rows=60_000):
    """Fails if a pod is lost. Returns what else happened."""
    defaults = {"watch_seconds": None, "refresh_seconds": None}
    async with site.service(**defaults) as service:
        admin, blocked = site.admin, await _blocked_tenant(site)
        await import_rows(service, rows)
        tokens, queues = await reader_tokens(admin, 3), ["default", await site.queue()]
        padder, steady = [await create_namespace(admin, unique("team")) for _ in range(2)]
        leases, report = await _leases(site), {"answers": Counter(), "megabytes": Counter()}

        async def query():
            report["answers"] += await ask_in_parallel(service.url, tokens)

        async def pad():
            await create_padded_pods(admin, padder, real={GPU: "1"})
            await move_padded_pods(admin, padder, queues, real={GPU: "1"})
            await service.caught_up()

        report["idle"] = await _reviews_during(site, blocked, asyncio.sleep(IDLE_SECONDS))
        async with Churn(admin, steady) as churn:
            load = first_of(together(query(), pad()), _measure(service, report["megabytes"]))
            report["loaded"] = await _reviews_during(site, blocked, load)
        await churn.require_billed(service.get)
        report["pods"] = len(churn.lives)
        report["lease_lapsed"] = leases != await _leases(site)
        report["budget"] = (await admin.get(BUDGETS, blocked))["status"]["state"]
        return report


async def _blocked_tenant(site):
    tenant = await site.tenant()
    await tenant.ready("train", await site.parent())
    # Budgets are measured up to the last five-minute refresh.
    await run_pod(site.admin, tenant.name, "large", {GPU: "1000000"}, int(time.time()) - 3600)
    spec = {"tenant": tenant.name, "limits": {"hours": {GPU: "1"}}, "period": "Year"}
    budget = {"metadata": {"name": tenant.name}, "spec": {**spec, "action": "Block"}}
    await site.admin.create(BUDGETS, budget)
    await eventually(lambda: refusal(tenant.submit(QUEUE)), seconds=400)
    return tenant.name


async def _leases(site):
    names = ("queueledger-collector", "queueledger-reconciler")
    found = [await site.admin.get(LEASES, name, site.settings.namespace) for name in names]
    return [lease["spec"]["acquireTime"] for lease in found]


async def _measure(service, peaks):
    """Pages that processes share, such as PostgreSQL's buffers, count once."""
    root = psutil.Process(service.process.pid)
    while True:
        now = Counter()
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                size = (await asyncio.to_thread(process.memory_full_info)).pss // 10**6
                now["PostgreSQL" if process.name() == "postgres" else "queueledger"] += size
        peaks |= {**now, "together": now.total()}
        await asyncio.sleep(0.5)


async def _reviews_during(site, namespace, work):
    """Each review's seconds, and whether it was allowed.

    They are sent from another process, since this one is busy making the load.
    """
    over = site.folder / unique("over")
    authority = certificate_folder(site.settings) / CERTIFICATE
    arguments = site.settings.admission_port, authority, namespace, over
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        await asyncio.wrap_future(pool.submit(_review_until, *arguments[:-1], site.folder))
        reviews = asyncio.wrap_future(pool.submit(_review_until, *arguments))
        try:
            await work
        finally:
            over.touch()
        return await reviews


def _review_until(port, authority, namespace, over):
    """Over a kept TLS connection, as the API server does, until the file `over` exists."""
    group = {"metadata": {"namespace": namespace, "name": "job"}, "spec": {"queue": QUEUE}}
    request = {"uid": "1", "kind": {"kind": "PodGroup"}, "operation": "CREATE", "object": group}
    body = json.dumps({"request": {**request, "namespace": namespace}})
    context = ssl.create_default_context(cafile=authority)
    connection, found = http.client.HTTPSConnection("127.0.0.1", port, context=context), []
    connection.connect()
    while not over.exists():
        began = time.perf_counter()
        connection.request("POST", "/resolve", body)
        allowed = json.load(connection.getresponse())["response"]["allowed"]
        found.append((time.perf_counter() - began, allowed))
        time.sleep(0.05)
    connection.close()
    return found
