"""`queueledger clusters retire`. It works on the stores, so it is apart from the light listing."""

import time

from queueledger.cli.settings_flags import SettingsFlags, settings_from
from queueledger.cli.store_jobs import work
from queueledger.collector import cluster_retirement
from queueledger.domain.errors import InputError, NotFoundError
from queueledger.domain.instants import instant_text
from queueledger.runtime.store_access import open_stores
from queueledger.settings import Settings
from queueledger.store.completeness import watermarks


def retire(name: str, /, *, flags: SettingsFlags = None) -> None:
    """Stop waiting for a cluster that is gone. Its history stays; its holdings end.

    Give it the service's settings, and stop that cluster's collector first.

    Parameters
    ----------
    name
        The cluster's name in the ledger.
    """
    print(work(_retire(name, settings_from(flags))))


async def _retire(name: str, settings: Settings) -> str:
    async with open_stores(settings) as stores:
        await stores.prepare()  # It refuses settings that are not this ledger's.
        async with stores.database.snapshot() as connection:
            marks = await watermarks(connection)
        if (mark := marks.get(name)) is None:
            raise NotFoundError(f"the ledger has no cluster {name}; it has {', '.join(marks)}")
        if mark.retired:
            return f"{name} is retired already."
        if mark.through and time.time() - mark.through <= settings.behind_seconds:
            raise InputError(
                f"{name} was heard from at {instant_text(mark.through)}; stop its collector, "
                f"wait {settings.behind_seconds} s and try again"
            )
        await cluster_retirement.retire(stores.log, name)
    return f"Retired {name}. What it still held ends when it was last heard from."
