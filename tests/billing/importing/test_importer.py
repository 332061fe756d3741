"""Imports into a real ledger: each row counts once, or nothing is written."""

import asyncio
import io
from dataclasses import replace

import pytest

from queueledger.billing.importing import publisher
from queueledger.billing.importing.cells import Spelling
from queueledger.billing.importing.publisher import UnfinishedError
from queueledger.domain.accounting.events import Gap, read_event
from queueledger.domain.accounting.facts import NamespaceQueueFact
from queueledger.domain.errors import InputError
from queueledger.domain.instants import instant_text, zone_named
from queueledger.domain.queues.references import mirror_name
from tests.billing.importing.support import RECORDING, FailingLog
from tests.support.story import Story, at


def row(name, start, end, gpus=1, tenant="", namespace="vision"):
    times = f"{instant_text(at(start))},{instant_text(at(end))}"
    return f"{name},{namespace},default,{times},{tenant},{gpus}"


async def load(importer, *rows, tz="UTC", repeats=None, **options):
    text = "\n".join(["name,namespace,queue,start,end,tenant,nvidia.com/gpu", *rows])
    outcome = await replace(importer).run(
        io.BytesIO(text.encode()), Spelling(zone_named(tz), repeats=repeats), **options
    )
    counts = outcome.counts
    return counts.new, counts.present, counts.repeated, counts.empty


async def imported_events(ledger):
    return [read_event(event.payload).data for event in await ledger.events("Import/")]


async def test_each_row_counts_once(ledger, story, importer):
    first = row("a", 0, 1, 2), row("a", 1, 3), row("b", 0, 4, tenant="old"), row("c", 5, 5)
    assert await load(importer, *first, dry_run=True) == (3, 0, 0, 1)
    assert await imported_events(ledger) == []
    assert await load(importer, *first, first[0], repeats="skip") == (3, 0, 1, 1)
    assert await load(importer, *first) == (0, 3, 0, 1)

    respelt = "A,Vision,,1 Mar 2026 01:00,2026/03/01 02:00,lab,2000m"
    assert await load(importer, respelt, row("d", 0, 8), tz="Europe/Paris") == (1, 1, 0, 0)
    assert await ledger.gpu_hours(origin="imported") == {"lab": 12, "old": 4}
    assert [seen.fact.author for seen in await imported_events(ledger)] == ["ada"] * 4


async def test_a_shortened_mirror_name_is_its_namespace_queue(ledger, story, importer):
    long = "x" * 60
    story.see(at(RECORDING), "vision", long, NamespaceQueueFact(), uid="long")
    await ledger.tell(story)
    await load(importer, row("a", 0, 2).replace("default", mirror_name("vision", long)))
    assert await ledger.gpu_hours("queue") == {f"vision/{long}": 2}


async def test_a_conflict_names_its_line_and_nothing_is_written(ledger, story, importer):
    await load(importer, row("a", 10, 20, 2))
    conflicts = {
        (row("a", 10, 21, 2),): "line 3, column end: 'a' was imported with this start",
        (row("a", 10, 20, 4),): "line 3, column nvidia.com/gpu: .* '2' here, not '4'",
        (row("a", 10, 20, 2, "other"),): "line 3, column tenant: .* 'lab' here, not 'other'",
        (row("a", 11, 21, 2),): "line 3, column start: .* overlaps; check --tz",
        (row("a", 9, 19, 2),): "line 3, column start: .* overlaps; check --tz",
        (row("b", 0, 2), row("b", 0, 2, 3)): "line 4, column start: 'b' is on line 3 too",
        (row("b", 0, 9), row("b", 1, 2), row("b", 5, 6)): "line 5, .* is on line 3 too",
        (row("b", 0, 1, "many"),): "line 3, column nvidia.com/gpu",
        (row("b", 0, 1, tenant="Lab"),): "'Lab' is 'lab' elsewhere",
    }
    for rows, cause in conflicts.items():
        with pytest.raises(InputError, match=cause):
            await load(importer, row("good", 0, 1), *rows)
    assert await ledger.gpu_hours() == {"lab": 20}


