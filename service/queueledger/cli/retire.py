"""`queueledger clusters retire`. It is separate so that listing clusters imports no store code."""

import time

from queueledger.cli.confirmation import Yes, confirm
from queueledger.cli.settings_flags import SettingsFlags, settings_from
from queueledger.cli.store_jobs import run_on_stores
from queueledger.collector import cluster_retirement
from queueledger.domain.errors import InputError, NotFoundError
from queueledger.domain.instants import instant_text
from queueledger.runtime.store_access import open_stores
from queueledger.settings import Settings
from queueledger.store.completeness import watermarks


def retire(name: str, /, *, yes: Yes = False, flags: SettingsFlags = None) -> None:
    """Retire a cluster that no longer exists, so that reports and closes stop waiting for it.

    Its history is kept, and its charges end when it last reported. Stop its collector first, and
    use the same settings as for `run`. At a terminal, it asks first.

    Parameters
    ----------
    name
        The cluster's name in the ledger.
    """
    settings = settings_from(flags)
    confirm(f'retire cluster "{name}", and end its charges when it last reported', yes=yes)
    print(run_on_stores(_retire(name, settings)))


async def _retire(name: str, settings: Settings) -> str:
    async with open_stores(settings) as stores:
        await stores.prepare()  # Raises if the settings do not match this ledger.
        async with stores.database.snapshot() as connection:
            known = await watermarks(connection)
        if (watermark := known.get(name)) is None:
            raise NotFoundError(f'the ledger has no cluster "{name}"; it has {", ".join(known)}')
        if watermark.retired:
            return f'Cluster "{name}" is already retired.'
        if watermark.through and time.time() - watermark.through <= settings.behind_seconds:
            raise InputError(
                f'cluster "{name}" last reported at {instant_text(watermark.through)}; stop its '
                "collector, "
                f"wait {settings.behind_seconds} s and try again"
            )
        await cluster_retirement.retire(stores.log, name)
    return f'Retired cluster "{name}". Its charges end at the time when it last reported.'
