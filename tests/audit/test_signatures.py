"""`audit verify` and `audit replay` on forged logs, given only the public key."""

import asyncio
import json
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import pytest

from queueledger.audit.archive import Archive
from queueledger.audit.attestation import attest
from queueledger.audit.logged_closes import LoggedCloses
from queueledger.audit.replay import replay
from queueledger.audit.verdict import Evidence, judge_replay
from queueledger.billing import statement_documents
from queueledger.billing.close_publisher import close_month
from queueledger.cli.audit import verify
from queueledger.domain.errors import InputError
from queueledger.signing.key_stores import FolderKeyStore
from queueledger.signing.keyring import Keyring
from queueledger.signing.keys import private_pem, public_pem
from tests.audit import forgeries
from tests.audit.support import billed_march, export, lines_of, march_story, new_database, rewrite
from tests.support.commands import ROOT, run
from tests.support.service import PROGRAM
from tests.support.story import Ledger, at


@pytest.fixture(scope="module")
async def march(postgres, tmp_path_factory):
    folder = tmp_path_factory.mktemp("signed")
    keys = FolderKeyStore(folder / "keys")
    async with new_database(postgres) as database, Ledger.open(database.url) as ledger:
        await march_story(ledger)
        closing = await close_month(database, ledger.log, "2026-03", "UTC", "pat", keys=keys)
        keyring = await keys.load()
        archive = await export(database, folder / "archive", keyring)
    copy = folder / "march.json"
    copy.write_text(json.dumps(statement_documents.document(closing, overall=True)))
    key = folder / "keys" / "public.pem"
    return SimpleNamespace(archive=archive, key=key, keyring=keyring, copy=copy)


@pytest.fixture
def verified(capsys):
    """The command's last line, and the problems that it listed."""

    def verified(archive, **flags):
        status = 0
        try:
            verify(archive, **flags)
        except SystemExit as exit:
            status = exit.code
        out, err = capsys.readouterr()
        verdict = out.splitlines()[-1]
        assert verdict.startswith("FAIL: " if status else "PASS: ")
        return verdict, err

    return verified


async def replayed(postgres, path, key):
    async with new_database(postgres) as scratch:
        with Archive.open(path) as archive, LoggedCloses.open() as logged:
            result = await replay(archive, scratch, workers=1, on_page=logged.add)
            return judge_replay(archive.header, logged, Evidence.read([key], []), result)


def forged(march, forgery, path):
    """As the honest service would export a forged database."""
    lines = lines_of(march.archive)
    forgery(lines)
    with Archive.open(rewrite(path, lines, rechain=True)) as archive:
        header = archive.header
    header.attestation, header.digest = attest(march.keyring, header.created, header.ends), None
    return rewrite(path, [json.loads(msgspec.json.encode(header)), *lines[1:]])


def test_a_sound_log_passes_and_says_what_is_covered(march, verified):
    verdict, _ = verified(march.archive, key=[march.key], against=[march.copy])
    assert re.fullmatch(
        r"PASS: your key signs the statements of 2026-03, and events 1 to (\d+); "
        r"no signed close was missing at the export at \S+; events 1 to \1 match your copy; "
        r"the statements in \S+march.json are the log's\. Not covered: the 4 later events; "
        r"whether the amounts are right, which `audit replay` checks\.",
        verdict,
    )
    verdict, _ = verified(march.archive)
    assert verdict.startswith("PASS: the log agrees with itself, and no more. Not covered: ")
    assert "needs the public key in --key; any event" in verdict


@pytest.mark.parametrize(
    ("forgery", "cause"),
    [
        (forgeries.change_a_line, 'the statement of "vision" was changed after'),
        (forgeries.forge_an_adjustment, "the close was changed after it was signed"),
    ],
)
async def test_a_forged_bill_fails_both_commands(
    march, postgres, verified, tmp_path, forgery, cause
):
    path = forged(march, forgery, tmp_path / "a")
    assert f"FAILED: 2026-03: {cause}" in verified(path, key=[march.key])[1]
    verdict = await replayed(postgres, path, march.key)
    assert str(verdict).startswith("FAIL: ")
    assert any(cause in problem for problem in verdict.problems)
    # The forged Adjustment adds up, so only the signature can show it.
    adds_up = not any("but the log gives" in problem for problem in verdict.problems)
    assert adds_up == (forgery is forgeries.forge_an_adjustment)


def change_another_partition(lines):
    next(line for line in lines[1:] if line["partition"] == 3)["recordedMs"] += 1


@pytest.mark.parametrize(
    ("forgery", "cause"),
    [
        (forgeries.change_only_an_adjustment, "differs from the close's cut"),
        (change_another_partition, "partition 3 differs from the close's cut"),
        (forgeries.forge_and_strip, "it has no signature"),
        (forgeries.forge_and_sign_again, "which is not among the trusted keys"),
        (forgeries.drop_the_last_close, "the close that the service made was removed"),
        (forgeries.drop_a_statement, 'the statement of "speech" was removed'),
        (forgeries.append_a_newer_statement, "this Statement event was not written by a close"),
    ],
)
def test_other_forgeries_fail(march, verified, tmp_path, forgery, cause):
    assert cause in verified(forged(march, forgery, tmp_path / "a"), key=[march.key])[1]


