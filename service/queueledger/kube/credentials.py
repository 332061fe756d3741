"""Loads and refreshes the API server's address and our credentials."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import yaml
from kubernetes_asyncio import config
from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.config import incluster_config

from queueledger.domain.errors import FatalError

logger = logging.getLogger(__name__)

_REFRESH_SECONDS = 30
_PLUGIN_SECONDS = 20
_ERRORS = (config.ConfigException, OSError, yaml.YAMLError)


class Refresher:
    """The library runs exec plugins and reads token files only once by itself."""

    def __init__(self, reload: Callable[[bool], Awaitable[None]]) -> None:
        self._reload = reload
        self._loaded_at = time.monotonic()

    async def __call__(self, _configuration: Configuration) -> None:
        await self._refresh(_REFRESH_SECONDS, refused=False)

    async def after_refusal(self) -> None:
        await self._refresh(1, refused=True)

    async def _refresh(self, older_than: float, *, refused: bool) -> None:
        if time.monotonic() - self._loaded_at > older_than:
            self._loaded_at = time.monotonic()
            try:
                async with asyncio.timeout(_PLUGIN_SECONDS):
                    await self._reload(refused)
            except _ERRORS as error:
                # The token that we have may be good for a while yet.
                logger.warning("cannot refresh the Kubernetes credentials: %r", error)


async def load_credentials(kubeconfig: Path | str | None) -> Configuration:
    """From the given file, else `KUBECONFIG`, the pod's service account or `~/.kube/config`."""
    configuration = Configuration()
    # kubectl accepts a CA without a key identifier, such as older EKS clusters have.
    configuration.disable_strict_ssl_verification = True
    path = str(kubeconfig or os.environ.get("KUBECONFIG", ""))
    if not path and "KUBERNETES_SERVICE_HOST" not in os.environ:
        path = "~/.kube/config"
    try:
        loading = _from_file(configuration, path) if path else _from_pod(configuration)
        configuration.refresh_api_key_hook = Refresher(await loading)
    except _ERRORS as error:
        # A parser's message quotes the line, which may hold a token.
        cause = "it is not valid YAML" if isinstance(error, yaml.YAMLError) else error
        raise FatalError(
            f"no usable Kubernetes credentials in {path or 'this pod'} ({cause}); "
            "set KUBECONFIG or pass --kubeconfig"
        ) from None
    return configuration


async def _from_pod(configuration: Configuration) -> Callable[[bool], Awaitable[None]]:
    async def reload(_refused: bool) -> None:
        incluster_config.load_incluster_config(configuration, try_refresh_token=False)

    await reload(False)
    return reload


async def _from_file(configuration: Configuration, path: str) -> Callable[[bool], Awaitable[None]]:
    # The file is not read again: its current context may by then be another cluster's.
    loader = await config.load_kube_config(
        path, client_configuration=configuration, persist_config=False
    )

    async def reload(refused: bool) -> None:
        if refused:
            vars(loader).pop("exec_plugin_expiry", None)
        await loader.load_and_set(configuration)

    return reload
