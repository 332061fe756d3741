"""Statements through the real API and CLI, in every format, and who may close and read them."""

import asyncio
import csv
import io
import json
import os
import pty
from decimal import Decimal

import pytest

from queueledger.api.statement_models import Statements
from queueledger.domain.accounting.events import Message
from queueledger.domain.accounting.facts import NamespaceFact
from queueledger.installation.manifest_files import MANAGER, manifests
from queueledger.kube.resources import CLUSTER_ROLES, NAMESPACES, Resource
from tests.support.money import adjustment, card, rate, served_ledger
from tests.support.objects import GPU, create_namespace, tenant_token, token_of, unique
from tests.support.service import PROGRAM
from tests.support.story import Story, at

BINDINGS = Resource(CLUSTER_ROLES.api_version, "ClusterRoleBinding", "clusterrolebindings")
REASON = '=HYPERLINK("x") <script>alert(1)</script> 20 €'
ISSUER = "Example Corp"
ONE, TWO, OTHER = (unique(stem) for stem in ("one", "two", "other"))


async def finance_token(cluster):
    name = unique("finance")
    [role] = [r for r in manifests("roles") if r["metadata"]["name"] == "queueledger-finance"]
    await cluster.apply(CLUSTER_ROLES, role, manager=MANAGER)
    binding = {
        "metadata": {"name": name},
        "roleRef": {"kind": "ClusterRole", "name": "queueledger-finance"},
        "subjects": [{"kind": "ServiceAccount", "namespace": "default", "name": name}],
    }
    await cluster.create(BINDINGS, binding)
    return await token_of(cluster, name)


@pytest.fixture(scope="module")
async def service(postgres, api_server, cluster, tmp_path_factory):
    """With March closed. The tenant `vision` has two namespaces."""
    story = Story()
    card(story, "standard", rate(per_hour="1"), rate("memory", "0.004", unit="1Gi"))
    for name, tenant in (ONE, "vision"), (TWO, "vision"), (OTHER, "speech"):
        await create_namespace(cluster, name, tenant)
        uid = (await cluster.get(NAMESPACES, name))["metadata"]["uid"]
        story.see(at(0), name, name, NamespaceFact(tenant, {"cost-center": tenant[0]}), uid=uid)
        story.ran(at(800), at(803), name, "april")
        story.ran(at(6), at(6) + 1200, name, "pod", requests={GPU: "1", "memory": "3Gi"})
    adjustment(story, "credit", "speech", "2026-03", "-20", REASON)
    adjustment(story, "pending", "speech", "2026-04", "-1")
    story.messages.append(Message(1, b"", b"not an event"))
    story.heartbeat(at(2000))
    folder = tmp_path_factory.mktemp("statements")
    zone = "America/New_York"
    async with served_ledger(postgres, api_server, folder, timezone=zone, issuer=ISSUER) as (
        ledger,
        service,
    ):
        await ledger.tell(story)
        _, table, notes = await service.cli("close", "2026-03", token=await finance_token(cluster))
        assert table.split()[3:] == ["speech", "-19.66", "vision", "0.67", "TOTAL", "-18.99"]
        assert "by system:serviceaccount:default:finance-" in notes
        yield service


async def rows_of(service, output, *flags, month="2026-03"):
    _, text, _ = await service.cli("statement", month, "-o", output, *flags)
    return list(csv.DictReader(io.StringIO(text.removeprefix("\ufeff"))))


async def test_a_statement_adds_up_to_the_tenants_cost(service):
    document = await service.get("statements/2026-03", tenant="vision")
    Statements.model_validate(document)
    [statement] = document["statements"]
    assert sorted(line["amount"] for line in statement["lines"]) == ["0.00", "0.01", "0.33", "0.33"]
    usage = await service.get("usage", month="2026-03", tenant="vision")
    assert statement["total"] == usage["total"]["cost"] == "0.67"
    assert (document["from"], len(document["cut"])) == ("2026-03-01T05:00:00Z", 4)
    table = (await service.cli("statement", "2026-03"))[1]
    assert [line.split()[1] for line in table.splitlines() if "TOTAL" in line] == ["-19.66", "0.67"]


