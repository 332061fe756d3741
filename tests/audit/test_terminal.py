"""The commands that need no cluster, as an auditor runs them at a terminal."""

import asyncio
import json
import os
import pty
import signal
from asyncio.subprocess import PIPE

import httpx
import pytest

from queueledger.billing import statement_documents
from queueledger.billing.statements import Closing, closes, statements_of
from tests.audit.support import billed_march, execute, export
from tests.support.service import PROGRAM


async def start(*arguments, stderr=PIPE, **settings):
    kept = {k: v for k, v in os.environ.items() if "QUEUELEDGER_" not in k or "CACHE" in k}
    env = {**kept, "TERM": "xterm", **{f"QUEUELEDGER_{k.upper()}": v for k, v in settings.items()}}
    return await asyncio.create_subprocess_exec(
        PROGRAM, *arguments, env=env, stdout=PIPE, stderr=stderr
    )


async def run(*arguments, **settings):
    """The output, and what a terminal on the error output was sent."""

    def drain():
        with os.fdopen(screen, "rb", buffering=0) as file:
            while True:
                try:
                    shown.append(file.read(65536))
                except OSError:  # How a terminal says that its other end is closed.
                    return

    (screen, terminal), shown = pty.openpty(), []
    child = await start(*arguments, stderr=terminal, **settings)
    os.close(terminal)
    (out, _), _ = await asyncio.gather(child.communicate(), asyncio.to_thread(drain))
    assert child.returncode == 0, b"".join(shown)
    return out.decode(), b"".join(shown).decode()


def assert_a_bar_came_and_went(shown):
    hide_cursor, show_cursor, erase_line = "\x1b[?25l", "\x1b[?25h", "\x1b[2K"
    assert "100%" in shown
    assert shown.rindex(hide_cursor) < shown.rindex(show_cursor) < shown.rindex(erase_line)


@pytest.fixture
async def march(ledger):
    await billed_march(ledger)
    return ledger


async def test_quarantine_lists_and_retry_clears_what_can_now_be_read(march, database_url):
    await execute(march.database, "INSERT INTO quarantine VALUES (0, 1, 'an older version')")
    table, note = await run("audit", "quarantine", database_url=database_url)
    assert ("an older version" in table, "2 of 2 quarantined events" in note) == (True, True)
    out, shown = await run("audit", "retry", database_url=database_url)
    assert out == "Quarantined events: 2 before, 1 now.\n"
    assert_a_bar_came_and_went(shown)
    out, _ = await run("audit", "quarantine", "-o", "json", database_url=database_url)
    [event] = json.loads(out)["events"]
    assert "not an event" in event["cause"]


async def test_a_replay_proves_a_tenants_copy_and_serves_until_stopped(march, tmp_path):
    archive, copy = await export(march.database, tmp_path / "log.gz"), tmp_path / "vision.json"
    async with march.database.snapshot() as connection:
        [close] = await closes(connection)
        own = Closing(close, await statements_of(connection, close, ["vision"]))
    copy.write_text(json.dumps(statement_documents.document(own)))
    server = await start("audit", "replay", archive, "--serve", f"--against={copy}")
    try:
        _, *exported = (await server.stdout.readline()).decode().split()
        access = dict(each.removeprefix("QUEUELEDGER_").split("=", 1) for each in exported)
        whole, _ = await run("statement", "2026-03", "-o", "json", **access)
        assert json.loads(whole)["total"] == "22.50"
        listed, _ = await run("audit", "quarantine", "-o", "json", **access)
        assert json.loads(listed)["count"] == 1
        served = {"Authorization": f"Bearer {access['TOKEN']}"}
        async with httpx.AsyncClient(
            base_url=f"{access['SERVER']}/api/v1", headers=served, timeout=60
        ) as api:
            for path, status in {
                "state": 200,
                "state?namespace=other": 200,
                "state?namespace=ohter": 404,
                "history?object=pod/ns/worker": 200,
                "history?object=ratecard": 200,
                "capacity?month=2026-03": 200,
            }.items():
                assert (path, (await api.get(path)).status_code) == (path, status)
    finally:
        server.send_signal(signal.SIGINT)
        _, notes = await server.communicate()
    assert (server.returncode, b"vision.json agrees with the archive" in notes) == (0, True), notes
    copy.write_text(whole)
    out, shown = await run("audit", "replay", archive, f"--against={copy}")
    assert "vision.json agrees with the archive" in out
    assert_a_bar_came_and_went(shown)
