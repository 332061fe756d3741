"""The running API and console: odd requests, odd ledgers, floods, and what a tenant can see."""

import asyncio
import json
import random
import re
import time
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace
from urllib.parse import quote

import httpx
import psutil
import pytest
import schemathesis
from hypothesis import given

from queueledger.billing.close_computation import compute_closing
from queueledger.billing.close_publisher import messages
from queueledger.console import capacity, history, jobs, overview, queues, search, statements, usage
from queueledger.console.session_cookie import COOKIE
from queueledger.domain.accounting.facts import GrantFact, ImportFact, NamespaceQueueFact, QueueFact
from queueledger.domain.instants import instant_text
from queueledger.kube.resources import NAMESPACES, SECRETS
from queueledger.signing import key_stores
from tests.bad_input.support import ODD_TEXT, every_kind, seeded, spoil, spoiled
from tests.gpu_activity.support import record
from tests.support.money import adjustment, card, rate, served_ledger
from tests.support.objects import GPU, create_namespace, tenant_token, token_of, unique
from tests.support.story import Story, at

MINE, THEIRS = unique("mine"), unique("theirs")
SECRET = "hush"
"""In the name of everything that is the other tenant's, and in no request."""
MARCH = "month=2026-03"
QUESTIONS = {
    "/api/v1/usage": [f"{MARCH}&by=tenant,pod,job,label:team", f"{MARCH}&by=queue&subtree=true"],
    "/api/v1/usage/intervals": [MARCH, f"{MARCH}&basis=guaranteed"],
    "/api/v1/usage/waits": [f"{MARCH}&by=job"],
    "/api/v1/usage/waste": [MARCH],
    "/api/v1/usage/pods": [MARCH],
    "/api/v1/shares": [""],
    "/console/capacity/waste": [MARCH],
    "/console/capacity/shares": [MARCH],
    "/api/v1/queues": ["", "queue=shared", "search=-&sort=fullness"],
    "/api/v1/pending": ["", "queue=shared", "search=-"],
    "/api/v1/why": ["podgroup=waits&namespace=NS"],
    "/api/v1/history": ["object=pod&namespace=NS", "object=pg", "object=nq", "object=statement"],
    "/api/v1/job": ["job=train&namespace=NS"],
    "/api/v1/search": ["text=-", "text=NS/"],
    "/api/v1/state": [f"at={instant_text(at(1.5))}", "known-at=NOW"],
    "/api/v1/statements/2026-03": [f"output={each}" for each in ("json", "csv", "html", "focus")],
    "/console/": [MARCH],
    "/console/usage": [f"{MARCH}&by=pod", f"{MARCH}&by=queue&subtree=true"],
    "/console/usage.csv": [f"{MARCH}&by=job"],
    "/console/queues": [""],
    "/console/why": ["podgroup=waits&namespace=NS"],
    "/console/jobs/NS/train": ["offset=0"],
    "/console/search": ["text=-"],
    "/console/history": [f"at={instant_text(at(1.5))}"],
    "/console/changes": ["object=pod", "object=nq/NS/", "object=ratecard"],
    "/console/statements": [MARCH, "month=2026-04"],
    "/console/statements/export": [MARCH, "month=2026-04&draft=true"],
    "/console/statements/amendments": [MARCH],
    "/console/statements/prices": [MARCH],
    "/console/statements/imports": [""],
    "/api/v1/statements/2026-03/amendments": [""],
    "/api/v1/prices": [MARCH],
}
"""By path: queries that each show an administrator the data of a namespace NS."""
NOT_FOR_TENANTS = {
    *(("GET", f"/api/v1/audit/{name}") for name in ("archive", "digest", "quarantine")),
    *(("GET", "/api/v1/status"), ("POST", "/api/v1/imports"), ("POST", "/api/v1/closes")),
    *(("GET", "/api/v1/imports"), ("POST", "/api/v1/imports/{id}/void")),
    ("GET", "/api/v1/capacity"),
}
NAMING_NOBODY = {"/api/v1/closes", "/api/v1/budgets", "/api/v1/parents", "/api/v1/console/links"}
NAMING_NOBODY |= {"/api/v1/months", "/api/v1/audit/keys", "/api/v1/statements/2026-03/signature"}
NAMING_NOBODY |= {"/console/capacity", "/console/capacity/use", "/console/capacity/lost"}