async def test_a_reason_stays_text_in_csv_and_html(service):
    rows = await rows_of(service, "csv")
    [credit] = [row for row in rows if row["type"] == "adjustment"]
    assert (credit["reason"], credit["amount"]) == (f"'{REASON}", "-20.00")
    assert sum(Decimal(row["amount"]) for row in rows) == Decimal("-18.99")
    page = (await service.cli("statement", "2026-03", "-o", "html"))[1]
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert page.count("<section>") == 2


async def test_focus_rows_add_up_and_multiply_out(service):
    rows = await rows_of(service, "focus")
    assert sum(Decimal(row["BilledCost"]) for row in rows) == Decimal("-18.99")
    assert [row["ChargeCategory"] for row in rows] == ["Usage"] * 2 + ["Credit"] + ["Usage"] * 4
    assert [(row["PricingQuantity"], row["PricingUnit"], row["ListCost"]) for row in rows[:2]] == [
        ("1.0", "GiB-Hours", "0.004"),
        ("0.333333333", "Unit-Hours", "0.333333333"),
    ]


async def test_a_dry_run_closes_nothing(service):
    assert (await service.cli_json("close", "2026-04", "--dry-run"))["closed_at"] is None
    assert [close["month"] for close in (await service.get("closes"))["closes"]] == ["2026-03"]
    response = await service.request("GET", "/api/v1/statements/2026-04")
    assert (response.status_code, "is not closed" in response.text) == (404, True)
    misspelt = {"month": "2026-04", "dryrun": "true"}
    assert (await service.request("POST", "/api/v1/closes", params=misspelt)).status_code == 400


async def test_a_tenants_statement_tells_nothing_of_the_quarantine(service, cluster):
    assert (await service.get("statements/2026-03"))["quarantined"] == 1
    own = await service.get("statements/2026-03", token=await tenant_token(cluster, ONE, TWO))
    assert (own["quarantined"], len(own["cut"])) == (None, 4)
    # As finance would print it, to send it on.
    assert await service.get("statements/2026-03", tenant="vision") == own


async def test_a_tenant_reads_only_its_own_statement_and_only_all_of_it(service, cluster):
    whole, partial = await tenant_token(cluster, ONE, TWO), await tenant_token(cluster, ONE)
    document = await service.get("statements/2026-03", token=whole)
    assert ([s["tenant"] for s in document["statements"]], document["total"]) == (
        ["vision"],
        "0.67",
    )
    for output in "csv", "html", "focus":
        url = f"/api/v1/statements/2026-03?output={output}"
        text = (await service.request("GET", url, token=whole)).text
        assert ("vision" in text, "speech" in text) == (True, False)
    for token, method, path, status in [
        (partial, "GET", "statements/2026-03", 403),
        (whole, "GET", "statements/2026-03?tenant=speech", 403),
        (whole, "GET", "statements/2026-03?tenant=nobody", 403),
        (whole, "POST", "closes?month=2026-04", 403),
        (whole, "POST", "closes?month=2026-04&dry_run=true", 403),
        (await token_of(cluster, unique("nobody")), "GET", "closes", 403),
        ("", "GET", "statements/2026-03", 401),
    ]:
        assert (await service.request(method, f"/api/v1/{path}", token=token)).status_code == status


async def test_a_csv_that_is_not_ascii_tells_excel_its_encoding(service):
    for tenant, start in ("speech", b"\xef\xbb\xbfstatement,"), ("vision", b"statement,"):
        url = f"/api/v1/statements/2026-03?output=csv&tenant={tenant}"
        assert (await service.request("GET", url)).content.startswith(start)


