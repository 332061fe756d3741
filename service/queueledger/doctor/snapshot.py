"""Reads what `plan` and the check of queues reason about."""

import re
from contextlib import suppress

import msgspec

from queueledger.collector import pod_schema
from queueledger.collector.pod_requests import effective_request
from queueledger.domain.errors import InputError, QueueledgerError
from queueledger.domain.planning.snapshot import Snapshot
from queueledger.domain.quantities import NANO
from queueledger.domain.scheduling.state import PODS as POD_COUNT
from queueledger.domain.scheduling.state import Group, Node, Pod, priorities_of
from queueledger.kube.client import Cluster, Object, list_if_served
from queueledger.kube.list_watch import WatchSource, list_pages
from queueledger.kube.resources import (
    CONFIG_MAPS,
    NAMESPACE_QUEUES,
    NODES,
    POD_GROUPS,
    PODS,
    PRIORITY_CLASSES,
    QUEUES,
    RATE_CARDS,
    Resource,
)
from queueledger.kube.workloads import queue_users
from queueledger.settings import Settings

_DEPLOYMENTS = Resource("apps/v1", "Deployment", "deployments")


async def scheduler_images(cluster: Cluster, settings: Settings) -> list[str]:
    return [
        container["image"].rpartition("/")[2]
        for deployment in await cluster.list(_DEPLOYMENTS, settings.scheduler_config_key[0])
        for container in deployment["spec"]["template"]["spec"]["containers"]
        if "scheduler" in container["image"]
    ]


async def read_snapshot(cluster: Cluster, settings: Settings, *, pods: bool = True) -> Snapshot:
    namespace, name = settings.scheduler_config_key
    if (config_map := await cluster.get(CONFIG_MAPS, name, namespace)) is None:
        raise QueueledgerError(
            f'the scheduler\'s ConfigMap "{settings.scheduler_config}" was not found; install '
            "Volcano, or name its ConfigMap in --scheduler-config"
        )
    tag = re.search(r":v?(\d+)\.(\d+)\.(\d+)", " ".join(await scheduler_images(cluster, settings)))
    priorities, groups = priorities_of(await cluster.list(PRIORITY_CLASSES)), []
    for group in await cluster.list(POD_GROUPS):
        with suppress(InputError):  # With an absurd minimum it never starts.
            groups.append(Group.of(group, priorities))
    cards = await list_if_served(cluster, RATE_CARDS)
    rates = (rate for card in cards for rate in card.get("spec", {}).get("rates", ()))
    return Snapshot(
        config_map,
        {each["metadata"]["name"]: each for each in await cluster.list(QUEUES)},
        [Node.of(node) for node in await cluster.list(NODES)],
        groups,
        await _pods(cluster) if pods else (),
        await list_if_served(cluster, NAMESPACE_QUEUES),
        await queue_users(cluster),
        tuple(map(int, tag.groups())) if tag else (),
        any(rate.get("basis") == "reserved" for rate in rates),
        settings.max_queue_depth,
        settings.max_namespace_queues,
    )


async def _pods(cluster: Cluster) -> list[Pod]:
    def decode(raw: msgspec.Raw) -> Pod:
        request = effective_request(msgspec.json.decode(raw, type=pod_schema.Pod), dict, [])
        return Pod.of(msgspec.json.decode(raw, type=Object), request | {POD_COUNT: NANO})

    return [pod async for page, _ in list_pages(cluster, WatchSource(PODS, decode)) for pod in page]
