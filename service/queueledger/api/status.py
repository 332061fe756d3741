"""How complete the ledger is, and how many events are quarantined."""

from typing import Any

from fastapi import APIRouter

from queueledger.api.backend import WithBackend, WithCaller, WithSnapshot
from queueledger.domain.instants import Instant, instant_text
from queueledger.kube.resources import NAMESPACE_USAGES
from queueledger.store.completeness import complete_through, quarantined_count, watermarks

router = APIRouter(tags=["status"])


def _text(instant: Instant | None) -> str | None:
    return None if instant is None else instant_text(instant)


@router.get("/status")
async def status(backend: WithBackend, caller: WithCaller, ledger: WithSnapshot) -> dict[str, Any]:
    """Each cluster's watermark, and the number of quarantined events. For cluster-wide readers."""
    await backend.access.require(caller, "get", NAMESPACE_USAGES.plural)
    return {
        "complete_through": _text(await complete_through(ledger)),
        "clusters": [
            {
                "cluster": cluster,
                "recording_since": _text(watermark.first),
                "complete_through": _text(watermark.through),
                "retired": watermark.retired,
            }
            for cluster, watermark in sorted((await watermarks(ledger)).items())
        ],
        "quarantined": await quarantined_count(ledger),
    }
