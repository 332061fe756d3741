"""The kinds that the collector watches, and how each one's objects become facts."""

from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec

from queueledger.collector import converters, resource_claims
from queueledger.collector.authors import Authors
from queueledger.collector.claim_names import ClaimNames
from queueledger.collector.invented_names import InventedNames
from queueledger.collector.metadata import CustomObject, Metadata, Wire
from queueledger.collector.nodes import Node, Nodes, capacity_of
from queueledger.collector.owners import Owners
from queueledger.collector.pod_schema import Pod
from queueledger.collector.pods import backed_by_claim, pod_fact
from queueledger.collector.queue_names import QueueNames
from queueledger.collector.resource_claims import Claim, claim_fact
from queueledger.collector.resource_slices import Slice, slice_fact
from queueledger.domain.accounting.events import RULES
from queueledger.domain.accounting.facts import (
    AdjustmentFact,
    BudgetFact,
    Fact,
    NodeClassFact,
    NodeFact,
    RateCardFact,
)
from queueledger.domain.queues.references import QueueRef
from queueledger.domain.resource_names import named_by
from queueledger.domain.units import WELL_KNOWN, offered_in_bytes
from queueledger.kube import resources
from queueledger.kube.client import Cluster, list_if_served
from queueledger.kube.crd_mode import Mode, mode_of
from queueledger.kube.list_watch import WatchSource, in_served_version, list_pages
from queueledger.kube.resources import Resource
from queueledger.settings import Settings


class Undecodable(Wire):
    metadata: Metadata
    cause: str = ""


Item = Pod | Node | Claim | Slice | CustomObject | Undecodable

_QUEUE_KINDS = (resources.QUEUES, resources.NAMESPACE_QUEUES)


@dataclass(frozen=True)
class WatchedKind:
    source: WatchSource[Item]
    fact: Callable[[Any, list[str]], Fact]
    """Converts an object, and adds a message to the list for each field that it leaves out."""
    scope: str = f"rules {RULES}"
    """What is recorded of the kind. When this changes, the kind is listed again."""
    copied_as: str = ""
    """The kind under which each partition gets a copy of its objects, if it does."""

    @property
    def name(self) -> str:
        return self.source.resource.kind


