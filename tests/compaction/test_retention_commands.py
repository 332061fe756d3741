"""Retention as an administrator runs it, with Kafka."""

import asyncio
from contextlib import asynccontextmanager
from unittest.mock import AsyncMock, patch

import pytest

from queueledger.audit.verification import verify_live
from queueledger.compaction import schedule
from queueledger.compaction.retention import Outcome, Retention
from queueledger.domain.errors import FatalError, InputError
from queueledger.eventlog import topic_replacement, truncation
from queueledger.eventlog.interface import LogError
from queueledger.eventlog.kafka_writer import KafkaLog
from queueledger.eventlog.partition_reader import topic_entries
from queueledger.eventlog.topic import Topic
from queueledger.projector.kafka_consumer import run_projector
from queueledger.recovery.rebuild import rebuild
from queueledger.recovery.topic_restore import restore_topic
from queueledger.settings import Settings
from queueledger.store.events import positions
from queueledger.store.partitions import Feed
from tests.audit.support import digest_of, export, new_database
from tests.compaction.expiring import (
    APRIL,
    EXPIRING,
    JUNE,
    MAY,
    OldBooks,
    everything_in,
    names_in,
    unpacked,
)
from tests.support.commands import run
from tests.support.service import PROGRAM, Service
from tests.support.story import PARTITIONS, Ledger, at
from tests.support.waiting import eventually


class KafkaLedger(Ledger):
    async def tell(self, story):
        offsets = await self.log.append(story.take())

        async def is_projected():
            async with self.database.writing() as driver:
                ends = await positions(driver)
            return all(ends[each].next_offset > offset for each, offset in offsets.items())

        await eventually(is_projected, seconds=60)


@asynccontextmanager
async def empty(postgres, topic):
    async with new_database(postgres) as new, KafkaLedger.open(new.url, Feed.KAFKA) as ledger:
        ledger.log = KafkaLog(topic)
        yield ledger


@asynccontextmanager
async def projecting(ledger):
    task = asyncio.create_task(run_projector(ledger.log.topic, ledger.database))
    try:
        yield
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


async def names_in_topic(topic):
    entries = [each for number in range(PARTITIONS) async for each in topic_entries(topic, number)]
    return names_in(unpacked([entry.payload for entry in entries]))


async def march_is_due(ledger, folder):
    """April is closed today."""
    books = OldBooks(ledger, folder, topic=ledger.log.topic)
    books.tell_march()
    await books.close_at("2026-03", APRIL)
    books.tell_april()
    await books.close("2026-04", through=MAY + 2, keys=books.keys)
    return books


@pytest.mark.slow
async def test_compact_expires_a_month_and_every_command_holds(
    postgres, kafka, topic, api_server, tmp_path
):
    topic = Topic(kafka.bootstrap, topic, PARTITIONS)
    async with empty(postgres, topic) as ledger:
        async with projecting(ledger):
            books = await march_is_due(ledger, tmp_path)
            stores = {"kafka_bootstrap": kafka.bootstrap, "kafka_topic": topic.name}
            stores |= {"database_url": ledger.database.url, "signing_key_dir": tmp_path / "keys"}
            retention = "--retention-months", "1", "--archive-dir", str(books.archives)
            async with Service(api_server, tmp_path, roles=["api"], **stores) as service:

                async def answers():
                    usage = await service.cli_json("usage", "--month", "2026-03", "--by", "queue")
                    statement = await service.cli("statement", "2026-03", "-o", "json")
                    return usage["rows"], usage["total"], statement[1]

                before = await answers()
                (tmp_path / "march.json").write_text(before[2])
                assert await names_in_topic(topic) == list(EXPIRING)
                _, out, _ = await service.cli("compact", *retention)
                assert out.startswith("The months up to 2026-03 have expired: ")
                assert await names_in_topic(topic) == names_in(await everything_in(ledger)) == []
                assert await answers() == before
                for question in ("usage --month 2026-03 --by user", "state --at 2026-03-05"):
                    status, _, err = await service.cli(*question.split(), check=False)
                    assert status
                    assert "kept only from 2026-04-01T00:00:00Z. The archive start-to-" in err
                _, out, err = await service.cli("history", "pod/a/long")
                assert ("carried forward" in out, "have expired" in err) == (True, True)
                _, out, _ = await service.cli(
                    "audit", "verify", "--against", tmp_path / "march.json"
                )
                assert "signs the statements of 2026-03, 2026-04" in out
                await service.cli("audit", "export", tmp_path / "later.gz", "--via", "api")
                [archive] = books.archives.glob("*.jsonl.gz")
                _, out, _ = await service.cli("audit", "verify", archive, tmp_path / "later.gz")
                assert "the 2 archives join" in out
                assert "already holds" in (await service.cli("rebuild", "--topic"))[1]

        digest = await digest_of(ledger.database)
        await topic_replacement.delete(topic, topic.name)
        await service.cli("rebuild", "--topic")
        await service.cli("rebuild")
        assert await digest_of(ledger.database) == digest
        assert (await verify_live(ledger.database, topic)).problems == []

    async with empty(postgres, topic) as lost:
        with pytest.raises(FatalError, match="rebuild --from kafka"):
            await run_projector(topic, lost.database)
        with pytest.raises(InputError, match="give --archive-dir with the file 2026-03-"):
            await rebuild(lost.database, topic)
        service.env["QUEUELEDGER_DATABASE_URL"] = lost.database.url
        await service.cli("rebuild", "--from", "kafka", "--archive-dir", str(books.archives))
        assert await digest_of(lost.database) == digest


