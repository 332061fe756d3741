"""Packing finished records changes no answer, and nothing that later events do."""

import asyncio
import random
import re
import time
import uuid
from compression import zstd

import pytest

from queueledger.audit import known_at as past
from queueledger.audit.known_at import known_at
from queueledger.audit.verification import verify_live
from queueledger.compaction.steps import compact
from queueledger.domain.accounting.facts import PodGroupFact
from queueledger.domain.accounting.records import decode_record
from queueledger.domain.instants import FOREVER
from queueledger.projector.folding import project
from queueledger.recovery.rebuild import rebuild
from queueledger.store import finished_records, job_waits, pod_queries, record_blocks
from queueledger.store.changed_objects import ChangedObject, changed_objects, ledger_version
from queueledger.store.database import driver_of
from queueledger.store.digest import table_digests
from queueledger.store.finished_records import all_records, pack_finished
from queueledger.store.job_queries import job_groups, job_holdings
from queueledger.store.known_names import is_recorded_namespace
from queueledger.store.partition_tables import PartitionTables
from queueledger.store.pod_queries import pods_within, stopped_pods
from queueledger.store.usage_queries import UsageQuery
from tests.audit.support import digest_of, execute, new_database, record, unruly
from tests.simulation import accounting
from tests.support.story import PARTITIONS, Ledger, Story, at


@pytest.fixture
def small_blocks(monkeypatch):
    """So that a short log makes several blocks, steps and batches."""
    monkeypatch.setattr(record_blocks, "BLOCK_RECORDS", 4)
    monkeypatch.setattr(finished_records, "STEP_RECORDS", 9)
    monkeypatch.setattr(job_waits, "_HOLDINGS_AT_ONCE", 7)
    monkeypatch.setattr(pod_queries, "_BYTES_AT_ONCE", 20_000)


@pytest.fixture
async def plain(postgres):
    """A second ledger, which is never packed."""
    async with new_database(postgres) as database, Ledger.open(database.url) as opened:
        yield opened


async def pack(ledger, before=FOREVER):
    total = 0
    while count := await pack_finished(ledger.database, before):
        total += count
    return total


async def answers(connection):
    driver = await driver_of(connection)
    query = UsageQuery([at(5), at(30), at(999)], ["namespace", "queue"], {"basis": ["allocated"]})
    found = [
        await table_digests(connection),
        [each async for batch in job_waits.waits(connection, query) for each in batch],
        [each async for batch in pods_within(connection, query) for each in batch],
    ]
    for partition in range(PARTITIONS):
        batches = all_records(driver, partition, at(20))
        records = [decode_record(each) async for batch in batches for each in batch]
        found.append(sorted(records, key=lambda each: each.key))
    for namespace, job in (("a", "job-0"), ("b", "job-1"), ("c", "job-2")):
        found += [
            await job_groups(connection, namespace, job),
            sorted(await job_holdings(connection, namespace, job, [], None), key=repr),
            await stopped_pods(connection, namespace, [("test", job), ("edge", job)], 2),
        ]
    return found


async def answers_of(ledger):
    async with ledger.database.snapshot() as connection:
        return await answers(connection)


def disordered(seed):
    """Pods come at once, and what they depend on lags behind."""
    lags = {b'"Namespace"': 200, b'"PodGroup"': 90, b'"NodeClass"': 130, b'"ResourceClaim"': 60}

    def arrival(numbered):
        number, message = numbered
        return number + sum(lag for kind, lag in lags.items() if kind in message.payload)

    # Without the changes of collector, after which the late events would be ignored.
    messages = [
        each._replace(payload=re.sub(rb'"epoch":"\d+"', b'"epoch":"1"', each.payload))
        for each in unruly(seed, 330)
    ]
    return [message for _, message in sorted(enumerate(messages), key=arrival)]


@pytest.mark.parametrize("seed", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 3, 4))])
async def test_packing_between_batches_changes_nothing_now_or_in_the_past(
    ledger, plain, small_blocks, monkeypatch, seed
):
    monkeypatch.setattr(past, "_UNDO_COST", 0)
    chance, messages, pasts, packed = random.Random(seed), disordered(seed), {}, 0
    for number, start in enumerate(range(0, len(messages), 45)):
        for each in (ledger, plain):
            await record(each, messages[start : start + 45], at(1000) + number)
        packed += await pack(ledger, chance.choice([FOREVER, FOREVER, at(chance.randrange(60))]))
        if number % 6 == 5:
            pasts[at(1000) + number] = await answers_of(plain)
    assert await answers_of(ledger) == await answers_of(plain)
    [(in_blocks,)] = await ledger.query("SELECT sum(record_count) FROM record_blocks")
    assert packed > in_blocks > 30, "late events took some out again"
    for second, expected in pasts.items():
        async with known_at(ledger.database, second) as known:
            assert await answers(known.ledger) == expected


