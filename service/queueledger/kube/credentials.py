"""Loads and refreshes the API server's address and our credentials."""

import asyncio
import logging
import ssl
import time
from base64 import b64encode
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec
from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.config import ConfigException, incluster_config
from kubernetes_asyncio.config.kube_config import KubeConfigLoader
from msgspec.structs import replace
lazy import httpx

from queueledger.domain.errors import FatalError
from queueledger.kube.exec_plugin import ExecStatus, PluginError, run_plugin
from queueledger.kube.kubeconfig import Context, UserConfig, save_renewed_tokens, select_context

logger = logging.getLogger(__name__)

_REFRESH_SECONDS = 30
_PLUGIN_SECONDS = 20
_ERRORS = (ConfigException, PluginError, OSError, ValueError)


class Credentials(Configuration):
    context: Context | None = None
    """None for the pod's service account."""

    def impersonation(self) -> list[tuple[str, str]]:
        """The headers for the kubeconfig's `as`, `as-uid`, `as-groups` and `as-user-extra`."""
        user = self.context.user if self.context else UserConfig()
        headers = [("Impersonate-User", user.as_user), ("Impersonate-Uid", user.as_uid)]
        headers += [("Impersonate-Group", group) for group in user.as_groups]
        for key, values in user.as_user_extra.items():
            headers += [(f"Impersonate-Extra-{quote(key, safe='')}", value) for value in values]
        return [(name, value) for name, value in headers if value]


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


async def load_credentials(
    kubeconfig: Path | str | None, context: str | None = None
) -> Credentials:
    """Those that kubectl would use, given the same `--kubeconfig` and `--context`."""
    credentials = Credentials()
    # kubectl accepts a CA without a key identifier, such as older EKS clusters have.
    credentials.disable_strict_ssl_verification = True
    # The files are not read again: their current context may by then be another cluster's.
    chosen = credentials.context = select_context(kubeconfig, context)
    reload = _from_context(credentials, chosen) if chosen else _from_pod(credentials)
    try:
        await reload(False)
    except _ERRORS as error:
        source = f"for {chosen}" if chosen else "in this pod, and no kubeconfig"
        raise FatalError(f"no usable Kubernetes credentials {source}: {error}") from None
    credentials.refresh_api_key_hook = Refresher(reload)
    return credentials


def _from_pod(configuration: Configuration) -> Callable[[bool], Awaitable[None]]:
    async def reload(_refused: bool) -> None:
        incluster_config.load_incluster_config(configuration, try_refresh_token=False)

    return reload


def _from_context(
    configuration: Configuration, context: Context
) -> Callable[[bool], Awaitable[None]]:
    user = context.user
    # As in kubectl, any other credential takes precedence over a plugin.
    others = user.token, user.token_file, user.username, user.client_key, user.client_key_data
    plugin = None if any(others) else user.exec
    status: ExecStatus | None = None

    async def reload(refused: bool) -> None:
        nonlocal status
        if plugin and (refused or status is None or _expires_soon(status)):
            status = await run_plugin(plugin, context.cluster)
        current = _user_of(status) if status else replace(user, token=_token_of(user), exec=None)
        await _Loader(context, current).load_and_set(configuration)

    return reload


def _expires_soon(status: ExecStatus) -> bool:
    expiry = status.expiration_timestamp
    return expiry is not None and expiry.timestamp() < time.time() + 2 * _REFRESH_SECONDS


def _user_of(status: ExecStatus) -> UserConfig:
    return UserConfig(
        token=status.token,
        client_certificate_data=b64encode(status.client_certificate_data.encode()).decode(),
        client_key_data=b64encode(status.client_key_data.encode()).decode(),
    )


def _token_of(user: UserConfig) -> str:
    """Given both, kubectl prefers `tokenFile` while it can be read, and the library `token`."""
    if user.token and user.token_file:
        with suppress(OSError):
            return Path(user.token_file).read_text().strip() or user.token
    return user.token


class _Loader(KubeConfigLoader):
    """The library's loader, on a kubeconfig that has nothing left to choose."""

    def __init__(self, context: Context, user: UserConfig) -> None:
        cluster = msgspec.to_builtins(context.cluster)
        # Not a copy of the provider, so that its renewed tokens last until the next reload.
        provider = {"auth-provider": user.auth_provider} if user.auth_provider else {}
        config = {
            "clusters": [{"name": "only", "cluster": cluster}],
            "users": [{"name": "only", "user": msgspec.to_builtins(user) | provider}],
            "contexts": [{"name": "only", "context": {"cluster": "only", "user": "only"}}],
        }
        super().__init__(config, "only")
        self._chosen = context

    async def _refresh_oidc(self, provider: Any) -> None:
        """The library would send the refresh token without verifying the issuer's certificate."""
        config = provider["config"].value
        try:
            trusted = ssl.create_default_context(
                cafile=config.get("idp-certificate-authority"),
                cadata=(self._retrieve_oidc_cacert(provider) or b"").decode() or None,
            )
            trusted.verify_flags &= ~ssl.VERIFY_X509_STRICT
            form = {"grant_type": "refresh_token", "refresh_token": config["refresh-token"]}
            client = config["client-id"], config.get("client-secret", "")
            discovery = f"{config['idp-issuer-url'].rstrip('/')}/.well-known/openid-configuration"
            async with httpx.AsyncClient(verify=trusted, timeout=_PLUGIN_SECONDS) as http:
                endpoint = (await http.get(discovery)).raise_for_status().json()["token_endpoint"]
                answer = await http.post(endpoint, data=form, auth=client)
            tokens = answer.raise_for_status().json()
            config["id-token"] = tokens["id_token"]
            config["refresh-token"] = tokens.get("refresh_token", config["refresh-token"])
        except (httpx.HTTPError, KeyError) as error:
            raise ConfigException(f"cannot renew the OpenID Connect token: {error!r}") from None
        try:
            renewed = {key: config[key] for key in ("id-token", "refresh-token")}
            save_renewed_tokens(self._chosen, renewed)
        except (OSError, KeyError, TypeError) as error:
            logger.warning("cannot save the renewed token in the kubeconfig: %r", error)
