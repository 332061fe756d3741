"""What a tenant with `edit` can do with invented resource names. `client` needs no other right."""

import asyncio

from queueledger.kube.resources import POD_GROUPS, PODS
from tests.support.objects import create_group, pod, unique

NAMES = 20_000


def invented(stem, count=NAMES):
    return {f"{stem}.io/{number}": "1" for number in range(count)}


def padded_pod(namespace, name, requests, **options):
    """The API server copies the limits to the requests. Sending both would be too large."""
    body = pod(namespace, name, requests, **options)
    del body["spec"]["containers"][0]["resources"]["requests"]
    return body


async def create_padded_pods(client, namespace, count=4, *, names=NAMES, real=None, **options):
    """Bound pods that each hold `real` and names of their own. Returns the pods' names."""
    created = []
    for _ in range(count):
        created.append(name := unique("padded"))
        requests = invented(name[-8:], names) | (real or {})
        await client.create(PODS, padded_pod(namespace, name, requests, **options))
    return created


async def move_padded_pods(client, namespace, queues, count=35, moves=32, **options):
    """Padded pods whose PodGroup goes round `queues`, which must exist. Returns their names."""
    group = unique("moving")
    await create_group(client, namespace, group, queues[0])
    created = await create_padded_pods(client, namespace, count, group=group, **options)
    for move in range(1, moves + 1):
        await asyncio.sleep(1)  # The ledger keeps one change of queue a second.
        change = {"spec": {"queue": queues[move % len(queues)]}}
        await client.patch(POD_GROUPS, group, change, namespace=namespace)
    return created


async def delete_pods(client, namespace, names):
    for name in names:
        await client.request("DELETE", PODS.path(namespace, name), {"gracePeriodSeconds": 0})
