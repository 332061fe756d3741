"""The OpenID provider, as the authorization code flow uses it.

Each step fetches the provider's metadata and keys anew. Sign-ins are rare, and so a changed key
counts at once, and nothing else in the service ever waits for the provider.
"""

import asyncio
import logging
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cached_property

import httpx2
from authlib.integrations.base_client import MismatchingIssuerError, OAuthError
from authlib.integrations.starlette_client import OAuth, StarletteOAuth2App
from joserfc.errors import JoseError

from queueledger.api.authorization import BusyError, UnauthenticatedError
from queueledger.console.oidc.attempt import Attempt, ProviderError
from queueledger.console.oidc.claims import Claims
from queueledger.domain.urls import is_confidential
from queueledger.settings import Settings
from queueledger.supervision import describe

logger = logging.getLogger(__name__)

MAX_CALLS = 32
"""Anyone can start a sign-in, so this bounds the sockets that a slow provider can hold."""
_ANSWER_SECONDS = 10
_CLOCK_SKEW_SECONDS = 300
_ENDPOINTS = ("authorization_endpoint", "token_endpoint", "jwks_uri")


class Provider:
    def __init__(self, settings: Settings, redirect_uri: str) -> None:
        self._settings = settings
        self._redirect_uri = redirect_uri
        self._calls = asyncio.Semaphore(MAX_CALLS)

    async def authorization_url(self, attempt: Attempt) -> str:
        async with self._client() as client:
            request = await client.create_authorization_url(
                self._redirect_uri,
                state=attempt.state,
                nonce=attempt.nonce,
                code_verifier=attempt.code_verifier,
            )
        return str(request["url"])

    async def redeem(self, attempt: Attempt, code: str) -> Claims:
        """Exchange the code for an ID token, and give the token's claims once it is verified."""
        async with self._client() as client:
            try:
                tokens = await client.fetch_access_token(
                    self._redirect_uri, code=code, code_verifier=attempt.code_verifier
                )
            except OAuthError as error:
                # The page omits the description, in which a provider may quote our request.
                cause = f"The identity provider refused the sign-in ({str(error.error)[:80]})"
                raise _refusal(cause, error) from None
            try:
                claims = await client.parse_id_token(
                    tokens, attempt.nonce, leeway=_CLOCK_SKEW_SECONDS
                )
            except OAuthError as error:
                cause = f"The identity provider's token is not valid ({str(error)[:200]})"
                raise _refusal(cause, error) from None
            if claims is None:
                raise ValueError("the token endpoint's answer has no id_token")
        # As in kube-apiserver, the leeway is only for a token that seems to be from the future.
        if claims["exp"] <= time.time():
            raise UnauthenticatedError("The identity provider's token has expired")
        return dict(claims)

    @asynccontextmanager
    async def _client(self) -> AsyncIterator[StarletteOAuth2App]:
        if self._calls.locked():
            raise BusyError("Too many people are signing in; try again shortly")
        try:
            async with self._calls, asyncio.timeout(_ANSWER_SECONDS):
                yield await self._discover()
        except (httpx2.HTTPError, OSError, ValueError, MismatchingIssuerError, JoseError) as error:
            issuer = self._settings.oidc_issuer_url
            logger.warning("cannot use the OpenID provider %s: %s", issuer, describe(error))
            raise ProviderError(
                "Single sign-on is unavailable. Try again shortly, or see the service's log"
            ) from None

    async def _discover(self) -> StarletteOAuth2App:
        settings = self._settings
        issuer, secret = settings.oidc_issuer_url or "", settings.oidc_client_secret
        client: StarletteOAuth2App = OAuth().register(
            "oidc",
            issuer=issuer,
            server_metadata_url=f"{issuer.removesuffix('/')}/.well-known/openid-configuration",
            client_id=settings.oidc_client_id,
            client_secret=secret and secret.get_secret_value(),
            client_kwargs={
                "scope": " ".join(dict.fromkeys(["openid", *settings.oidc_scopes])),
                "code_challenge_method": "S256",
                "verify": self._tls,
                "timeout": _ANSWER_SECONDS,
            },
        )
        metadata = await client.load_server_metadata()
        for name in _ENDPOINTS:
            if not is_confidential(str(metadata.get(name))):
                raise ValueError(f"its {name} is not an https:// URL")
        return client

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self._settings.oidc_ca_file)
        # Like kube-apiserver, accept a private CA that lacks optional extensions.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        return context


def _refusal(cause: str, error: OAuthError) -> UnauthenticatedError:
    logger.warning("refused a sign-in: %s", describe(error))
    return UnauthenticatedError(cause)