@pytest.mark.parametrize(
    "seed", [13, *(pytest.param(n, marks=pytest.mark.slow) for n in range(12))]
)
async def test_the_simulated_faults_give_the_same_records(ledger, small_blocks, seed):
    run, chance = accounting.Run(seed), random.Random(seed)
    await asyncio.to_thread(run.play)
    for number, entries in enumerate(run.log.entries):
        while entries:
            size = chance.choice([3, 10, 30])
            async with ledger.database.writing() as driver:
                store = PartitionTables(driver, number)
                await project(store, await store.lock(), entries[:size])
            entries = entries[size:]
            await pack(ledger)
    async with ledger.database.writing() as driver:
        for number, partition in enumerate(run.partitions):
            stored = [each async for batch in all_records(driver, number, 0) for each in batch]
            assert sorted(stored) == sorted(row[-1] for row in partition.records.values())
    assert await ledger.query("SELECT count(*) > 0 FROM record_blocks") == [(True,)]


def finished(story, name, start=1, namespace="ns", **fields):
    story.ran(at(start), at(start + 1), namespace, name, **fields)
    over = {"phase": "Succeeded", "scheduled_at": at(start), "finished_at": at(start + 1)}
    story.pod(at(start + 1), namespace, name, **{**over, **fields}, removed=True)


def late_namespace(story):
    story.namespace(at(0), "ns", "vision")


def late_group(story):
    story.group(at(0), "ns", "job", "research")


def late_node(story):
    story.node(at(0), "node-1", node_class="H100")


def restored_pod(story):
    story.listing = 2
    story.pod(at(5), "ns", "one", group="job", scheduled_at=at(1), since=at(4))


@pytest.mark.parametrize("late", [late_namespace, late_group, late_node, restored_pod])
async def test_a_late_event_reaches_packed_pods(ledger, plain, late):
    story = Story()
    for name in ("one", "two"):
        finished(story, name, group="job")
    first = story.take()
    late(story)
    await ledger.log.append(first)
    assert await pack(ledger) == 2
    before = (
        await ledger.gpu_hours(),
        await ledger.gpu_hours("queue"),
        await ledger.gpu_hours("node_class"),
    )
    await ledger.log.append(story.messages)
    await plain.log.append([*first, *story.messages])
    assert await digest_of(ledger.database) == await digest_of(plain.database)
    assert before != (
        await ledger.gpu_hours(),
        await ledger.gpu_hours("queue"),
        await ledger.gpu_hours("node_class"),
    )


async def test_a_repeated_event_leaves_its_record_packed(ledger):
    story = Story()
    finished(story, "one")
    await ledger.log.append(story.messages)
    await pack(ledger)
    await ledger.log.append(story.messages[:1])
    assert await ledger.query("SELECT count(*) FROM records") == [(0,)]
    assert await ledger.gpu_hours() == {"ns": 1}
    async with ledger.database.snapshot() as connection:
        assert await is_recorded_namespace(connection, "ns")


async def test_only_what_was_removed_before_the_instant_is_packed(ledger):
    story = Story()
    finished(story, "early")
    finished(story, "later", 5)
    story.ran(at(0), at(1), "ns", "not-removed")
    story.namespace(at(1), "gone", removed=True)
    await ledger.tell(story)
    assert await pack(ledger, at(6)) == 1
    assert await pack(ledger) == 1
    assert await ledger.query("SELECT kind FROM records ORDER BY 1") == [("Namespace",), ("Pod",)]


async def test_a_quiet_namespace_has_few_blocks(ledger):
    story = Story()
    for number in range(20):
        finished(story, f"pod-{number}", number)
    await ledger.tell(story)
    for number in range(20):
        assert await pack(ledger, at(number + 1) + 1) == 1
    assert await ledger.query("SELECT record_count FROM record_blocks ORDER BY 1") == [
        (2,),
        (5,),
        (13,),
    ]


async def test_large_records_are_packed_and_loaded_within_bounds(ledger, monkeypatch):
    monkeypatch.setattr(record_blocks, "BLOCK_BYTES", 100)
    monkeypatch.setattr(finished_records, "STEP_BYTES", 100)
    story = Story()
    for name in "abc":
        finished(story, name)
    await ledger.tell(story)
    assert [await pack_finished(ledger.database, FOREVER) for _ in range(4)] == [1, 1, 1, 0]
    keys = [("test", f"Pod-ns-{name}") for name in "abcd"]
    async with ledger.database.writing() as driver:
        records, _, rest = await PartitionTables(driver, 0).load_within(keys, 100)
    assert len(records) == 1
    assert sorted([records[0].key, *rest]) == keys[:3]


