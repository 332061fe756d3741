"""`queueledger compact`."""

import asyncio

from queueledger.cli.output import print_note
from queueledger.cli.progress import progress_bar
from queueledger.cli.settings_flags import SettingsFlags, settings_from
from queueledger.cli.store_jobs import run_on_stores
from queueledger.compaction import steps
from queueledger.runtime.store_access import open_stores
from queueledger.settings import Settings
from queueledger.store.disk_space import database_bytes, try_compaction_lock
lazy from queueledger.compaction.retention import Outcome, Retention


def compact(*, flags: SettingsFlags = None) -> None:
    """Compress the stored events and finished pods now. The service can keep running.

    The service also does this by itself, a little at a time. With --retention-months, the
    months that are old enough also expire.
    """
    stopped = "interrupted; nothing is lost, and the next run goes on from here"
    run_on_stores(_compact(settings_from(flags)), stopped)


async def _compact(settings: Settings) -> None:
    async with open_stores(settings) as stores, stores.database.session() as holder:
        before, failure = await database_bytes(holder), None
        retention = Retention(settings, stores.database, stores.log, stores.topic)
        with progress_bar() as progress:
            while not await try_compaction_lock(holder):
                progress("waiting for another compaction", 0, 0)
                await asyncio.sleep(0.5)
            try:
                outcome = await retention.run(progress)
            except Exception as error:  # The ledger is as it was, and can still be packed.
                outcome, failure = Outcome(), error
        if outcome.expired:
            print(outcome.report())
        if outcome.obstacle:
            print_note(f"{outcome.obstacle}.")
        with progress_bar() as progress:
            await steps.compact(stores.database, holder, whole=True, progress=progress)
        after = await database_bytes(holder)
    print(f"The ledger took {before / 1e6:,.1f} MB, and now takes {after / 1e6:,.1f} MB.")
    if failure:
        raise failure
