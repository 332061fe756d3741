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
        Open the sign-in link in a browser. The link is always printed.
    """
    with client.open("POST", "/console/links") as response:
        response.read()
        link = client.url + response.json()["path"]
    print(link, flush=True)
    print_note("This link signs you in. It works once, and expires in five minutes.")
    if browser:
        webbrowser.open(link)