async def test_what_the_collector_recorded_is_not_billed_again(ledger, story, importer):
    story.group(at(RECORDING), "vision", "adopted", created=at(50))
    adopted = {"created": at(50), "scheduled_at": at(50), "finished_at": at(60), "phase": "Failed"}
    story.pod(at(RECORDING), "vision", "worker", group="adopted", **adopted)
    story.pod(at(RECORDING), "vision", "orphan-main-0", **adopted)
    story.put(Gap("Pod", at(200), at(210)), at(210))
    await ledger.tell(story)

    for name in ("adopted", "worker", "orphan"):
        with pytest.raises(InputError, match=f"line 2, .*'{name}' was recorded in the cluster"):
            await load(importer, row(name, 49, 61))
    for start, end in ((99, 101), (205, 211)):
        with pytest.raises(InputError, match='line 2, column end: "vision" has been recorded'):
            await load(importer, row("late", start, end))
    elsewhere = row("slurm", 150, 151, namespace="other")
    await load(importer, row("adopted", 40, 50), row("lost", 201, 203), elsewhere)
    assert await ledger.gpu_hours(origin="imported") == {"lab": 12, "other": 1}


async def test_a_namespace_that_changed_hands_needs_a_tenant(ledger, story, importer):
    story.namespace(at(300), "vision", "lab", removed=True)
    story.namespace(at(301), "vision", "newcomer", uid="second")
    await ledger.tell(story)
    with pytest.raises(InputError, match=r"line 2, column tenant: .* 'lab' and 'newcomer'"):
        await load(importer, row("a", 0, 1))
    await load(importer, row("a", 0, 1, tenant="lab"))
    assert await ledger.gpu_hours() == {"lab": 1}


async def test_of_two_imports_at_once_the_second_sees_the_first(ledger, story, importer):
    results = await asyncio.gather(
        *(load(importer, row("a", start, start + 5)) for start in (0, 1)), return_exceptions=True
    )
    assert {type(result) for result in results} == {tuple, InputError}
    assert await ledger.gpu_hours() == {"lab": 5}


async def test_an_interrupted_import_is_finished_by_the_next(ledger, story, importer, monkeypatch):
    monkeypatch.setattr(publisher, "BATCH_ROWS", 2)
    rows = [row(f"job-{number}", 0, 1) for number in range(5)]
    with pytest.raises(UnfinishedError, match="2 of 5 new rows; import the same file again"):
        await load(replace(importer, log=FailingLog(ledger.log)), *rows)
    assert await load(importer, *rows) == (3, 2, 0, 0)
    assert await ledger.gpu_hours() == {"lab": 5}


async def test_many_partitions_get_each_row_once(ledger, story, importer, monkeypatch):
    monkeypatch.setattr(publisher, "BATCH_ROWS", 5)
    rows = [row(f"job-{n}", n % 3, 4, namespace=f"team-{n % 7}") for n in range(21)]
    assert await load(importer, *rows) == (21, 0, 0, 0)
    assert len(await imported_events(ledger)) == 21
    assert await ledger.gpu_hours() == {f"team-{n}": 9 for n in range(7)}


async def test_the_totals_count_each_row_once(ledger, story, importer, monkeypatch):
    monkeypatch.setattr("queueledger.billing.importing.importer._SUM_ROWS", 4)
    rows = [row(f"job-{n}", n % 3, 4, 1 + n % 2, namespace=f"team-{n % 5}") for n in range(30)]
    text = "\n".join(["name,namespace,queue,start,end,tenant,nvidia.com/gpu", *rows])
    result = await importer.run(io.BytesIO(text.encode()), Spelling(zone_named("UTC")))
    hours = sum((4 - n % 3) * (1 + n % 2) for n in range(30))
    assert result.totals.usage == {"nvidia.com/gpu": hours * 3600 * 10**9}
    assert sum((await ledger.gpu_hours()).values()) == hours


async def test_rows_that_differ_only_in_their_ends_are_not_copies(ledger, story, importer):
    with pytest.raises(InputError, match="is on line 2 too"):
        await load(importer, row("a", 0, 1), row("a", 0, 2), repeats="skip")
    await load(importer, row("a", 0, 1))
    with pytest.raises(InputError, match="line 2, column end"):
        await load(importer, row("a", 0, 2))
    assert await ledger.gpu_hours() == {"lab": 1}


async def test_a_ledger_that_is_behind_takes_no_import(ledger, importer):
    story = Story()
    story.heartbeat(at(RECORDING))
    await ledger.tell(story)
    with pytest.raises(UnfinishedError, match="the ledger is behind"):
        await load(replace(importer, patience_seconds=0), row("a", 0, 1))
    assert await imported_events(ledger) == []
