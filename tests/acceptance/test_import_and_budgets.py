"""Imports and Budgets as users meet them: the real service on Kafka, its CLI and its API.

The trace is a slice of HeliosData (CC BY 4.0; Hu et al., SC '21).
"""

import asyncio
import csv
import json
import time

import pytest

from queueledger.api.imports import MAX_BYTES
from queueledger.domain.instants import instant_text
from queueledger.kube.resources import BUDGETS, NAMESPACE_USAGES
from tests.support.objects import GPU, create_namespace, run_pod, tenant_token, unique
from tests.support.service import Service
from tests.support.waiting import eventually
from tests.support.writes import writes_nothing

SEPTEMBER = 1_598_918_400
HEADER = "name,namespace,queue,start,end,nvidia.com/gpu"


@pytest.fixture(scope="module")
async def service(server, cluster, kafka, tmp_path_factory):
    log = {"kafka_bootstrap": kafka.bootstrap, "kafka_topic": unique("imports")}
    async with Service(server, tmp_path_factory.mktemp("service"), **log) as started:
        yield started


async def gpu_seconds(service, part="usage", **params):
    rows = (await service.get("usage", **params))["rows"]
    return {row["tenant"]: row[part].get(GPU) for row in rows}


async def post(service, content, token=None, **params):
    options = {"token": token, "params": params, "content": content}
    return await service.request("POST", "/api/v1/imports", **options)


async def test_the_trace_gives_the_totals_of_its_live_replay(service, shared_data, tmp_path):
    with (shared_data / "traces" / "helios_venus_2vc_sept.csv").open() as file:
        jobs = list(csv.DictReader(line for line in file if not line.startswith("#")))
    lines = [f"{HEADER},tenant"]
    for job in jobs:
        start = SEPTEMBER + int(job["submit_time"]) // 10**6
        times = map(instant_text, (start, start + int(float(job["duration_s"]))))
        place = job["job_id"], job["tenant"].lower(), "default"
        lines.append(",".join([*place, *times, job["num_chips"], job["tenant"]]))
    (tmp_path / "part.csv").write_text("\n".join(lines[:501]).replace(",", ";"), "utf-16")
    (tmp_path / "whole.csv").write_text("\n".join(lines))

    part = await service.cli_json("import", tmp_path / "part.csv")
    whole = await service.cli_json("import", tmp_path / "whole.csv")
    assert (whole["rows"], whole["present"]) == (1867, part["new"])
    expected = {"vcvGl": "393195346", "vcvlY": "32748767"}
    window = {"from_": "2020-09-01", "to": "2021-01-01"}
    assert await gpu_seconds(service, **window) == expected
    assert await gpu_seconds(service, "imported", **window) == expected


async def test_the_command_checks_then_imports_for_the_namespaces_tenant(
    service, cluster, tmp_path
):
    namespace = await create_namespace(cluster, unique("ns"), "lab")
    token = await tenant_token(cluster, namespace)
    await service.caught_up()
    file = tmp_path / "jobs.csv"
    file.write_text(f"{HEADER}\ntrain,{namespace},default,01/02/2024 00:00,01/02/2024 03:00,2\n")

    code, _, error = await service.cli("import", file, check=False)
    assert code == 1
    assert "line 2, column start: 01/02/2024 can be" in error
    options = file, "--date-order=dmy", "--tz=Asia/Tokyo"
    _, out, _ = await service.cli("import", *options, "--dry-run")
    assert "Would import 1 of 1 rows, from 2024-01-31T15:00:00Z" in out
    assert "6.00 GPU-hours" in out
    assert await gpu_seconds(service, month="2024-01") == {}
    await service.cli("import", *options)
    assert await gpu_seconds(service, month="2024-01", token=token) == {"lab": "21600"}

    _, _, error = await service.cli("import", file, token=token, check=False)
    assert "may not create imports.queueledger.io" in error


async def test_the_api_refuses_what_it_cannot_take(service, server):
    good = f"{HEADER}\na,api,default,2023-01-01,2023-01-02,1\n"
    assert (await post(service, good, token="")).status_code == 401
    assert "dryrun" in (await post(service, good, dryrun="true")).json()["detail"]
    assert "unknown time zone" in (await post(service, good, tz="Mars")).json()["detail"]
    bad = await post(service, f"{good}b,api,default,2023-01-01,2023-01-02,-1\n")
    assert (bad.status_code, "line 3, column nvidia.com/gpu" in bad.text) == (400, True)
    assert await gpu_seconds(service, month="2023-01") == {}

    reader, writer = await asyncio.open_connection("127.0.0.1", service.port)
    writer.write(
        f"POST /api/v1/imports HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {server.token}\r\n"
        f"Content-Length: {MAX_BYTES + 1}\r\n\r\n".encode()
    )
    assert b" 413 " in await reader.readline()
    writer.close()

    answer = await post(service, good, progress="true")
    assert json.loads(answer.text.splitlines()[-1])["result"]["usage"] == {GPU: "86400"}


async def test_a_budget_shows_to_its_tenant_alone_and_then_rests(service, server, cluster):
    namespace = await create_namespace(cluster, unique("ns"), "spender")
    token = await tenant_token(cluster, namespace)
    for name in ("spender", "other"):
        spec = {"tenant": name, "period": "Year", "limits": {"hours": {GPU: "2.25"}}}
        await cluster.create(BUDGETS, {"metadata": {"name": name}, "spec": spec})
    now = int(time.time())
    await run_pod(cluster, namespace, "pod", {GPU: "720"}, now - 20, now - 10)

    async def shown():
        usage = await cluster.get(NAMESPACE_USAGES, "current", namespace)
        return (usage or {}).get("status", {}).get("budget") == "Warning" and usage["status"]

    [budget] = (await eventually(shown))["budgets"]
    assert (budget["name"], budget["usedPercent"]) == ("spender", 88)
    [row] = (await service.get("budgets", token=token))["rows"]
    assert (row["limits"][0]["spent"], row["alerts"][0]["threshold"]) == ("2.00", 80)
    _, out, _ = await service.cli("budgets")
    assert [line.split()[0] for line in out.splitlines()] == ["NAME", "other", "spender"]
    assert out.splitlines()[2].split()[4:9] == ["Warning", "2.25", "2.00", "2.00", "GPU-hours"]

    await eventually(lambda: writes_nothing(service))
