"""The browser's session. It holds a Kubernetes token, or the claims of a verified ID token."""

import msgspec
from fastapi import Request, Response

from queueledger.api.authorization import Caller, UnauthenticatedError
from queueledger.api.backend import Backend
from queueledger.console import sessions
from queueledger.console.oidc.claims import Claims, caller_of

ROOT = "/console"
COOKIE = "queueledger_session"

_OIDC = "oidc."
"""Begins the cookie of single sign-on. The purpose is part of a session's id, so adding this to
another cookie finds nothing."""


async def begin(
    request: Request,
    response: Response,
    backend: Backend,
    caller: Caller,
    credential: str | Claims,
    *,
    secure: bool,
) -> None:
    await _withdraw(request, backend)
    if isinstance(credential, str):
        value = await sessions.deposit(backend.database, "cookie", caller.name, credential)
    else:
        claims, seconds = msgspec.json.encode(credential), backend.settings.oidc_session_seconds
        value = _OIDC + await sessions.deposit(
            backend.database, "oidc", caller.name, claims.decode(), seconds
        )
    response.set_cookie(COOKIE, value, path=ROOT, secure=secure, httponly=True, samesite="strict")


async def authenticate(request: Request, backend: Backend) -> Caller:
    purpose, secret = _session_of(request)
    credential = secret and await sessions.look_up(backend.database, purpose, secret)
    if not credential:
        raise UnauthenticatedError("Your session has ended" if secret else "")
    if purpose == "oidc":
        return caller_of(msgspec.json.decode(credential), backend.settings)
    return await backend.access.authenticate(credential)


async def end(request: Request, response: Response, backend: Backend) -> None:
    await _withdraw(request, backend)
    response.delete_cookie(COOKIE, path=ROOT)


async def _withdraw(request: Request, backend: Backend) -> None:
    await sessions.withdraw(backend.database, *_session_of(request))


def _session_of(request: Request) -> tuple[sessions.Purpose, str]:
    value = request.cookies.get(COOKIE, "")
    return "oidc" if value.startswith(_OIDC) else "cookie", value.removeprefix(_OIDC)
