"""The writer of each namespace's NamespaceUsage: its figures by queue, and its Budgets."""

import asyncio
import logging
import time
from collections.abc import Callable
from itertools import islice
from operator import itemgetter
from typing import TypedDict

import msgspec

from queueledger.domain.accounting.holdings import TenantScope
from queueledger.domain.batches import batches
from queueledger.domain.pricing.budgets import BudgetState, summary_for
from queueledger.domain.resource_names import MAX_INVENTED, OTHER, OTHERS
from queueledger.kube.cache import ClusterCache
from queueledger.kube.client import CLUSTER_ERRORS, Object, is_refused_for_good, lost_race
from queueledger.kube.informer import Poller, key_of
from queueledger.kube.resources import NAMESPACE_USAGES
from queueledger.kube.work_queue import WorkQueue
from queueledger.reconciler.status.figures import (
    LedgerFigures,
    NamespaceFigures,
    PodGroupCounts,
    differs,
    ledger_fields,
)
from queueledger.supervision import together

logger = logging.getLogger(__name__)

CURRENT = "current"
_MANAGER = "queueledger-ledger"
# Writes that are sent together take half the CPU. While PodGroups change they go one by one, so
# that no queue's count waits behind them in the API server.
_BATCH, _BUSY_BATCH = 16, 1
_PAUSE_SECONDS = 0.2
MAX_QUEUES, MAX_QUEUES_BYTES = 500, 384 * 2**10
"""Of `status.queues`. The totals always cover every queue."""


