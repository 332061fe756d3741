"""What expires, what stays, and what is refused afterwards."""

import asyncio
import io
import time
from contextlib import asynccontextmanager
from unittest.mock import patch

import pytest

from queueledger.audit.archive import Archive, write_archive
from queueledger.audit.extents import extent_for
from queueledger.audit.history import Subject, history
from queueledger.audit.known_at import at_cut, known_at
from queueledger.audit.replay import replay
from queueledger.audit.state_at import RunningJobs, state_at
from queueledger.audit.verification import verify_live
from queueledger.billing.budget_spend import Assessor
from queueledger.billing.close_review import Approval
from queueledger.billing.importing.catalog import list_imports
from queueledger.billing.importing.cells import Spelling
from queueledger.billing.importing.importer import Importer
from queueledger.billing.importing.voiding import Voider
from queueledger.billing.signature_check import check_all
from queueledger.billing.touched_months import touched_months
from queueledger.compaction import expiry
from queueledger.domain.accounting.facts import ImportFact, QueueFact
from queueledger.domain.errors import InputError, NotFoundError, QueueledgerError
from queueledger.domain.instants import zone_named
from queueledger.domain.pricing.budgets import Window, read_budget
from queueledger.domain.units import STANDARD
from queueledger.opening import files
from queueledger.recovery.rebuild import DifferentLogError, rebuild
from queueledger.settings import Settings
from queueledger.store.capacity_queries import capacity_figures
from queueledger.store.completeness import gaps_within, quarantined_count
from queueledger.store.database import driver_of
from queueledger.store.digest import table_digests
from queueledger.store.events import cut_of, positions
from queueledger.store.expiry import ExpiredError
from queueledger.store.holdings import HoldingChanges, save_holdings
from queueledger.store.job_waits import each_wait, waits
from queueledger.store.known_names import known_tenants
from queueledger.store.partition_tables import PartitionTables
from queueledger.store.queue_activity import recent_activity
from queueledger.store.queue_parent_history import Ancestry
from queueledger.store.rebuild_lock import sole_use
from queueledger.store.shadow_schema import ShadowSchema
from queueledger.store.usage_queries import UsageQuery
from tests.audit.support import digest_of, execute, export, new_database
from tests.compaction.expiring import (
    APRIL,
    APRIL_IS_DUE,
    EXPIRING,
    JULY,
    JUNE,
    MARCH_IS_DUE,
    MAY,
    OldBooks,
    everything_in,
    names_in,
)
from tests.support.money import card, rate
from tests.support.objects import GPU
from tests.support.story import Ledger, at


@asynccontextmanager
async def books_of(postgres, folder, zone="UTC"):
    async with new_database(postgres) as database, Ledger.open(database.url) as ledger:
        yield await OldBooks(ledger, folder, zone).two_months()


@pytest.fixture
async def books(ledger, tmp_path):
    return await OldBooks(ledger, tmp_path).two_months()


@pytest.fixture(scope="module")
async def expired(postgres, tmp_path_factory):
    """March has expired. Tests that share it change nothing."""
    async with books_of(postgres, tmp_path_factory.mktemp("expired"), "Asia/Kathmandu") as books:
        books.before = await answers(books)
        await books.ledger.compact()
        assert names_in(await everything_in(books.ledger)) == list(EXPIRING)
        assert await books.expire(MAY + 1) == (None, "")
        books.outcome = await books.expire(MARCH_IS_DUE)
        yield books


async def answers(books):
    async with books.ledger.database.snapshot() as connection:
        return {
            "totals": await books.totals(),
            "statements": await books.stored(),
            "signatures": await check_all(connection, await books.keys.load()),
            "capacity": await capacity_figures(connection, [at(0), at(24), at(MAY)], at(MAY)),
            "gaps": await gaps_within(connection, 0, at(MAY)),
            "quarantined": await quarantined_count(connection),
            "tenants": await known_tenants(connection),
            "touched": await touched_months(connection),
            "shares": (await recent_activity(connection, "test", 90 * 86400)).activity.used,
            "april": await books.ledger.measure([at(APRIL) + 5, at(MAY)], ["pod", "user"]),
        }


async def flaws(ledger):
    return (await verify_live(ledger.database, None)).problems


