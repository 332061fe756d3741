"""One request for a page: who asks, the API as that person, and the template that answers."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Annotated, Any
from urllib.parse import urlencode
from zoneinfo import ZoneInfo

import httpx
import msgspec
from fastapi import Depends, Request, Response
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.datastructures import QueryParams

from queueledger.api.authorization import UnauthenticatedError
from queueledger.api.backend import WithBackend
from queueledger.console import sessions, template_filters
from queueledger.domain.errors import InputError
from queueledger.domain.instants import zone_named

ROOT = "/console"
COOKIE = "queueledger_session"

Document = dict[str, Any]


class ApiRefusedError(Exception):
    """The API did not answer with success."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status = status


def link(page: str, params: Document | None = None, /, **more: Any) -> str:
    query = urlencode(_given({**(params or {}), **more}), doseq=True, safe="/:")
    return f"{ROOT}/{page}?{query}" if query else f"{ROOT}/{page}"


def _given(params: Document) -> Document:
    return {name: value for name, value in params.items() if value not in (None, "", [])}


_TEMPLATES = Environment(
    loader=PackageLoader("queueledger.console"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters.update(template_filters.FILTERS)
_TEMPLATES.globals.update(link=link, meter=template_filters.meter)


async def render(template: str, status: int = HTTPStatus.OK, /, **context: Any) -> Response:
    """In a thread: admission may share this event loop."""
    page = await asyncio.to_thread(lambda: _TEMPLATES.get_template(template).render(context))
    return HTMLResponse(page, status)


@dataclass
class PageRequest:
    caller: str
    page: str
    """The path below the console's."""
    params: QueryParams
    zone: ZoneInfo
    api: httpx.AsyncClient
    template: str = "layout.html"
    """A page sets it first, so that its form is still there if the API refuses."""
    choices: dict[str, list[str]] = field(default_factory=dict)
    """What that form offers."""

    async def fetch(self, path: str, params: Document) -> httpx.Response:
        try:
            answer = await self.api.get(path, params=_given(params))
        except httpx.InvalidURL as error:
            raise InputError(f"the address cannot be used: {error}") from None
        if not answer.is_success:
            raise ApiRefusedError(answer.status_code, str(answer.json()["detail"]))
        return answer

    async def get(self, path: str, params: Document | None = None, /, **more: Any) -> Document:
        answer = await self.fetch(path, {**(params or {}), **more})
        document: Document = msgspec.json.decode(answer.content)
        return document

    async def show(self, status: int = HTTPStatus.OK, /, **context: Any) -> Response:
        context = {"visit": self, "problem": None, **context}
        return await render(self.template, status, **context)

    def __getitem__(self, name: str) -> str:
        return self.params.get(name, "")

    def chosen(self, *names: str) -> dict[str, list[str]]:
        """These parameters, or all. An empty value is a form's way to leave one out."""
        return _given({n: [*filter(None, self.params.getlist(n))] for n in names or self.params})

    def here(self, params: Document | None = None, /, **more: Any) -> str:
        """This view with other parameters, from its first row."""
        return link(self.page, {**self.chosen(), "offset": None, **(params or {}), **more})

    def offset(self, name: str = "offset") -> int:
        text = self[name] or "0"
        if not (text.isascii() and text.isdigit() and len(text) < 10):
            raise InputError(f"{name}: {text[:80]!r} is not a number of rows")
        return int(text)


async def _visit(request: Request, backend: WithBackend) -> AsyncIterator[PageRequest]:
    secret = request.cookies.get(COOKIE)
    token = secret and await sessions.look_up(backend.database, "cookie", secret)
    if not token:
        raise UnauthenticatedError("Your session has ended" if secret else "")
    caller = await backend.access.authenticate(token)
    # Through the API's own front door, so that its checks and access rules are the only ones.
    async with httpx.AsyncClient(
        transport=httpx.ASGITransport(request.app.state.api),
        base_url="http://console/api/v1",
        headers={"Authorization": f"Bearer {token}"},
        trust_env=False,
    ) as api:
        page = request.url.path.removeprefix(f"{ROOT}/")
        zone = zone_named(backend.settings.timezone)
        request.state.visit = PageRequest(caller.name, page, request.query_params, zone, api)
        yield request.state.visit


WithPageRequest = Annotated[PageRequest, Depends(_visit)]


def download(content: bytes | str, media_type: str, filename: str) -> Response:
    """`filename` must be ours, or checked: it goes into a header."""
    disposition = {"Content-Disposition": f'attachment; filename="{filename}"'}
    return Response(content, media_type=media_type, headers=disposition)
