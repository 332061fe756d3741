"""Each way of altering an archive is found, with its place; a replay proves the statements."""

import gzip
import json
import tracemalloc

import pytest

from queueledger.audit.archive import MAX_LINE_BYTES, Archive, verify_archive
from queueledger.audit.chain_check import heads_of
from queueledger.audit.replay import replay
from queueledger.audit.statement_differences import check_copy
from queueledger.audit.trusted_heads import parse_head, read_trusted_heads
from queueledger.billing import statement_documents
from queueledger.billing.close_computation import compute_closing
from queueledger.billing.close_publisher import close_month, messages
from queueledger.billing.statements import Closing, closes, statements_of
from queueledger.domain.accounting.events import Message, route
from queueledger.domain.errors import InputError, IntegrityError
from tests.audit.support import (
    billed_march,
    digest_of,
    execute,
    export,
    lines_of,
    new_database,
    rewrite,
)
from tests.support.story import PARTITIONS, Ledger, at

HOME = route("test", "ns", PARTITIONS)[0]


@pytest.fixture(scope="module")
async def march(postgres, tmp_path_factory):
    async with new_database(postgres) as database, Ledger.open(database.url) as ledger:
        await billed_march(ledger)
        async with database.snapshot() as connection:
            [close] = await closes(connection)
            closing = Closing(close, await statements_of(connection, close))
        return await export(database, tmp_path_factory.mktemp("archive") / "a.gz"), closing


@pytest.fixture
def lines(march):
    return lines_of(march[0])


def worker(lines):
    """The index of the event that starts the pod `worker`."""
    return next(n for n, line in enumerate(lines) if '"worker"' in line.get("event", ""))


def edit(lines, n):
    lines[n]["event"] = lines[n]["event"].replace('gpu":"2"', 'gpu":"1"')


def retime(lines, n):
    lines[n]["recordedMs"] -= 1


def remove(lines, n):
    del lines[n]


def reorder(lines, n):
    lines[n], lines[n + 1] = lines[n + 1], lines[n]


def reorder_and_renumber(lines, n):
    for field in ("event", "chain"):
        lines[n][field], lines[n + 1][field] = lines[n + 1][field], lines[n][field]


def truncate(lines, n):
    del lines[n:]


@pytest.mark.parametrize("alter", [edit, retime, remove, reorder, reorder_and_renumber, truncate])
def test_an_altered_event_is_named(lines, tmp_path, alter):
    verify_archive(rewrite(tmp_path / "a", lines))
    offset = lines[worker(lines)]["offset"]
    alter(lines, worker(lines))
    with pytest.raises(IntegrityError, match=f"^partition {HOME}, offset {offset} "):
        verify_archive(rewrite(tmp_path / "a", lines))


@pytest.mark.parametrize("alter", [edit, remove, reorder_and_renumber, truncate])
def test_a_recomputed_chain_holds_by_itself_but_not_against_a_statement(
    march, lines, tmp_path, alter
):
    anchors = heads_of(march[1].close.cut, "the statement")
    verify_archive(march[0], anchors)
    alter(lines, worker(lines))
    forged = rewrite(tmp_path / "a", lines, rechain=True)
    verify_archive(forged)
    with pytest.raises(IntegrityError, match=f"^partition {HOME}, offset .* the statement"):
        verify_archive(forged, anchors)


def test_a_file_cut_anywhere_is_refused(march, tmp_path):
    packed = march[0].read_bytes()
    for whole, step in ((packed, 19), (gzip.decompress(packed)[:-1], 131)):
        for length in (*range(0, len(whole), step), *range(len(whole) - 9, len(whole))):
            (tmp_path / "a").write_bytes(whole[:length])
            with pytest.raises(
                (IntegrityError, InputError), match=r"cut short|not a queueledger arch"
            ):
                verify_archive(tmp_path / "a")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"name,start\n", "not a queueledger archive"),
        (gzip.compress(b'{"format":"other","version":1}\n'), "not a queueledger archive"),
        (b"[" * 60_000, "not a queueledger archive"),
        (b'{"format":"queueledger-archive","version":3,"cut":7}\n', "version 3 .* upgrade"),
        (b'{"format":"queueledger-archive","version":1}\n', "header .* damaged"),
        (b"\x1f\x8b nonsense after the magic number", "damaged"),
    ],
    ids=range(6),
)
def test_other_files_are_named_for_what_they_are(tmp_path, content, cause):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        verify_archive(tmp_path / "a")