async def test_names_leave_every_table_and_totals_and_statements_stay(expired):
    assert expired.outcome.expired.expiry.month == "2026-03"
    assert expired.outcome.expired.records == 41
    stored = await everything_in(expired.ledger)
    assert names_in(stored) == []
    assert b"bob@example.com" in stored
    assert await answers(expired) == expired.before
    assert await flaws(expired.ledger) == []
    assert await expired.expire(MARCH_IS_DUE) == (None, "")


async def test_the_archive_proves_the_month_and_has_its_detail(expired, postgres):
    [(_, name)] = expired.outcome.expired.expiry.archives
    async with new_database(postgres) as scratch:
        with Archive.open(expired.archives / name) as archive:
            replayed = await replay(archive, scratch, workers=1)
        assert replayed.problems == []
        assert [proof.stated for proof in replayed.proofs] == [
            expired.before["statements"]["2026-03"]
        ]
        assert "alice@example.com" in await Ledger(scratch).gpu_hours("user", end=at(100))


@pytest.mark.parametrize(
    ("cuts", "by"),
    [
        *(([at(0), at(MAY)], by) for by in ("job", "pod", "user", "workload", "label:team")),
        ([at(5) + 1, at(MAY)], "tenant"),
        ([at(0), at(5.5)], "tenant"),
    ],
)
async def test_what_needs_expired_detail_is_refused(expired, cuts, by):
    message = "kept only from 2026-03-31T18:15:00Z. The archive start-to-2026-03-"
    with pytest.raises(ExpiredError, match=message):
        await expired.ledger.measure(cuts, [by])


async def test_a_month_that_needs_expired_events_is_not_exported(expired):
    for month, cause in (("2026-03", "The archive start-to-2026-03-"), ("2026-04", "works out a")):
        with pytest.raises(InputError, match=cause):
            await extent_for(expired.ledger.database, month)


async def test_history_and_state_begin_with_what_was_carried_forward(expired):
    async def changes(text):
        found = history(connection, Subject.parse(text))
        return [
            (each.transition.action, [field.field for field in each.fields][:1])
            async for batch in found
            for each in batch
        ]

    async with expired.ledger.database.snapshot() as connection:
        carried = "carried forward"
        assert await changes("queue/nlp") == [(carried, ["parent"]), ("changed", ["weight"])]
        assert [each[0] for each in await changes("pod/a/long")] == [carried]
        assert [each[0] for each in await changes("pod/b/vanishing")] == [carried, "found missing"]
        assert await changes("pod/a/march-pod-0") == []
        with RunningJobs() as jobs:
            queues = await state_at(connection, at(APRIL + 1), jobs)
            assert (queues["test", "nlp"].fact.weight, queues["test", "nlp"].jobs) == (1, 1)
            with pytest.raises(ExpiredError):
                await state_at(connection, at(100), jobs)
    with pytest.raises(ExpiredError, match="known-at"):
        async with known_at(expired.ledger.database, at(100)):
            pass


async def test_a_budget_counts_expired_months_and_finds_the_hour(expired):
    spec = {"tenant": "vision", "period": "Year", "limits": {"hours": {GPU: 30}}}
    budget, window = read_budget(spec, STANDARD), Window(at(-1416) - 20_700, at(7344) - 20_700)
    database = expired.ledger.database
    assessor = Assessor(database, "test", at(MAY), {}, Ancestry("test"))
    [found] = await assessor.assess([budget], window, 10)
    async with database.snapshot() as connection:
        assert await found.reached(connection, 100) == at(16)
    [problem] = await assessor.assess([budget], Window(at(3) + 1, window.end), 10)
    assert isinstance(problem, ExpiredError)


async def test_an_expired_month_takes_no_import_void_or_close(expired):
    database, log = expired.ledger.database, expired.ledger.log
    rows = b"name,namespace,start,end,nvidia.com/gpu\nx,c,2026-03-01T10:00Z,2026-03-01T11:00Z,1\n"
    with pytest.raises(InputError, match="have expired and are final"):
        await Importer(database, log, "test", "pat", 10**9).run(
            io.BytesIO(rows), Spelling(zone_named("UTC"))
        )
    with pytest.raises(NotFoundError, match="have expired and are final"):
        await Voider(database, log, "pat").run("20260303-00000000", "wrong")
    async with database.snapshot() as connection:
        assert await list_imports(connection) == []
    with pytest.raises(InputError, match="cannot close 2026-02: the months up to 2026-03 have"):
        await expired.close_at("2026-02", MAY)


