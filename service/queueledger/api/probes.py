"""The probes' routes on the API's port."""

from collections.abc import Awaitable, Callable

from fastapi import APIRouter, Request, Response

from queueledger.supervision import PROBE_PATHS, ProbeAnswer

AnswerProbe = Callable[[str, str], Awaitable[ProbeAnswer]]
"""Takes the path and the `part` parameter."""


def probes(answer: AnswerProbe) -> APIRouter:
    async def probe(request: Request, part: str = "") -> Response:
        found = await answer(request.url.path, part)
        return Response(found.body, found.status, media_type=found.content_type)

    router = APIRouter(include_in_schema=False)
    for path in PROBE_PATHS:
        router.add_api_route(path, probe)
    return router
