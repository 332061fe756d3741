"""A mistaken import is billed, voided and replaced, and every way of reading the ledger agrees."""

import asyncio
import os
import time
from decimal import Decimal

import pytest

from queueledger.domain.instants import instant_text
from queueledger.kube.resources import NODES
from queueledger.sandbox.initial_objects import gpu_node
from tests.support.money import card, rate, served_ledger
from tests.support.objects import GPU
from tests.support.service import PROGRAM
from tests.support.story import Story, at

H100 = "NVIDIA-H100"


async def at_a_terminal(service, answer, *arguments):
    env = {**service.env, "QUEUELEDGER_TOKEN": service.api_server.token}
    keyboard, terminal = os.openpty()
    os.write(keyboard, answer)
    child = await asyncio.create_subprocess_exec(
        PROGRAM, *arguments, env=env, stdin=terminal, stderr=asyncio.subprocess.PIPE
    )
    _, error = await child.communicate()
    os.close(keyboard)
    os.close(terminal)
    return child.returncode, error.decode()


@pytest.mark.slow
async def test_a_voided_import_is_billed_as_if_it_had_never_been(
    postgres, server, cluster, tmp_path
):
    async def close(month):
        answer = await service.request("POST", "/api/v1/closes", params={"month": month})
        assert answer.is_success, answer.text
        return Decimal(answer.json()["total"])

    story, file = Story(), tmp_path / "jobs.csv"
    card(story, "first", rate(GPU, "2"), rate(GPU, "4.10", nodeClass=H100))
    story.namespace(at(0), "vision")
    story.heartbeat(int(time.time()) + 3600)  # No collector runs, and the ledger must keep up.
    await cluster.create(NODES, gpu_node("node", H100, 80))
    rows = f"name,namespace,start,duration,node_class,GPUs\na,vision,2026-03-02,10h,{H100},"
    async with served_ledger(postgres, server, tmp_path) as (ledger, service):
        await ledger.tell(story)
        file.write_text(f"{rows}8000")
        code, said = await at_a_terminal(service, b"n\n", "import", file)
        assert code == 1 and "Cost: 328000.00 USD" in said and "the rows hold 8000 of" in said
        wrong = await service.cli_json("import", file)
        assert "the rows hold 8000 of" in wrong["warnings"][0]
        billed = await close("2026-03")
        assert billed == 328_000
        before = instant_text(int(time.time()))
        await asyncio.sleep(1)

        await service.cli("imports", "void", wrong["id"], "--reason", "8, not 8,000")
        assert (await service.get("usage", month="2026-03"))["rows"] == []
        right = await service.request("POST", "/api/v1/imports", content=f"{rows}8")
        card(story, "backdated", rate(GPU, "2"), rate(GPU, "4", nodeClass=H100), valid_from=at(1))
        await ledger.tell(story)
        assert billed + await close("2026-04") == 320

        _, listing, _ = await service.cli("imports", "-o", "csv")
        assert f"{wrong['id']},test," in listing and ',"8, not 8,000",80000.00' in listing
        then = await service.get("imports", **{"known-at": before})
        assert [(row["file"], row["state"]) for row in then["rows"]] == [("jobs.csv", "active")]
        then = await service.get("usage", month="2026-03", **{"known-at": before})
        assert then["total"]["usage"] == {GPU: str(80_000 * 3600)}

        digest = (await service.get("audit/digest"))["digest"]
        await service.cli("rebuild")
        assert (await service.get("audit/digest"))["digest"] == digest
        await service.cli("audit", "export", tmp_path / "log.gz")
        _, out, _ = await service.cli("audit", "replay", tmp_path / "log.gz", "--", "imports")
        states = {line.split()[0]: line.split() for line in out.splitlines() if line}
        assert "voided" in states[wrong["id"]] and "active" in states[right.json()["id"]]