@pytest.mark.slow
async def test_later_months_close_and_expire_as_if_nothing_had(books, postgres, tmp_path):
    async with books_of(postgres, tmp_path / "whole") as whole:
        await books.expire(MARCH_IS_DUE)
        async with books.ledger.database.snapshot() as connection:
            cut = cut_of(await positions(await driver_of(connection)))
            digests, bills = await table_digests(connection), []
        for each in (books, whole):
            each.claim(at(MAY + 5), "a", "devices", 0, [])
            each.pod(at(MAY + 6), "a", "long", phase="Succeeded", group="train", removed=True)
            each.see(at(MAY + 7), "", "nlp", QueueFact(parent="root"))
            each.ran(at(APRIL + 50), at(APRIL + 51), "b", "late")
            bills.append(await each.close_at("2026-05", JUNE))
        assert bills[0] == bills[1]
        assert ("correction", "5.00") in bills[0]["speech"]
        assert (await books.stored())["2026-05"].close.final_through == "2026-03"
        async with at_cut(books.ledger.database, cut) as connection:
            assert await table_digests(connection) == digests

        outcome = await books.expire(APRIL_IS_DUE)
        assert [end for end, _ in outcome.expired.expiry.archives] == [at(APRIL), at(MAY)]
        assert len(list(books.archives.iterdir())) == 3
        assert b"bob@example.com" not in await everything_in(books.ledger)
        await books.ledger.compact()
        assert await books.totals(JULY) == await whole.totals(JULY)
    digest = await digest_of(books.ledger.database)
    saved = await export(books.ledger.database, tmp_path / "saved")
    await execute(books.ledger.database, "DELETE FROM rollups; DELETE FROM opening_records")
    await rebuild(books.ledger.database)
    assert await digest_of(books.ledger.database) == digest
    async with new_database(postgres) as scratch:
        with Archive.open(saved) as archive:
            replayed = await replay(archive, scratch, workers=1)
        assert (replayed.digest, replayed.problems) == (digest, [])
    async with new_database(postgres) as database, Ledger.open(database.url) as restored:
        await rebuild(database, saved)
        assert await digest_of(database) == digest
        assert await flaws(restored) == []


@pytest.mark.slow
async def test_a_month_waits_while_something_is_left_to_bill(ledger, tmp_path):
    books = OldBooks(ledger, tmp_path)
    card(books, "standard", rate())
    books.ran(at(-30), at(-29), "a", "february")
    books.ran(at(1), at(2), "a", "march")
    await books.close_at("2026-03", APRIL, approval=Approval(allow_skip=True))
    not_yet = "2026-03 cannot expire yet: "
    assert await books.expire(9000) == (None, f"{not_yet}2026-02 has usage and is still open")
    await books.close_at("2026-02", APRIL)
    books.ran(at(3), at(4), "a", "late")
    await ledger.tell(books)
    outcome = await books.expire(MARCH_IS_DUE)
    assert outcome.obstacle.startswith(f"{not_yet}2026-03 may need a correction")
    assert await books.close_at("2026-04", MAY) == {"a": [("correction", "1.00")]}
    assert (await books.expire(9000)).expired.expiry.month == "2026-04"


@pytest.mark.slow
async def test_a_later_event_of_an_expiring_object(books):
    """A void leaves the totals the same either way. A pod that is found again does not."""
    row = ImportFact("q", at(10), at(15.5), {GPU: "1"}, "lab", voided_by="pat")
    books.see(at(MAY + 5), "c", "old-row", row, removed=True)
    books.listing += 1
    books.pod(at(MAY + 5), "a", "march-pod-0", 2, scheduled_at=at(3), since=at(MAY))
    await books.close_at("2026-05", JUNE)
    digest = await digest_of(books.ledger.database)
    outcome = await books.expire(MARCH_IS_DUE)
    assert outcome.expired is None
    assert '"Pod/a/march-pod-0" would not be the same' in outcome.obstacle
    assert await digest_of(books.ledger.database) == digest
    assert not list(books.archives.iterdir())
    totals = await books.totals()
    assert (await books.expire(JULY + 3)).expired.expiry.month == "2026-05"
    assert await books.totals() == totals


