"""Telling a caller what is down. The cause is only logged, because it may name hosts and users."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp

from queueledger.domain.errors import FatalError
from queueledger.eventlog.interface import LogError
from queueledger.kube.client import ApiError
from queueledger.signing.key_stores import KeyStoreError
from queueledger.store.database import DATABASE_ERRORS

KUBERNETES_SECONDS = 10


class KubernetesSilentError(Exception):
    """In place of an `OSError`, which an outage of the database raises too."""


OUTAGES: dict[type[Exception], str] = {
    **dict.fromkeys(DATABASE_ERRORS, "the ledger"),
    **dict.fromkeys((LogError, FatalError), "the log"),
    **dict.fromkeys((ApiError, aiohttp.ClientError, KubernetesSilentError), "Kubernetes"),
    KeyStoreError: "the signing key",
}


def outage_text(error: Exception) -> str:
    what = next(OUTAGES[kind] for kind in type(error).__mro__ if kind in OUTAGES)
    return f"{what} is unavailable; try again shortly, or see the service's log"


@asynccontextmanager
async def asking_kubernetes() -> AsyncIterator[None]:
    """For calls to the API server that a caller is waiting for."""
    try:
        async with asyncio.timeout(KUBERNETES_SECONDS):
            yield
    except OSError as error:
        raise KubernetesSilentError(f"the API server does not answer: {error!r}") from error