class WatchedKinds:
    """The kinds, and caches of the Nodes, owners and queues that their facts refer to."""

    def __init__(self, cluster: Cluster, settings: Settings, names: InventedNames) -> None:
        self._cluster = cluster
        self._settings = settings
        self._nodes = Nodes(cluster, settings.node_class_label, names.offered)
        self._names = names
        self._has_read_rates = False
        self._claim_source = WatchSource(
            resources.RESOURCE_CLAIMS,
            _decoder(Claim),
            api_versions=resource_claims.API_VERSIONS,
            is_namespaced=True,
        )
        self._claims = ClaimNames(cluster, self._claim_source)
        self._owners = Owners(cluster)
        self._queues = QueueNames(cluster)
        self._native = False
        self.authors = Authors(cluster)

    def kinds(self) -> dict[str, WatchedKind]:
        """By the name under which a watch's position is saved."""
        labels = self._settings.labels
        names = self._settings.scheduler_names
        # One kind, one watch: a listing ends whatever it leaves out. A field selector cannot say
        # "or", so with several schedulers the other pods are dropped here instead.
        selector = f"spec.schedulerName={names[0]}" if len(names) == 1 and "*" not in names else ""
        pods = WatchSource(
            resources.PODS, _decoder(Pod), field_selector=selector, is_namespaced=True
        )
        kinds = [
            WatchedKind(
                pods, self._pod, f"{WatchedKind.scope}, schedulers {','.join(sorted(names))}"
            ),
            WatchedKind(
                WatchSource(resources.NODES, _decoder(Node)),
                self._node,
                f"{WatchedKind.scope}, offers",
                copied_as=NodeClassFact.kind,
            ),
            WatchedKind(
                WatchSource(
                    resources.RESOURCE_SLICES,
                    _decoder(Slice),
                    api_versions=resource_claims.API_VERSIONS,
                ),
                slice_fact,
                copied_as=resources.RESOURCE_SLICES.kind,
            ),
            WatchedKind(self._claim_source, self._claim),
        ]
        facts: dict[Resource, Callable[[Any, list[str]], Fact]] = {
            resources.NAMESPACES: lambda item, _: converters.namespace_fact(item, labels),
            resources.QUEUES: self._queue,
            resources.NAMESPACE_QUEUES: self._namespace_queue,
            resources.POD_GROUPS: self._pod_group,
            resources.RATE_CARDS: partial(self._spec, RateCardFact),
            resources.BUDGETS: partial(self._spec, BudgetFact),
            resources.ADJUSTMENTS: partial(self._spec, AdjustmentFact),
        }
        for resource, fact in facts.items():
            source = WatchSource(
                resource,
                _decoder(CustomObject),
                metadata_only=not resource.group,
                is_namespaced=resource in (resources.NAMESPACE_QUEUES, resources.POD_GROUPS),
            )
            kinds.append(WatchedKind(source, fact))
        return {kind.name: kind for kind in kinds}

    def accounts_for(self, item: Item) -> bool:
        if type(item) is Slice:
            return bool(item.spec.node_name)
        return type(item) is not Pod or self._settings.accounts_for(item.spec.scheduler_name)

    async def look_up(self, kind: WatchedKind, items: Sequence[Item]) -> None:
        """Fetch the objects that the items refer to and that are not cached yet."""
        await self.authors.look_up(kind.source.resource, (item.metadata for item in items))
        if kind.source.resource is resources.PODS:
            pods = [pod for pod in items if type(pod) is Pod and self.accounts_for(pod)]
            await self._nodes.look_up(pod.spec.node_name for pod in pods)
            await self._look_up_owners(kind.name, [pod.metadata for pod in pods])
            await self._claims.look_up(pods)
            await self._look_up_rates(name for pod in pods for name in _requested(pod))
        elif kind.source.resource is resources.POD_GROUPS:
            groups = [item for item in items if type(item) is CustomObject]
            await self._look_up_owners(kind.name, [group.metadata for group in groups])
            await self._look_up_rates(
                name for group in groups for name in group.spec.get("minResources") or ()
            )
            await self._queues.look_up(groups)  # Last, since a list of queues clears their cache.
        elif kind.source.resource is resources.NAMESPACE_QUEUES and any(
            type(item) is CustomObject
            and item.status.get("conditions")
            and "granted" not in item.status
            for item in items
        ):
            crd = await self._cluster.get(resources.CRDS, resources.NAMESPACE_QUEUES.crd_name)
            self._native = mode_of(crd) is Mode.NATIVE

    async def stale_items(self, kind: WatchedKind) -> AsyncIterator[list[Item]]:
        """Pages of the objects whose `(other)` may hold a name that has since become real."""
        for namespace in self._names.stale_namespaces(kind.name):
            real = self._names.real
            source: WatchSource[Item] | None = kind.source
            if kind.source.api_versions:
                source = await in_served_version(self._cluster, kind.source)
            if source:
                pages = list_pages(self._cluster, replace(source, namespace=namespace))
                async for items, _ in pages:
                    await self.look_up(kind, items)
                    yield items
            if real is self._names.real:
                self._names.read_again(namespace, kind.name)

    async def _look_up_owners(self, kind: str, objects: Sequence[Metadata]) -> None:
        await self._owners.look_up(objects)
        await self.authors.look_up_submitters(
            self._owners.submission_of(kind, each) for each in objects
        )

    async def _look_up_rates(self, requested: Iterable[str]) -> None:
        """After a restart, a pod can be delivered before an older card that names its resource."""
        if self._has_read_rates or self._names.real.issuperset(requested):
            return
        for resource in (resources.RATE_CARDS, resources.BUDGETS):
            for each in await list_if_served(self._cluster, resource):
                self._names.named(named_by(each.get("spec", {})))
        self._has_read_rates = True

    def forget(self, kind: WatchedKind, removed: Metadata) -> None:
        if kind.source.resource is resources.NODES:
            self._nodes.forget(removed.name)
        elif kind.source.resource in _QUEUE_KINDS:
            self._queues.forget(removed)
        elif kind.source.resource is resources.RESOURCE_CLAIMS:
            self._claims.forget(removed)
        elif kind.source.resource is resources.NAMESPACES:
            self._names.forget(removed.name)

    def forget_all(self, kind: WatchedKind) -> None:
        """Clear the kind's cache before a list, since deletions may have been missed."""
        if kind.source.resource in _QUEUE_KINDS:
            self._queues.forget_all(kind.source.resource)

    def _pod(self, pod: Pod, problems: list[str]) -> Fact:
        node, workload = self._nodes.get(pod.spec.node_name), self._owners.workload_of(pod.metadata)
        fact = pod_fact(pod, node, workload, self._settings, problems)
        fact.user = self.authors.submitter(self._owners.submission_of(fact.kind, pod.metadata))
        if pod.status.extended_resource_claim_status:
            self._names.offered(backed_by_claim(pod))
        self._claims.bound(pod, fact, problems)
        return self._names.bound(pod.metadata.namespace, fact, problems)

    def _claim(self, claim: Claim, problems: list[str]) -> Fact:
        fact = claim_fact(claim, problems)
        self._claims.remember(claim)
        # Only a scheduler writes an allocation.
        self._names.offered(fact.allocated)
        return self._names.bound(claim.metadata.namespace, fact, problems)

    def _node(self, node: Node, problems: list[str]) -> Fact:
        offered = offered_in_bytes(node.capacity())
        unknown = [name for name in offered if not WELL_KNOWN.is_bytes(name)]
        info = self._nodes.remember(node)
        return NodeFact(info.node_class, unknown, capacity_of(node, info.sharing, problems))

    def _queue(self, queue: CustomObject, problems: list[str]) -> Fact:
        self._queues.remember(queue.metadata)
        return converters.queue_fact(queue, self._settings.labels, problems)

    def _namespace_queue(self, queue: CustomObject, problems: list[str]) -> Fact:
        self._queues.remember(queue.metadata)
        namespace = queue.metadata.namespace
        self._names.queue_exists(namespace, str(QueueRef(namespace, queue.metadata.name)))
        fact = converters.namespace_queue_fact(queue, self._native, self._settings.labels, problems)
        return self._names.bound(namespace, fact, problems)

    def _pod_group(self, group: CustomObject, problems: list[str]) -> Fact:
        queue, metadata = self._queues.ledger_name(group), group.metadata
        fact = converters.pod_group_fact(group, queue, self._settings.labels, problems)
        fact.queue_is_missing = self._queues.is_missing(group)
        fact.workload = self._owners.workload_of(metadata) or f"{fact.kind}/{metadata.name}"
        fact.user = self.authors.submitter(self._owners.submission_of(fact.kind, metadata))
        return self._names.bound(metadata.namespace, fact, problems)

    def _spec(
        self,
        kind: type[RateCardFact | BudgetFact | AdjustmentFact],
        item: CustomObject,
        _problems: list[str],
    ) -> Fact:
        self._names.named(named_by(item.spec))
        return converters.spec_fact(kind, item)


def _requested(pod: Pod) -> Iterable[str]:
    containers = pod.spec.containers + pod.spec.init_containers
    return (name for each in containers if each.resources for name in each.resources.requests)


def _decoder(
    shape: type[Pod | Node | Claim | Slice | CustomObject],
) -> Callable[[msgspec.Raw], Item]:
    decode_whole = msgspec.json.Decoder(shape).decode

    def decode(raw: msgspec.Raw) -> Item:
        try:
            item: Item = decode_whole(raw)
        except msgspec.ValidationError as error:
            # One malformed object must not stop the watch of its kind.
            item = Undecodable(msgspec.json.decode(raw, type=Undecodable).metadata, str(error))
        return item

    return decode
