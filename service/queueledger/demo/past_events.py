"""The events that a collector would have written in the days before the demo started.

Kubernetes lets nobody backdate a Node or a PodGroup, so the past goes straight on the log. The
Namespaces and Nodes that still exist have their real UIDs, and the collector carries on from there.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from uuid import NAMESPACE_DNS, uuid5

from msgspec import convert
from msgspec.structs import replace

from queueledger.collector.converters import namespace_fact
from queueledger.collector.metadata import CustomObject
from queueledger.collector.nodes import Node, capacity_of, capacity_start, copy_of
from queueledger.demo import objects
from queueledger.demo.node_history import NodeChange, node_history
from queueledger.demo.scenario import DAYS, DemoJob, Tenant
from queueledger.domain.accounting.end_reasons import EndReason
from queueledger.domain.accounting.events import RULES, Message, Observation, route, write_event
from queueledger.domain.accounting.facts import Fact, NodeFact, PodFact, PodGroupFact
from queueledger.domain.activity.hourly_sums import GpuAccount, GpuHolding, HourlySums, PodSamples
from queueledger.domain.instants import DAY, FOREVER, HOUR, Instant, moment_of
from queueledger.domain.quantities import NANO, decimal_texts, parse_resources
from queueledger.kube.client import Object
from queueledger.sandbox.stand_ins.jobs import pod_group_of, pods_of
from queueledger.settings import Settings

_SAMPLED_DAYS = DAYS - 3
"""Earlier GPU activity is unknown, as it is before an exporter is installed."""
_OWN_ENDS = {EndReason.COMPLETED, EndReason.FAILED, EndReason.DELETED}

_Seen = tuple[Instant, int, Observation]
"""When, and for which partition."""


class PastEvents:
    def __init__(
        self, settings: Settings, namespaces: Sequence[Object], nodes: Sequence[Object]
    ) -> None:
        self._settings = settings
        self._namespaces = {each["metadata"]["name"]: each for each in namespaces}
        self._node_uids = {each["metadata"]["name"]: each["metadata"]["uid"] for each in nodes}
        # The Nodes are all of one size.
        self._capacity = capacity_of(convert(nodes[0], Node), None, [])
        self._versions = count(1)

    def messages(
        self, tenants: list[Tenant], jobs: Sequence[DemoJob], now: Instant
    ) -> Iterator[Message]:
        """The same arguments give the same events, so the fold ignores a repeat."""
        first, cluster = now - DAYS * DAY, self._settings.cluster_name
        seen = [
            *(self._namespace(tenant, first - DAY) for tenant in tenants),
            *self._nodes(list(node_history(tenants, jobs, now))),
            *((first, n, capacity_start(first, n)) for n in range(self._settings.partitions)),
            *(each for job in jobs for each in self._job(job)),
            *self._activity([job for job in jobs if job.gpus and job.tenant.featured], now),
        ]
        for number, (at, partition, each) in enumerate(sorted(seen, key=lambda each: each[0])):
            payload = write_event(each, id=f"past-{number}", cluster=cluster, time=moment_of(at))
            yield Message(partition, self._route(each.namespace)[1], payload)

    def _route(self, namespace: str) -> tuple[int, bytes]:
        return route(self._settings.cluster_name, namespace, self._settings.partitions)

    def _see(self, at: Instant, seen: Observation, fact: Fact, *, removed: bool = False) -> _Seen:
        version = str(next(self._versions))
        seen = replace(seen, fact=fact, removed=removed, resource_version=version, rules=RULES)
        return at, self._route(seen.namespace)[0], seen

    def _namespace(self, tenant: Tenant, at: Instant) -> _Seen:
        real = self._namespaces[tenant.name]
        fact = namespace_fact(convert(real, CustomObject), self._settings.labels)
        seen = Observation(real["metadata"]["uid"], tenant.name, at, fact, tenant.name)
        return self._see(at, seen, fact)

    def _nodes(self, changes: Sequence[NodeChange]) -> Iterator[_Seen]:
        created: dict[str, Instant] = {}
        for change in changes:
            capacity = replace(self._capacity, cordoned=change.cordoned, not_ready=change.not_ready)
            fact = NodeFact(objects.product(change.model), capacity=capacity)
            uid = self._node_uids.get(change.name) or _uid(change.name)
            node = Observation(uid, change.name, created.setdefault(uid, change.at), fact)
            at, home, node = self._see(change.at, node, fact, removed=change.removed)
            yield at, home, node
            partition, _ = self._route(change.tenant.name)
            yield at, partition, copy_of(node, partition)

    def _job(self, job: DemoJob) -> Iterator[_Seen]:
        """Its whole life, if it has ended."""
        if not (job.start and job.end):
            return
        namespace, created = job.tenant.name, job.start - job.waited
        owner = objects.volcano_job(job)
        owner["metadata"]["uid"] = _uid(f"{job.name}.{namespace}")
        name, workload = pod_group_of(owner)["metadata"]["name"], f"Job/{job.name}"
        labels = owner["metadata"]["labels"]
        group = PodGroupFact(job.queue_name, "Pending", job.name, job.pods, labels=labels)
        group.workload, group.user = workload, job.user
        seen = Observation(_uid(name), name, created, group, namespace)
        yield self._see(created, seen, group)
        yield self._see(job.start, seen, group := replace(group, phase="Running"))
        yield self._see(job.end, seen, group, removed=True)

        requests = decimal_texts(parse_resources(objects.requests(job), "requests"))
        running = PodFact(requests, name, "Running", job.node, objects.product(job.model))
        running.scheduled_at, running.labels, running.user = job.start, labels, job.user
        running.controller, running.workload = job.name, workload
        ended = replace(running, finished_at=job.end, end_reason=job.ending)
        ended.phase = "Succeeded" if job.ending is EndReason.COMPLETED else "Failed"
        ended.disruption = "" if job.ending in _OWN_ENDS else job.ending
        for pod in (each["metadata"]["name"] for each in pods_of(owner)):
            seen = Observation(_uid(f"{pod}.{namespace}"), pod, job.start, running, namespace)
            yield self._see(job.start, seen, running)
            yield self._see(job.end, seen, ended, removed=True)

    def _activity(self, jobs: Sequence[DemoJob], now: Instant) -> Iterator[_Seen]:
        """The hourly sums that the sampler would have read from Prometheus."""
        last = now - now % HOUR
        hours: Mapping[Instant, HourlySums] = {
            start: HourlySums(start, start + HOUR)
            for start in range(last - _SAMPLED_DAYS * DAY, last, HOUR)
        }
        for job in jobs:
            namespace, start, end = job.tenant.name, job.start or now, job.end or now
            uid = self._namespaces[namespace]["metadata"]["uid"]
            place = namespace, namespace, uid, job.queue_name, objects.product(job.model)
            gpus = {objects.GPU: job.pods * job.gpus * NANO}
            names = job.name, f"Job/{job.name}", job.name
            held = GpuHolding(GpuAccount(*place), *names, start, end, gpus)
            samples = {(namespace, job.name): PodSamples(FOREVER, job.activity)}
            for hour in range(start - start % HOUR, end, HOUR):
                if sums := hours.get(hour):
                    sums.add([held], samples, sums.start, sums.end)
        partition, _ = self._route("")
        for sums in hours.values():
            yield from ((sums.end, partition, each) for each in sums.observations())


def _uid(name: str) -> str:
    return str(uuid5(NAMESPACE_DNS, name))
