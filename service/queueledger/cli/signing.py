"""`queueledger signing`: an administrator's changes to the keyring."""

from dataclasses import replace

from cyclopts import App

from queueledger.billing.signature_check import check_all
from queueledger.cli.flags import Switch
from queueledger.cli.output import print_note, print_table
from queueledger.cli.settings_flags import SettingsFlags, settings_from
from queueledger.cli.store_jobs import run_on_stores
from queueledger.domain.errors import InputError
from queueledger.runtime.store_access import open_stores
from queueledger.settings import Settings
from queueledger.signing.close_signature import manifest_of
from queueledger.signing.covered_openings import expiry_hash
from queueledger.signing.key_stores import KeyStore, open_key_store
from queueledger.signing.keyring import Keyring
from queueledger.signing.keys import key_id
from queueledger.store.database import driver_of
from queueledger.store.expiry import expiry_of
from queueledger.store.opening_rows import load_row

app = App(name="signing", help="Rotate the key that signs closes, or recover from a loss.")


@app.command
def rotate(*, revoke: Switch = False, flags: SettingsFlags = None) -> None:
    """Sign future closes with a new key, and destroy the old private key.

    Parameters
    ----------
    revoke
        Also stop trusting all earlier keys, because one has leaked. The closes that the service
        itself made with them stay valid.
    """

    def change(keyring: Keyring) -> Keyring:
        return (replace(keyring, public=()) if revoke else keyring).rotated()

    async def run(settings: Settings) -> str:
        async with open_key_store(settings) as store:
            await _existing(store)
            made = key_id((await store.update(change)).current or b"")
        return f"Closes are now signed with the key {made}, in {store.place}."

    print(run_on_stores(run(settings_from(flags))))
    print_note("Back it up, and give auditors the output of `queueledger audit keys -o pem`.")


@app.command
def accept_log(*, dry_run: Switch = False, flags: SettingsFlags = None) -> None:
    """Take the ledger's closes and expired totals as the service's own, and forget other closes.

    Use it after losing the key, or after restoring a backup that lacks a close. It would accept a
    forger's close too, so first run `audit verify` with a public key or a statement that you kept.

    Parameters
    ----------
    dry_run
        Show what would be accepted and forgotten, and change nothing.
    """

    async def run(settings: Settings) -> list[list[str]]:
        async with open_key_store(settings) as store, open_stores(settings) as stores:
            before = await _existing(store)
            async with stores.database.snapshot() as ledger:
                found = await check_all(ledger, Keyring())
                opening = await load_row(await driver_of(ledger))
            manifest = opening and manifest_of(opening.event)
            receipts = tuple(each.receipt for each in found)

            def change(keyring: Keyring) -> Keyring:
                if keyring.receipts != before.receipts:
                    raise InputError("a month was closed in the meantime; run this again")
                keyring = replace(keyring, receipts=receipts)
                return keyring.with_expiry(expiry_hash(opening.event)) if opening else keyring

            if not dry_run:
                await store.update(change)
        rows = [
            [
                receipt.month,
                key_id(key) if key else "unsigned",
                "keep" if receipt in before.receipts else "accept",
            ]
            for _, key, receipt, _ in found
        ] + [[lost.month, "-", "forget"] for lost in before.receipts if lost not in receipts]
        if opening and manifest:
            is_own = manifest.key in before.public or expiry_hash(opening.event) in before.expiries
            months = f"totals to {expiry_of(opening.event).month}"
            rows.append([months, key_id(manifest.key), "keep" if is_own else "accept"])
        return rows

    print_table(["MONTH", "KEY", "ACTION"], run_on_stores(run(settings_from(flags))))
    print_note("Nothing was changed." if dry_run else "These are now the service's closes.")


async def _existing(store: KeyStore) -> Keyring:
    """With the wrong settings, a change would go to a keyring that the service never reads."""
    if not (keyring := await store.load()).private:
        raise InputError(
            f"there is no signing key in {store.place}; run this with the service's settings, "
            "while the service runs"
        )
    return keyring
