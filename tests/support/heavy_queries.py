"""The load of several callers who ask for large usage answers at once, and its cost in memory."""

import asyncio
import re
from collections import Counter
from pathlib import Path

import httpx

from queueledger.domain.instants import instant_text
from queueledger.kube.resources import Resource
from tests.support.objects import GPU, token_of, unique

MONTH = "2020-01"
"""The month of the imported rows. No test records anything else in it."""
QUERY = f"/api/v1/usage?month={MONTH}&by=pod&limit=100000"

_START = 1_577_836_800
_RBAC = "rbac.authorization.k8s.io"
_BINDINGS = Resource(f"{_RBAC}/v1", "ClusterRoleBinding", "clusterrolebindings")
_ROW_COUNT = re.compile(rb'"row_count":([0-9]+)')


async def import_rows(service, count):
    """Import `count` pods of 20 tenants, each with three resources. Repeating it adds nothing."""
    lines = [f"name,namespace,queue,start,end,cpu,memory,{GPU}"]
    for number in range(count):
        start = _START + number * 7 % 2_000_000
        times = f"{instant_text(start)},{instant_text(start + 60 + number % 3600)}"
        lines.append(f"imported-{number},past-{number % 20},default,{times},4,16Gi,1")
    async with _client(service.url, service.api_server.token) as http:
        answer = await http.post("/api/v1/imports", content="\n".join(lines))
    assert answer.is_success, answer.text
    assert answer.json()["rows"] == count


async def reader_tokens(cluster, count):
    """The tokens of `count` new callers, who may read every tenant's usage."""
    names = [unique("reader") for _ in range(count)]
    binding = {
        "metadata": {"name": names[0]},
        "roleRef": {"apiGroup": _RBAC, "kind": "ClusterRole", "name": "cluster-admin"},
        "subjects": [{"kind": "ServiceAccount", "namespace": "default", "name": n} for n in names],
    }
    await cluster.create(_BINDINGS, binding)
    return [await token_of(cluster, name) for name in names]


async def ask_in_parallel(url, tokens, each=8, query=QUERY):
    """Send `each` requests for each token, all at once. Counts the answers by (status, rows).

    Answers are not parsed or kept, so that this costs the calling process little.
    """

    async def ask(token):
        async with _client(url, token) as http, http.stream("GET", query) as answer:
            end = b""
            async for chunk in answer.aiter_bytes():
                end = (end + chunk)[-200:]
        rows = _ROW_COUNT.search(end)
        return answer.status_code, rows and int(rows[1])

    return Counter(await asyncio.gather(*(ask(token) for token in tokens for _ in range(each))))


def memory_mb(pid, field="VmRSS"):
    """A process's resident memory. `VmHWM` is the most that it has ever had."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(rf"{field}:\s*([0-9]+) kB", status)[1]) // 1024


def _client(url, token):
    headers = {"Authorization": f"Bearer {token}"}
    return httpx.AsyncClient(
        base_url=url, headers=headers, verify=False, trust_env=False, timeout=900
    )
