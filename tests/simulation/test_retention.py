"""The simulation's logs in PostgreSQL, with compaction and expiry at random points and without.

`RETENTION_SEEDS=100 pytest tests/simulation/test_retention.py` tries more seeds.
"""

import asyncio
import os
import random
import re
from collections import Counter
from contextlib import asynccontextmanager
from datetime import datetime

import pytest

from queueledger.audit.verification import verify_live
from queueledger.billing.close_publisher import close_month
from queueledger.domain.accounting.events import Message
from queueledger.domain.instants import DAY, HOUR, instant_of, instant_text, zone_named
from queueledger.domain.periods import month_window
from queueledger.projector.embedded_log import DirectLog
from queueledger.store.completeness import complete_through
from queueledger.store.migration import migrate
from queueledger.store.partitions import Feed, prepare_partitions
from tests.audit.support import new_database
from tests.compaction.expiring import OldBooks, closing_at
from tests.simulation.accounting import PARTITIONS, Run
from tests.simulation.loop import START
from tests.support.money import card, rate
from tests.support.story import MARCH, Ledger

SECOND = 14 * HOUR + 7
"""What a simulated second is stretched to, so that a run lasts some three months."""
MONTHS = ("2026-03", "2026-04", "2026-05")
_TIME = re.compile(rb'"time":"([^"]+)"|(?<=[:\[,])(177\d{7})(\d{3})?(?=[,}\]])')


def stretched(seed, begin):
    """Each event of the seed's log with its time, in an order that they can have come in."""

    def later(instant):
        return begin + (instant - START) * SECOND

    def replace(match):
        if match[1]:
            moment = instant_of(datetime.fromisoformat(match[1].decode()))
            times.append(max(times[-1], later(moment)))
            return f'"time":"{instant_text(later(moment))}"'.encode()
        return b"%d%s" % (later(int(match[2])), match[3] or b"")

    run, events = Run(seed), []
    run.play()
    for partition, entries in enumerate(run.log.entries):
        times = [0]
        for entry in entries:
            payload = _TIME.sub(replace, entry.payload)
            events.append((times[-1], Message(partition, b"", payload)))
    return sorted(events, key=lambda each: each[0])


@asynccontextmanager
async def books_of(postgres, folder, zone):
    async with new_database(postgres) as database:
        await migrate(database)
        await prepare_partitions(database, PARTITIONS, Feed.DIRECT)
        ledger = Ledger(database)
        ledger.log = DirectLog(database, PARTITIONS)
        books = OldBooks(ledger, folder, zone)
        books.listing = 10**17  # So that no list of RateCards removes these.
        card(books, "first", rate(), rate("*", "0"), sharing={"idle": {}})
        card(books, "second", rate(per_hour="3"), rate("*", "0"), valid_from=MARCH + 9 * DAY + 1234)
        await ledger.log.append(
            [m._replace(partition=m.partition % PARTITIONS) for m in books.take()]
        )
        yield books


async def compare(seed, postgres, folder):
    chance, done = random.Random(f"retention {seed}"), Counter()
    zone = chance.choice(["UTC", "Asia/Kathmandu", "America/St_Johns"])
    events = await asyncio.to_thread(stretched, seed, MARCH + chance.randrange(DAY, 5 * DAY))
    async with (
        books_of(postgres, folder / "whole", zone) as whole,
        books_of(postgres, folder / "expiring", zone) as books,
    ):
        months = list(MONTHS)
        while events:
            size = chance.choice([5, 30, 80])
            batch, events = events[:size], events[size:]
            now = batch[-1][0]
            for each in (whole, books):
                await each.ledger.log.append([message for _, message in batch])
            async with whole.ledger.database.snapshot() as connection:
                through = await complete_through(connection) or 0
            if months and through >= month_window(months[0], zone_named(zone))[1]:
                month = months.pop(0)
                for each in (whole, books):
                    stores = each.ledger.database, each.ledger.log
                    with closing_at(now):
                        await close_month(*stores, month, zone, "sam", keys=each.keys)
            if chance.random() < 0.2:
                await books.ledger.compact()
            if chance.random() < 0.5 or not events:
                outcome = await books.expire((now - MARCH) / HOUR)
                done["expired"] += bool(outcome.expired)
                done["records"] += outcome.expired.records if outcome.expired else 0
        end = (now - MARCH) / HOUR
        assert await books.totals(end) == await whole.totals(end)
        bills = [
            {month: closing.statements for month, closing in (await each.stored()).items()}
            for each in (books, whole)
        ]
        assert bills[0] == bills[1]
        assert (await verify_live(books.ledger.database, None)).problems == []
    return done


@pytest.mark.slow
async def test_compaction_and_expiry_change_no_total_and_no_statement(postgres, tmp_path):
    done = Counter()
    for seed in range(int(os.environ.get("RETENTION_SEEDS", "4"))):
        print("seed", seed)
        done += await compare(seed, postgres, tmp_path / str(seed))
    print(dict(done))
    assert done["expired"] > 1
    assert done["records"] > 1
