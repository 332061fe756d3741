"""A copy that is kept by listing again, on a real API server."""

import asyncio

import pytest

from queueledger.kube.informer import Poller
from queueledger.kube.resources import CONFIG_MAPS
from tests.support.objects import create_namespace, unique
from tests.support.waiting import eventually


@pytest.fixture
async def namespace(cluster):
    await create_namespace(cluster, name := unique("polled"))
    return name


@pytest.fixture
async def poller(cluster, namespace):
    poller = Poller(cluster, CONFIG_MAPS, lambda: 0.05, namespace=namespace)
    running = asyncio.create_task(poller.run())
    await poller.synced.wait()
    yield poller
    running.cancel()
    await asyncio.wait([running])


def write(cluster, namespace, value):
    body = {"metadata": {"namespace": namespace, "name": "one"}, "data": {"value": value}}
    return cluster.apply(CONFIG_MAPS, body, manager="test")


def value_of(obj):
    return obj and obj["data"]["value"]


async def test_listeners_hear_of_others_edits_and_deletions(poller, cluster, namespace):
    heard = []
    poller.subscribe(lambda _before, after: heard.append(value_of(after)))
    for value in "first", "second":
        await write(cluster, namespace, value)
        await eventually(lambda: heard[-1:], [value])
    await cluster.delete(CONFIG_MAPS, "one", namespace)
    await eventually(lambda: heard, ["first", "second", None])


async def test_a_list_that_is_older_than_our_write_does_not_undo_it(
    poller, cluster, namespace, monkeypatch
):
    answered, send = asyncio.Queue(), cluster.open

    async def held_up(method, path, *body, **options):
        response = await send(method, path, *body, **options)
        if method == "GET" and path == CONFIG_MAPS.path(namespace):
            answered.put_nowait(delivered := asyncio.Event())
            await delivered.wait()
        return response

    monkeypatch.setattr(cluster, "open", held_up)
    old_list = await answered.get()
    poller.remember(await write(cluster, namespace, "ours"))
    old_list.set()
    await answered.get()  # The next list has begun, so the old one has been applied.
    assert value_of(poller.get("one", namespace)) == "ours"
