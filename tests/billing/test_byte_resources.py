"""Resources that are counted in bytes: their prices and closes, on a real ledger."""

import json
from pathlib import Path

import pytest

from queueledger.audit.archive import Archive
from queueledger.audit.replay import replay
from queueledger.audit.statement_differences import check_copy
from queueledger.audit.trusted_heads import read_trusted_heads
from queueledger.billing import statement_documents
from queueledger.billing.close_computation import compute_closing
from queueledger.billing.close_publisher import close_month, messages
from queueledger.domain.accounting.facts import PodGroupFact, ResourceUnitFact
from queueledger.domain.errors import InputError
from queueledger.domain.units import WELL_KNOWN
from queueledger.store.database import Database
from tests.audit.support import export, new_database
from tests.support.money import card, rate
from tests.support.story import Ledger, Story, at

BATCH, MID = "kubernetes.io/batch-memory", "kubernetes.io/mid-memory"
SCRATCH = "example.com/scratch"
APRIL = 31 * 24
OLD = Path(__file__).with_name("closed_by_0_1")
"""Written by version 0.1, with `*` at 0.004 and a rate without a unit for mid-memory."""


def offer(story, resource):
    story.see(at(0), "", resource, ResourceUnitFact())


def hold(story, hour, requests):
    story.ran(at(hour), at(hour + 1), "ns", f"pod-{hour}", requests=requests)


async def close(ledger, story, month):
    story.heartbeat(at(9000))
    await ledger.tell(story)
    return await close_month(ledger.database, ledger.log, month, "UTC", "pat")


def lines_of(closing):
    return [
        (line.resource or line.type, line.unit, line.amount)
        for statement in closing.statements
        for line in statement.lines
    ]


async def flaws_of(postgres, ledger, folder):
    path = await export(ledger.database, folder / "archive")
    async with new_database(postgres) as database:
        with Archive.open(path) as archive:
            return (await replay(archive, database)).problems


@pytest.mark.parametrize(
    ("resource", "is_bytes"),
    [
        *((name, True) for name in ("memory", "hugepages-2Mi", BATCH, "sgx.intel.com/epc")),
        ("memory.deviceclass/gpu.example.com", True),
        ("cores.deviceclass/gpu.example.com", False),
        ("koordinator.sh/gpu-memory", True),
        ("koordinator.sh/gpu-memory-ratio", False),
        ("volcano.sh/vgpu-memory", False),
        ("example.com/memory", False),
    ],
)
def test_well_known_names(resource, is_bytes):
    assert WELL_KNOWN.is_bytes(resource) == is_bytes


async def test_only_a_node_makes_an_unknown_name_bytes(ledger):
    story = Story()
    card(story, "standard", rate("*", "0.004"))
    for resource in (SCRATCH, "cpu"):
        offer(story, resource)
    hold(story, 1, {BATCH: "16Gi", SCRATCH: "1000Gi", "cpu": "250", "example.com/own": "1Gi"})
    assert lines_of(await close(ledger, story, "2026-03")) == [
        ("cpu", "1", "1.00"),
        ("example.com/own", "1", "4294967.30"),
        (SCRATCH, "1Gi", "4.00"),
        (BATCH, "1Gi", "0.06"),
    ]


async def test_a_closed_month_keeps_its_units(postgres, ledger, tmp_path):
    story = Story()
    card(story, "standard", rate("*", "0.004"))
    hold(story, 1, {SCRATCH: "1000"})
    assert lines_of(await close(ledger, story, "2026-03")) == [(SCRATCH, "1", "4.00")]
    offer(story, SCRATCH)
    hold(story, APRIL, {SCRATCH: "250Gi"})
    assert lines_of(await close(ledger, story, "2026-04")) == [(SCRATCH, "1Gi", "1.00")]
    hold(story, APRIL + 1, {SCRATCH: "250Gi", "memory.deviceclass/new": "500Gi"})
    assert lines_of(await close(ledger, story, "2026-05")) == [("correction", "", "3.00")]
    assert await flaws_of(postgres, ledger, tmp_path) == []


