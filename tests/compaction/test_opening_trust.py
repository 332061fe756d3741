"""Whose opening a close, an expiry and an auditor trust."""

import asyncio
import os
from dataclasses import replace

import pytest

from queueledger.audit.archive import Archive
from queueledger.audit.logged_closes import LoggedCloses
from queueledger.audit.verdict import Evidence, judge_archive
from queueledger.billing import close_publisher
from queueledger.billing.opening_trust import logged_at, trusted_opening
from queueledger.billing.signature_check import check_all
from queueledger.billing.statements import closes
from queueledger.compaction import expiry
from queueledger.domain.errors import QueueledgerError
from queueledger.signing.keyring import Keyring
from queueledger.store.database import driver_of
from queueledger.store.opening_rows import load_row
from tests.audit.support import export
from tests.compaction.expiring import APRIL_IS_DUE, JUNE, MARCH_IS_DUE, OldBooks
from tests.support.service import PROGRAM

UNCOVERED = "no later close covers them"


@pytest.fixture
async def books(ledger, tmp_path):
    return await OldBooks(ledger, tmp_path).two_months()


async def problems(books):
    """What an auditor finds with the keys that the service trusts now."""
    keyring = await books.keys.load()
    saved = await export(books.ledger.database, books.archives.parent / "saved", keyring)
    with Archive.open(saved) as archive, LoggedCloses.open() as logged:
        logged.begin_with(archive)
        assert list(archive.pages(on_page=logged.add))
        return "".join(judge_archive(archive.header, logged, Evidence(keyring.public)).problems)


async def revoke(books):
    await books.keys.update(lambda old: replace(old, public=()).rotated())


async def expire_as_a_stranger(books, monkeypatch):
    """One who can write to the database, but not to the keyring."""
    stranger, messages = Keyring().rotated().private, expiry.expiry_messages
    before = await books.keys.load()
    with monkeypatch.context() as patched:
        patched.setattr(expiry, "expiry_messages", lambda fact, _: messages(fact, stranger))
        await books.expire(MARCH_IS_DUE)
    await books.keys.update(lambda _: before)


@pytest.mark.slow
async def test_a_later_close_covers_an_expiry_whose_key_is_revoked(books):
    await books.expire(MARCH_IS_DUE)
    assert await problems(books) == ""
    await revoke(books)
    assert UNCOVERED in await problems(books)
    await books.close_at("2026-05", JUNE)
    assert await problems(books) == ""


@pytest.mark.slow
async def test_the_service_knows_its_own_opening_after_its_key_is_revoked(books):
    await books.expire(MARCH_IS_DUE)
    await revoke(books)
    await books.close_at("2026-05", JUNE)
    await books.keys.update(lambda old: replace(old, expiries=()))
    assert (await books.expire(APRIL_IS_DUE)).expired.expiry.month == "2026-04"


async def test_neither_a_close_nor_an_expiry_signs_a_strangers_opening(books, monkeypatch, caplog):
    await expire_as_a_stranger(books, monkeypatch)
    await books.close_at("2026-05", JUNE)
    assert "this close does not cover the opening" in caplog.text
    assert UNCOVERED in await problems(books)
    with pytest.raises(QueueledgerError, match=UNCOVERED):
        await books.expire(APRIL_IS_DUE)


@pytest.mark.slow
async def test_a_close_of_version_0_5_covers_the_expiries_within_its_cut(books, monkeypatch):
    def as_by_0_5(closing, private, _opening, messages=close_publisher.messages):
        return messages(closing, private, None)

    await books.expire(MARCH_IS_DUE)
    await revoke(books)
    await books.keys.update(lambda old: replace(old, expiries=()))
    with monkeypatch.context() as patched:
        patched.setattr(close_publisher, "messages", as_by_0_5)
        await books.close_at("2026-05", JUNE)
    assert await problems(books) == ""
    assert (await books.expire(APRIL_IS_DUE)).expired


@pytest.mark.slow
async def test_a_forged_row_does_not_put_an_opening_within_an_old_cut(books, monkeypatch):
    await expire_as_a_stranger(books, monkeypatch)
    async with books.ledger.database.snapshot() as connection:
        keyring = await books.keys.load()
        as_by_0_5 = [each._replace(opening=None) for each in await check_all(connection, keyring)]
        within = (await closes(connection))[-1].cut[0].sequence
    await books.ledger.query(
        "UPDATE events SET (payload, subject) = (SELECT expiry, 'Expiry//2026-03' FROM opening)"
        " WHERE partition = 0 AND sequence = $1",
        within,
    )
    async with books.ledger.database.snapshot() as connection:
        event = (await load_row(await driver_of(connection))).event
        assert await logged_at(connection, event) == within
        with pytest.raises(QueueledgerError, match=UNCOVERED):
            await trusted_opening(connection, keyring, as_by_0_5)


@pytest.mark.slow
async def test_an_administrator_can_accept_an_opening_whose_key_is_lost(books, monkeypatch):
    await expire_as_a_stranger(books, monkeypatch)
    env = os.environ | {
        "QUEUELEDGER_DATABASE_URL": books.ledger.database.address,
        "QUEUELEDGER_SIGNING_KEY_DIR": str(books.options["signing_key_dir"]),
    }
    child = await asyncio.create_subprocess_exec(
        PROGRAM, "signing", "accept-log", env=env, stdout=asyncio.subprocess.PIPE
    )
    last = (await child.communicate())[0].decode().splitlines()[-1].split()
    assert (last[:3], last[-1]) == (["totals", "to", "2026-03"], "accept")
    await books.close_at("2026-05", JUNE)
    assert await problems(books) == ""
