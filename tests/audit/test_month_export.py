"""One month's archive: which snapshot it begins with, what it proves, and what it refuses."""

import json
from base64 import b64decode, b64encode
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from queueledger.audit import extents
from queueledger.audit.archive import Archive, write_archive
from queueledger.audit.logged_closes import LoggedCloses
from queueledger.audit.replay import replay
from queueledger.audit.verdict import Evidence, judge_replay
from queueledger.billing import close_publisher, touched_months
from queueledger.billing.close_computation import Terms
from queueledger.billing.close_review import Approval
from queueledger.billing.statements import closes
from queueledger.cli.audit import verify
from queueledger.domain.accounting.facts import ImportFact
from queueledger.domain.accounting.hash_chain import link
from queueledger.domain.errors import IntegrityError
from queueledger.domain.instants import zone_named
from queueledger.domain.periods import month_after, month_window
from queueledger.signing.key_stores import FolderKeyStore
from queueledger.snapshots import format as snapshot_format
from queueledger.snapshots import taking
from tests.audit.months import APRIL, MAY, april, march, may
from tests.audit.support import export, lines_of, new_database, rewrite, unruly
from tests.audit.test_stored import SETS, upgraded
from tests.support.books import Books
from tests.support.money import card, rate, served_ledger
from tests.support.objects import GPU
from tests.support.story import Ledger, Story, at


async def written(database, path, extent, keyring=None):
    chunks = write_archive(database, keyring=keyring, extent=extent)
    path.write_bytes(b"".join([chunk async for chunk in chunks]))
    return path


async def month_of(database, month, path, keyring=None):
    return await written(database, path, await extents.of_month(database, month), keyring)


async def forced(database, month, base, path):
    """As an exporter would write it that does not ask whether the snapshot suffices."""
    async with database.snapshot() as connection:
        first = next(close for close in await closes(connection) if close.month == base)
        extent = await extents.between(connection, first, None)
    extent.scope.month = month
    return await written(database, path, extent)


async def replayed(postgres, path, keys=()):
    async with new_database(postgres) as scratch:
        with Archive.open(path) as archive, LoggedCloses.open() as logged:
            logged.begin_at(archive.header.starts, archive.header.base)
            result = await replay(archive, scratch, workers=1, on_page=logged.add)
            return judge_replay(archive.header, logged, Evidence.read(keys, []), result)


def base_of(path):
    return lines_of(path)[0]["scope"].get("base", {}).get("month")


@pytest.fixture(scope="module")
async def spring(postgres, tmp_path_factory):
    """Three signed closes, of which none corrects another."""
    folder = tmp_path_factory.mktemp("spring")
    keys = FolderKeyStore(folder / "keys")
    async with new_database(postgres) as database, Ledger.open(database.url) as ledger:
        books = await march(ledger, keys=keys)
        await april(books, keys=keys)
        await may(books, keys=keys)
        keyring = await keys.load()
        async with database.snapshot() as connection:
            first, second, _ = await closes(connection)
            pairs = (None, first), (first, second), (second, None)
            ranges = [await extents.between(connection, *pair) for pair in pairs]
        yield SimpleNamespace(
            database=database,
            key=folder / "keys" / "public.pem",
            may=await month_of(database, "2026-05", folder / "may", keyring),
            april=await month_of(database, "2026-04", folder / "april", keyring),
            ranges=[
                await written(database, folder / f"range-{number}", extent, keyring)
                for number, extent in enumerate(ranges)
            ],
        )


@pytest.fixture
def verified(capsys):
    def verified(*archives, **flags):
        try:
            verify(*archives, **flags)
        except SystemExit:
            return capsys.readouterr().err
        return capsys.readouterr().out.splitlines()[-1]

    return verified


async def test_a_month_is_proved_from_the_snapshot_before_it(spring, postgres):
    verdict = str(await replayed(postgres, spring.may, [spring.key]))
    assert verdict.startswith("PASS: your key signs the statements of 2026-04, 2026-05, and events")
    assert "the amounts of 2026-05 follow from that snapshot and the events" in verdict
    assert "the amounts up to 2026-04 rest on that close's signature" in verdict
    assert "in-april" not in json.dumps(lines_of(spring.may))


