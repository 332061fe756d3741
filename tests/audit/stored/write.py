"""Writes a set of stored fixtures: `python -m tests.audit.stored.write NAME`.

Add a set whenever a stored format changes. One that has been released is never written again.
"""

import asyncio
import json
import sys
import tempfile
from base64 import b64encode
from pathlib import Path

from queueledger.audit import extents
from queueledger.audit.archive import write_archive
from queueledger.billing import statement_documents
from queueledger.billing.close_computation import Terms
from queueledger.billing.close_publisher import close_month
from queueledger.billing.importing.voiding import Voider
from queueledger.domain.accounting.events import Authorship
from queueledger.domain.accounting.facts import ImportFact, ImportFileFact, NamespaceFact
from queueledger.domain.instants import FOREVER
from queueledger.embedded.postgres import Postgres
from queueledger.signing.key_stores import FolderKeyStore
from queueledger.signing.keys import public_pem
from queueledger.store.event_packing import pack_events
from queueledger.store.finished_records import pack_finished
from queueledger.store.migration import head_revision
from queueledger.store.tables import metadata
from tests.audit.support import export, march_story, new_database
from tests.compaction.expiring import MAY, OldBooks
from tests.support.books import Books
from tests.support.money import card, rate
from tests.support.objects import GPU
from tests.support.story import Ledger, at


async def five_months(ledger, keys):
    """March is closed. April corrects it for an import, and May for that import's void.

    June shares every kind of cost, and July corrects those shares for a late pod.
    """
    story = await march_story(ledger)

    async def close(month, through):
        story.heartbeat(at(through))
        await ledger.tell(story)
        terms = Terms("Example Lab", "cost-center")
        await close_month(ledger.database, ledger.log, month, "UTC", "pat", keys=keys, terms=terms)

    labelled = NamespaceFact("vision", {"cost-center": "cc-7"})
    story.see(at(745), "ns", "ns", labelled)
    await close("2026-03", 745)

    story.claim(at(746), "ns", "claim", 2, ["claiming"])
    own = {"claims": ["claim"], "controller": "run", "workload": "CronJob/nightly"}
    story.ran(at(746), at(747), "ns", "claiming", 0, shares={"example.com/part": "0.5"}, **own)
    rates = (
        rate("*", "1"),
        rate("example.com/part", "3", tenant="vision"),
        rate(per_hour="4", queue="research", subtree=True),
    )
    card(story, "april", *rates, time=at(748), valid_from=at(744))
    story.namespace(at(749), "idle", "speech", authorship=Authorship("kim@0", generation=1))
    story.see(at(750), "", "0a1b2c3d", ImportFileFact("ada", at(30), at(31), ["speech"], "a.csv"))
    row = ImportFact("research", at(30), at(31), {GPU: "1"}, author="ada", import_id="0a1b2c3d")
    story.see(at(750), "other", "mistake", row)
    await close("2026-04", 1500)

    await Voider(ledger.database, ledger.log, "bo").run("0a1b2c3d", "the wrong file")
    await close("2026-05", 2300)

    sharing = {
        "idle": {},
        "unavailable": {"by": "evenly"},
        "system": {"namespaces": ["kube-system"]},
        "fixed": [{"name": "Support", "perMonth": "100", "resource": "cpu"}],
    }
    rates = rate("cpu", "0.07"), rate("cpu", "0.05", tenant="vision")
    card(story, "june", *rates, time=at(2301), valid_from=at(2400), sharing=sharing)
    story.capacity_known(at(2400))
    cpus = {"allocatable": {"cpu": "16"}}
    story.node(at(2400), "node-1", **cpus)
    for namespace, cores in ("ns", "4"), ("other", "2"), ("kube-system", "0.5"):
        story.ran(at(2401), at(2411), namespace, "june", requests={"cpu": cores})
    story.node(at(2420), "node-1", cordoned=True, **cpus)
    story.node(at(2424), "node-1", cordoned=True, removed=True, **cpus)
    await close("2026-06", 3000)

    story.ran(at(2412), at(2415), "other", "late", requests={"cpu": "3"})
    await close("2026-07", 3700)


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


async def dump(ledger, folder):
    """With some events in blocks and some in rows."""
    async for _ in pack_events(ledger.database, 0, 20, whole=True):
        pass
    await pack_finished(ledger.database, FOREVER)
    rows = [
        {"table": table, "row": row}
        for table in metadata.tables
        for (row,) in await ledger.query(f"SELECT to_jsonb({table}) FROM {table}")
    ]
    write_lines(folder / "database.jsonl", [{"revision": head_revision()}, *rows])


async def write_expired(ledger, scratch, folder):
    """Another ledger, whose March has expired. May's close names that opening."""
    folder.mkdir()
    books = await OldBooks(ledger, scratch / "expired").two_months()
    await books.expire(MAY + 48)
    await books.close_at("2026-05", MAY + 744)
    keyring = await books.keys.load()
    (folder / "public.pem").write_bytes(public_pem([keyring.current]))
    await export(ledger.database, folder / "archive.jsonl.gz", keyring)
    await dump(ledger, folder)
    write_lines(folder / "gpu-hours.json", [await ledger.gpu_hours(end=at(MAY))])


async def write(folder):
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        async with (
            Postgres(Path(scratch), durable=False) as server,
            Ledger.open(server.url) as ledger,
        ):
            keys = FolderKeyStore(Path(scratch, "keys"))
            await five_months(ledger, keys)
            keyring = await keys.load()
            await export(ledger.database, folder / "archive.jsonl.gz", keyring)
            closings = await Books(ledger).stored()
            events = sorted(await ledger.events(), key=lambda event: event.sequence)
            log = [(event.partition, event.recorded_ms, event.payload) for event in events]
            month = await extents.of_month(ledger.database, "2026-07")
            chunks = write_archive(ledger.database, keyring=keyring, extent=month)
            (folder / "month.jsonl.gz").write_bytes(b"".join([chunk async for chunk in chunks]))
            await dump(ledger, folder)
            async with new_database(server) as database, Ledger.open(database.url) as other:
                await write_expired(other, Path(scratch), folder / "expired")
    records = [{"partition": p, "timestamp": t, "value": b64encode(v).decode()} for p, t, v in log]
    (folder / "public.pem").write_bytes(public_pem([keyring.current]))
    for month, closing in closings.items():
        name = "statement.json" if month == "2026-03" else f"statement-{month}.json"
        document = statement_documents.document(closing)
        (folder / name).write_text(json.dumps(document, indent=2) + "\n")
    write_lines(folder / "topic.jsonl", records)


if __name__ == "__main__":
    asyncio.run(write(Path(__file__).with_name(sys.argv[1])))
