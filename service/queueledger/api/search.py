"""Tenants, queues and jobs by a part of their names."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from heapq import nsmallest
from typing import Annotated, Any

from fastapi import APIRouter, Query

from queueledger.api.backend import WithBackend, WithCaller
from queueledger.api.queues import PRINTABLE, queries_for
from queueledger.domain.errors import InputError
from queueledger.domain.queues.references import tenant_of
from queueledger.store.account_queries import account_names
from queueledger.store.job_queries import jobs_beginning

router = APIRouter(tags=["search"])


@router.get("/search")
async def search(
    backend: WithBackend,
    caller: WithCaller,
    text: Annotated[str, Query(max_length=400, pattern=PRINTABLE)],
    limit: Annotated[int, Query(ge=1, le=100, description="The most of each kind.")] = 20,
) -> dict[str, Any]:
    """What has `text` in its name, in any case. A job with no PodGroup now must begin with it.

    A tenant is also found by its namespaces. `more` lists the kinds that have further matches.
    """
    if not (text := text.strip()):
        raise InputError("text: give a part of a tenant's, queue's or job's name")
    folded = text.lower()
    visible = await backend.access.visible(caller)
    scopes = None if visible is None else list(visible.values())
    queues, phases = await (await queries_for(backend, visible)).search(folded)

    namespace, slash, name = text.partition("/")
    prefixes = {(each, "") for each in (text, folded)}
    if slash:
        prefixes |= {(each, namespace.lower()) for each in (name, name.lower())}
    jobs = set(phases)
    async with backend.database.snapshot() as ledger:
        owners = await account_names(ledger, scopes, "tenant", "namespace")
        used = await account_names(ledger, scopes, "queue")
        for prefix, within in prefixes:
            jobs.update(await jobs_beginning(ledger, prefix, within, scopes, limit + 1))
    owners += (
        (tenant_of(name, each["metadata"].get("labels")), name)
        for (_, name), each in backend.access.namespaces.objects.items()
        if visible is None or name in visible
    )

    tenants = _tenants(owners, folded)
    names = {*queues, *(queue for (queue,) in used if folded in queue.lower())}
    sought = folded.rpartition("/")[2]
    found: dict[str, list[dict[str, object]]] = {
        "tenants": [
            {"name": each, "namespaces": sorted(tenants[each])}
            for each in sorted(tenants, key=lambda each: _rank(each, folded))
        ],
        "queues": [
            {"name": each, "exists": each in queues}
            for each in sorted(
                sorted(names), key=lambda each: _rank(each.rpartition("/")[2], sought)
            )
        ],
        "jobs": [
            {"namespace": namespace, "name": job, "phase": phases.get((job, namespace))}
            for job, namespace in nsmallest(
                limit + 1, jobs, lambda each: (_rank(each[0], sought), each)
            )
        ],
    }
    more = [kind for kind, matches in found.items() if len(matches) > limit]
    return {**{kind: matches[:limit] for kind, matches in found.items()}, "more": more}


def _tenants(owners: Iterable[Sequence[str]], text: str) -> dict[str, set[str]]:
    """The matching tenants, with their namespaces."""
    namespaces = defaultdict(set)
    for tenant, namespace in owners:
        namespaces[tenant].add(namespace)
    return {
        tenant: own
        for tenant, own in namespaces.items()
        if any(text in name.lower() for name in (tenant, *own))
    }


def _rank(name: str, text: str) -> tuple[bool, bool, str]:
    """The whole name first, then its beginning."""
    return name.lower() != text, not name.lower().startswith(text), name
