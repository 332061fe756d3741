"""Creating the scenario's objects in a cluster, through the API server."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from functools import partial

from queueledger.demo import objects, scenario
from queueledger.demo.installation import until
from queueledger.demo.scenario import DemoJob, Tenant
from queueledger.domain.conditions import condition_of
from queueledger.domain.instants import Instant
from queueledger.domain.planning.scheduler_setup import (
    config_map_with,
    with_hierarchy,
    with_reclaim,
)
from queueledger.domain.scheduling.config import SchedulerConfig
from queueledger.kube.client import CLUSTER_ERRORS, Cluster, Object
from queueledger.kube.informer import key_of
from queueledger.kube.resources import CONFIG_MAPS, JOBS, NAMESPACE_QUEUES, POD_GROUPS, PODS
from queueledger.sandbox.initial_objects import SCHEDULER_CONFIG_MAP, VOLCANO_NAMESPACE, ensure
from queueledger.sandbox.stand_ins.jobs import pod_group_of, pods_of
from queueledger.sandbox.stand_ins.kubelet import running_status
from queueledger.supervision import describe, together

logger = logging.getLogger(__name__)


_WORKERS = 8
_ARRIVAL_SECONDS = 6
_TENANT_SECONDS = 20
"""The smallest average time between one tenant's jobs. Any faster, and they would pile up."""
_KEPT_ARRIVALS = 30
_ARRIVALS = "eval-"


async def create_lasting(cluster: Cluster, tenants: list[Tenant]) -> None:
    await _each(objects.lasting_objects(tenants), lambda creation: ensure(cluster, *creation))


async def create_queues(cluster: Cluster, tenants: list[Tenant], now: Instant) -> None:
    """Create any missing prices and queues, and wait until all are Ready."""

    async def create_tenant(tenant: Tenant) -> None:
        for creation in objects.tenant_objects(tenant):
            await ensure(cluster, *creation)

    async def ready() -> bool:
        return all(map(_is_ready, await cluster.list(NAMESPACE_QUEUES)))

    await _configure_scheduler(cluster)
    await _each(objects.cluster_objects(tenants, now), lambda creation: ensure(cluster, *creation))
    await _each(tenants, create_tenant)
    await until(ready, "the NamespaceQueues to be Ready", pause=0.2 + len(tenants) / 200)


async def _configure_scheduler(cluster: Cluster) -> None:
    """As `plan` would, since the tenants' guarantees are otherwise not granted."""
    config_map = await cluster.get(CONFIG_MAPS, SCHEDULER_CONFIG_MAP, VOLCANO_NAMESPACE)
    if config_map and (config := SchedulerConfig.of_config_map(config_map)):
        planned = with_reclaim(with_hierarchy(config), reclaims=True)
        await cluster.replace(CONFIG_MAPS, dict(config_map_with(config_map, planned)))


async def play(cluster: Cluster, jobs: Iterable[DemoJob]) -> None:
    """Do the job controller's work for these jobs, so that their pods can be given past times."""
    await _each(jobs, partial(_play, cluster))


async def _submit(cluster: Cluster, job: DemoJob) -> Object:
    """As the job's user, whom admission then records."""
    user = {"Impersonate-User": job.user, "Impersonate-Group": "system:masters"}
    path = JOBS.path(job.tenant.name)
    return await cluster.request("POST", path, objects.volcano_job(job), headers=user)


async def _play(cluster: Cluster, job: DemoJob) -> None:
    made = await _submit(cluster, job)
    await ensure(cluster, POD_GROUPS, group := pod_group_of(made))
    if job.start:
        for pod in pods_of(made):
            await _run(cluster, job, pod, job.start)
        # Last, or the real Volcano's controller would race to make the pods.
        name, running = group["metadata"]["name"], {"status": {"phase": "Running"}}
        await cluster.patch(POD_GROUPS, name, running, namespace=job.tenant.name)


async def _run(cluster: Cluster, job: DemoJob, pod: Object, start: Instant) -> None:
    pod["spec"]["nodeName"] = job.node
    made = await cluster.create(PODS, pod)
    made["status"] |= running_status(made, start)
    name, status = made["metadata"]["name"], {"status": made["status"]}
    await cluster.patch(PODS, name, status, namespace=job.tenant.name, subresource="status")


async def keep_arriving(cluster: Cluster, tenants: list[Tenant]) -> None:
    """Submit a short job every few seconds, and remove old ones, an earlier run's included."""
    recent = deque(
        key_of(job)
        for job in await cluster.list(JOBS, labelSelector="project")
        if job["metadata"]["name"].startswith(_ARRIVALS)
    )
    for job in scenario.arrivals(tenants, int(time.time())):
        recent.append((job.tenant.name, job.name))
        try:
            while len(recent) > _KEPT_ARRIVALS:
                namespace, name = recent.popleft()
                await cluster.delete(JOBS, name, namespace)
            await _submit(cluster, job)
        except CLUSTER_ERRORS as error:  # The user may have closed or deleted the queue.
            logger.warning("%s/%s was not submitted: %s", *recent[-1], describe(error))
        await asyncio.sleep(max(_ARRIVAL_SECONDS, _TENANT_SECONDS / len(tenants)))


def _is_ready(queue: Object) -> bool:
    return condition_of(queue.get("status", {}), "Ready").get("status") == "True"


async def _each[T](items: Iterable[T], action: Callable[[T], Awaitable[object]]) -> None:
    left = iter(items)

    async def work() -> None:
        for item in left:
            await action(item)

    await together(*(work() for _ in range(_WORKERS)))
