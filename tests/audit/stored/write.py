"""Writes a set of stored fixtures: `python -m tests.audit.stored.write NAME`.

Add a set whenever a stored format changes. One that has been released is never written again.
"""

import asyncio
import json
import sys
import tempfile
from base64 import b64encode
from pathlib import Path

from queueledger.billing import statement_documents
from queueledger.billing.statements import Closing, closes, statements_of
from queueledger.embedded.postgres import Postgres
from queueledger.store.migration import head_revision
from queueledger.store.tables import metadata
from tests.audit.support import billed_march, export
from tests.support.story import Ledger, at


async def write(folder):
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        async with (
            Postgres(Path(scratch), durable=False) as server,
            Ledger.open(server.url) as ledger,
        ):
            story = await billed_march(ledger)
            story.claim(at(746), "ns", "claim", 2, ["claiming"])
            own = {"claims": ["claim"], "controller": "run", "workload": "CronJob/nightly"}
            story.ran(
                at(746), at(747), "ns", "claiming", 0, shares={"example.com/part": "0.5"}, **own
            )
            await ledger.tell(story)
            await export(ledger.database, folder / "archive.jsonl.gz")
            async with ledger.database.snapshot() as connection:
                [close] = await closes(connection)
                statement = statement_documents.document(
                    Closing(close, await statements_of(connection, close))
                )
            log = await ledger.query(
                "SELECT partition, recorded_ms, payload FROM events ORDER BY sequence"
            )
            rows = [
                {"table": table, "row": row}
                for table in metadata.tables
                for (row,) in await ledger.query(f"SELECT to_jsonb({table}) FROM {table}")
            ]
    records = [{"partition": p, "timestamp": t, "value": b64encode(v).decode()} for p, t, v in log]
    (folder / "statement.json").write_text(json.dumps(statement, indent=2) + "\n")
    for name, lines in (("topic", records), ("database", [{"revision": head_revision()}, *rows])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    asyncio.run(write(Path(__file__).with_name(sys.argv[1])))
