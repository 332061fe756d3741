"""The projector's memory is bounded by bytes, and the bound changes nothing in the ledger."""

import pytest

from queueledger.domain.accounting.records import encode_record
from queueledger.projector import folding
from queueledger.store.partition_tables import PartitionTables
from tests.audit.support import digest_of, new_database, record, unruly
from tests.support.invented_names import invented
from tests.support.story import Ledger, Story, at

LIMIT = 200_000


def moving_pods():
    """In batches: pods with all their names, as version 0.1 recorded them; moves; two relists."""
    story = Story()
    story.rules = 1

    def pods(time, **fields):
        for number in range(12):
            requests = invented(f"p{number}", 200)
            story.pod(time, "a", f"p{number}", group="job", requests=requests, **fields)

    story.group(at(0), "a", "job")
    pods(at(0))
    yield story.take()
    for move in range(1, 9):
        story.group(at(0) + move, "a", "job", f"queue-{move % 2}")
    yield story.take()
    story.listing = 2
    pods(at(1), since=at(0.5))
    yield story.take()
    story.listing = 3
    story.relisted(at(2), "Pod", ["Pod-a-p0"], since=at(1.5))
    yield story.take()


@pytest.mark.parametrize(("log", "limit"), [(moving_pods, LIMIT), (lambda: [unruly(3, 150)], 1500)])
async def test_any_bound_gives_the_same_ledger(ledger, postgres, monkeypatch, log, limit):
    batches = [
        part for batch in log() for part in (batch[: len(batch) // 2], batch[len(batch) // 2 :])
    ]
    for batch in batches:
        await record(ledger, batch, at(3))
    monkeypatch.setattr(folding, "BATCH_BYTES", limit)
    monkeypatch.setattr(folding, "PART_BYTES", limit)
    async with new_database(postgres) as database, Ledger.open(database.url) as bounded:
        for batch in batches:
            await record(bounded, batch, at(3))
        assert await digest_of(database) == await digest_of(ledger.database)


async def test_no_read_or_write_is_larger_than_the_bound(ledger, monkeypatch):
    sizes, save, load = [], PartitionTables.save_records, PartitionTables.load_within

    async def save_records(store, records, new=()):
        sizes.append(sum(len(encode_record(each)) for each in records))
        await save(store, records, new)

    async def load_within(store, keys, max_bytes):
        found = await load(store, keys, max_bytes)
        sizes.append(sum(len(encode_record(each)) for each in found[0]))
        return found

    monkeypatch.setattr(PartitionTables, "save_records", save_records)
    monkeypatch.setattr(PartitionTables, "load_within", load_within)
    monkeypatch.setattr(folding, "BATCH_BYTES", LIMIT)
    for batch in moving_pods():
        await record(ledger, batch, at(3))
    [(stored,)] = await ledger.query("SELECT sum(length(record)) FROM records")
    assert max(sizes) <= LIMIT < stored / 2
