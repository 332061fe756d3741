"""A running service signs with no setup, and refuses what a forger puts in its database."""

import json
from base64 import b64decode
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from queueledger.kube.resources import SECRETS
from queueledger.recovery.rebuild import rebuild
from queueledger.signing.key_stores import SECRET
from tests.audit import forgeries
from tests.audit.support import export, lines_of, march_story, recompute_chain
from tests.support.money import served_ledger
from tests.support.objects import create_namespace, tenant_token, unique
from tests.support.story import at

MARCH = "/api/v1/statements/2026-03"


@pytest.fixture(scope="module")
async def march(postgres, api_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("signing")
    async with served_ledger(postgres, api_server, folder) as (ledger, service):
        story = await march_story(ledger)
        story.heartbeat(at(3000))
        await ledger.tell(story)
        key = folder / "key.pem"
        key.write_text((await service.cli("audit", "keys", "-o", "pem", "--via=api"))[1])
        assert (await service.request("POST", "/api/v1/closes?month=2026-03")).is_success
        sound = await export(ledger.database, folder / "sound")
        yield SimpleNamespace(ledger=ledger, service=service, key=key, sound=sound)


async def overwrite(ledger, lines):
    """Rewrite the event table with its chain, and rebuild the ledger from it."""
    recompute_chain(lines)
    await ledger.query("TRUNCATE events, event_blocks")
    for line in lines[1:]:
        payload = line["event"].encode() if "event" in line else b64decode(line["base64"])
        await ledger.query(
            "INSERT INTO events (partition, sequence, entry_offset, recorded_ms, payload, chain) "
            "VALUES ($1, $2, $3, $4, $5, $6)",
            *(line[name] for name in ("partition", "sequence", "offset", "recordedMs")),
            *(payload, bytes.fromhex(line["chain"])),
        )
    for end in lines[0]["cut"]:
        await ledger.query(
            "UPDATE partitions SET sequence = $2, head = $3 WHERE partition = $1",
            *(end["partition"], end["sequence"], bytes.fromhex(end["head"])),
        )
    await rebuild(ledger.database)


@asynccontextmanager
async def forged(march, forgery):
    lines = lines_of(march.sound)
    forgery(lines)
    await overwrite(march.ledger, lines)
    try:
        yield
    finally:
        await overwrite(march.ledger, lines_of(march.sound))


async def assert_refused(service, cause):
    for method, path in (
        ("GET", MARCH),
        ("GET", f"{MARCH}?tenant=vision&output=csv"),
        ("POST", "/api/v1/closes?month=2026-04&dry_run=true"),
        ("POST", "/api/v1/closes?month=2026-04"),
    ):
        answer = await service.request(method, path)
        assert (answer.status_code, cause in answer.text) == (409, True), answer.text
    assert (await service.get("statements/2026-03/signature"))["status"] == "invalid"


async def test_a_close_is_signed_and_a_tenant_can_ask(march, cluster):
    service, namespace = march.service, await create_namespace(cluster, unique("own"), "vision")
    token = await tenant_token(cluster, namespace)
    [key] = (await service.get("audit/keys", token=token))["keys"]
    assert (key["pem"], key["state"]) == (march.key.read_text(), "current")
    signature = await service.get("statements/2026-03/signature", token=token)
    assert (signature["status"], signature["key"]) == ("valid", key["id"])
    headers = (await service.request("GET", f"{MARCH}?output=focus")).headers
    assert (headers["Queueledger-Signature"], "Queueledger-Warning" in headers) == ("valid", False)
    assert (await service.request("GET", "/api/v1/statements/2026-04/signature")).status_code == 404
    assert (await service.request("GET", "/api/v1/audit/keys", token="")).status_code == 401


async def test_a_changed_line_is_refused_by_the_api_and_fails_every_command(march, tmp_path):
    service, archive = march.service, tmp_path / "export"
    async with forged(march, forgeries.change_a_line):
        await assert_refused(service, "was changed after the close was signed")
        assert (await service.get("statements/2026-03", tenant="speech"))["total"] == "12.00"
        archive.write_bytes((await service.request("GET", "/api/v1/audit/archive")).content)
        for command in (["verify", "--no-ledger"], ["replay", archive, "--workers=1"]):
            status, out, err = await service.cli(
                "audit", *command, f"--key={march.key}", check=False
            )
            assert (status, out.splitlines()[-1][:5]) == (1, "FAIL:"), err
            assert 'FAILED: 2026-03: the statement of "vision" was changed' in out + err


@pytest.mark.parametrize(
    ("forgery", "cause"),
    [
        (forgeries.forge_an_adjustment, "the close was changed after it was signed"),
        (forgeries.change_only_an_adjustment, "an event that it rests on"),
        (forgeries.forge_and_strip, "has lost its signature"),
        (forgeries.forge_and_sign_again, "was signed again"),
        (forgeries.drop_the_last_close, "the ledger has no such close"),
    ],
)
async def test_other_forgeries_are_refused(march, forgery, cause):
    async with forged(march, forgery):
        await assert_refused(march.service, cause)


async def test_a_statement_edited_in_the_ledger_alone_is_refused(march):
    edit = (
        "UPDATE records SET record = convert_to(replace(convert_from(record, 'UTF8'), $1, $2), "
        "'UTF8') WHERE kind = 'Statement'"
    )
    await march.ledger.query(edit, '"12.00"', '"3.45"')
    await assert_refused(march.service, "`queueledger rebuild` puts right")
    await march.ledger.query(edit, '"3.45"', '"12.00"')
    assert (await march.service.get("statements/2026-03"))["total"] == "22.50"


async def test_rotating_losing_and_accepting(march, cluster):
    service = march.service

    async def status():
        return (await service.get("statements/2026-03/signature"))["status"]

    await service.cli("signing", "rotate")
    states = [key["state"] for key in (await service.get("audit/keys"))["keys"]]
    assert (states, await status()) == (["retired", "current"], "valid")

    namespace = service.env["QUEUELEDGER_NAMESPACE"]
    await cluster.patch(SECRETS, SECRET, {"stringData": {"private.pem": "?"}}, namespace=namespace)
    assert await status() == "unchecked"
    assert (await service.request("POST", "/api/v1/closes?month=2026-04")).status_code == 503

    await cluster.delete(SECRETS, SECRET, namespace)
    _, out, notes = await service.cli("statement", "2026-03", "-o", "json")
    assert (json.loads(out)["total"], "the service does not know" in notes) == ("22.50", True)
    assert (await service.request("POST", "/api/v1/closes?month=2026-04")).is_success
    assert await status() == "unknown-key"
    _, table, _ = await service.cli("signing", "accept-log")
    assert [row.split()[::2] for row in table.splitlines()[1:]] == [
        ["2026-03", "accept"],
        ["2026-04", "keep"],
    ]
    assert await status() == "valid"
    _, out, _ = await service.cli("audit", "verify")
    assert out.splitlines()[-1].startswith(
        "PASS: the service's key signs the statements of 2026-04"
    )
