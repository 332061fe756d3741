"""The HTTP application: the API's routes, and the answers to its errors."""

import logging
from collections.abc import Sequence
from http import HTTPStatus
from importlib.metadata import version

from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from queueledger.api import (
    audit,
    budgets,
    capacity,
    gpu_activity,
    history,
    imports,
    jobs,
    months,
    parents,
    prices,
    queues,
    search,
    shares,
    signatures,
    statements,
    status,
    usage,
)
from queueledger.api.authorization import BusyError, MissingRoleError, UnauthenticatedError
from queueledger.api.backend import Backend
from queueledger.api.outages import OUTAGES, outage_text
from queueledger.api.probes import AnswerProbe, probes
from queueledger.api.slots_middleware import SlotsMiddleware
from queueledger.domain.errors import ForbiddenError, InputError, NotFoundError
from queueledger.signing.close_signature import ForgeryError
from queueledger.supervision import PROBE_PATHS, describe

logger = logging.getLogger(__name__)

_ROUTERS: list[APIRouter] = [
    queues.router,
    shares.router,
    parents.router,
    status.router,
    usage.router,
    capacity.router,
    gpu_activity.router,
    statements.router,
    months.router,
    prices.router,
    signatures.router,
    imports.router,
    history.router,
    jobs.router,
    search.router,
    audit.router,
    budgets.router,
]

_CLIENT_ERRORS = {
    InputError: HTTPStatus.BAD_REQUEST,
    UnauthenticatedError: HTTPStatus.UNAUTHORIZED,
    ForbiddenError: HTTPStatus.FORBIDDEN,
    NotFoundError: HTTPStatus.NOT_FOUND,
    ForgeryError: HTTPStatus.CONFLICT,
    BusyError: HTTPStatus.TOO_MANY_REQUESTS,
}
_HEADERS = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"Retry-After": "1"},
}


def build_app(
    backend: Backend, answer_probe: AnswerProbe, routers: Sequence[APIRouter] = _ROUTERS
) -> FastAPI:
    # The documentation pages are off because they load their scripts from elsewhere.
    app = FastAPI(
        title="queueledger",
        version=version("queueledger"),
        docs_url=None,
        redoc_url=None,
        telemetry={
            "operation_spans": False,
            # The callback's URL has an authorization code in it.
            "exclude": lambda scope: scope["path"] in (*PROBE_PATHS, "/console/oidc/callback"),
        },
    )
    app.include_router(probes(answer_probe))
    app.state.backend = backend
    for router in routers:
        app.include_router(router, prefix="/api/v1")
    app.add_middleware(SlotsMiddleware)
    app.add_exception_handler(RequestValidationError, _invalid)
    for client_error in _CLIENT_ERRORS:
        app.add_exception_handler(client_error, _refused)
    for outage in OUTAGES:
        app.add_exception_handler(outage, _unavailable)
    return app


async def _refused(_request: Request, error: Exception) -> JSONResponse:
    code = next(_CLIENT_ERRORS[kind] for kind in type(error).__mro__ if kind in _CLIENT_ERRORS)
    parts = (
        {"advice": error.advice, "refusal": error.refusal}
        if isinstance(error, MissingRoleError)
        else {}
    )
    return JSONResponse({"detail": str(error), **parts}, code, _HEADERS.get(code))


async def _invalid(request: Request, error: Exception) -> JSONResponse:
    problems = error.errors() if isinstance(error, RequestValidationError) else []
    causes = (f"{'.'.join(map(str, each['loc'][1:]))}: {each['msg']}" for each in problems[:10])
    return await _refused(request, InputError("; ".join(causes)))


async def _unavailable(request: Request, error: Exception) -> JSONResponse:
    logger.warning("cannot answer %s: %s", request.url.path, describe(error))
    body = {"detail": outage_text(error)}
    return JSONResponse(body, HTTPStatus.SERVICE_UNAVAILABLE, {"Retry-After": "5"})