def tenant_story(story, namespace, uid, word):
    story.namespace(at(0), namespace, f"{word}-tenant", uid=uid)
    for name, parent in (f"{word}-top", "shared"), ("leaf", f"{namespace}/{word}-top"):
        fact = NamespaceQueueFact(parent, {GPU: "8"}, granted=GrantFact(parent, {GPU: "1"}))
        story.see(at(0), namespace, name, fact)
    story.group(at(1), namespace, f"{word}-job", f"{namespace}/leaf", gpus=1)
    story.pod(at(1), namespace, f"{word}-pod", group=f"{word}-job", labels={"team": word})
    story.group(at(1), namespace, "train", f"{namespace}/{word}-top", "Completed")
    for name in ("waits", f"{word}-waits"):
        story.group(at(1), namespace, name, f"{namespace}/leaf", "Pending", gpus=99)
    row = ImportFact("shared", at(0), at(1), {GPU: "1"}, author=word)
    story.see(at(1), namespace, f"{word}-row{ODD_TEXT}", row)
    adjustment(story, f"{word}-credit", f"{word}-tenant", "2026-03", "-1", word)


async def client_of(service, token):
    """For the API and the console alike."""
    headers = {"Authorization": f"Bearer {token}"}
    client = httpx.AsyncClient(base_url=service.url, headers=headers, trust_env=False, timeout=120)
    client.cookies.set(COOKIE, (await client.post("/console/session")).cookies[COOKIE])
    return client


@pytest.fixture(scope="module")
async def scene(postgres, api_server, cluster, tmp_path_factory):
    story = Story()
    theirs = rate("cpu", tenant=f"{SECRET}-tenant"), rate("pods", queue=f"{THEIRS}/{SECRET}-top")
    card(story, "standard", rate(), *theirs)
    story.see(at(0), "", "root", QueueFact())
    story.see(at(0), "", "shared", QueueFact("root", {GPU: "16"}, state="Open"))
    for namespace, word in (MINE, "own"), (THEIRS, SECRET):
        await create_namespace(cluster, namespace, f"{word}-tenant")
        uid = (await cluster.get(NAMESPACES, namespace))["metadata"]["uid"]
        tenant_story(story, namespace, uid, word)
    # Up to Volcano 1.13, nothing stops a PodGroup from naming another namespace's queue so.
    story.group(at(1), MINE, "nosy", f"{THEIRS}/leaf")
    story.pod(at(1), MINE, "nosy", group="nosy")
    story.heartbeat(at(2000))
    async with served_ledger(postgres, api_server, tmp_path_factory.mktemp("api")) as served:
        ledger, service = served
        await ledger.tell(story)
        await record(ledger, "test", at(1), {(MINE, "own-pod"): 0, (THEIRS, f"{SECRET}-pod"): 0})
        admin = await client_of(service, api_server.token)
        tenant = await client_of(service, await tenant_token(cluster, MINE))
        assert (await admin.post(f"/api/v1/closes?{MARCH}")).is_success
        adjustment(story, "late", f"{SECRET}-tenant", "2026-03", "-2", SECRET)
        await ledger.tell(story)
        await asyncio.sleep(1)  # So that all of this is known at the present second.
        document = (await admin.get("/openapi.json")).json()
        yield SimpleNamespace(
            ledger=ledger, service=service, admin=admin, tenant=tenant, document=document
        )
        await admin.aclose()
        await tenant.aclose()


def operations(document):
    return [
        (method.upper(), path.replace("{month}", "2026-03"))
        for path, methods in document["paths"].items()
        for method in methods
    ]


def pages():
    modules = capacity, history, jobs, overview, queues, search, statements, usage
    paths = (route.path_format for module in modules for route in module.router.routes)
    return [f"/console{path}".format(namespace="NS", name="train") for path in paths]


def urls(namespace):
    now = instant_text(int(time.time()))
    return [
        f"{path}?{query}".replace("NS", namespace).replace("NOW", now)
        for path, queries in QUESTIONS.items()
        for query in queries
    ]


def is_answer_or_refusal(response):
    if response.is_success or response.url.path.startswith("/console"):
        return response.status_code < 500
    return response.status_code < 500 and bool(response.json()["detail"])


def test_every_route_and_page_is_asked_about_here(scene):
    paths = {
        path
        for each in operations(scene.document)
        if each not in NOT_FOR_TENANTS
        for path in each[1:]
    }
    assert {*paths, *pages()} == {*QUESTIONS, *NAMING_NOBODY}


async def test_nothing_is_given_without_a_token(scene, cluster):
    nobody = await client_of(scene.service, await token_of(cluster, unique("nobody")))
    async with httpx.AsyncClient(base_url=scene.service.url, trust_env=False) as stranger:
        for method, path in [*operations(scene.document), *(("GET", page) for page in pages())]:
            assert (await stranger.request(method, path, timeout=60)).status_code == 401, path
    for url in urls(THEIRS):
        answer = await nobody.get(url)
        if url.startswith("/console/capacity/"):  # A section shows its refusal in its place.
            assert "<table" not in answer.text and SECRET not in answer.text, url
        else:
            assert answer.status_code == 403, url
    await nobody.aclose()


