"""Signing in and out. Both need a same-origin script, which prevents cross-site requests."""

from http import HTTPStatus
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from queueledger.api.authorization import BusyError, UnauthenticatedError
from queueledger.api.backend import WithBackend, WithCaller
from queueledger.console import session_cookie, sessions
from queueledger.console.request_context import link, render
from queueledger.console.session_cookie import ROOT

router = APIRouter()
api_router = APIRouter(tags=["console"])


class Link(BaseModel):
    path: str


@api_router.post("/console/links")
async def create_link(
    request: Request,
    backend: WithBackend,
    caller: WithCaller,
    seconds: Annotated[int, Query(ge=1, le=sessions.MAX_SECONDS)] = 300,
) -> Link:
    """Create a link that signs the caller in. It works once, and expires after `seconds`."""
    _, token = _authorization(request)
    secret = await sessions.deposit(backend.database, "link", caller.name, token, seconds)
    # The secret is in the fragment, which browsers never send to a server or put in Referer.
    return Link(path=f"{ROOT}/sign-in#{secret}")


@router.get("/sign-in")
async def sign_in_page(request: Request) -> Response:
    return await sign_in_form(request, HTTPStatus.OK, "", f"{ROOT}/")


async def sign_in_form(
    request: Request, status: int, reason: str, page: str, *, retry: bool = False
) -> Response:
    """The form, which leads to `page`. With `retry` the browser loads its URL again instead."""
    settings = request.app.state.backend.settings
    # In full, because the attempt's cookie must belong to the host that the provider returns to.
    sso = settings.oidc_issuer_url and settings.console_url + link("oidc/start", page=page)
    response = await render("sign_in.html", status, reason=reason, page=page, sso=sso, retry=retry)
    if status == HTTPStatus.UNAUTHORIZED:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


@router.post("/session")
async def sign_in(request: Request, backend: WithBackend) -> Response:
    """Takes `Authorization: Bearer <Kubernetes token>`, or `Link <secret>`."""
    scheme, token = _authorization(request)
    if scheme == "Link":
        token = await sessions.withdraw(backend.database, "link", token) or ""
        if not token:
            return _refusal("This link has been used, or has expired.")
    try:
        caller = await backend.access.authenticate(token)
    except (UnauthenticatedError, BusyError) as error:
        return _refusal(f"{error}.")
    response = Response(status_code=HTTPStatus.NO_CONTENT)
    # Behind a proxy that terminates TLS, only the browser knows the scheme.
    secure = request.headers.get("origin", str(request.url)).startswith("https:")
    await session_cookie.begin(request, response, backend, caller, token, secure=secure)
    return response


@router.delete("/session")
async def sign_out(request: Request, backend: WithBackend) -> Response:
    response = Response(status_code=HTTPStatus.NO_CONTENT)
    await session_cookie.end(request, response, backend)
    return response


def _authorization(request: Request) -> tuple[str, str]:
    scheme, _, credential = request.headers.get("authorization", "").partition(" ")
    return scheme, credential.strip()


def _refusal(detail: str) -> Response:
    return JSONResponse({"detail": detail}, HTTPStatus.UNAUTHORIZED)