@pytest.mark.slow
async def test_a_database_from_before_an_expiry(postgres, kafka, topic, tmp_path):
    topic = Topic(kafka.bootstrap, topic, PARTITIONS)
    async with empty(postgres, topic) as ledger, projecting(ledger):
        books = OldBooks(ledger, tmp_path, topic=topic)
        books.tell_march()
        await ledger.tell(books)
        too_old = await export(ledger.database, tmp_path / "too-old")
        await books.close_at("2026-03", APRIL)
        recent = await export(ledger.database, tmp_path / "recent")
        checksums = await ledger.query("TABLE usage_checksums")
        await books.expire(MAY + 3)
        totals = await books.totals()

    async with empty(postgres, topic) as books.ledger:
        await rebuild(books.ledger.database, too_old)
        with pytest.raises(InputError, match="the database is older than the close of 2026-03"):
            await restore_topic(books.ledger.database, topic, "test", force=True)
        await rebuild(books.ledger.database, topic, archive_dir=books.archives)
        assert await books.totals() == totals

    async with empty(postgres, topic) as books.ledger:
        database = books.ledger.database
        await rebuild(database, recent)
        async with database.writing() as driver:
            # As a backup has them. After a rebuild alone, the month would wait for a close.
            await driver.execute("DELETE FROM usage_checksums")
            await driver.copy_records_to_table("usage_checksums", records=map(tuple, checksums))
        async with projecting(books.ledger):
            await books.close_at("2026-04", MAY)
            assert (await verify_live(database, topic)).problems == []
            assert (await restore_topic(database, topic, "test")).was_whole
            assert (await books.expire(MAY + 3)).expired
        assert await books.totals() == totals
        assert names_in(await everything_in(books.ledger)) == []


@pytest.mark.slow
@pytest.mark.parametrize("forgotten", [range(PARTITIONS), [0], [1, 2]], ids=str)
async def test_a_broker_that_forgets_a_deletion(postgres, kafka, topic, tmp_path, forgotten):
    """The opening that fits those records is gone, and they must not stay."""
    topic, delete = Topic(kafka.bootstrap, topic, PARTITIONS), truncation._delete

    async def delete_some(topic, before):
        if kept := {at: offset for at, offset in before.items() if at not in forgotten}:
            await delete(topic, kept)

    async def april_pods():
        entries = [each for at in range(PARTITIONS) async for each in topic_entries(topic, at)]
        return sum(b'"name":"april-pod"' in entry.payload for entry in entries)

    async with empty(postgres, topic) as ledger, projecting(ledger):
        books = await OldBooks(ledger, tmp_path, topic=topic).two_months()
        await books.expire(MAY + 3)
        with patch.object(truncation, "_delete", delete_some):
            assert (await books.expire(JUNE + 99)).expired.expiry.month == "2026-04"
        totals = await books.totals()

    async with empty(postgres, topic) as books.ledger:
        await rebuild(books.ledger.database, topic, archive_dir=books.archives)
        assert await books.totals() == totals
        assert (await verify_live(books.ledger.database, topic)).problems == []
        assert await april_pods() or len(forgotten) < PARTITIONS
        await books.expire(JUNE + 99)
        assert await april_pods() == 0


