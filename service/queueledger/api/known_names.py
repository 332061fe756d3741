"""Refusing a mistyped namespace or cluster, whose empty answer would look like an idle one."""

from collections.abc import Collection

from queueledger.api.backend import Backend
from queueledger.domain.errors import NotFoundError
from queueledger.domain.suggestions import unknown_name
from queueledger.store.completeness import watermarks
from queueledger.store.known_names import is_recorded_namespace, known_namespaces


async def require_known(
    backend: Backend, namespaces: Collection[str], clusters: Collection[str] = ()
) -> None:
    """Only for a cluster-wide reader, since the refusal suggests a name."""
    live = backend.access.namespace_names() if namespaces else set()
    absent = [name for name in namespaces if name not in live]
    if not (absent or clusters):
        return
    async with backend.database.snapshot() as ledger:
        for name in absent:
            if not await is_recorded_namespace(ledger, name):
                _require("namespace", name, live or await known_namespaces(ledger))
        known = await watermarks(ledger)
    for name in clusters:
        _require("cluster", name, known)


def _require(kind: str, name: str, known: Collection[str]) -> None:
    if problem := unknown_name(kind, name, known):
        raise NotFoundError(problem)