def test_a_dropped_close_cannot_be_hidden_by_editing_the_header(march, verified, tmp_path):
    lines = lines_of(march.archive)
    forgeries.drop_the_last_close(lines)

    def problems():
        return verified(rewrite(tmp_path / "a", lines, rechain=True), key=[march.key])[1]

    del lines[0]["attestation"]["latest"]
    assert "the archive was changed after the service exported it" in problems()
    del lines[0]["attestation"]
    assert "the service did not sign this export" in problems()
    with Archive.open(tmp_path / "a") as archive:
        own = attest(Keyring().rotated(), archive.header.created, archive.header.ends)
    lines[0]["attestation"] = json.loads(msgspec.json.encode(own))
    assert "which is not among yours" in problems()


def test_a_kept_copy_catches_a_changed_statement_without_any_signature(march, verified, tmp_path):
    def unsigned(forgery):
        lines = lines_of(march.archive)
        del lines[0]["attestation"]
        forgeries.strip(lines)
        forgery(lines)
        return rewrite(tmp_path / "a", lines, rechain=True)

    assert verified(unsigned(len), against=[march.copy])[0].startswith("PASS")
    _, problems = verified(unsigned(forgeries.change_a_line), against=[march.copy])
    assert "march.json: vision, line 1: amount is 12.00, but the log gives 2.00" in problems
    _, problems = verified(unsigned(forgeries.drop_the_last_close), against=[march.copy])
    assert "the log has no close of 2026-03" in problems

    def add_a_tenant(lines):
        (part, *_), close = forgeries.last_close(lines)
        extra = part["event"].replace("speech", "thief").replace('-1","name', '-9","name')
        lines.insert(lines.index(close), {**close, "event": extra})
        close["offset"] += 1

    assert "march.json: thief: " in verified(unsigned(add_a_tenant), against=[march.copy])[1]


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_an_archive_from_before_signing_still_passes_against_its_statement(verified, version):
    stored = ROOT / "tests" / "audit" / "stored" / version
    verdict, _ = verified(stored / "archive.jsonl.gz", against=[stored / "statement.json"])
    assert "statement.json are the log's" in verdict


async def test_unsigned_closes_then_a_rotated_key_then_a_lost_one(ledger, verified, tmp_path):
    keys, story = FolderKeyStore(tmp_path / "keys"), await billed_march(ledger)
    story.heartbeat(at(4000))
    await ledger.tell(story)

    async def close(month):
        await close_month(ledger.database, ledger.log, month, "UTC", "pat", keys=keys)

    async def verdict(*given):
        (tmp_path / "key.pem").write_bytes(public_pem(given))
        archive = await export(ledger.database, tmp_path / "a", await keys.load())
        return "".join(verified(archive, key=[tmp_path / "key.pem"]))

    first = (await keys.load_or_create()).current
    assert re.match("PASS: .*Not covered: 2026-03, closed without a sig", await verdict(first))
    await close("2026-04")
    assert re.match(
        "PASS: your key signs the statements of 2026-04, .*Not covered: changes to 2026-03, ",
        await verdict(first),
    )

    second = (await keys.update(Keyring.rotated)).current
    await close("2026-05")
    assert "signs the statements of 2026-04, 2026-05, " in await verdict(first, second)
    assert re.match("FAIL: .*If the service has a new key", await verdict(first))

    # Revoking a leaked key leaves the service's own close covered, by its receipt.
    third = (await keys.update(lambda ring: replace(ring, public=()).rotated())).current
    assert "signs the statements of 2026-05, " in await verdict(third)

    shutil.rmtree(tmp_path / "keys")
    fourth = (await keys.load_or_create()).current
    assert re.match("FAIL: .*2026-05: it is signed with the key", await verdict(fourth))
    await close("2026-06")
    assert "changes to 2026-03, 2026-04, 2026-05, " in await verdict(fourth)
    assert "of 2026-04, 2026-05, 2026-06, " in await verdict(first, second, fourth)


def test_a_key_file_is_read_however_it_was_saved_and_must_be_public(march, tmp_path):
    path = tmp_path / "key.pem"
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_text(march.key.read_text(), encoding, newline="\r\n")
        assert Evidence.read([path], []).keys == [march.keyring.current]
    for content in (b"", private_pem(march.keyring.private), march.key.read_bytes()[:70]):
        path.write_bytes(content)
        with pytest.raises(InputError, match="does not hold Ed25519 public keys"):
            Evidence.read([path], [])


async def test_the_script_in_the_docs_checks_a_signature(march):
    page = (ROOT / "docs" / "reference" / "formats.md").read_text()
    script = page.partition("## Signatures")[2].split("```python\n")[1].partition("```")[0]
    python = PROGRAM.with_name("python")
    assert await run(python, "-c", script, march.archive, march.key) == "2026-03 holds\n"


async def test_a_replay_says_so_before_it_downloads_and_can_be_told_not_to(march, tmp_path):
    # A cache that cannot be created ends the download before it has reached anywhere.
    (tmp_path / "file").touch()
    env = {"PATH": str(tmp_path), "QUEUELEDGER_CACHE_DIR": str(tmp_path / "file" / "cache")}
    command = PROGRAM, "audit", "replay", march.archive
    allowed, refused = await asyncio.gather(
        run(*command, env=env, check=False), run(*command, "--no-download", env=env, check=False)
    )
    assert re.match("Downloading PostgreSQL .* from conda-forge.*\n.*cannot install", allowed)
    assert "install it, or leave out --no-download" in refused
    assert "Downloading" not in refused
