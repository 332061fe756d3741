"""Follows whether the scheduler honours tenants' limits, and reports it in logs and a metric."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Iterable

from queueledger.domain.quantities import remainder
from queueledger.domain.queues.enforcement import (
    Enforced,
    Enforcement,
    ParentEnforcement,
    enforced,
)
from queueledger.domain.queues.model import ConditionReason, Grants
from queueledger.domain.queues.references import CLUSTER_PREFIX
from queueledger.domain.queues.tree import tree_of
from queueledger.kube.cache import ClusterCache
from queueledger.kube.client import Object
from queueledger.kube.queue_tree_cache import QueueTreeListener
from queueledger.telemetry.metrics import UNENFORCED, Reading

logger = logging.getLogger(__name__)

_REASONS = (
    ConditionReason.UNSUPPORTED,
    ConditionReason.GUARANTEE_UNENFORCED,
    ConditionReason.SHARE_UNENFORCED,
)
# A burst of changes to Nodes or Queues is judged once.
_PAUSE_SECONDS = 0.2


class EnforcementMonitor(QueueTreeListener):
    def __init__(self, cache: ClusterCache, on_change: Callable[[Iterable[str]], None]) -> None:
        """`on_change` is given the cluster Queues whose descendants must be judged again."""
        self.nodes = cache.nodes
        self._tree = cache.queue_tree
        self._on_change = on_change
        self._size: Counter[str] = Counter()
        self._current: Enforcement | None = None
        self._changed = asyncio.Event()
        self._reported: dict[str, ParentEnforcement] = {}
        self._mixed: set[str] = set()
        """The Queues under which some namespace was told otherwise than `_reported` says."""
        self._logged: set[str] = set()
        self._reasons: dict[str, list[ConditionReason]] = {}

    def judge(self, namespace: str, grants: Grants) -> dict[str, Enforced]:
        tree, found = tree_of(grants), {}
        for name in grants:
            parent = tree.path(name)[-1].removeprefix(CLUSTER_PREFIX)
            now = self._enforcement().of(parent)
            if self._reported.get(parent) != now:
                if self._reported.setdefault(parent, now) != now:
                    self._mixed.add(parent)
                self._changed.set()
            found[name] = enforced(name, grants, now)
        self._reasons.pop(namespace, None)
        if reasons := [each.cause.reason for each in found.values()]:
            self._reasons[namespace] = reasons
        return found

    async def run(self) -> None:
        for node in self.nodes.objects.values():
            self._size.update(node["allocatable"])
        with (
            self.nodes.listeners.added(self._on_node),
            self._tree.listeners.added(self),
            UNENFORCED.showing(self._readings),
        ):
            self.everything_changed()
            while True:
                await self._changed.wait()
                self._changed.clear()
                self._compare()
                await asyncio.sleep(_PAUSE_SECONDS)

    def queues_changed(self, names: Iterable[str]) -> None:
        self.everything_changed()

    def everything_changed(self) -> None:
        self._current = None
        self._changed.set()

    def _on_node(self, before: Object | None, after: Object | None) -> None:
        old, new = (before or {}).get("allocatable"), (after or {}).get("allocatable")
        if old != new:
            self._size.subtract(old)
            self._size.update(new)
            self.everything_changed()

    def _enforcement(self) -> Enforcement:
        if self._current is None:
            tree = self._tree
            self._current = Enforcement(
                tree.scheduler, tree.cluster_queues, remainder(self._size, {}), tree.unsupported
            )
        return self._current

    def _compare(self) -> None:
        before = {n: each for n, each in self._reported.items() if n in self._tree.mirrors_under}
        self._reported = {name: self._enforcement().of(name) for name in before}
        changed, self._mixed = self._mixed, set()
        changed |= {name for name in before if before[name] != self._reported[name]}
        if changed:
            self._on_change(changed)
        problems = set()
        for name, now in self._reported.items():
            if now.unsupported:
                problems.add(
                    f"{now.unsupported}. Until then, existing NamespaceQueues take workloads, but "
                    "no guarantee is charged and no new queue is granted"
                )
            problems.update(
                f'{each.kind} under Queue "{name}" is not granted: '
                f"{each.cause_for_administrators}; {each.fix}"
                for each in now.shortfalls
            )
        for problem in sorted(problems - self._logged):
            logger.log(logging.ERROR if self._tree.unsupported else logging.WARNING, "%s", problem)
        if self._logged and not problems:
            logger.info("the scheduler honours the guarantees and shares of every Queue again")
        self._logged = problems

    def _readings(self) -> list[Reading]:
        counts = Counter(each for reasons in self._reasons.copy().values() for each in reasons)
        return [(counts[reason], {"reason": reason.value}) for reason in _REASONS]
