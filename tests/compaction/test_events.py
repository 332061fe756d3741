"""Packing events into blocks changes nothing that can be read from the log."""

import asyncio
import random
from compression import zstd
from datetime import UTC, datetime

import pytest

from queueledger.audit.history import Subject, history
from queueledger.audit.verification import verify_live
from queueledger.compaction.schedule import keep_compacting
from queueledger.compaction.steps import compact
from queueledger.domain.accounting.events import Entry, Heartbeat, route, write_event
from queueledger.domain.errors import IntegrityError
from queueledger.domain.instants import DAY
from queueledger.recovery.rebuild import rebuild
from queueledger.store import event_blocks
from queueledger.store.database import driver_of, scans
from queueledger.store.event_packing import pack_events
from queueledger.store.event_repairs import entries_not_stored, set_offsets
from queueledger.store.events import append, cut_known_at, events_at, page_after, positions
from queueledger.store.subject_events import Selection, count_events, locate, selected_events
from tests.audit.support import billed_march, digest_of, execute, export, record, unruly
from tests.support.story import MARCH, PARTITIONS, at
from tests.support.waiting import eventually

HOME = route("test", "ns", PARTITIONS)[0]


async def flaws(ledger):
    return (await verify_live(ledger.database, None)).problems


async def rows_left(ledger):
    return (await ledger.query("SELECT count(*) FROM events"))[0][0]


async def pack(ledger, partition, through, whole=True):
    async for _ in pack_events(ledger.database, partition, through, whole=whole):
        pass


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(event_blocks, "BLOCK_BYTES", 4000)


@pytest.mark.parametrize("seed", [1, 2])
async def test_every_way_of_reading_agrees_with_the_rows(ledger, small_blocks, seed):
    rng, messages = random.Random(seed), unruly(seed, 300)
    for start in range(0, len(messages), 100):
        # Writers' clocks differ.
        await record(ledger, messages[start : start + 100], at(1000) + start + rng.randrange(250))
    log = await ledger.events()
    assert await rows_left(ledger) == len(log) == len(messages)
    subjects = sorted({event.subject for event in log} - {None})
    selections = [Selection.of(rng.sample(subjects, 3)), Selection.under("Pod")]
    selections.append(Selection.under(rng.choice(subjects).rpartition("/")[0]))
    given = [*(event.entry for event in log if event.partition == HOME), Entry(0, 5, b"other")]

    async def everything():
        async with ledger.database.snapshot() as connection:
            driver, found = await driver_of(connection), [await ledger.events()]
            for selection in selections:
                found += [e async for page in selected_events(driver, selection) for e in page]
                found.append(await count_events(driver, selection, 50))
            for second in range(at(1000), at(1000) + 1000, 90):
                found.append(await cut_known_at(driver, second))
            found.append(await page_after(driver, HOME, 17, 31))
            found.append(sorted(await events_at(driver, HOME, [0, 1, 30, 31, 90, 10**6])))
            found.append(await entries_not_stored(driver, HOME, given))
            batches = history(connection, Subject.parse("pods"))
            changes = [change async for batch in batches for change in batch]
            return [*found, sorted((c.transition.version.stored, c.fields) for c in changes)]

    expected, digest = await everything(), await digest_of(ledger.database)
    await pack(ledger, HOME, 40)
    assert 0 < await rows_left(ledger) < len(log)
    assert await everything() == expected
    await ledger.compact()
    assert await rows_left(ledger) == 0
    assert await everything() == expected
    assert (await digest_of(ledger.database), await flaws(ledger)) == (digest, [])


async def test_a_page_has_no_hole_among_rows_and_many_small_blocks(ledger, monkeypatch):
    monkeypatch.setattr(event_blocks, "BLOCK_BYTES", 1)
    async with ledger.database.writing() as driver:
        position = (await positions(driver))[0]
        for size in (3, 210, 2, 200, 1):
            entries = [Entry(position.next_offset + n, 1, b"{}") for n in range(size)]
            position = await append(driver, 0, position, entries, [None] * size)
        await driver.execute("UPDATE partitions SET sequence = 416 WHERE partition = 0")
        await set_offsets(driver, 0, {2: 1000, 5: 2000})
    events = await ledger.events()
    assert [event.sequence for event in events] == list(range(1, 417))
    assert [event.offset for event in events[:6]] == [0, 1000, 2, 3, 2000, 5]


