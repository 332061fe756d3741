import time

import pytest

from queueledger.billing.importing.importer import Importer
from tests.billing.importing.support import RECORDING
from tests.support.story import Story, at


@pytest.fixture
async def story(ledger):
    story = Story()
    story.namespace(at(RECORDING), "vision", "lab", created=at(-1000))
    story.heartbeat(at(RECORDING))
    story.heartbeat(int(time.time()))
    await ledger.tell(story)
    return story


@pytest.fixture
def importer(ledger):
    return Importer(ledger.database, ledger.log, "test", "ada", behind_seconds=600)
