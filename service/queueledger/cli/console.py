"""`queueledger console`."""

import signal
import threading
import webbrowser
from contextlib import suppress
from typing import Annotated

from cyclopts import Parameter, validators

from queueledger.cli.client import DEFAULT_CLIENT, Client
from queueledger.cli.console_proxy import ConsoleProxy
from queueledger.cli.output import print_note


def console(
    *,
    browser: Annotated[bool, Parameter(show_default=False)] = True,
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))] = 0,
    client: Client = DEFAULT_CLIENT,
) -> None:
    """Open the web console, signed in as you.

    With only a kubeconfig, this serves the console to you on 127.0.0.1 until Ctrl-C.

    Parameters
    ----------
    browser
        Open the sign-in link in a browser. The link is always printed.
    port
        The port on 127.0.0.1, for example to forward it with `ssh -L`. 0 takes any free one.
    """

    def announce(link: str) -> None:
        nonlocal browser
        print(link, flush=True)
        print_note("This link signs you in. It works once, and expires in five minutes.")
        if browser:
            browser = False
            # A text browser returns only when it is closed.
            threading.Thread(target=webbrowser.open, args=[link]).start()

    # This also waits while the service is busy, and fails with the cause if it cannot be used.
    with client.open("POST", "/console/links") as response:
        response.read()
    if not client.route.logs_in:
        announce(client.route.url + response.json()["path"])
        return
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ConsoleProxy(client.route, port, announce) as proxy:
        proxy.sign_out()
        print_note("The console works while this command runs. Press Ctrl-C to stop it.")
        proxy.serve_forever()