@pytest.mark.slow
async def test_a_failure_at_any_step_removes_nothing(books, monkeypatch):
    async def fail(*_, **__):
        raise QueueledgerError("it broke")

    def damage(path):
        if path.is_file():
            path.write_bytes(path.read_bytes()[:-40])

    totals = await books.totals()
    for owner, name, broken, cause in (
        (expiry, "add_totals", lambda *_: asyncio.sleep(0), "rollups does not follow"),
        (files, "_sync", damage, "fails its check"),
        (expiry.Expiry, "_keep_opening", fail, "it broke"),
        (expiry.Expiry, "_until_projected", fail, "it broke"),
        (ShadowSchema, "switch", fail, "it broke"),
    ):
        with monkeypatch.context() as patched:
            patched.setattr(owner, name, broken)
            with pytest.raises(QueueledgerError, match=f"2026-03 has not expired: .*{cause}"):
                await books.expire(MARCH_IS_DUE)
        assert await books.ledger.gpu_hours("user", end=at(100))
    [archive] = books.archives.glob("*.jsonl.gz")
    damage(archive)
    with pytest.raises(QueueledgerError, match="move it aside"):
        await books.expire(MARCH_IS_DUE)
    archive.unlink()
    assert (await books.expire(MARCH_IS_DUE)).expired
    assert await books.totals() == totals
    assert await flaws(books.ledger) == []


@pytest.mark.slow
async def test_an_expiry_gives_way_to_a_restore_of_the_topic(books, monkeypatch):
    began = asyncio.Event()

    async def take_hours(*_):
        began.set()
        await asyncio.sleep(3600)

    with monkeypatch.context() as patched:
        patched.setattr(expiry.Expiry, "_keep_opening", take_hours)
        expiring = asyncio.create_task(books.expire(MARCH_IS_DUE))
        await began.wait()
        async with sole_use(books.ledger.database, wait_seconds=30):
            with pytest.raises(QueueledgerError, match="gave way"):
                await expiring
            with pytest.raises(QueueledgerError, match="another rebuild"):
                async with sole_use(books.ledger.database, wait_seconds=1):
                    pass
    assert (await books.expire(MARCH_IS_DUE)).expired


@pytest.mark.slow
async def test_recording_goes_on_and_a_late_change_stops_the_switch(books, monkeypatch):
    async def tell_late_row(*_):
        books.see(at(MAY + 3), "c", "racing", ImportFact("q", at(20), at(21), {GPU: "1"}, "lab"))
        await books.ledger.tell(books)

    pods = 0
    with monkeypatch.context() as patched:
        patched.setattr(expiry.Expiry, "_until_projected", tell_late_row)
        with pytest.raises(QueueledgerError, match="2026-03 may need a correction"):
            await books.expire(MARCH_IS_DUE)
    assert (await books.close_at("2026-05", JUNE))["lab"][0] == ("correction", "3.00")
    expiring = asyncio.create_task(books.expire(MARCH_IS_DUE))
    while not expiring.done():
        books.ran(at(JUNE + 3), at(JUNE + 4), "busy", f"pod-{(pods := pods + 1)}")
        await books.ledger.tell(books)
        await asyncio.sleep(0.02)
    assert (await expiring).expired
    assert (await books.ledger.gpu_hours(start=at(JUNE)))["busy"] == pods


@pytest.mark.slow
async def test_verify_finds_a_change_to_what_was_carried_forward(books):
    await books.expire(MARCH_IS_DUE)
    await books.close_at("2026-05", JUNE)
    await books.expire(APRIL_IS_DUE)
    for table, change, cause in (
        ("opening_parts", "UPDATE {} SET part = part || 'x'", "SHA-256 that was signed"),
        ("opening", "UPDATE {} SET edges = '{{5}}'", "table opening differs"),
        ("opening", "UPDATE {} SET expiry = overlay(expiry PLACING '9' FROM 70)", "changed after"),
        ("opening_records", "DELETE FROM {} WHERE id = 1", "opening_records differs"),
        ("rollups", f"DELETE FROM {{}} WHERE tier = 1 AND bucket = {at(3)}", "table rollups"),
        ("events", "DELETE FROM {} WHERE subject = 'Close//2026-03'", "events that were kept"),
    ):
        database = books.ledger.database
        await execute(database, f"CREATE TABLE saved AS TABLE {table}; {change.format(table)}")
        assert cause in "".join(await flaws(books.ledger))
        await execute(
            database, f"DELETE FROM {table}; INSERT INTO {table} TABLE saved; DROP TABLE saved"
        )