def tampered(spring, path, change):
    """With the chain and the header put right, and so without the service's signature on them."""
    header, *lines = lines_of(spring.may)
    change(next(line for line in lines if '"kind":"Snapshot"' in line["event"]))
    del header["attestation"]
    for start, end in zip(header["scope"]["start"], header["cut"], strict=True):
        head = bytes.fromhex(start["head"])
        for line in (each for each in lines if each["partition"] == end["partition"]):
            head = link(head, line["recordedMs"], line["event"].encode())
            line["chain"] = end["head"] = head.hex()
    return rewrite(path, [header, *lines])


@pytest.mark.parametrize("how", ["changed", "swapped", "removed"])
async def test_a_snapshot_that_is_not_the_signed_one_fails(
    spring, postgres, verified, tmp_path, how
):
    def change(line):
        event = json.loads(line["event"])
        content = b64decode(event["content"])
        other = next(e for e in lines_of(spring.april)[1:] if '"kind":"Snapshot"' in e["event"])
        event["content"] = {
            "changed": b64encode(content[:-1] + bytes([content[-1] ^ 1])).decode(),
            "swapped": json.loads(other["event"])["content"],
            "removed": "",
        }[how]
        line["event"] = json.dumps(event)

    path = tampered(spring, tmp_path / "forged", change)
    cause = "is missing" if how == "removed" else "does not have the SHA-256 that its close gives"
    assert f"FAILED: the snapshot of 2026-04 {cause}" in verified(path)
    with pytest.raises(IntegrityError, match=f"the snapshot of 2026-04 {cause}"):
        await replayed(postgres, path)


def test_an_extract_cannot_pass_for_the_end_of_the_log(spring, verified, tmp_path):
    header, *lines = lines_of(spring.april)
    assert "Not covered" in verified(spring.april, key=[spring.key])
    del header["scope"]["isExtract"]
    path = rewrite(tmp_path / "forged", [header, *lines])
    assert "changed after the service exported it" in verified(path, key=[spring.key])


def test_consecutive_archives_join(spring, verified):
    first, _, third = spring.ranges
    verdict = verified(*spring.ranges, key=[spring.key])
    assert verdict.startswith("PASS: your key signs the statements of 2026-03, 2026-04, 2026-05")
    assert "the 3 archives join" in verdict
    assert "the 2 archives join" in verified(spring.april, spring.may, key=[spring.key])
    assert f"are missing between {first} and {third}" in verified(first, third)
    for path in spring.ranges:
        assert verified(path, key=[spring.key]).startswith("PASS: ")


@pytest.mark.slow
async def test_a_correction_takes_the_snapshot_before_the_month_it_corrects(
    ledger, postgres, tmp_path
):
    books = await march(ledger)
    await april(books)
    card(books, "dearer", rate("*", "5"), time=at(MAY + 5), valid_from=at(APRIL + 15))
    await may(books)
    assert "correction" in dict((await books.amounts("2026-05"))["speech"])

    path = await month_of(ledger.database, "2026-05", tmp_path / "may")
    assert base_of(path) == "2026-03"
    assert "the amounts of 2026-04, 2026-05 follow from" in str(await replayed(postgres, path))
    path = await forced(ledger.database, "2026-05", "2026-04", tmp_path / "short")
    [problem] = (await replayed(postgres, path)).problems
    assert problem.startswith("2026-05 cannot be proved from this archive: it works out a month")


def backdated_card(books):
    card(books, "dearer", rate("*", "5"), time=at(APRIL + 3), valid_from=at(1))


def void(books):
    row = ImportFact("q", at(10), at(15), {GPU: "1"}, voided_by="pat")
    books.see(at(APRIL + 3), "b", "old-row", row, removed=True)


@pytest.mark.parametrize(
    ("event", "cause"),
    [
        (backdated_card, "change 2026-03, but the close did not work that out again"),
        (void, "about Import/b/old-row, may change usage from before the snapshot of 2026-03"),
    ],
)
async def test_a_close_that_left_out_a_correction_is_not_proved(
    ledger, postgres, tmp_path, monkeypatch, event, cause
):
    books = await march(ledger)
    event(books)
    with monkeypatch.context() as patch:
        patch.setattr(touched_months, "has_changed", lambda *_: False)
        await april(books)
    path = await forced(ledger.database, "2026-04", "2026-03", tmp_path / "april")
    [problem] = (await replayed(postgres, path)).problems
    assert cause in problem