def test_an_unpacked_and_resaved_archive_is_the_same_but_a_longer_one_is_not(march, tmp_path):
    text = gzip.decompress(march[0].read_bytes())
    (tmp_path / "a").write_bytes(b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n \r\n"))
    assert verify_archive(tmp_path / "a") == verify_archive(march[0])
    (tmp_path / "a").write_bytes(text + text.splitlines()[-1])
    with pytest.raises(IntegrityError, match="goes on beyond the end"):
        verify_archive(tmp_path / "a")


def test_an_endless_line_takes_bounded_memory(lines, tmp_path):
    path = rewrite(tmp_path / "a", lines[:1])
    path.write_bytes(path.read_bytes() + gzip.compress(b" " * 2**24) * 64)
    tracemalloc.start()
    with pytest.raises(IntegrityError, match="longer than the limit"):
        verify_archive(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * MAX_LINE_BYTES


async def replayed(postgres, path):
    async with new_database(postgres) as scratch:
        with Archive.open(path) as archive:
            return await replay(archive, scratch)


async def test_closed_months_are_recomputed_at_their_cuts(postgres, ledger, tmp_path):
    story = await billed_march(ledger)
    story.pod(at(800), "ns", "late", phase="Succeeded", scheduled_at=at(1), finished_at=at(2))
    story.heartbeat(at(1500))
    await ledger.tell(story)
    await ledger.log.append([Message(2, b"", payload) for payload in (b"", b"\1" * 5_000_000)])
    await close_month(ledger.database, ledger.log, "2026-04", "UTC", "pat")
    digest, (march, april), flaws, *_ = await replayed(
        postgres, await export(ledger.database, tmp_path / "a")
    )
    assert (digest, flaws) == (await digest_of(ledger.database), [])
    assert (march.stated.total(), april.stated.total()) == ("22.50", "2.00")
    assert [line.type for line in april.stated.statements[0].lines] == ["correction"]

    def check(*proofs):
        (tmp_path / "copy").write_text(json.dumps(copy))
        return check_copy(read_trusted_heads(tmp_path / "copy"), [each.stated for each in proofs])

    copy = statement_documents.document(march.stated)
    assert check(march, april) == []
    copy["statements"][0]["lines"][0]["amount"] = "99.00"
    assert check(march) == ["speech, line 1: amount is 99.00, but the log gives 12.00"]
    assert "no close of 2026-03" in check(april)[0]


async def test_a_bill_from_an_edited_ledger_does_not_follow_from_the_log(
    postgres, ledger, tmp_path
):
    story = await billed_march(ledger)
    story.ran(at(750), at(752), "ns", "april")
    story.heartbeat(at(1500))
    await ledger.tell(story)
    await execute(
        ledger.database,
        f"UPDATE rollups SET resource_step = resource_step * 2,"
        f" resource_moment = resource_moment * 2 WHERE bucket >= {at(744)}",
    )
    async with ledger.database.snapshot() as connection:
        closing = await compute_closing(connection, "2026-04", "UTC")
    closing.close.id = "forged"
    await ledger.log.append(list(messages(closing)))
    flaws = (await replayed(postgres, await export(ledger.database, tmp_path / "a"))).problems
    assert any(
        "2026-04: vision, line 1: " in f and "8.00, but the log gives 4.00" in f for f in flaws
    )
    assert "the live ledger's digest was" in flaws[-1]
    assert not any(flaw.startswith("2026-03") for flaw in flaws)


async def test_an_incomplete_statement_spoils_only_its_month(postgres, ledger, tmp_path):
    story = await billed_march(ledger)
    story.ran(at(750), at(752), "ns", "april")
    story.heartbeat(at(1500))
    await ledger.tell(story)
    async with ledger.database.snapshot() as connection:
        april = await compute_closing(connection, "2026-04", "UTC")
    april.close.id = "april"
    await ledger.log.append(list(messages(april))[1:])
    _, [march], [flaw], *_ = await replayed(postgres, await export(ledger.database, tmp_path / "a"))
    assert (march.stated.close.month, march.differences) == ("2026-03", [])
    assert flaw.startswith("2026-04: ")
    assert "incomplete" in flaw


async def test_a_replay_finds_a_recomputed_chain_by_the_close_within(postgres, lines, tmp_path):
    retime(lines, worker(lines))
    flaws = (await replayed(postgres, rewrite(tmp_path / "a", lines, rechain=True))).problems
    assert len(flaws) == 1
    assert flaws[0].startswith(f"2026-03: partition {HOME}, offset ")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_statement_vouches_however_a_shell_saved_it(march, tmp_path, encoding):
    path = tmp_path / "statement.json"
    path.write_text(
        json.dumps(statement_documents.document(march[1]), indent=2), encoding, newline="\r\n"
    )
    assert read_trusted_heads(path).heads == heads_of(march[1].close.cut, str(path))


def test_what_cannot_vouch_is_refused(march, tmp_path):
    for content in ("statement,tenant\n", "[]", '{"cut": []}', '{"cut": [{"partition": 0}]}'):
        (tmp_path / "a").write_text(content)
        with pytest.raises(InputError, match="is not the JSON of"):
            read_trusted_heads(tmp_path / "a")
    with pytest.raises(InputError, match="PARTITION:SEQUENCE:HEAD"):
        parse_head("0:abc")
    with pytest.raises(IntegrityError, match="the log has only 4"):
        verify_archive(march[0], [parse_head(f"9:1:{'A' * 64}")])