async def test_the_service_packs_full_blocks_while_events_arrive(ledger, small_blocks):
    messages = unruly(3, 200)
    tasks = [asyncio.create_task(keep_compacting(ledger.database, 0.01)) for _ in range(2)]
    try:
        for start in range(0, len(messages), 40):
            await ledger.log.append(messages[start : start + 40])

        async def only_the_newest_are_rows():
            return await rows_left(ledger) <= 20 * PARTITIONS

        await eventually(only_the_newest_are_rows)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    assert await rows_left(ledger) > 0
    assert sorted(e.payload for e in await ledger.events()) == sorted(m.payload for m in messages)
    assert await flaws(ledger) == []


async def test_rows_that_fill_no_block_are_not_written_to(ledger):
    await ledger.log.append(unruly(3, 40))
    before = await ledger.query("SELECT xmax::text FROM events")
    async with ledger.database.session() as holder:
        await compact(ledger.database, holder, whole=False)
    assert await ledger.query("SELECT xmax::text FROM events") == before != []


@pytest.mark.parametrize("others", ["on", "off"])
async def test_a_search_for_many_subjects_does_not_read_every_block(ledger, others):
    await ledger.query(
        "INSERT INTO event_blocks SELECT n, n, 0, 0, 0, 0, '', '', ARRAY[-1, -2 - n % 20, n], ''"
        " FROM generate_series(1, 3000) AS n"
    )
    await ledger.query("ANALYZE event_blocks")
    selection = Selection.of([f"Pod/ns/{number}" for number in range(200)])
    read = "SELECT seq_tup_read FROM pg_stat_xact_user_tables WHERE relname = 'event_blocks'"
    async with ledger.database.snapshot() as connection:
        driver = await driver_of(connection)
        await driver.execute(scans(others))
        before = await driver.fetchval(read)
        assert [batch async for batch in locate(driver, selection, through={0: 3000})] == []
        assert await driver.fetchval(read) == before
        for name in ("enable_seqscan", "enable_bitmapscan"):
            assert await driver.fetchval(f"SHOW {name}") == others


async def test_an_edited_row_is_not_packed_and_is_still_named(ledger):
    await billed_march(ledger)
    await execute(
        ledger.database,
        f"UPDATE events SET payload = payload || ' ' WHERE partition = {HOME} AND sequence = 2",
    )
    before = await flaws(ledger)
    await ledger.compact()
    assert await rows_left(ledger) == 1
    assert await flaws(ledger) == before != []


async def test_a_damaged_block_is_named_and_repaired_from_an_archive(ledger, tmp_path):
    await billed_march(ledger)
    await ledger.compact()
    archive, log = await export(ledger.database, tmp_path / "a"), await ledger.events()
    where = f"WHERE partition = {HOME}"
    [(contents,)] = await ledger.query(f"SELECT contents FROM event_blocks {where}")
    edited = zstd.compress(zstd.decompress(contents).replace(b'"worker"', b'"walker"'))
    for damage in (f"contents = '\\x{edited.hex()}'", "contents = 'x'", "latest_ms = 1"):
        await execute(ledger.database, f"UPDATE event_blocks SET {damage} {where}")
        [flaw] = await flaws(ledger)
        assert flaw.startswith(f"partition {HOME}, events 1 to ")
        with pytest.raises(IntegrityError, match="edited or damaged"):
            await rebuild(ledger.database)
        await rebuild(ledger.database, archive)
        assert await ledger.events() == log
        await ledger.compact()

    await execute(ledger.database, f"UPDATE event_blocks SET subject_keys = '{{}}' {where}")
    assert "filed under the wrong object" in (await flaws(ledger))[0]
    await rebuild(ledger.database)
    assert await ledger.events() == log


async def test_an_idle_day_takes_under_half_a_megabyte(ledger):
    rng, entries = random.Random(1), []
    for number in range(DAY // 10):
        now = MARCH + 10 * number + rng.random()
        time, epoch = datetime.fromtimestamp(now, UTC), f"{MARCH}000"
        beat = Heartbeat(int(now) - rng.randrange(5))
        payload = write_event(beat, id=f"{epoch}-{4 * number}", cluster="c", time=time, epoch=epoch)
        entries.append(Entry(2 * number, int(now * 1000) + rng.randrange(9), payload))
    async with ledger.database.writing() as driver:
        position = (await positions(driver))[0]
        for start in range(0, len(entries), 180):
            position = await append(driver, 0, position, entries[start : start + 180], [None] * 180)
    await pack(ledger, 0, len(entries))
    [(size,)] = await ledger.query("SELECT sum(pg_column_size(b.*)) FROM event_blocks AS b")
    assert size * 4 < 500_000
