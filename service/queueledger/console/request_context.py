"""The context of a page request: the user, an API client for that user, and template rendering."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import closing
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Annotated, Any
from urllib.parse import quote, urlencode
from zoneinfo import ZoneInfo

import httpx
from fastapi import Depends, Request, Response
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.datastructures import QueryParams
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from queueledger.api.authorization import Caller
from queueledger.api.backend import KNOWN_CALLER, WithBackend, WithExitStack
from queueledger.api.buffered_answers import BufferedAnswer
from queueledger.api.request_slots import current_slots
from queueledger.console import session_cookie, template_filters
from queueledger.console.documents import decode_document
from queueledger.console.session_cookie import ROOT
from queueledger.domain.accounting.holdings import NO_JOB
from queueledger.domain.errors import InputError
from queueledger.domain.expiry_notes import expiry_note
from queueledger.domain.gap_notes import BEFORE_RECORDING
from queueledger.domain.instants import zone_named
from queueledger.domain.queues.display import PARTIAL_NOTE
from queueledger.supervision import in_thread

Document = dict[str, Any]


class ApiRefusedError(Exception):
    """The API returned an error."""

    def __init__(self, status: int, answer: Document) -> None:
        super().__init__(answer.get("advice", answer["detail"]))
        self.status = status
        self.refusal: str = answer.get("refusal", "")
        """The permission that is missing, in RBAC's terms."""


def link(page: str, params: Document | None = None, /, **more: Any) -> str:
    query = urlencode(_given({**(params or {}), **more}), doseq=True, safe="/:")
    return f"{ROOT}/{page}?{query}" if query else f"{ROOT}/{page}"


def job_link(namespace: str, job: str, **more: Any) -> str:
    """Pods that have no job have no page but their usage."""
    if job == NO_JOB:
        return link("usage", more, namespace=namespace, job=job, by="pod")
    return link(f"jobs/{quote(namespace, safe='')}/{quote(job, safe='')}", more)


def path_of(request: Request) -> str:
    """As it was sent, since a job's name in it may have any character."""
    return quote(request.scope["raw_path"], safe="/%")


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
_TEMPLATES.globals.update(link=link, job_link=job_link, meter=template_filters.meter)
_TEMPLATES.globals.update(expiry_note=expiry_note)
_TEMPLATES.globals.update(
    partial_note=PARTIAL_NOTE, before_recording=BEFORE_RECORDING, no_job=NO_JOB
)


async def render(template: str, status: int = HTTPStatus.OK, /, **context: Any) -> Response:
    page = await in_thread(lambda: _TEMPLATES.get_template(template).render(context))
    return HTMLResponse(page, status)


@dataclass
class PageRequest:
    caller: str
    page: str
    """The request's path, relative to the console's root."""
    params: QueryParams
    zone: ZoneInfo
    api: httpx.AsyncClient
    body: BufferedAnswer
    """Of the API's latest answer. httpx would hold it in memory three times."""
    template: str = "layout.html"
    """Pages set this before calling the API, so that an error page still shows their form."""
    choices: dict[str, list[str]] = field(default_factory=dict)
    """The choices that the page's form offers."""
    warning: str = ""
    """What the API said beside an answer, such as that a statement has no signature."""

    async def fetch(self, path: str, params: Document) -> httpx.Response:
        """One at a time, since the calls share the page's slot."""
        self.body.clear()
        try:
            answer = await self.api.get(path, params=_given(params))
        except httpx.InvalidURL as error:
            raise InputError(f"the URL is not valid: {error}") from None
        if not answer.is_success:
            raise ApiRefusedError(answer.status_code, decode_document(self.body.read()))
        self.warning = answer.headers.get("Queueledger-Warning", self.warning)
        return answer

    async def get_if_found(self, path: str, place: Document, **more: Any) -> Document | None:
        """A PodGroup may go between two calls, or have been an earlier tenant's."""
        try:
            return await self.get(path, place, **more)
        except ApiRefusedError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return None

    async def get(self, path: str, params: Document | None = None, /, **more: Any) -> Document:
        await self.fetch(path, {**(params or {}), **more})
        return decode_document(self.body.read())

    async def usage(self, params: Document, /, **more: Any) -> Document:
        """Each row is rounded alone, so that a thing costs the same on every page."""
        return await self.get("usage", {**params, **more, "round-rows": True})

    async def show(self, status: int = HTTPStatus.OK, /, **context: Any) -> Response:
        context = {"request": self, "problem": None, **context}
        return await render(self.template, status, **context)

    def __getitem__(self, name: str) -> str:
        return self.params.get(name, "")

    def chosen(self, *names: str) -> dict[str, list[str]]:
        """The named query parameters, or all of them. Empty form fields are left out."""
        return _given({n: [*filter(None, self.params.getlist(n))] for n in names or self.params})

    def here(self, params: Document | None = None, /, **more: Any) -> str:
        """The URL of this page with some parameters changed, starting at its first row."""
        return link(self.page, {**self.chosen(), "offset": None, **(params or {}), **more})

    def carry(self, **more: Any) -> None:
        """Change the parameters that this page's links keep."""
        self.params = QueryParams(urlencode(_given({**self.chosen(), **more}), doseq=True))

    def offset(self, name: str = "offset") -> int:
        text = self[name] or "0"
        if not (text.isascii() and text.isdigit() and len(text) < 10):
            raise InputError(f"{name}: {text[:80]!r} is not a number of rows")
        return int(text)


def _as_caller(
    app: ASGIApp, caller: Caller, body: BufferedAnswer
) -> Callable[..., Awaitable[None]]:
    """The application as it answers this caller, with each answer diverted into `body`."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        async def divert(message: Message) -> None:
            body.add(message)
            await send({**message, "body": b""})

        await app({**scope, KNOWN_CALLER: caller}, receive, divert)

    return call


async def _page_request(
    request: Request, backend: WithBackend, stack: WithExitStack
) -> AsyncIterator[PageRequest]:
    caller = await session_cookie.authenticate(request, backend)
    await current_slots.get().start(caller)
    body = stack.enter_context(closing(BufferedAnswer()))
    # Call the API's HTTP endpoints, so that the console needs no access rules of its own.
    async with httpx.AsyncClient(
        transport=httpx.ASGITransport(_as_caller(request.app.state.api, caller, body)),
        base_url="http://console/api/v1",
        trust_env=False,
    ) as api:
        page = path_of(request).removeprefix(f"{ROOT}/")
        zone = zone_named(backend.settings.timezone)
        # A pasted name often brings a space along.
        given = [(name, value.strip()) for name, value in request.query_params.multi_items()]
        params = QueryParams(urlencode(given))
        request.state.page_request = PageRequest(caller.name, page, params, zone, api, body)
        yield request.state.page_request


WithPageRequest = Annotated[PageRequest, Depends(_page_request)]


def download(response: Response, filename: str) -> Response:
    name = re.sub(r"[^A-Za-z0-9._-]", "_", filename)
    response.headers["Content-Disposition"] = f'attachment; filename="{name}"'
    return response
