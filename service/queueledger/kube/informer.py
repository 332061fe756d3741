"""An informer: a live copy of one kind, which tells listeners of each change."""

import asyncio
import logging
from collections.abc import Callable, Iterator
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

    `decode` does so straight from the JSON, which is faster for a kind with many objects.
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
        trim: Callable[[Object], Object] = lambda obj: obj,
    ) -> None:
        self.objects: dict[ObjectKey, Object] = {}
        self.synced = asyncio.Event()
        """Set after the first list, or once the kind is known to have no CRD."""
        self.served = False
        """Whether the kind existed at the last list."""
        self._cluster = cluster
        self._trim = trim
        self._is_slim = decode is not None
        self._source = WatchSource(
            resource, decode or decode_object, namespace, field_selector, metadata_only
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
        known = self.objects.get(key_of(written))
        if known is not None and version_of(written) > version_of(known):
            self._store(key_of(written), self._slim(written))

    async def run(self) -> None:
        listed: dict[ObjectKey, Object] = {}
        stream = follow(
            self._cluster, self._source, seconds=_WATCH_SECONDS, may_resume=never_resume
        )
        async with aclosing(stream):
            async for event in stream:
                match event:
                    case ListBegan():
                        listed = {}
                    case ListPage(items):
                        listed.update((key_of(obj), self._slim(obj)) for obj in items)
                    case ListEnded(version):
                        self.served = version is not None
                        for key in [*(self.objects.keys() - listed.keys()), *listed]:
                            self._store(key, listed.pop(key, None))
                        self.synced.set()
                    case Changes(changes):
                        for obj, deleted in changes:
                            self._change(obj, deleted)

    def _change(self, obj: Object, deleted: bool) -> None:
        known = self.objects.get(key_of(obj))
        # An equal version is our own write coming back, or the object as it was deleted.
        if known is None or version_of(obj) + deleted > version_of(known):
            self._store(key_of(obj), None if deleted else self._slim(obj))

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

    def _slim(self, obj: Object) -> Object:
        if self._is_slim:
            return obj
        obj["metadata"].pop("managedFields", None)
        obj["metadata"].get("annotations", {}).pop(_LAST_APPLIED, None)
        slim: Object = _compact(self._trim(obj))
        return slim


async def never_resume() -> bool:
    """An informer needs no history, and only a list is sure to show that etcd was restored."""
    return False


_shared = lru_cache(4096)(str)


def _compact(value: Any) -> Any:
    """An equal value whose common strings, such as kinds, states and messages, are kept once."""
    if type(value) is str:
        return _shared(value) if len(value) <= _SHARED_LENGTH else value
    if type(value) is dict:
        return {_shared(key): _compact(each) for key, each in value.items()}
    return [_compact(each) for each in value] if type(value) is list else value
