"""What the collector follows, and how each kind's objects become facts that stand alone."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from queueledger.cluster import resources
from queueledger.cluster.client import Cluster, list_if_served
from queueledger.cluster.mode import Mode, mode_of
from queueledger.cluster.resources import Resource
from queueledger.cluster.watching import Source
from queueledger.collector import customs
from queueledger.collector.metadata import Custom, Metadata, Wire
from queueledger.collector.pods import Pod, pod_fact
from queueledger.domain.facts import AdjustmentFact, BudgetFact, Fact, NodeFact, RateCardFact
from queueledger.domain.references import is_shortened_leaf, ledger_queue
from queueledger.settings import Settings


class Undecodable(Wire):
    metadata: Metadata
    cause: str = ""


Item = Pod | Custom | Undecodable


@dataclass(frozen=True)
class Kind:
    source: Source[Item]
    fact: Callable[[Any, list[str]], Fact]
    """From an object; what it must leave out is added to the list."""

    @property
    def name(self) -> str:
        return self.source.resource.kind


class Catalogue:
    """The kinds, and the little that a fact needs to know of other objects."""

    def __init__(self, cluster: Cluster, settings: Settings) -> None:
        self._cluster = cluster
        self._settings = settings
        self._node_classes: dict[str, str] = {}
        self._queue_names: dict[str, set[str]] = {}
        self._native = False

    def kinds(self) -> dict[str, Kind]:
        """By the name under which a watch's position is saved."""
        labels = self._settings.labels
        names = self._settings.scheduler_names
        # One kind, one watch: a listing ends whatever it leaves out. A field selector cannot say
        # "or", so with several schedulers the other pods are dropped on this side.
        selector = f"spec.schedulerName={names[0]}" if len(names) == 1 and "*" not in names else ""
        kinds = {
            f"Pod {','.join(names)}": Kind(
                Source(resources.PODS, _decoder(Pod), field_selector=selector), self._pod
            )
        }
        facts: dict[Resource, Callable[[Any, list[str]], Fact]] = {
            resources.NAMESPACES: lambda item, _: customs.namespace_fact(item, labels),
            resources.NODES: self._node,
            resources.QUEUES: lambda item, problems: customs.queue_fact(item, labels, problems),
            resources.NAMESPACE_QUEUES: self._namespace_queue,
            resources.POD_GROUPS: self._pod_group,
            resources.RATE_CARDS: partial(_spec, RateCardFact),
            resources.BUDGETS: partial(_spec, BudgetFact),
            resources.ADJUSTMENTS: partial(_spec, AdjustmentFact),
        }
        for resource, fact in facts.items():
            source = Source(resource, _decoder(Custom), metadata_only=not resource.group)
            kinds[resource.kind] = Kind(source, fact)
        return kinds

    def accounts_for(self, item: Item) -> bool:
        names = self._settings.scheduler_names
        return type(item) is not Pod or item.spec.scheduler_name in names or "*" in names

    async def look_up(self, kind: Kind, items: Sequence[Item]) -> None:
        """Ask the API server for whatever the items refer to that no watch has brought yet."""
        if kind.source.resource is resources.PODS:
            nodes = {item.spec.node_name for item in items if type(item) is Pod}
            await self._look_up_nodes(nodes - self._node_classes.keys() - {""})
        elif kind.source.resource is resources.POD_GROUPS:
            for item in items:
                if type(item) is Custom and self._is_unresolved(item):
                    namespace = item.metadata.namespace
                    found = await list_if_served(
                        self._cluster, resources.NAMESPACE_QUEUES, namespace
                    )
                    self._names_in(namespace).update(each["metadata"]["name"] for each in found)
        elif kind.source.resource is resources.NAMESPACE_QUEUES and any(
            type(item) is Custom and item.status.get("conditions") and "granted" not in item.status
            for item in items
        ):
            crd = await self._cluster.get(resources.CRDS, resources.NAMESPACE_QUEUES.crd_name)
            self._native = mode_of(crd) is Mode.NATIVE

    def forget(self, kind: Kind, removed: Metadata) -> None:
        if kind.source.resource is resources.NODES:
            self._node_classes.pop(removed.name, None)
        elif kind.source.resource is resources.NAMESPACES:
            self._queue_names.pop(removed.name, None)

    async def _look_up_nodes(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._node_classes:
                node = await self._cluster.get(resources.NODES, name)
                labels = node["metadata"].get("labels", {}) if node else {}
                self._node_classes.setdefault(name, labels.get(self._settings.node_class_label, ""))

    def _names_in(self, namespace: str) -> set[str]:
        return self._queue_names.setdefault(namespace, set())

    def _is_unresolved(self, group: Custom) -> bool:
        namespace, queue = group.metadata.namespace, str(group.spec.get("queue", ""))
        return (
            is_shortened_leaf(queue)
            and ledger_queue(namespace, queue, self._names_in(namespace)) == queue
        )

    def _pod(self, pod: Pod, problems: list[str]) -> Fact:
        node_class = self._node_classes.get(pod.spec.node_name, "")
        return pod_fact(pod, node_class, self._settings.labels, problems)

    def _node(self, node: Custom, _problems: list[str]) -> Fact:
        node_class = node.metadata.labels.get(self._settings.node_class_label, "")
        self._node_classes[node.metadata.name] = node_class
        return NodeFact(node_class)

    def _namespace_queue(self, queue: Custom, problems: list[str]) -> Fact:
        return customs.namespace_queue_fact(queue, self._native, self._settings.labels, problems)

    def _pod_group(self, group: Custom, problems: list[str]) -> Fact:
        shortened = is_shortened_leaf(group.spec.get("queue", ""))
        names = self._names_in(group.metadata.namespace) if shortened else ()
        return customs.pod_group_fact(group, names, self._settings.labels, problems)


def _spec(
    kind: type[RateCardFact | BudgetFact | AdjustmentFact], item: Custom, _problems: list[str]
) -> Fact:
    return customs.spec_fact(kind, item)


def _decoder(shape: type[Pod | Custom]) -> Callable[[msgspec.Raw], Item]:
    decode_whole = msgspec.json.Decoder(shape).decode

    def decode(raw: msgspec.Raw) -> Item:
        try:
            item: Item = decode_whole(raw)
        except msgspec.ValidationError as error:
            # One odd object must not stop the watch of its kind.
            item = Undecodable(msgspec.json.decode(raw, type=Undecodable).metadata, str(error))
        return item

    return decode