async def test_a_tenant_sees_nothing_of_another_on_any_route_or_page(scene):
    for method, path in NOT_FOR_TENANTS:
        query = f"?{MARCH}" if path.endswith("closes") else "?reason=x" * ("void" in path)
        assert (await scene.tenant.request(method, path + query)).status_code == 403, path
    shown = set()
    for url in urls(THEIRS):
        answer = await scene.admin.get(url)
        assert answer.is_success, (url, answer.text)
        if SECRET in answer.text:
            shown.add(answer.url.path.replace(THEIRS, "NS"))
    assert shown >= QUESTIONS.keys() - {"/api/v1/why", "/console/why"}
    aimed = [f"{url}&namespace={THEIRS}" for url in urls(MINE) if "namespace=" not in url]
    leaks = []
    for url in dict.fromkeys([*urls(MINE), *urls(THEIRS), *aimed]):
        answer = await scene.tenant.get(url)
        assert is_answer_or_refusal(answer), url
        leaks += [url] * (SECRET in answer.text)
    assert leaks == []
    for path in ("/api/v1/why", "/console/why"):
        assert (await scene.tenant.get(f"{path}?podgroup={SECRET}-waits")).status_code == 404
    rows = (await scene.tenant.get(f"/api/v1/usage?{MARCH}&by=queue&subtree=true")).json()["rows"]
    assert {f"{MINE}/own-top", "shared", "root"} <= {row["queue"] for row in rows}


async def test_requests_made_from_the_openapi_document_get_no_server_error(scene):
    statuses = Counter()

    def fuzz(operation):
        cases = [operation.as_strategy(mode) for mode in schemathesis.GenerationMode]

        @seeded(4)
        @given(cases[0] | cases[1])
        def check(case):
            if case.method.upper() == operation.method.upper():
                answer = case.call(
                    scene.service.url, headers=dict(scene.admin.headers), timeout=120
                )
                assert answer.status_code < 500, answer.text
                statuses[answer.status_code] += 1

        check()

    for operation in schemathesis.openapi.from_dict(scene.document).get_all_operations():
        await asyncio.to_thread(fuzz, operation.ok())
    assert statuses[200] > 5 and statuses[400] > 5


async def test_odd_text_in_any_parameter_is_answered_or_refused(scene):
    odd = ["%00", "%ED%A0%80%FF", quote(ODD_TEXT), "9" * 30, "9999-12-31", "1970-01", "../..", ","]
    known = {
        path.replace("{month}", "2026-03"): [each["name"] for each in item.get("parameters", ())]
        for path, methods in scene.document["paths"].items()
        if (item := methods.get("get"))
    }
    anywhere = sorted({*(name for names in known.values() for name in names), "show", "resource"})
    chance, failed = random.Random(2), []
    for path, (query, *_) in QUESTIONS.items():
        sound = dict(part.split("=") for part in query.replace("NS", MINE).split("&") if part)
        for name in known.get(path) or {*sound, *chance.sample(anywhere, 5)}:
            for value in ("%00", chance.choice(odd)):
                url = f"{path}?" + "&".join(f"{k}={v}" for k, v in {**sound, name: value}.items())
                failed += [url] * (not is_answer_or_refusal(await scene.admin.get(url)))
    assert failed == []


async def test_the_longest_window_is_answered_and_too_many_steps_are_refused(scene):
    ever = "from=1970-01-01&to=8999-12-31"
    total = (await scene.admin.get(f"/api/v1/usage?{ever}")).json()["total"]
    assert total["usage"] == {GPU: str((3 * 1999 + 2) * 3600)}
    for path in ("usage", "usage/waits"):
        refusal = await scene.admin.get(f"/api/v1/{path}?{ever}&step=hour")
        assert refusal.status_code == 400 and "more than 10000 steps" in refusal.text
    for url in (
        "usage?from=1970-01-01",
        "?month=8998-12",
        "?month=1970-01",
        "statements?month=1970-01",
    ):
        assert (await scene.admin.get(f"/console/{url}")).is_success, url
    assert "more than 10000 steps" in (await scene.admin.get(f"/console/usage?{ever}")).text
    swollen = await scene.admin.get(f"/console/queues?queue={'!' * 30_000}")
    assert swollen.status_code == 400


async def send(service, start, megabytes):
    """The answer's first line, if any, and how far the service's memory grew, in megabytes."""
    process = psutil.Process(service.process.pid)
    before = most = process.memory_info().rss
    reader, writer = await asyncio.open_connection("127.0.0.1", service.port)
    answer = asyncio.create_task(reader.readline())
    with suppress(ConnectionError):
        writer.write(start.encode())
        for _ in range(megabytes):
            writer.write(b"a" * 2**20)
            await writer.drain()
            most = max(most, process.memory_info().rss)
        writer.write(b"\r\n\r\n")
    [line] = await asyncio.gather(answer, return_exceptions=True)
    writer.close()
    return line, (most - before) / 2**20


