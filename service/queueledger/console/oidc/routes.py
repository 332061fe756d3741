"""Sending the browser to the provider, and signing it in when it comes back."""

import logging
from http import HTTPStatus
from urllib.parse import quote, unquote

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from queueledger.api.authorization import BusyError, UnauthenticatedError
from queueledger.api.backend import Backend, WithBackend
from queueledger.console import session_cookie
from queueledger.console.oidc.attempt import Attempt, ProviderError
from queueledger.console.oidc.claims import caller_of
from queueledger.console.request_context import render
from queueledger.console.session_cookie import ROOT
from queueledger.console.sign_in import sign_in_form
from queueledger.settings import Settings
lazy from queueledger.console.oidc.provider import Provider

logger = logging.getLogger(__name__)

_ATTEMPT_SECONDS = 15 * 60
# Proxies commonly refuse more than 8 kB of cookies, or 4 kB of response headers.
_MAX_ATTEMPTS = 3
_MAX_PAGE_LENGTH = 1500

_STATUSES = {
    UnauthenticatedError: HTTPStatus.UNAUTHORIZED,
    BusyError: HTTPStatus.TOO_MANY_REQUESTS,
    ProviderError: HTTPStatus.SERVICE_UNAVAILABLE,
}


def router(settings: Settings) -> APIRouter:
    routes = APIRouter(prefix="/oidc")
    provider = Provider(settings, f"{settings.console_url}{ROOT}/oidc/callback")
    secure = str(settings.console_url).startswith("https:")
    # The prefix keeps a sibling domain from planting an attempt of its own.
    prefix = "__Host-queueledger_oidc_" if secure else "queueledger_oidc_"

    @routes.get("/start")
    async def start(request: Request, page: str = "") -> Response:
        attempt, page = Attempt(), _own_page(page)
        try:
            url = await provider.authorization_url(attempt)
        except (BusyError, ProviderError) as error:
            return await sign_in_form(request, _STATUSES[type(error)], f"{error}.", page)
        response = RedirectResponse(url, HTTPStatus.SEE_OTHER)
        # Each tab has its own cookie. Browsers list the oldest first.
        earlier = [name for name in request.cookies if name.startswith(prefix)]
        for name in earlier[: 1 - _MAX_ATTEMPTS]:
            response.delete_cookie(name, secure=secure)
        response.set_cookie(
            prefix + attempt.state[:16],
            f"{attempt.secret}:{quote(page, safe='')}",
            max_age=_ATTEMPT_SECONDS,
            secure=secure,
            httponly=True,
            samesite="lax",
        )
        return response

    @routes.get("/callback")
    async def callback(request: Request, backend: WithBackend, state: str = "") -> Response:
        name = prefix + state[:16]
        secret, _, page = request.cookies.get(name, "").partition(":")
        attempt, page = Attempt(secret), _own_page(unquote(page))
        if not secret or state != attempt.state:
            reason = "This sign-in has been used, has expired, or began in another browser."
            return await sign_in_form(request, HTTPStatus.UNAUTHORIZED, reason, page)
        try:
            response = await finish(request, backend, attempt, page)
        except (UnauthenticatedError, BusyError, ProviderError) as error:
            response = await sign_in_form(request, _STATUSES[type(error)], f"{error}.", page)
        response.delete_cookie(name, secure=secure)
        return response

    async def finish(request: Request, backend: Backend, attempt: Attempt, page: str) -> Response:
        answer = request.query_params
        if not answer.get("code"):
            cause = answer.get("error_description") or answer.get("error") or "no code"
            raise UnauthenticatedError(f"The identity provider refused the sign-in ({cause[:300]})")
        claims = await provider.redeem(attempt, answer["code"])
        caller = caller_of(claims, settings)
        groups = caller.user["groups"]
        logger.info("%r signed in to the console, in %d groups", caller.name, len(groups))
        logger.debug("the groups of %r are %r", caller.name, groups)
        # A redirect would still count as coming from the provider's site, and so lack the cookie.
        response = await render("signed_in.html", page=page)
        await session_cookie.begin(request, response, backend, caller, claims, secure=secure)
        return response

    return routes


def _own_page(page: str) -> str:
    """The page to show after signing in, which is never on another site."""
    is_ours = page.startswith(f"{ROOT}/") and len(quote(page, safe="")) <= _MAX_PAGE_LENGTH
    return page if is_ours else f"{ROOT}/"