async def test_every_format_names_the_issuer_and_the_cost_centre(service):
    document = await service.get("statements/2026-03", tenant="vision")
    assert (document["issuer"], document["statements"][0]["cost_center"]) == (ISSUER, "v")
    for output, part in [("csv", f"{ISSUER},v"), ("html", "Cost centre v"), ("html", ISSUER)]:
        url = f"/api/v1/statements/2026-03?output={output}"
        assert part in (await service.request("GET", url)).text
    rows = await rows_of(service, "focus")
    assert {row["InvoiceIssuerName"] for row in rows} == {ISSUER}
    assert [json.loads(row["Tags"])["cost-center"] for row in rows] == [*"sssvvvv"]


async def test_a_draft_is_a_whole_statement_that_cannot_pass_for_a_bill(service):
    document = await service.get("statements/2026-04", draft=True)
    Statements.model_validate(document)
    assert (document["total"], document["draft"]["obstacles"]) == ("8.00", [])
    _, table, notes = await service.cli("statement", "2026-04", "--draft")
    assert "speech: draft statement for 2026-04; cost centre s; issued by Example Corp" in table
    assert f"close 2026-04 --draft {document['draft']['id']}" in notes
    rows = await rows_of(service, "focus", "--draft", month="2026-04")
    assert [(row["BilledCost"], row["InvoiceId"]) for row in rows[:2]] == [
        ("3.00", ""),
        ("-1.00", ""),
    ]
    for output, mark in ("csv", "2026-04-vision (draft)"), ("html", "This is not a bill"):
        url = f"/api/v1/statements/2026-04?draft=true&output={output}"
        assert mark in (await service.request("GET", url)).text
    closed = await service.request("GET", "/api/v1/statements/2026-03?draft=true")
    assert (closed.status_code, "was closed at" in closed.text) == (400, True)


async def test_a_tenants_draft_tells_nothing_of_others(service, cluster):
    url = "/api/v1/statements/2026-04?draft=true"
    own = await service.request("GET", url, token=await tenant_token(cluster, ONE, TWO))
    assert (own.json()["total"], own.json()["draft"]["id"]) == ("6.00", None)
    assert "speech" not in own.text
    partial = await service.request("GET", url, token=await tenant_token(cluster, ONE))
    assert partial.status_code == 403


@pytest.mark.parametrize("path", ["", "intervals", "waits"])
async def test_the_usage_api_gives_the_commands_csv(service, path):
    flags = [f"--{path}"] if path else []
    _, printed, _ = await service.cli("usage", "--month=2026-03", "-o", "csv", *flags)
    url = f"/api/v1/usage/{path}".rstrip("/")
    response = await service.request("GET", f"{url}?month=2026-03&output=csv")
    assert (response.text, response.headers["content-type"][:8]) == (printed, "text/csv")
    assert len(printed.splitlines()) == {"": 3, "intervals": 7, "waits": 1}[path]


async def close_at_a_terminal(service, answer):
    ours, theirs = pty.openpty()
    os.write(ours, answer)
    env = {**service.env, "QUEUELEDGER_TOKEN": service.api_server.token}
    pipes = {"stdin": theirs, "stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
    child = await asyncio.create_subprocess_exec(PROGRAM, "close", "2026-04", env=env, **pipes)
    _, notes = await child.communicate()
    os.close(ours)
    os.close(theirs)
    assert b"About to close 2026-04, which cannot be undone" in notes
    return child.returncode, len((await service.get("closes"))["closes"])


# Last, since the tests above need April open.
async def test_close_asks_at_a_terminal_and_keeps_to_the_draft(service):
    stale = await service.cli("close", "2026-04", "--draft", "0123", check=False)
    assert (stale[0], "differ from those that were reviewed" in stale[2]) == (1, True)
    assert await close_at_a_terminal(service, b"\n") == (1, 1)
    assert await close_at_a_terminal(service, b"y\n") == (0, 2)