async def test_a_close_with_units_that_are_not_on_the_log_is_not_proved(postgres, ledger, tmp_path):
    story = Story()
    card(story, "standard", rate("*", "1"))
    hold(story, 1, {"example.com/fpga": "8"})
    story.heartbeat(at(9000))
    await ledger.tell(story)
    async with ledger.database.snapshot() as connection:
        units = WELL_KNOWN.with_offered(["example.com/fpga"])
        closing = await compute_closing(connection, "2026-03", "UTC", units)
    closing.close.id = "wrong"
    await ledger.log.append(list(messages(closing)))
    [flaw] = await flaws_of(postgres, ledger, tmp_path)
    assert "whether example.com/fpga is counted in bytes" in flaw


@pytest.mark.parametrize(
    ("resource", "basis"), [(BATCH, "allocated"), (SCRATCH, "allocated"), (SCRATCH, "reserved")]
)
async def test_a_new_rate_without_a_unit_is_never_per_byte(ledger, resource, basis):
    story = Story()
    card(story, "vague", rate(resource, "1", basis=basis), rate("*", "0"))
    offer(story, SCRATCH)
    for hour, phase in (1, "Inqueue"), (2, "Completed"):
        fact = PodGroupFact("default", phase, "job", min_resources={resource: "2Gi"})
        story.see(at(hour), "ns", "job", fact)
    hold(story, 3, {resource: "2Gi"})
    with pytest.raises(InputError, match=f"{resource} is counted in bytes, so its rate needs a"):
        await close(ledger, story, "2026-03")
    card(story, "vague", rate(), removed=True, time=at(800))
    card(story, "clear", rate(resource, "1", basis=basis, unit="1Gi"), rate("*", "0"))
    assert (await close(ledger, story, "2026-03")).total() == "2.00"


async def test_a_late_offer_spoils_no_other_rate(ledger):
    story = Story()
    card(story, "standard", rate("cpu", "1"), rate(SCRATCH, "1"), rate("example.com/free", "0"))
    for resource in (SCRATCH, "example.com/free"):
        offer(story, resource)
    hold(story, 1, {"cpu": "2", "example.com/free": "1Gi"})
    assert (await close(ledger, story, "2026-03")).total() == "2.00"


async def test_a_close_by_version_0_1_stays_as_it_was(postgres, database_url, tmp_path):
    sent = json.loads((OLD / "statement.json").read_text())
    async with Database.open(database_url) as database:
        with Archive.open(OLD / "archive.jsonl.gz") as archive:
            archive.header.writer = "earlier"
            _, proofs, flaws, *_ = await replay(archive, database)
        assert (
            flaws
            == check_copy(read_trusted_heads(OLD / "statement.json"), [proofs[0].stated])
            == []
        )
        march = proofs[0].stated
        assert json.dumps(statement_documents.document(march)) == json.dumps(sent)
        for suffix, render in [
            ("csv", statement_documents.as_csv),
            ("focus.csv", statement_documents.as_focus),
            ("html", statement_documents.as_html),
        ]:
            assert "".join(render(march)).encode() == (OLD / f"statement.{suffix}").read_bytes()

        ledger, story = Ledger(database), Story()
        offer(story, SCRATCH)
        hold(story, APRIL, {BATCH: "16Gi", MID: "1G", SCRATCH: "250Gi"})
        assert lines_of(await close(ledger, story, "2026-04")) == [
            (SCRATCH, "1Gi", "1.00"),
            (BATCH, "1Gi", "0.06"),
            (MID, "1", "1.00"),
        ]

        # A backdated card that gives the units takes back what was billed per byte.
        rates = [rate(name, "0.004", unit="1Gi") for name in (BATCH, MID, SCRATCH)]
        card(story, "units", *rates, rate("*", "0.004"), valid_from=at(0))
        assert march.total() == "68723672.10"
        may = await close(ledger, story, "2026-05")
        assert lines_of(may)[0] == ("correction", "", "-68723671.97")
        assert await flaws_of(postgres, ledger, tmp_path) == []
