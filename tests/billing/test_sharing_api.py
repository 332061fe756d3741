"""Shared lines through the real API and CLI, in every format."""

import csv
import io
from decimal import Decimal

import httpx
import pytest

from queueledger.api.statement_models import Statements
from queueledger.kube.resources import NAMESPACES
from tests.support.money import card, rate, served_ledger
from tests.support.objects import create_namespace, tenant_token, unique
from tests.support.story import Story, at

OWN, OTHER = unique("own"), unique("other")
NAME = "=1+1 <b>rent</b>"


@pytest.fixture(scope="module")
async def service(postgres, api_server, cluster, tmp_path_factory):
    """March is closed, and then more of its usage by `speech` arrives."""
    story = Story()
    fixed = [{"name": NAME, "perMonth": "100", "by": "evenly"}]
    system = {"namespaces": ["kube-system"]}
    sharing = {"idle": {}, "unavailable": {}, "system": system, "fixed": fixed}
    card(story, "full", rate(), sharing=sharing)
    story.capacity_known(at(0))
    story.node(at(0), "node-1", 8)
    for name, tenant, gpus in (OWN, "vision", 1), (OTHER, "speech", 3):
        await create_namespace(cluster, name, tenant)
        uid = (await cluster.get(NAMESPACES, name))["metadata"]["uid"]
        story.namespace(at(0), name, tenant, uid=uid)
        story.ran(at(0), at(10), name, "pod", gpus)
    story.ran(at(0), at(4), "kube-system", "dns")
    story.node(at(10), "node-1", 8, removed=True)
    story.heartbeat(at(2000))
    folder = tmp_path_factory.mktemp("sharing")
    async with served_ledger(postgres, api_server, folder) as (ledger, service):
        await ledger.tell(story)
        assert (await service.cli_json("close", "2026-03"))["total"] == "180.00"
        story.ran(at(0), at(10), OTHER, "late")
        await ledger.tell(story)
        yield service


async def text_of(service, path, **options):
    return (await service.request("GET", f"/api/v1/statements/{path}", **options)).text


async def test_the_table_and_json_have_the_working(service):
    table = (await service.cli("statement", "2026-03", "--tenant", "vision"))[1]
    assert [" ".join(line.split()) for line in table.strip().splitlines()[3:]] == [
        "- - share of idle capacity 9.00 36.00 x 10 / 40 USD, by allocation, in test",
        "- - share of system namespaces 1.00 4.00 x 10 / 40 USD, by allocation, in test",
        f"- - share of {NAME} 50.00 100.00 x 1 / 2 tenants, evenly, in test",
        "TOTAL 70.00",
    ]
    document = await service.get("statements/2026-03", tenant="vision")
    Statements.model_validate(document)
    assert document["statements"][0]["lines"][1]["share"] == {
        **{"cost": "idle", "pool": "36.00", "by": "allocation"},
        **{"weight": "10", "total_weight": "40", "weight_unit": "USD"},
    }
    assert (await service.get("usage", month="2026-03", tenant="vision"))["total"][
        "cost"
    ] == "10.00"


@pytest.mark.parametrize(
    ("output", "columns"),
    [
        ("csv", ("amount", "pool", "weight", "total_weight", "shared_name")),
        ("focus", ("BilledCost", "x_Pool", "x_Weight", "x_TotalWeight", "x_SharedName")),
    ],
)
async def test_a_spreadsheet_can_repeat_the_working(service, output, columns):
    rows = csv.DictReader(io.StringIO(await text_of(service, f"2026-03?output={output}")))
    rows = [[row[name] for name in columns] for row in rows]
    assert sum(Decimal(row[0]) for row in rows) == 180
    shares = [list(map(Decimal, row[:4])) for row in rows if row[1]]
    assert [amount == pool * own / total for amount, pool, own, total in shares] == [True] * 6
    assert rows[-1][-1] == f"'{NAME}"


async def test_the_printed_statement_has_the_working(service):
    page = await text_of(service, "2026-03?output=html")
    assert "Share of idle capacity: 36.00 x 10 / 40 USD, by allocation" in page
    assert "<b>" not in page
    page = await text_of(service, "2026-04?draft=true&output=html")
    assert "Correction for 2026-03: share of idle capacity: 26.00 x 10 / 50 USD" in page


async def test_the_consoles_page_has_the_working(service):
    token = {"Authorization": f"Bearer {service.api_server.token}"}
    async with httpx.AsyncClient(base_url=service.url, trust_env=False) as browser:
        await browser.post("/console/session", headers=token)
        page = (await browser.get("/console/statements?month=2026-03&tenant=vision")).text
    assert "36.00 x 10 / 40 USD, by allocation" in page


async def test_a_tenant_learns_nothing_of_another(service, cluster):
    token = await tenant_token(cluster, OWN)
    for path in "2026-03?draft=false", "2026-04?draft=true":
        for output in "json", "csv", "html", "focus":
            text = await text_of(service, f"{path}&output={output}", token=token)
            assert "vision" in text
            assert "idle" in text
            assert [
                name for name in ("speech", OTHER, "kube-system", "unshared") if name in text
            ] == []
