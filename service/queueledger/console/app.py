"""The console as an application mounted beside the API."""

import logging
from collections.abc import Awaitable, Callable
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from queueledger.api.authorization import BusyError, UnauthenticatedError
from queueledger.api.outages import OUTAGES, outage_text
from queueledger.console import (
    capacity,
    history,
    jobs,
    overview,
    queues,
    search,
    sign_in,
    statements,
    usage,
)
from queueledger.console.oidc import routes as oidc
from queueledger.console.request_context import ApiRefusedError, path_of, render
from queueledger.console.session_cookie import COOKIE, ROOT
from queueledger.domain.errors import InputError
from queueledger.supervision import describe

logger = logging.getLogger(__name__)

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def add_console(api: FastAPI) -> None:
    """Create the console application. `api` must already have its backend."""
    console = FastAPI(openapi_url=None, telemetry={"exclude": lambda _: True})
    console.state.api, console.state.backend = api, api.state.backend
    for module in (sign_in, overview, queues, usage, capacity, statements, history, jobs, search):
        console.include_router(module.router)
    if (settings := api.state.backend.settings).oidc_issuer_url:
        console.include_router(oidc.router(settings))
    console.mount("/static", StaticFiles(packages=[("queueledger.console", "static")]))
    console.middleware("http")(_add_headers)
    console.add_exception_handler(UnauthenticatedError, _ask_to_sign_in)
    for kind in (ApiRefusedError, InputError, BusyError, HTTPException, *OUTAGES):
        console.add_exception_handler(kind, _show_problem)
    api.include_router(sign_in.api_router, prefix="/api/v1")
    for path in ("/", ROOT):
        api.add_api_route(path, _to_the_overview, include_in_schema=False)
    api.mount(ROOT, console)


async def _to_the_overview() -> Response:
    return RedirectResponse(f"{ROOT}/")


async def _add_headers(
    request: Request, answer: Callable[[Request], Awaitable[Response]]
) -> Response:
    response = await answer(request)
    response.headers.update(_HEADERS)
    response.headers["Cache-Control"] = "no-cache" if "etag" in response.headers else "no-store"
    if response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
        response.headers["Retry-After"] = "1"
    return response


async def _ask_to_sign_in(request: Request, error: Exception) -> Response:
    """Show the sign-in form at the requested URL, so that a shared link survives signing in."""
    # The browser omits the cookie when it follows a link from another site, but sends it on a
    # reload.
    retry = request.headers.get("sec-fetch-site") == "cross-site" and COOKIE not in request.cookies
    status = HTTPStatus.OK if retry else HTTPStatus.UNAUTHORIZED
    page = f"{path_of(request)}?{request.scope['query_string'].decode('latin-1')}".removesuffix("?")
    return await sign_in.sign_in_form(request, status, str(error), page, retry=retry)


async def _show_problem(request: Request, error: Exception) -> Response:
    status: int
    if isinstance(error, ApiRefusedError):
        status, detail = error.status, str(error)
    elif isinstance(error, InputError):
        status, detail = HTTPStatus.BAD_REQUEST, str(error)
    elif isinstance(error, BusyError):
        status, detail = HTTPStatus.TOO_MANY_REQUESTS, str(error)
    elif isinstance(error, HTTPException):
        status, detail = error.status_code, "the console has no such page"
    else:
        logger.warning("cannot answer %s: %s", request.url.path, describe(error))
        status, detail = HTTPStatus.SERVICE_UNAVAILABLE, outage_text(error)
    if status == HTTPStatus.UNAUTHORIZED:
        return await _ask_to_sign_in(request, error)
    refusal = error.refusal if isinstance(error, ApiRefusedError) else ""
    problem = {"status": status, "detail": detail, "refusal": refusal}
    if page_request := getattr(request.state, "page_request", None):
        response: Response = await page_request.show(status, problem=problem)
        return response
    return await render("layout.html", status, request=None, problem=problem)
