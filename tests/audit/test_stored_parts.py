"""A month's archive, and a ledger with an expired month, as earlier versions stored them."""

import json
from pathlib import Path

import pytest

from queueledger.audit.verification import verify_live
from queueledger.recovery.rebuild import rebuild
from queueledger.store.expiry import current_expiry
from tests.audit.test_month_export import replayed
from tests.audit.test_stored import upgraded
from tests.compaction.expiring import MAY
from tests.support.story import Ledger, at

SETS = sorted(path.parent for path in Path(__file__).with_name("stored").glob("*/month.jsonl.gz"))
pytestmark = pytest.mark.parametrize("stored", SETS, ids=lambda folder: folder.name)


async def test_a_month_is_proved_from_its_snapshot(stored, postgres):
    verdict = str(await replayed(postgres, stored / "month.jsonl.gz", [stored / "public.pem"]))
    assert verdict.startswith("PASS: ")
    assert "the amounts of 2026-06, 2026-07 follow from that snapshot" in verdict


async def assert_it_has_the_totals(ledger, folder):
    assert await ledger.gpu_hours(end=at(MAY)) == json.loads(
        (folder / "gpu-hours.json").read_text()
    )
    async with ledger.database.snapshot() as connection:
        assert (await current_expiry(connection)).month == "2026-03"
    assert (await verify_live(ledger.database, None)).problems == []


async def test_the_expired_database(stored, database_url):
    async with upgraded(stored / "expired", database_url) as database:
        await assert_it_has_the_totals(Ledger(database), stored / "expired")


async def test_its_archive(stored, ledger, postgres):
    archive = stored / "expired" / "archive.jsonl.gz"
    await rebuild(ledger.database, archive)
    await assert_it_has_the_totals(ledger, stored / "expired")
    if keys := list(stored.glob("expired/public.pem")):
        verdict = str(await replayed(postgres, archive, keys))
        assert verdict.startswith("PASS: your key signs the statements of")
        assert "2026-05" in verdict
