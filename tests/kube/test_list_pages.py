"""A list of large objects is read in pages that are bounded by bytes."""

from contextlib import aclosing

from queueledger.kube import list_watch
from queueledger.kube.client import ApiError
from queueledger.kube.list_watch import WatchSource, list_pages
from queueledger.kube.resources import PODS
from tests.support.invented_names import create_padded_pods, delete_pods
from tests.support.objects import create_namespace, pod, unique
from tests.support.waiting import eventually


async def test_pages_shrink_to_fit_and_lose_nothing(cluster, monkeypatch):
    namespace = await create_namespace(cluster, unique("large"))
    names = await create_padded_pods(cluster, namespace, 20, names=500)
    monkeypatch.setattr(list_watch, "MAX_PAGE_BYTES", 200_000)
    source = WatchSource(PODS, list_watch.decode_object, namespace)
    pages = [page async for page in list_pages(cluster, source)]
    await delete_pods(cluster, namespace, names)
    assert [pod["metadata"]["name"] for pods, _ in pages for pod in pods] == sorted(names)
    assert len({version for _, version in pages}) == 1
    assert max(len(pods) for pods, _ in pages) < 10


async def test_a_page_that_arrives_in_one_piece_is_bounded_too(cluster, monkeypatch):
    namespace = await create_namespace(cluster, unique("large"))
    names = await create_padded_pods(cluster, namespace, 3, names=1)
    monkeypatch.setattr(list_watch, "MAX_PAGE_BYTES", 1)
    monkeypatch.setattr(list_watch, "PAGE_SIZE", 2)
    source = WatchSource(PODS, list_watch.decode_object, namespace)
    sizes = [len(pods) async for pods, _ in list_pages(cluster, source)]
    await delete_pods(cluster, namespace, names)
    assert (sum(sizes), max(sizes)) == (3, 1)


async def test_every_page_of_a_list_at_a_version_shows_that_moment(cluster, monkeypatch):
    namespace = await create_namespace(cluster, unique("exact"))
    *_, last = [await cluster.create(PODS, pod(namespace, name, {})) for name in "abc"]
    version = last["metadata"]["resourceVersion"]
    await delete_pods(cluster, namespace, ["a", "c"])
    await cluster.create(PODS, pod(namespace, "d", {}))
    monkeypatch.setattr(list_watch, "PAGE_SIZE", 2)
    source = WatchSource(PODS, list_watch.decode_object, namespace)
    pages = [page async for page in list_pages(cluster, source, version)]
    await delete_pods(cluster, namespace, ["b", "d"])
    assert [each["metadata"]["name"] for pods, _ in pages for each in pods] == ["a", "b", "c"]
    assert [listed for _, listed in pages] == [version, version]


async def test_a_list_from_the_watch_cache_is_one_page_unless_that_is_too_large(
    cluster, monkeypatch
):
    namespace = await create_namespace(cluster, unique("cached"))
    names = await create_padded_pods(cluster, namespace, 3, names=1)
    monkeypatch.setattr(list_watch, "PAGE_SIZE", 2)
    source = WatchSource(PODS, list_watch.decode_object, namespace)

    async def sizes():
        return [len(pods) async for pods, _ in list_pages(cluster, source, "0")]

    await eventually(sizes, [3])
    monkeypatch.setattr(list_watch, "MAX_PAGE_BYTES", 1)
    assert await sizes() == [1, 1, 1]
    await delete_pods(cluster, namespace, names)


async def test_only_the_first_list_may_come_from_the_watch_cache(cluster, monkeypatch):
    asked, send = [], cluster.open

    async def forgetful(method, path, body=None, *, params, **options):
        if "watch" in params:
            raise ApiError(410, "too old resource version")
        if params["limit"] != "1":
            asked.append(params.get("resourceVersion"))
        return await send(method, path, body, params=params, **options)

    source = WatchSource(PODS, list_watch.decode_object, "default", may_list_from_cache=True)
    monkeypatch.setattr(cluster, "open", forgetful)
    async with aclosing(list_watch.follow(cluster, source, seconds=1)) as events:
        while len(asked) < 2:
            await anext(events)
    assert asked == ["0", None]
