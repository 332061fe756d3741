import io
from dataclasses import replace

from queueledger.billing.importing.cells import Spelling
from queueledger.domain.instants import zone_named
from queueledger.eventlog.interface import LogError

RECORDING = 100
"""The hour of March at which the collector began."""


async def run(importer, content, dry_run=False, allowed_names=(), **spelling):
    file = io.BytesIO(content.encode() if isinstance(content, str) else content)
    options = {"dry_run": dry_run, "allowed_names": allowed_names}
    return await replace(importer).run(file, Spelling(zone_named("UTC"), **spelling), **options)


class FailingLog:
    """Takes one batch, and is then down."""

    def __init__(self, log):
        self._log, self.partitions, self._appends = log, log.partitions, 0

    async def append(self, messages):
        self._appends += 1
        if self._appends > 1:
            raise LogError("down")
        return await self._log.append(messages)
