"""The list of commands has one line for each, and a command's own --help has the full text."""

import pytest

from tests.support.commands import run
from tests.support.service import PROGRAM


@pytest.mark.parametrize(
    ("command", "summary", "detail"),
    [
        (["uninstall"], "Remove queueledger from a cluster", "are saved to a file first"),
        (["clusters", "retire"], "Retire a cluster that no longer exists.", "Stop its collector"),
    ],
)
async def test_details_appear_only_in_the_commands_own_help(command, summary, detail):
    listing = " ".join((await run(PROGRAM, *command[:-1], "--help")).split())
    assert summary in listing
    assert detail not in listing
    assert detail in " ".join((await run(PROGRAM, *command, "--help")).split())
