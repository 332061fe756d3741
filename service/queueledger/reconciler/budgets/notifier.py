"""Chat, e-mail and webhooks through Apprise, in a child process for each call.

Apprise is large, blocks, and logs its URLs and the receivers' answers. A child keeps all of that
away from the Leases, the webhooks and the log, and can be ended when a receiver hangs.
"""

import asyncio
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from subprocess import DEVNULL, PIPE

import msgspec
lazy import apprise

SECONDS = 60
INVALID_URL = "Apprise does not accept its URL"
_REFUSED = "it cannot be reached, or refused the message"


class Notification(msgspec.Struct):
    title: str
    body: str
    is_severe: bool


class _Request(msgspec.Struct):
    urls: Sequence[str]
    notification: Notification | None


async def notify(urls: Sequence[str], notification: Notification | None) -> list[str | None]:
    """For each URL, why it failed, if it did. Without a notification, they are only parsed."""
    try:
        child = await asyncio.create_subprocess_exec(
            sys.executable, "-P", "-m", __name__, stdin=PIPE, stdout=PIPE, stderr=DEVNULL
        )
    except OSError as error:
        return [f"the sending process did not start: {error.strerror}"] * len(urls)
    try:
        # Unlike an argument, the input cannot be read by other users.
        output, _ = await child.communicate(msgspec.json.encode(_Request(urls, notification)))
    finally:
        with suppress(ProcessLookupError):
            child.kill()
        await child.wait()
    if child.returncode == -signal.SIGALRM:
        return [f"it did not answer in {SECONDS} s"] * len(urls)
    if child.returncode:
        return [f"the sending process exited with status {child.returncode}"] * len(urls)
    return msgspec.json.decode(output, type=list[str | None])


def _send(url: str, notification: Notification | None) -> str | None:
    asset = apprise.AppriseAsset(
        app_id="queueledger", app_desc="queueledger", image_url_mask="", image_url_logo=""
    )
    service = apprise.Apprise.instantiate(url.strip(), asset)
    if service is None:
        return INVALID_URL
    if notification is None:
        return None
    kind = apprise.NotifyType.FAILURE if notification.is_severe else apprise.NotifyType.WARNING
    result = apprise.Apprise(service, asset).notify(
        notification.body, notification.title, kind, apprise.NotifyFormat.TEXT
    )
    return None if result else _REFUSED


def _main() -> None:
    signal.alarm(SECONDS)  # It ends this process even if the parent has died.
    output, sys.stdout = sys.stdout.buffer, sys.stderr
    request = msgspec.json.decode(sys.stdin.buffer.read(), type=_Request)
    output.write(msgspec.json.encode([_send(url, request.notification) for url in request.urls]))
    output.flush()


if __name__ == "__main__":
    _main()
