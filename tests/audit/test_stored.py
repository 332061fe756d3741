"""What earlier versions stored still opens, and still gives the same bill."""

import json
from base64 import b64decode
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from alembic import command

from queueledger.audit.archive import Archive
from queueledger.audit.history import Subject, history
from queueledger.audit.logged_closes import LoggedCloses
from queueledger.audit.replay import replay
from queueledger.audit.statement_differences import check_copy
from queueledger.audit.summaries import quarantine_document
from queueledger.audit.trusted_heads import read_trusted_heads
from queueledger.audit.verdict import Evidence, judge_replay
from queueledger.audit.verification import verify_live
from queueledger.billing import statement_documents
from queueledger.billing.importing.catalog import list_imports
from queueledger.domain.accounting.events import Message
from queueledger.eventlog.kafka_writer import producing, send
from queueledger.eventlog.topic import Topic
from queueledger.recovery.rebuild import rebuild
from queueledger.store import migration
from queueledger.store.database import Database
from queueledger.store.partitions import Feed
from tests.support.books import Books
from tests.support.story import PARTITIONS, Ledger

SETS = sorted(path.parent for path in Path(__file__).with_name("stored").glob("*/statement.json"))
pytestmark = pytest.mark.parametrize("stored", SETS, ids=lambda folder: folder.name)


def lines_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


async def assert_it_is_the_stored_march(database, stored):
    assert await Ledger(database).gpu_hours() == {"vision": 6, "speech": 6}
    voucher = read_trusted_heads(stored / "statement.json")
    closings = await Books(Ledger(database)).stored()
    statement, *later = map(statement_documents.document, closings.values())
    assert later == [json.loads(p.read_text()) for p in sorted(stored.glob("statement-*.json"))]
    async with database.snapshot() as connection:
        batches = history(connection, Subject.parse("import/other/old-job"))
        [imported] = [change async for batch in batches for change in batch]
        [event] = (await quarantine_document(connection, 10))["events"]
    assert (statement, statement["total"]) == (voucher.statement, "22.50")
    assert (imported.author.name, event["partition"]) == ("pat", 1)
    assert (await verify_live(database, None, voucher.heads)).problems == []
    if (stored / "public.pem").exists():
        await assert_it_has_the_void_and_the_authors(database, closings)
    if (stored / "statement-2026-06.json").exists():
        assert_it_has_the_shares(closings["2026-06"], closings["2026-07"])


def assert_it_has_the_shares(june, july):
    """16 cores for 24 hours at 0.07, and 528 of June's 720 hours of 100 a month."""
    lines = [line for month in (june, july) for each in month.statements for line in each.lines]
    assert june.total() == june.total(line for line in lines if line.month == "2026-06") == "100.21"
    assert {line.share.cost for line in lines if line.share and line.type == "correction"} == {
        *("idle", "system", "fixed", "true-up")
    }


async def assert_it_has_the_void_and_the_authors(database, closings):
    async with database.snapshot() as connection:
        [voided] = [each for each in await list_imports(connection) if each.void]
        batches = history(connection, Subject.parse("namespace/idle"))
        authors = [change.author.name async for batch in batches for change in batch]
    assert (voided.state, voided.void.author, authors[-1]) == ("voided", "bo", "kim")
    statements = [each for m in ("03", "04", "05") for each in closings[f"2026-{m}"].statements]
    corrections = [line for each in statements for line in each.lines if line.type == "correction"]
    assert [(line.amount, line.reason.partition(" changed")[0]) for line in corrections] == [
        ("2.00", "the import 0a1b2c3d by ada"),
        ("-2.00", "the voiding of the import 0a1b2c3d by bo (the wrong file)"),
    ]
    assert {closing.close.issuer for closing in closings.values()} == {"Example Lab"}
    assert {each.cost_center for each in statements if each.tenant == "vision"} == {"cc-7"}


async def test_the_archive(stored, database_url):
    evidence = Evidence.read(stored.glob("public.pem"), stored.glob("statement*.json"))
    voucher = read_trusted_heads(stored / "statement.json")
    async with Database.open(database_url) as database:
        with (
            Archive.open(stored / "archive.jsonl.gz") as archive,
            LoggedCloses.open(evidence.copies) as logged,
        ):
            replayed = await replay(archive, database, voucher.heads, on_page=logged.add)
            verdict = str(judge_replay(archive.header, logged, evidence, replayed))
        signed = "your key signs the statements of 2026-03, 2026-04, 2026-05"
        assert verdict.startswith(f"PASS: {signed}" if evidence.keys else "PASS: ")
        assert replayed.problems == check_copy(voucher, [p.stated for p in replayed.proofs]) == []
        # These versions' ledger is today's, so their digest must be too.
        if archive.header.writer in ("0.4.0", "0.6.0", "0.7.0"):
            assert (replayed.digest, len(replayed.snapshots)) == (archive.header.digest, 5)
        await assert_it_is_the_stored_march(database, stored)


async def test_the_topic(stored, database_url, kafka, topic):
    log, records = Topic(kafka.bootstrap, topic, PARTITIONS), lines_in(stored / "topic.jsonl")
    messages = [Message(each["partition"], b"", b64decode(each["value"])) for each in records]
    times = {n: [r["timestamp"] for r in records if r["partition"] == n] for n in range(PARTITIONS)}
    async with producing(log, "test") as producer, producer.transaction():
        await send(producer, topic, messages, times)
    async with Ledger.open(database_url, Feed.KAFKA) as ledger:
        await rebuild(ledger.database, log)
        await assert_it_is_the_stored_march(ledger.database, stored)


@asynccontextmanager
async def upgraded(stored, database_url):
    header, *rows = lines_in(stored / "database.jsonl")

    def create(connection):
        config = migration._config()
        config.attributes["connection"] = connection
        command.upgrade(config, header["revision"])

    async with Database.open(database_url) as database:
        async with database.engine.begin() as connection:
            await connection.run_sync(create)
        async with database.writing() as driver:
            for table, row in ((line["table"], json.dumps(line["row"])) for line in rows):
                insert = (
                    f"INSERT INTO {table} SELECT * FROM jsonb_populate_record(NULL::{table}, $1)"
                )
                await driver.execute(insert, row)
            for (table,) in await driver.fetch(
                "SELECT attrelid::regclass::text FROM pg_attribute WHERE attidentity <> ''"
            ):
                await driver.execute(
                    f"SELECT setval(pg_get_serial_sequence('{table}', 'id'), max(id)) FROM {table}"
                )
        await migration.migrate(database)
        yield database


async def test_the_database(stored, database_url):
    async with upgraded(stored, database_url) as database:
        await assert_it_is_the_stored_march(database, stored)
