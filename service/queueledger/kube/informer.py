"""An informer: a live copy of one kind, which tells listeners of each change."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Container, Iterator
from contextlib import aclosing, contextmanager
from functools import lru_cache
from typing import Any

import msgspec

from queueledger.kube.client import Cluster, Object
from queueledger.kube.list_watch import (
    Changes,
    ListBegan,
    ListEnded,
    ListPage,
    WatchSource,
    decode_object,
    follow,
)
from queueledger.kube.resources import Resource
from queueledger.supervision import report

logger = logging.getLogger(__name__)


ObjectKey = tuple[str, str]
"""Namespace (empty for a cluster-scoped object) and name."""

Listener = Callable[[Object | None, Object | None], None]
"""Called with the object before and after a change; None where it did not exist."""

_WATCH_SECONDS = 30
_SHARED_LENGTH = 100
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


def key_of(obj: Object) -> ObjectKey:
    metadata = obj["metadata"]
    return metadata.get("namespace", ""), metadata["name"]


def version_of(obj: Object) -> int:
    return int(obj["metadata"]["resourceVersion"])


class Listeners[L]:
    """The parts of a process share its informers, but each part starts and stops by itself."""

    def __init__(self) -> None:
        self.all: list[L] = []

    @contextmanager
    def added(self, listener: L) -> Iterator[None]:
        self.all.append(listener)
        try:
            yield
        finally:
            self.all.remove(listener)


class Informer:
    """`trim` cuts each object down to what readers need; it must keep `metadata`.

    `decode` does so straight from the JSON, which is faster for a kind with many objects. Given
    both, `decode` only leaves out what `trim` need not see.
    """

    def __init__(
        self,
        cluster: Cluster,
        resource: Resource,
        *,
        namespace: str = "",
        field_selector: str = "",
        decode: Callable[[msgspec.Raw], Object] | None = None,
        metadata_only: bool = False,
        trim: Callable[[Object], Object] | None = None,
        may_list_from_cache: bool = False,
    ) -> None:
        self.objects: dict[ObjectKey, Object] = {}
        self.synced = asyncio.Event()
        """Set after the first list, or once the kind is known to have no CRD."""
        self.served = False
        """Whether the kind existed at the last list."""
        self._cluster = cluster
        self._trim = trim
        self._is_slim = decode is not None and trim is None
        self._source = WatchSource(
            resource,
            decode or decode_object,
            namespace,
            field_selector,
            metadata_only,
            may_list_from_cache=may_list_from_cache,
        )
        self.listeners: Listeners[Listener] = Listeners()

    def subscribe(self, listener: Listener) -> None:
        """For as long as the informer lives. It hears first of the objects that are there."""
        self.listeners.all.append(listener)
        for obj in self.objects.values():
            listener(None, obj)

    def get(self, name: str, namespace: str = "") -> Object | None:
        return self.objects.get((namespace, name))

    def remember(self, written: Object) -> None:
        """Take the answer to our own update, so the next pass need not wait for the watch.

        An object that is not in the copy stays out: the watch may have seen it deleted.
        """
        self._change(written, may_add=False)

    async def run(self) -> None:
        async with aclosing(self._follow()) as lists:
            async for listed in lists:
                self._replace_all(listed)

    async def _follow(self) -> AsyncGenerator[dict[ObjectKey, Object]]:
        """Yields each whole list, and applies the changes that follow it."""
        listed: dict[ObjectKey, Object] = {}
        stream = follow(
            self._cluster, self._source, seconds=_WATCH_SECONDS, may_resume=never_resume
        )
        async with aclosing(stream):
            async for event in stream:
                match event:
                    case Changes(changes):
                        for obj, deleted in changes:
                            self._change(obj, deleted=deleted)
                    case ListBegan():
                        listed = {}
                    case ListPage(items):
                        for obj in items:
                            key = key_of(obj)
                            listed[key] = self._slim(obj, self.objects.get(key))
                    case ListEnded(version):
                        self.served = version is not None
                        yield listed

    def _replace_all(self, listed: dict[ObjectKey, Object], but: Container[ObjectKey] = ()) -> None:
        for key in [*(self.objects.keys() - listed.keys()), *listed]:
            obj = listed.pop(key, None)
            if key not in but:
                self._store(key, obj)
        self.synced.set()

    def _change(self, obj: Object, *, deleted: bool = False, may_add: bool = True) -> None:
        known = self.objects.get(key := key_of(obj))
        # An equal version is our own write coming back, or the object as it was deleted.
        if may_add if known is None else version_of(obj) + deleted > version_of(known):
            self._store(key, None if deleted else self._slim(obj, known))

    def _store(self, key: ObjectKey, obj: Object | None) -> None:
        before = self.objects.get(key)
        if before == obj:
            return
        if obj is None:
            del self.objects[key]
        else:
            self.objects[key] = obj
        for listener in self.listeners.all:
            try:
                listener(before, obj)
            except Exception:
                # One odd object must not stop a watch that the whole process relies on.
                logger.exception("handling a change of %s failed", "/".join(key))

    def _slim(self, obj: Object, known: Object | None) -> Object:
        if self._is_slim:
            return obj
        obj["metadata"].pop("managedFields", None)
        obj["metadata"].get("annotations", {}).pop(_LAST_APPLIED, None)
        slim: Object = _compact(self._trim(obj) if self._trim else obj, known)
        return slim


class Poller(Informer):
    """A copy that lists again now and then, for a kind in which others' changes are rare and can
    wait. It holds no watch, so it is not sent each of our own writes a second time."""

    def __init__(
        self, cluster: Cluster, resource: Resource, pause: Callable[[], float], **options: Any
    ) -> None:
        """`pause` gives the seconds until the next list."""
        super().__init__(cluster, resource, **options)
        self._pause = pause
        self._newer_than_list: set[ObjectKey] = set()

    def remember(self, written: Object) -> None:
        """Take the answer to our own write. Listeners hear only of others' changes."""
        self._newer_than_list.add(key := key_of(written))
        self.objects[key] = self._slim(written, self.objects.get(key))

    def forget(self, key: ObjectKey) -> None:
        """Drop an object that is known to have been deleted."""
        self._newer_than_list.add(key)
        self.objects.pop(key, None)

    async def run(self) -> None:
        while True:
            self._newer_than_list.clear()
            async with aclosing(self._follow()) as lists:
                self._replace_all(await anext(lists), but=self._newer_than_list)
            report(self._source.title, None)
            await asyncio.sleep(self._pause())


async def never_resume() -> bool:
    """An informer needs no history, and only a list is sure to show that etcd was restored."""
    return False


_shared = lru_cache(4096)(str)


def _compact(value: Any, known: Any = None) -> Any:
    """An equal value whose common strings, such as kinds, states and messages, are kept once.

    Parts that have not changed are taken from the `known` version, which spares walking them.
    """
    if type(value) is str:
        return _shared(value) if len(value) <= _SHARED_LENGTH else value
    if type(value) is dict:
        old = known if type(known) is dict else {}
        return {
            _shared(key): was if (was := old.get(key)) == each else _compact(each, was)
            for key, each in value.items()
        }
    return [_compact(each) for each in value] if type(value) is list else value
