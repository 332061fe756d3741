"""Where the API server is and who we are to it."""

import os
import time
from pathlib import Path

from kubernetes_asyncio import config
from kubernetes_asyncio.client import Configuration

from queueledger.domain.errors import FatalError

_REFRESH_SECONDS = 30


async def load_credentials(kubeconfig: Path | str | None) -> Configuration:
    """From the given file, else `KUBECONFIG`, the pod's service account or `~/.kube/config`."""
    configuration = Configuration()
    path = str(kubeconfig or os.environ.get("KUBECONFIG", ""))
    try:
        if not path and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(configuration)
            return configuration
        path = path or "~/.kube/config"
        loader = await config.load_kube_config(
            path, client_configuration=configuration, persist_config=False
        )
    except config.ConfigException as error:
        raise FatalError(
            f"no usable Kubernetes credentials in {path or 'this pod'} ({error}); "
            "set KUBECONFIG or pass --kubeconfig"
        ) from error

    loaded_at = time.monotonic()

    async def refresh(configuration: Configuration) -> None:
        # The library runs exec plugins and reads token files only once by itself.
        nonlocal loaded_at
        if time.monotonic() - loaded_at > _REFRESH_SECONDS:
            loaded_at = time.monotonic()
            await loader.load_and_set(configuration)

    configuration.refresh_api_key_hook = refresh
    return configuration
