"""Resources that are counted in bytes, as the API, the commands and the console show them."""

import csv
import io
import time

import httpx
import pytest

from queueledger.api.statement_models import Statements
from queueledger.api.usage_models import IntervalPage, UsagePage
from queueledger.domain.accounting.facts import ResourceUnitFact
from queueledger.domain.accounting.holdings import TenantScope
from queueledger.reconciler.status.figures import NamespaceFigures
from queueledger.reconciler.status.ledger_reader import month_to_date
from tests.support.money import card, rate, served_ledger
from tests.support.story import Story, at

BATCH, SCRATCH = "kubernetes.io/batch-memory", "example.com/scratch"
MARCH = ("--month", "2026-03")


@pytest.fixture(scope="module")
async def served(postgres, api_server, tmp_path_factory):
    story = Story()
    card(story, "standard", rate("*", "0.004"))
    for name in (SCRATCH, "example.com/unused"):
        story.see(at(0), "", name, ResourceUnitFact())
    for name, requests in ("a", {BATCH: "16Gi"}), ("b", {SCRATCH: "250Gi", "cpu": "250"}):
        story.namespace(at(0), name, uid=name)
        story.ran(at(1), at(2), name, "pod", requests=requests)
    story.heartbeat(at(745))
    story.heartbeat(int(time.time()) + 3600)
    folder = tmp_path_factory.mktemp("bytes")
    async with served_ledger(postgres, api_server, folder) as (ledger, service):
        await ledger.tell(story)
        await service.cli("close", "2026-03")
        yield ledger, service


@pytest.fixture
def service(served):
    return served[1]


async def rows_of(service, *arguments):
    return list(csv.DictReader(io.StringIO((await service.cli(*arguments))[1])))


async def test_answers_name_their_own_byte_resources(service):
    for path, model in ("usage", UsagePage), ("usage/intervals", IntervalPage):
        for cost in (True, False):
            page = model.model_validate(await service.get(path, month="2026-03", cost=cost))
            assert page.byte_resources == [SCRATCH, BATCH]
    statements = Statements.model_validate(await service.get("statements/2026-03", tenant="a"))
    assert (statements.byte_resources, statements.total) == ([BATCH], "0.06")


async def test_usage(service):
    _, table, _ = await service.cli("usage", *MARCH, "--sort", SCRATCH, "--no-cost")
    header, first, *_ = table.splitlines()
    assert f"{SCRATCH} GiB-hours" in header
    assert first.split()[:4] == ["b", "250.00", "250.00", "0.00"]
    a, _ = await rows_of(service, "usage", *MARCH, "-o", "csv")
    assert (a[f"{BATCH} GiB-hours"], a["cost"]) == ("16.000000", "0.06")
    rows = await rows_of(service, "usage", *MARCH, "--intervals", "-o", "csv")
    shown = {row["resource"]: (row["hours"], row["unit"], row["cost"]) for row in rows}
    assert shown[SCRATCH] == ("250.000000", "1Gi", "1.00")


async def test_statements(service):
    for output in ("table", "html"):
        _, text, _ = await service.cli("statement", "2026-03", "-o", output)
        assert f"250.00 {SCRATCH} GiB-hours" in text
    *_, row = await rows_of(service, "statement", "2026-03", "-o", "csv")
    assert (row["hours"], row["hours_unit"]) == ("250.000000", f"{SCRATCH} GiB-hours")
    *_, row = await rows_of(service, "statement", "2026-03", "-o", "focus")
    assert (row["PricingQuantity"], row["PricingUnit"]) == ("250.0", "GiB-Hours")


async def test_the_console(service):
    token = {"Authorization": f"Bearer {service.api_server.token}"}
    async with httpx.AsyncClient(base_url=f"{service.url}/console", trust_env=False) as http:
        await http.post("session", headers=token)
        for page, query in [
            ("", {"show": SCRATCH}),
            ("usage", {"show": SCRATCH}),
            ("usage.csv", {}),
            ("statements", {"tenant": "b"}),
        ]:
            text = (await http.get(page, params={"month": "2026-03", **query})).text
            assert f"{SCRATCH} GiB-hours" in text
            assert "250.00" in text
            assert "268,435,456,000" not in text


async def test_imports(service, tmp_path):
    path = tmp_path / "jobs.csv"
    text = f"name,namespace,queue,start,end,{SCRATCH}\nj,c,q,2026-02-01,2026-02-02,"
    path.write_text(f"{text}2Gi")
    assert f"48.00 {SCRATCH} GiB-hours" in (await service.cli("import", path, "--dry-run"))[1]
    path.write_text(f"{text}2")
    _, _, error = await service.cli("import", path, "--dry-run", check=False)
    assert "means 2 bytes; add its unit" in error


async def test_a_namespaces_status(served):
    scopes = {"b": TenantScope("test", "b", "b")}
    months = await month_to_date(served[0].database, scopes, at(9), "UTC")
    figures = NamespaceFigures({}, months["b"])
    usage = figures.of(figures.queues)["usage"]
    assert (usage["hours"], usage["cost"]) == ({"cpu": "250.00", SCRATCH: "250.00"}, "2.00")
