"""A job's page: its cost, pods, waits, evictions and history."""

from http import HTTPStatus

from fastapi import APIRouter, Response

from queueledger.api.backend import WithBackend
from queueledger.console.request_context import (
    ApiRefusedError,
    Document,
    PageRequest,
    WithPageRequest,
)
from queueledger.domain.accounting.holdings import Basis

router = APIRouter()

_POD_ROWS = 20
_CHANGES = 20


@router.get("/jobs/{namespace}/{name:path}")
async def job(page: WithPageRequest, backend: WithBackend, namespace: str, name: str) -> Response:
    page.template = "job.html"
    place = {"namespace": namespace, **page.chosen("cluster")}
    found = await page.get("job", place, job=name, offset=page.offset(), limit=_POD_ROWS)
    groups = found["podgroups"]
    history = why = None
    if groups:
        history = await page.get_if_found("history", place, object=f"job/{name}", limit=_CHANGES)
    here = backend.settings.cluster_name
    if live := [each for each in groups if not each["removed"] and each["cluster"] == here]:
        why = await page.get_if_found("why", {"namespace": namespace}, podgroup=live[0]["name"])

    # From before its first pod, since a PodGroup reserves its resources while it waits.
    first = min(filter(None, [found["started"], *(each["created"] for each in groups)]))
    first = max(first, found.get("expired", {}).get("detail_since", ""))
    question = {**place, "job": name, "from": first}
    has_usage = first < (found["complete_through"] or "")
    return await page.show(
        job=found,
        question=question,
        **await _usage(page, question) if has_usage else {"usages": [], "not_priced": ""},
        why=why if why and why["podgroup"]["waited_seconds"] is not None else None,
        history=history,
        size=_POD_ROWS,
    )


async def _usage(page: PageRequest, question: Document) -> Document:
    """On each basis that a job can have. A fault in the prices leaves the rest of the page."""

    async def measure(*, cost: bool) -> list[Document]:
        return [
            await page.usage(question, basis=basis, cost=cost, sampled=False)
            for basis in (Basis.ALLOCATED, Basis.RESERVED)
        ]

    try:
        return {"usages": await measure(cost=True), "not_priced": ""}
    except ApiRefusedError as error:
        if error.status != HTTPStatus.BAD_REQUEST:
            raise
        return {"usages": await measure(cost=False), "not_priced": str(error)}
