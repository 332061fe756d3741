"""The cluster Queues that a namespace may use as parents. It reads Kubernetes, not the ledger."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, ConfigDict

from queueledger.api.backend import WithBackend, WithCaller
from queueledger.api.outages import asking_kubernetes
from queueledger.domain.quantities import decimal_texts
from queueledger.domain.queues.parent_room import ParentRoom, rooms_in
from queueledger.domain.queues.references import CLUSTER_PREFIX
from queueledger.kube.cluster_parents import read_parents

router = APIRouter(tags=["queues"])

Amounts = dict[str, str]


class ParentRow(BaseModel):
    """Amounts are in base units: cores, bytes and devices."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    parent: str
    """The value for a NamespaceQueue's `spec.parent`."""
    ready: bool
    message: str
    """Why it is not ready."""
    capability: Amounts
    """The most that the namespace may hold there. A resource that is left out has no limit."""
    deserved: Amounts
    """The share that the namespace has there now."""
    deserved_left: Amounts
    """How much more it can get. Of a resource that is left out, it can get none."""
    guarantee: Amounts
    guarantee_left: Amounts


class ParentList(BaseModel):
    namespace: str
    rows: list[ParentRow]


@router.get("/parents")
async def parents(
    backend: WithBackend,
    caller: WithCaller,
    namespace: Annotated[str, Query(max_length=63, pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$")],
) -> ParentList:
    """The cluster Queues that allow this namespace, with the room that each has left for it."""
    await backend.access.visible(caller, [namespace])
    async with asking_kubernetes():
        found, held = await read_parents(backend.cluster, namespace)
    return ParentList(namespace=namespace, rows=list(map(_row, rooms_in(found, namespace, held))))


def _row(room: ParentRoom) -> ParentRow:
    return ParentRow(
        parent=CLUSTER_PREFIX + room.queue,
        ready=not room.not_ready,
        message=room.not_ready,
        capability=decimal_texts(room.capability),
        deserved=decimal_texts(room.held.deserved),
        deserved_left=decimal_texts(room.left.deserved),
        guarantee=decimal_texts(room.held.guarantee),
        guarantee_left=decimal_texts(room.left.guarantee),
    )