_KILLED_AT = """
import os, signal, sys
from queueledger.cli.main import main
from queueledger.compaction import expiry
from queueledger.opening import files
from queueledger.store.shadow_schema import ShadowSchema

owner, name = eval(sys.argv.pop(1)), sys.argv.pop(1)
step = getattr(owner, name)

async def and_die(*arguments, **options):
    await step(*arguments, **options)
    os.kill(os.getpid(), signal.SIGKILL)

setattr(owner, name, and_die)
main()
"""


@pytest.mark.slow
async def test_kill_9_after_each_step_loses_nothing(postgres, kafka, topic, api_server, tmp_path):
    topic = Topic(kafka.bootstrap, topic, PARTITIONS)
    async with empty(postgres, topic) as ledger, projecting(ledger):
        books = await march_is_due(ledger, tmp_path)
        totals, statements = await books.totals(), await books.stored()
        stores = {"kafka_bootstrap": kafka.bootstrap, "kafka_topic": topic.name}
        stores |= {"database_url": ledger.database.url, "compaction_seconds": 1}
        service = Service(api_server, tmp_path, roles=["api"], **stores, **books.options)
        for step in (
            ("expiry._ShorterLedger", "carry_totals"),
            ("files.ArchiveFolder", "_write"),
            ("expiry.Expiry", "_keep_opening"),
            ("expiry.Expiry", "_until_projected"),
            ("expiry", "delete_before"),
            ("ShadowSchema", "switch"),
        ):
            python = PROGRAM.with_name("python")
            await run(python, "-c", _KILLED_AT, *step, "compact", env=service.env, check=False)
            assert len(await ledger.gpu_hours("pod", end=at(100))) == 43
        assert await names_in_topic(topic) == []

        async def has_expired():
            return "The months up to 2026-03 have expired" in service.log.read_text()

        async with service:
            await eventually(has_expired, seconds=120)
        assert (await books.totals(), await books.stored()) == (totals, statements)
        assert names_in(await everything_in(ledger)) == []
        assert sorted(path.suffix for path in books.archives.iterdir()) == [".gz", ".zst"]
        assert (await verify_live(ledger.database, topic)).problems == []


@pytest.mark.slow
async def test_looking_for_a_forgotten_deletion_takes_one_connection(
    postgres, kafka, topic, tmp_path
):
    topic = Topic(kafka.bootstrap, topic, PARTITIONS)
    async with empty(postgres, topic) as ledger:
        async with projecting(ledger):
            books = await march_is_due(ledger, tmp_path)
            with patch.object(truncation, "_delete", AsyncMock()):
                assert (await books.expire(MAY + 3)).expired
        retention = Retention(Settings(**books.options), ledger.database, ledger.log, topic)
        with patch.object(truncation, "_delete", side_effect=LogError("down")):
            await retention.run()
        assert await names_in_topic(topic) == list(EXPIRING)
        await retention.run()
        assert await names_in_topic(topic) == []
        await retention.run()
        with patch.object(Topic, "consumer", autospec=True, side_effect=Topic.consumer) as opened:
            await retention.run()
        assert opened.call_count == 1


@pytest.mark.slow
async def test_compact_packs_although_the_expiry_fails(ledger, api_server, tmp_path):
    books = await OldBooks(ledger, tmp_path).two_months()
    options = books.options | {"archive_dir": tmp_path / "unmounted"}
    service = Service(api_server, tmp_path, database_url=ledger.database.url, **options)
    status, out, err = await service.cli("compact", check=False)
    assert (status != 0, "does not exist" in err, "now takes" in out) == (True, True, True)
    assert await ledger.query("SELECT count(*) FROM events") == [(0,)]


async def test_a_month_expires_although_the_services_packing_fails(ledger, monkeypatch):
    monkeypatch.setattr(schedule, "compact", AsyncMock(side_effect=OSError("a damaged row")))
    asked = asyncio.Event()
    retention = AsyncMock(**{"run.side_effect": lambda _: asked.set() or Outcome()})
    task = asyncio.create_task(schedule.keep_compacting(ledger.database, 0.01, retention))
    try:
        assert await asyncio.wait_for(asked.wait(), 5)
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