async def test_a_job_is_found_by_its_packed_group_and_pods(ledger):
    story = Story()
    group = f"train-{uuid.UUID(int=1)}"
    for removed in (False, True):
        story.see(at(9 * removed), "ns", group, PodGroupFact("q", job="train"), removed=removed)
        idle = PodGroupFact("q", job="idle")
        story.see(at(9 * removed), "ns", f"idle-{uuid.UUID(int=2)}", idle, removed=removed)
    for number, reason in enumerate(["evicted", "completed", "failed", "preempted"], 1):
        finished(story, reason, number, group=group, end_reason=reason)
    await ledger.tell(story)
    assert await pack(ledger) == 6
    query = UsageQuery([at(0), at(10)], [], {"basis": ["allocated"]})
    async with ledger.database.snapshot() as connection:
        assert [each.job for each in await job_groups(connection, "ns", "idle")] == ["idle"]
        held = await job_holdings(connection, "ns", "train", [], None)
        assert [each.group for each in held] == [group] * 4
        stopped = await stopped_pods(connection, "ns", [("test", group)], 2)
        assert [each.name for each in stopped] == ["preempted", "failed"]
        assert await job_waits.each_wait(connection, query) == [([3600],)]


async def test_a_group_created_after_a_pod_had_gone_has_no_wait_from_it(ledger):
    story = Story()
    finished(story, "orphan", group="job")
    story.group(at(5), "ns", "job")
    finished(story, "member", 7, group="job")
    await ledger.tell(story)
    query = UsageQuery([at(0), at(10)], [], {"basis": ["allocated"]})
    for _ in ("in rows", "packed"):
        async with ledger.database.snapshot() as connection:
            assert await job_waits.each_wait(connection, query) == [([7200],)]
        await pack(ledger)


async def test_compaction_packs_what_has_rested_and_on_request_everything(ledger):
    story, now = Story(), int(time.time())
    finished(story, "old")
    story.pod(now - 60, "ns", "recent", removed=True)
    await ledger.tell(story)
    for whole, rows in ((False, 1), (True, 0)):
        async with ledger.database.session() as holder:
            await compact(ledger.database, holder, whole=whole)
        assert await ledger.query("SELECT count(*) FROM records") == [(rows,)]


async def test_the_index_of_queues_hears_of_a_group_that_a_listing_ended(ledger):
    story = Story()
    story.group(at(0), "ns", "job")
    await ledger.tell(story)
    async with ledger.database.writing() as driver:
        old = await ledger_version(driver)
    story.listing = 2
    story.relisted(at(2), "PodGroup", [], since=at(1))
    await ledger.tell(story)
    assert await pack(ledger) == 1
    async with ledger.database.writing() as driver:
        changed = await changed_objects(driver, "test", old, await ledger_version(driver), 100)
    assert changed == {ChangedObject("PodGroup", "ns", "job", "PodGroup-ns-job")}


async def test_verify_catches_any_change_to_a_block_and_rebuild_packs_again(ledger):
    story = Story()
    for name, start in (("one", 1), ("two", 1), ("recent", 9)):
        finished(story, name, start)
    await ledger.tell(story)
    await pack(ledger, at(5))
    digest = await digest_of(ledger.database)
    assert (await verify_live(ledger.database, None)).problems == []
    await execute(ledger.database, "CREATE TABLE kept AS TABLE record_blocks")
    [(partition, data)] = await ledger.query("SELECT partition, data FROM record_blocks")
    one, two = zstd.decompress(data).split(b"\n")

    async def problem(statement=None, records=()):
        if statement:
            await execute(ledger.database, statement)
        async with ledger.database.writing() as driver:
            blocks = record_blocks.encode_blocks(partition, record_blocks.outlined(records))
            columns = record_blocks.BLOCK_COLUMNS
            await driver.copy_records_to_table("record_blocks", records=blocks, columns=columns)
        try:
            assert await digest_of(ledger.database) != digest
        except record_blocks.UnreadableRowError as error:
            found = str(error)
        else:
            [found] = (await verify_live(ledger.database, None)).problems
        await execute(
            ledger.database, "DELETE FROM record_blocks; INSERT INTO record_blocks TABLE kept"
        )
        return found

    altered = [one.replace(b'"version":', b'"version":1'), two]
    found = await problem("DELETE FROM record_blocks", altered)
    assert found.startswith(f"partition {partition}, offset 2 ")
    assert "records has a row that does not follow" in found
    assert "records lacks a row" in await problem("DELETE FROM record_blocks", [one])
    assert "records has a row that does not follow" in await problem(records=[two])
    for edit in (
        *("keys = keys[2:]", "namespace = 'other'", "partition = partition + 1", "data = 'x'"),
        *(f"{name} = {name} + 1" for name in ("first_created", "last_seen", "record_count")),
    ):
        assert "record_blocks holds a row" in await problem(f"UPDATE record_blocks SET {edit}")

    await execute(ledger.database, "UPDATE record_blocks SET data = 'x'")
    [found] = (await verify_live(ledger.database, None)).problems
    assert "record_blocks holds a row" in found
    await rebuild(ledger.database)
    assert await digest_of(ledger.database) == digest
    assert await ledger.query("SELECT record_count FROM record_blocks") == [(2,)]
    assert await pack(ledger) == 1
