"""The History pages: the queue tree at a point in time, and an object's changes."""

from collections import defaultdict
from decimal import Decimal

from fastapi import APIRouter, Response

from queueledger.console.queues import QUEUE_ROWS, resource_choice
from queueledger.console.request_context import Document, WithPageRequest
from queueledger.console.template_filters import moment
from queueledger.domain.instants import DAY, instant_text
from queueledger.domain.periods import parse_instant
from queueledger.domain.state_notes import state_notes

router = APIRouter()

_JOB_ROWS = 20
_CHANGES = 200
_SLIDER_SECONDS = 30 * DAY


@router.get("/history")
async def history(page_request: WithPageRequest) -> Response:
    page_request.template = "history.html"
    page_request.offset(), page_request.offset("jobs")
    state = await page_request.get(
        "state", page_request.chosen("at", "known-at", "namespace", "cluster")
    )
    at, latest = (
        parse_instant(state[name], page_request.zone) for name in ("at", "complete_through")
    )
    choice = resource_choice(state["queues"], page_request["resource"])
    held = (Decimal(queue["allocated"].get(choice["resource"], 0)) for queue in state["queues"])
    return await page_request.show(
        state=state,
        notes=list(state_notes(state, lambda text: moment(text, page_request.zone))),
        most=max(held, default=0),
        queues=_depth_first(state["queues"]),
        at=at,
        earliest=min(latest - _SLIDER_SECONDS, at),
        latest=latest,
        instant_text=instant_text,
        size=QUEUE_ROWS,
        job_size=_JOB_ROWS,
        **choice,
    )


@router.get("/changes")
async def changes(page_request: WithPageRequest) -> Response:
    page_request.template = "changes.html"
    question = page_request.chosen("object", "cluster")
    found = (
        await page_request.get("history", question, limit=_CHANGES)
        if page_request["object"]
        else None
    )
    return await page_request.show(history=found)


def _depth_first(queues: list[Document]) -> list[Document]:
    """The queues in tree order, each with its depth.

    A queue is a root if its parent is not shown or is part of a cycle.
    """
    left = {(queue["cluster"], queue["name"]): queue for queue in queues}
    children = defaultdict(list)
    for key, queue in left.items():
        children[queue["cluster"], queue["parent"]].append(key)
    tops = [key for parent, keys in children.items() if parent not in left for key in keys]
    stack = [(key, 0) for key in reversed([*sorted(tops), *left])]
    rows = []
    while stack:
        key, depth = stack.pop()
        if key in left:
            rows.append({**left.pop(key), "depth": depth})
            stack += [(child, depth + 1) for child in reversed(children[key])]
    return rows