async def test_huge_headers_and_bodies_are_not_kept(scene):
    service, post = scene.service, "POST /api/v1/imports HTTP/1.1\r\nHost: x\r\n"
    for start in ("GET /", f"{post}Cookie: ", f"{post}Content-Length: {2**40}\r\n\r\n"):
        line, growth = await send(service, start, 32)
        assert growth < 16, start
        assert isinstance(line, ConnectionError) or line[9:12] in (b"400", b"401", b"")
    known = f"{post}Authorization: {scene.admin.headers['authorization']}\r\n"
    line, _ = await send(service, f"{known}Content-Length: {2**40}\r\n\r\n", 0)
    assert line.startswith(b"HTTP/1.1 413")
    refusal = await scene.admin.post("/api/v1/imports", content=b"a" * 2**24)
    assert refusal.status_code == 400 and "65,536 characters" in refusal.text


async def test_a_flood_of_bad_tokens_is_shed_while_known_callers_are_served(scene, cluster):
    async def reviews():
        async with await cluster.open("GET", "/metrics") as response:
            pattern = r'^apiserver_request_total\{.*resource="tokenreviews".*\} (\d+)'
            return sum(map(int, re.findall(pattern, await response.text(), re.MULTILINE)))

    before, count = await reviews(), 500
    connections = [
        await asyncio.open_connection("127.0.0.1", scene.service.port) for _ in range(count)
    ]
    for number, (_, writer) in enumerate(connections):
        request = f"GET /api/v1/usage HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {number}\r\n\r\n"
        writer.write(request.encode())
    assert (await scene.tenant.get("/api/v1/closes")).is_success
    statuses = Counter([int((await reader.readline()).split()[1]) for reader, _ in connections])
    for _, writer in connections:
        writer.close()
    assert statuses.keys() == {401, 429}
    assert await reviews() - before <= statuses[401] + 1


async def test_a_ledger_of_odd_facts_is_answered_from_or_refused(scene, cluster):
    """The last test, since it spoils the scene. Each odd close is of a month of its own."""
    chance, failed = random.Random(3), []

    async def ask(*addresses):
        for url in addresses:
            failed.extend([url] * (not is_answer_or_refusal(await scene.admin.get(url))))

    # With its receipts, the service would refuse the odd closes as forgeries without reading them.
    await cluster.delete(SECRETS, key_stores.SECRET, scene.service.env["QUEUELEDGER_NAMESPACE"])
    page = await scene.admin.get(f"/console/statements?{MARCH}")
    assert "which the service does not know" in page.text
    async with scene.ledger.database.snapshot() as connection:
        close, statements = await compute_closing(connection, "2026-04", "UTC")
    for number, month in enumerate(f"{year}-04" for year in range(2001, 2013)):
        shift = (2026 - int(month[:4])) * 31_557_600
        close.number, close.id, close.month = number + 2, f"odd{number}", month
        close.start, close.end = at(744) - shift, at(1464) - shift
        *parts, last = messages(SimpleNamespace(close=close, statements=statements))
        for index, message in enumerate(batch := [parts[0], last]):
            event = json.loads(message.payload)
            if index == (number % 3 == 0):
                fact = event["data"]["fact"]
                fact |= spoil({"lines": fact["lines"]} if "lines" in fact else fact, chance)
            batch[index] = message._replace(payload=json.dumps(event).encode())
        await scene.ledger.log.append(batch)
        await ask(
            *(f"/api/v1/statements/{month}?output={each}" for each in ("csv", "html", "focus")),
            f"/console/statements?month={month}&tenant={statements[0].tenant}",
        )
    sound = [each for each in every_kind() if b"object.v1" in each.payload]
    for turn in range(2):
        odd = [spoiled(each, chance) for each in sound * 12]
        renamed = (
            each._replace(payload=each.payload.replace(b'"uid": "', b'"uid": "%d.%d' % (turn, n)))
            for n, each in enumerate(odd)
        )
        await scene.ledger.log.append([*sound, *renamed])
        await ask(*urls("ns"), f"/api/v1/usage?{MARCH}&cost=false&by=queue&subtree=true")
        await ask("/api/v1/audit/digest", "/api/v1/audit/quarantine", "/api/v1/status")
        closing = await scene.admin.post("/api/v1/closes?month=2026-04&dry_run=true")
        assert is_answer_or_refusal(closing)
    assert failed == []
    own = await scene.tenant.get(f"/api/v1/usage?{MARCH}&cost=false")
    assert own.json()["total"]["usage"] == {GPU: str((2 * 743 + 1) * 3600)}