class NamespaceUsageWriter:
    def __init__(self, cache: ClusterCache, ledger: LedgerFigures) -> None:
        self._cache = cache
        # Not in the shared cache, where it would miss another leader's writes between our terms.
        self._usages = Poller(cache.cluster, NAMESPACE_USAGES, self._pause, decode=_decode_usage)
        self._ledger = ledger
        self._work = WorkQueue()
        self._changed: dict[str, None] = {}
        """The namespaces that join the work queue at the end of this watch period."""
        self._is_busy = False
        """Whether counts have changed since the last pause began."""
        self._writes = 0
        """Since the last pause."""

    async def run(self, on_working: Callable[[], None]) -> None:
        await together(self._usages.run(), self._keep_current(on_working))

    def _pause(self) -> float:
        settings = self._cache.settings
        return settings.refresh_seconds if self._usages.served else settings.watch_seconds

    async def _keep_current(self, on_working: Callable[[], None]) -> None:
        cache = self._cache
        for informer in (self._usages, cache.namespaces, cache.budgets, cache.workloads.pod_groups):
            await informer.synced.wait()
        await cache.queue_tree.synced()
        on_working()
        with (
            self._usages.listeners.added(self._usage_changed),
            cache.namespaces.listeners.added(self._namespace_changed),
            cache.budgets.listeners.added(self._budget_changed),
            cache.workloads.on_counts.added(self._counts_changed),
            self._ledger.listeners.added(self._later),
        ):
            for _, namespace in cache.namespaces.objects:
                self._later(namespace)
            await self._work.run_batches(self._reconcile_all)

    def _later(self, namespace: str) -> None:
        """Waiting turns a burst of changes into one write."""
        if not self._changed:
            asyncio.get_running_loop().call_later(self._cache.settings.watch_seconds, self._enqueue)
        self._changed[namespace] = None

    def _enqueue(self) -> None:
        self._work.add(*self._changed)
        self._changed.clear()

    def _counts_changed(self, namespace: str) -> None:
        self._is_busy = True
        self._later(namespace)

    def _usage_changed(self, before: Object | None, after: Object | None) -> None:
        self._later(key_of(after or before or {})[0])

    def _namespace_changed(self, before: Object | None, after: Object | None) -> None:
        if before and not (after and after["metadata"]["uid"] == before["metadata"]["uid"]):
            self._usages.forget((before["metadata"]["name"], CURRENT))
        if after:
            self._work.add(after["metadata"]["name"])

    def _budget_changed(self, *versions: Object | None) -> None:
        for namespace, _ in self._usages.objects:
            scope = self._scope_of(namespace)
            if scope and any(budget and summary_for(budget, [scope], 0) for budget in versions):
                self._work.add(namespace)

    def _scope_of(self, namespace: str) -> TenantScope | None:
        found = self._cache.namespaces.get(namespace)
        return (
            TenantScope.of(self._cache.settings.cluster_name, found["metadata"]) if found else None
        )

    async def _reconcile_all(self, namespaces: list[str]) -> set[str]:
        """Returns those to try again."""
        failed: set[str] = set()
        rest = iter(namespaces)
        while batch := list(islice(rest, size := _BUSY_BATCH if self._is_busy else _BATCH)):
            done = await asyncio.gather(*map(self._reconcile, batch))
            failed.update(name for name, is_done in zip(batch, done, strict=True) if not is_done)
            if self._writes >= size:
                self._writes, self._is_busy = 0, False
                await asyncio.sleep(_PAUSE_SECONDS)
        return failed

    async def _reconcile(self, namespace: str) -> bool:
        if (scope := self._scope_of(namespace)) is None:
            return True
        usage = self._usages.get(CURRENT, namespace)
        shown = msgspec.json.decode(usage["figures"], type=Object) if usage else {}
        wanted = self._wanted(namespace, scope, shown) | self._budgets_of(scope)
        is_ending = "deletionTimestamp" in self._cache.namespaces.objects["", namespace]["metadata"]
        is_used = wanted["queues"] or wanted.keys() & {"omittedQueues", "warnings"}
        if not (differs(shown, wanted) if usage else is_used and not is_ending):
            return True
        if not self._usages.served:  # Its CRD may yet be installed.
            return False
        body = {"metadata": {"namespace": namespace, "name": CURRENT}, "status": wanted}
        self._writes += 1
        try:
            written = await self._cache.cluster.apply(
                NAMESPACE_USAGES, body, manager=_MANAGER, decode=_decode_usage
            )
            self._usages.remember(written)
        except CLUSTER_ERRORS as error:
            if not lost_race(error):
                logger.warning("cannot write the NamespaceUsage of %s: %s", namespace, error)
            # Sending the same object again cannot help. The next change makes a new attempt.
            return is_refused_for_good(error)
        return True

    def _wanted(self, namespace: str, scope: TenantScope, shown: Object) -> Object:
        counts = PodGroupCounts(self._cache, namespace)
        if ledger := self._ledger.namespaces.get(namespace):
            used = ledger.queues
            whole, warnings = ledger.of(used), _warnings(ledger)
        else:
            # A new tenant must not be shown the last one's usage.
            shown = shown if shown.get("tenant") == scope.tenant else {}
            whole, warnings = ledger_fields(shown), shown.get("warnings", [])
            held = {each["name"]: ledger_fields(each) for each in shown.get("queues", ())}
            used = {name for name in held if any(held[name].values())}
        names = sorted({*counts.by_queue, *used}, key=lambda name: (name not in used, name))
        entries = (
            {
                "name": name,
                **counts.of([name]),
                **(ledger.of([name]) if ledger else held.get(name, {})),
            }
            for name in names
        )
        first = next(batches(entries, _size, MAX_QUEUES_BYTES, MAX_QUEUES), [])
        queues = sorted((e for e in first if _size(e) <= MAX_QUEUES_BYTES), key=itemgetter("name"))
        status = {"tenant": scope.tenant, **counts.of(names), **whole, "queues": queues}
        if omitted := len(names) - len(queues):
            status["omittedQueues"] = omitted
        return status | ({"warnings": warnings} if warnings else {})

    def _budgets_of(self, scope: TenantScope) -> Object:
        """The Budgets that apply to a namespace, and the worst of their states."""
        now, budgets = int(time.time()), self._cache.budgets.objects.values()
        summaries = filter(None, (summary_for(budget, [scope], now) for budget in budgets))
        shown = [
            {key: value for key, value in summary.items() if key not in ("alerts", "unpriced")}
            for summary in sorted(summaries, key=lambda summary: summary["name"])
        ]
        states = [state.value for state in BudgetState if any(s["state"] == state for s in shown)]
        return {"budget": states[-1], "budgets": shown} if shown else {}


class _Key(TypedDict):
    namespace: str
    name: str


class _Usage(msgspec.Struct, gc=False):
    metadata: _Key
    status: msgspec.Raw = msgspec.Raw(b"{}")


def _decode_usage(raw: bytes | msgspec.Raw) -> Object:
    """As JSON, figures take a fifth of the memory."""
    usage = msgspec.json.decode(raw, type=_Usage)
    return {"metadata": usage.metadata, "figures": bytes(usage.status)}


def _size(entry: Object) -> int:
    return len(msgspec.json.encode(entry))


def _warnings(ledger: NamespaceFigures) -> list[str]:
    month, found = ledger.month, []
    if month.problem:
        found.append(f"this month's usage cannot be shown: {month.problem}")
    amounts = (*ledger.allocated.values(), *(each.usage for each in month.by_queue.values()))
    if not all(OTHERS.isdisjoint(each) for each in amounts):
        found.append(
            f"this namespace has more than {MAX_INVENTED} resource names that no Node offers and "
            f"no rate names, so the rest are summed as {OTHER}; `queueledger history` counts "
            "them for each pod"
        )
    return found
