"""`queueledger console`."""

import webbrowser
from typing import Annotated

from cyclopts import Parameter

from queueledger.cli.client import DEFAULT_CLIENT, Client
from queueledger.cli.output import print_note


def console(
    *,
    browser: Annotated[bool, Parameter(show_default=False)] = True,
    client: Client = DEFAULT_CLIENT,
) -> None:
    """Open the web console, signed in as you.

    Parameters
    ----------
    browser
        Open the link, as well as printing it.
    """
    with client.open("POST", "/console/links") as answer:
        answer.read()
        link = client.server.rstrip("/") + answer.json()["path"]
    print(link, flush=True)
    print_note("This link signs one browser in as you, once, within five minutes.")
    if browser:
        webbrowser.open(link)