@pytest.mark.slow
async def test_a_later_pod_of_an_old_job_does_not_pass_for_its_first(ledger, tmp_path):
    books = OldBooks(ledger, tmp_path)
    card(books, "standard", rate())
    books.group(at(1), "a", "resumed")
    books.ran(at(2), at(3), "a", "first", group="resumed")
    books.pod(at(4), "a", "first", group="resumed", phase="Succeeded", removed=True)
    await books.close_at("2026-03", APRIL)
    books.ran(at(APRIL + 5), at(APRIL + 6), "a", "second", group="resumed")
    books.group(at(APRIL + 10), "a", "new")
    books.ran(at(APRIL + 11), at(APRIL + 12), "a", "third", group="new")
    await books.close_at("2026-04", MAY)
    assert (await books.expire(MARCH_IS_DUE)).expired
    april = UsageQuery([at(APRIL), at(MAY)], ["namespace"])
    async with ledger.database.snapshot() as connection:
        assert list(map(tuple, await each_wait(connection, april))) == [("a", [3600])]
        with pytest.raises(ExpiredError, match="needs its earlier pods"):
            await anext(waits(connection, april))
        later = UsageQuery([at(APRIL + 7), at(MAY)])
        assert [row.longest async for rows in waits(connection, later) for row in rows] == [3600]


@pytest.mark.slow
async def test_an_export_fails_if_its_events_expire_under_it(books):
    chunks = write_archive(books.ledger.database)
    await anext(chunks)
    await books.expire(MARCH_IS_DUE)
    with pytest.raises(QueueledgerError, match="a month expired during the export"):
        [chunk async for chunk in chunks]


@pytest.mark.slow
async def test_a_shorter_log_with_newer_events_gives_way_only_by_force(expired, ledger, tmp_path):
    saved = await export(expired.ledger.database, tmp_path / "saved")
    await asyncio.sleep(expired.outcome.expired.expiry.recorded + 1 - time.time())
    other = OldBooks(ledger, tmp_path)
    card(other, "standard", rate())
    await other.close_at("2026-05", JUNE)
    with pytest.raises(DifferentLogError, match="add --force"):
        await rebuild(ledger.database, saved)
    assert list(await other.stored()) == ["2026-05"]
    former = (await rebuild(ledger.database, saved, force=True)).former_schema
    await execute(ledger.database, f"DROP SCHEMA {former} CASCADE")
    assert await digest_of(ledger.database) == await digest_of(expired.ledger.database)


async def test_retention_needs_its_folder_and_the_services_key(expired, tmp_path):
    with pytest.raises(QueueledgerError, match="also needs QUEUELEDGER_ARCHIVE_DIR"):
        Settings(retention_months=12)
    for change, cause in (
        ({"archive_dir": tmp_path / "unmounted"}, "does not exist"),
        ({"signing_key_dir": tmp_path}, "signing key was not found"),
    ):
        with patch.dict(expired.options, change), pytest.raises(QueueledgerError, match=cause):
            await expired.expire(9000)
    with patch.dict(expired.options, retention_months=None):
        assert await expired.expire(9000) == (None, "")


@pytest.mark.slow
async def test_totals_that_do_not_follow_from_the_log_are_not_signed(books):
    """A record and its rollups are changed alike, so only the events show it."""
    async with books.ledger.database.writing() as driver:
        query = "SELECT partition FROM records WHERE uid = 'Pod-a-march-pod-0'"
        store, changes = PartitionTables(driver, await driver.fetchval(query)), HoldingChanges()
        [pod] = await store.load_records([("test", "Pod-a-march-pod-0")])
        changes.replace(pod, [])
        await store.save_records([pod])
        await save_holdings(driver, changes)
    with pytest.raises(QueueledgerError, match=r"has not expired: .*does not follow from the log"):
        await books.expire(MARCH_IS_DUE)
    assert not list(books.archives.iterdir())