@pytest.mark.slow
async def test_an_event_about_what_the_snapshot_lacks_takes_the_whole_log(
    ledger, postgres, tmp_path
):
    books = await march(ledger)
    # The pod's end is repeated, which changes no bill.
    books.pod(at(APRIL + 3), "b", "brief", phase="Succeeded", finished_at=at(4), removed=True)
    await april(books)
    await may(books)
    path = await month_of(ledger.database, "2026-04", tmp_path / "april")
    assert base_of(path) is None
    verdict = str(await replayed(postgres, path))
    assert (
        "of 2026-03, 2026-04 follow from the events; so do the snapshots of 2026-03, 2026-04"
        in verdict
    )
    assert base_of(await month_of(ledger.database, "2026-05", tmp_path / "may")) == "2026-04"


async def test_a_pod_on_a_node_that_the_snapshot_lacks_takes_the_whole_log(ledger):
    books = await march(ledger)
    books.pod(at(APRIL + 3), "b", "astray", node="old-node")
    await april(books)
    assert (await extents.of_month(ledger.database, "2026-04")).scope.base is None


async def test_a_full_replay_finds_a_signed_snapshot_that_is_false(
    ledger, postgres, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(taking, "earlier_context", lambda *_: [])
        await march(ledger)
    path = await export(ledger.database, tmp_path / "whole")
    assert lines_of(path)[0]["version"] == 1
    assert (await replayed(postgres, path)).problems == [
        "the snapshot of 2026-03 differs from the ledger that the log gives at its cut"
    ]


@pytest.mark.slow
async def test_an_upgraded_ledger_has_month_exports_from_its_first_new_close_on(
    ledger, postgres, tmp_path, monkeypatch
):
    def as_by_0_3(closing, private, _opening, messages=close_publisher.messages):
        old = replace(closing.close, snapshot=None, follows="", fingerprints={}, adjustments=[])
        return messages(closing._replace(close=old), private)

    with monkeypatch.context() as patch:
        patch.setattr(close_publisher, "messages", as_by_0_3)
        books = await march(ledger)
    await april(books)
    await may(books)
    assert (await extents.of_month(ledger.database, "2026-04")).scope.base is None
    path = await month_of(ledger.database, "2026-05", tmp_path / "may")
    assert base_of(path) == "2026-04"
    assert "the amounts of 2026-05 follow from that snapshot" in str(await replayed(postgres, path))


@pytest.mark.slow
@pytest.mark.parametrize("stored", SETS[:4], ids=lambda folder: folder.name)
async def test_a_database_of_an_earlier_version_is_corrected_once_and_proved(
    stored, database_url, postgres, tmp_path
):
    async with upgraded(stored, database_url) as database:
        books = Books(Ledger(database))
        books.epoch = ""
        last, zone = max(await books.stored()), zone_named("UTC")
        first, second = (month_after(last, zone, number) for number in (1, 2))
        start, _ = month_window(first, zone)
        card(books, "everything", rate("*", "1"), time=start, valid_from=start)
        books.ran(at(40), at(41), "ns", "seen-late")
        assert "correction" in dict((await books.close(first))["vision"])
        assert "correction" not in dict((await books.close(second)).get("vision", []))
        whole = await replayed(postgres, await export(database, tmp_path / "whole"))
        assert f"so do the snapshots of {first}, {second}" in str(whole)
        path = await month_of(database, second, tmp_path / "month")
        assert f"of {second} follow from that snapshot" in str(await replayed(postgres, path))


async def test_a_verdict_names_unchecked_snapshots_and_final_months(
    ledger, postgres, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(snapshot_format, "version", lambda _: "another")
        await march(ledger, terms=Terms(final_through="2026-02"))
    verdict = await replayed(postgres, await export(ledger.database, tmp_path / "whole"))
    assert verdict.problems == []
    assert verdict.not_covered[-2:] == [
        "the content of the snapshots of 2026-03, which only the version that took them can check",
        "corrections to the months up to 2026-02, which were made final",
    ]


async def test_the_month_after_a_key_was_lost_passes_with_the_new_key(ledger, verified, tmp_path):
    books = await march(ledger, keys=FolderKeyStore(tmp_path / "lost"))
    await april(books, keys=(keys := FolderKeyStore(tmp_path / "new")))
    path = await month_of(ledger.database, "2026-04", tmp_path / "april", await keys.load())
    verdict = verified(path, key=[tmp_path / "new" / "public.pem"])
    assert verdict.startswith("PASS: your key signs the statements of 2026-04")
    assert "changes to 2026-03, which your key did not sign" in verdict
    assert "the amounts up to 2026-03 rest on that close alone" in verdict
    await FolderKeyStore(tmp_path / "other").load_or_create()
    assert "did not sign its close" in verified(path, key=[tmp_path / "other" / "public.pem"])


async def test_a_month_that_is_closed_after_a_later_one_takes_no_snapshot(ledger):
    books = await march(ledger)
    await may(books, approval=Approval(allow_skip=True))
    for month in ("2026-04", "2026-06"):
        await books.close(month)
    taken = {month: bool(close.snapshot) for month, (close, _) in (await books.stored()).items()}
    assert taken == {"2026-03": True, "2026-05": True, "2026-04": False, "2026-06": True}


async def test_a_backlog_of_closes_takes_a_snapshot_at_its_first_and_last(ledger, monkeypatch):
    monkeypatch.setattr(close_publisher, "_BACKLOG_SNAPSHOT_BYTES", 0)
    books = await march(ledger)
    for month in ("2026-04", "2026-05"):
        await books.close(month, through=MAY + 31 * 24)
    stored = await books.stored()
    assert [bool(closing.close.snapshot) for closing in stored.values()] == [True, False, True]
    assert (await extents.of_month(ledger.database, "2026-05")).scope.base.month == "2026-03"


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "base"), [(0, "2026-03"), (1, "2026-03"), (2, None)])
async def test_a_month_of_an_unruly_log_is_proved_from_what_the_export_chooses(
    ledger, postgres, tmp_path, seed, base
):
    """Three days of March and two of April come before the first close, and two days after it."""
    before, whole = (unruly(seed, steps, at(APRIL - 72)) for steps in (620, 870))
    stories = Story("test"), Story("edge")
    for story in stories:
        story.epoch = ""  # No collector deposes it.
        card(story, "standard", rate("*", "1"), rate("*", "2", basis="guaranteed"))
        story.heartbeat(at(APRIL + 48))
    await ledger.log.append([*before, *stories[0].take(), *stories[1].take()])
    await close_publisher.close_month(ledger.database, ledger.log, "2026-03", "UTC", "sam")
    await ledger.log.append(whole[len(before) :])
    for story in stories:
        story.heartbeat(at(MAY))
        await ledger.tell(story)
    await close_publisher.close_month(ledger.database, ledger.log, "2026-04", "UTC", "sam")

    path = await month_of(ledger.database, "2026-04", tmp_path / "april")
    assert (await replayed(postgres, path)).problems == []
    assert base_of(path) == base


@pytest.mark.slow
async def test_an_auditor_exports_a_month_through_the_api_and_proves_it(
    postgres, api_server, tmp_path
):
    path = tmp_path / "april.jsonl.gz"
    async with served_ledger(postgres, api_server, tmp_path) as (ledger, service):
        await april(await march(ledger))
        export = "audit", "export", path, "--via=api"
        _, _, err = await service.cli(*export, "--month=2026-05", check=False)
        assert "2026-05 has not been closed" in err
        assert not path.exists()
        _, out, _ = await service.cli(*export, "--month=2026-04")
        assert "It begins with the snapshot of 2026-03." in out
        replay = "audit", "replay", path, "--", "usage", "-o=json"
        _, out, err = await service.cli(*replay, "--month=2026-04")
        assert "the amounts of 2026-04 follow from that snapshot and the events" in err
        assert json.loads(out)["rows"] == (await service.get("usage", month="2026-04"))["rows"]
        _, out, err = await service.cli(*replay, "--month=2026-03", check=False)
        assert (out, "it has usage only from 2026-03-31T00:00:00Z on" in err) == ("", True)
