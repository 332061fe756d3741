"""List and watch one kind for ever. It lists again when the server has lost the history.

`follow` yields what it learns in order and retries every temporary failure. Its reader
can tell a complete list from a broken one, and a quiet watch from a dead one.
"""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from http import HTTPStatus
from typing import Any, NamedTuple

import msgspec

from queueledger.domain.batches import batches
from queueledger.kube.client import CLUSTER_ERRORS, PAGE_SIZE, ApiError, Cluster, Object
from queueledger.kube.resources import CRDS, Resource
from queueledger.supervision import backoff_seconds, report

logger = logging.getLogger(__name__)


MAX_LINE_BYTES = 16 * 2**20
MAX_PAGE_BYTES = 32 * 2**20
_PART_BYTES = 2**20
_LARGE_BYTES = 2**19
_PAUSE_SECONDS = 0.002
_MAX_POLL_SECONDS = 5
# A watch that lags by more than this first asks the server for its newest resourceVersion.
_MAX_LAG_SECONDS = 2
# The server sends a bookmark two seconds before a watch ends, so a short one brings it soon.
_FIRST_SECONDS = 3
_ANY_VERSION = "0"
_ANY_NAME = "metadata.name=queueledger"
_METADATA_ONLY = "application/json;as=PartialObjectMetadata{};g=meta.k8s.io;v=v1"


@dataclass(frozen=True, slots=True)
class WatchSource[T]:
    """What to follow, and how to turn one object's JSON into what the reader wants."""

    resource: Resource
    decode: Callable[[msgspec.Raw], T]
    namespace: str = ""
    field_selector: str = ""
    metadata_only: bool = False
    api_versions: tuple[str, ...] = ()
    """For a built-in group that a cluster may lack: the versions that will do, the best first."""
    is_namespaced: bool = False
    """Lets the server find its newest resourceVersion without going through every object."""
    may_list_from_cache: bool = False
    """Whether the first list may come from the server's watch cache, which can be behind etcd."""

    def params(self, **more: str) -> dict[str, str]:
        given = {"fieldSelector": self.field_selector, **more}
        return {name: value for name, value in given.items() if value}

    @property
    def title(self) -> str:
        return f"the watch of {self.resource.plural} {self.field_selector}".strip()

    def headers(self, shape: str = "") -> dict[str, str]:
        return {"Accept": _METADATA_ONLY.format(shape)} if self.metadata_only else {}


@dataclass(frozen=True, slots=True)
class ListBegan:
    """A list follows. Discard the pages of any earlier list that did not end."""

    after_outage: bool = False
    continues_watch: bool = False
    """Whether it shows the moment that the watch had reached, so that no change is skipped."""


@dataclass(frozen=True, slots=True)
class ListPage[T]:
    items: list[T]


@dataclass(frozen=True, slots=True)
class ListEnded:
    """An object that was on no page does not exist. With no version, the kind is not served."""

    version: str | None
    began_at: float


@dataclass(frozen=True, slots=True)
class Changes[T]:
    """Objects in the order they changed, each with whether it was deleted."""

    items: list[tuple[T, bool]]
    version: str


@dataclass(frozen=True, slots=True)
class CaughtUp:
    """Every change that the server knew of at this time has been yielded."""

    at: float
    newest: int = 0
    """The server's resourceVersion as the watch began, if asked. Reaching it rules out a stall."""


@dataclass(frozen=True, slots=True)
class Resumed:
    """The watch has reconnected. Changes up to this version are being seen late."""

    version: str
    asked_at: float


type WatchEvent[T] = ListBegan | ListPage[T] | ListEnded | Changes[T] | CaughtUp | Resumed


class _Target(NamedTuple):
    """A watch that reaches this version has delivered every change up to this time."""

    version: str
    at: float


class _ListMetadata(msgspec.Struct):
    version: str = msgspec.field(name="resourceVersion", default="")
    token: str = msgspec.field(name="continue", default="")


class _Versioned(msgspec.Struct):
    metadata: _ListMetadata


class _List(_Versioned):
    items: list[msgspec.Raw] | None = None


class _WatchLine(msgspec.Struct, gc=False):
    type: str
    object: msgspec.Raw


_decode_lines = msgspec.json.Decoder(_WatchLine).decode_lines
_decode_versioned = msgspec.json.Decoder(_Versioned).decode
decode_object: Callable[[msgspec.Raw], Object] = msgspec.json.Decoder(Object).decode


async def follow[T](
    cluster: Cluster,
    source: WatchSource[T],
    *,
    seconds: int,
    version: str | None = None,
    may_resume: Callable[[], Awaitable[bool]] | None = None,
    verify: bool = False,
    list_at: CaughtUp | None = None,
) -> AsyncGenerator[WatchEvent[T]]:
    """Follow a kind from `version`, or from a list, in watches of `seconds` each.

    Restoring etcd stops the API servers, so it can only have happened where one watch did not lead
    straight into the next. There `may_resume` decides between resuming and listing again.

    With `verify`, every watch begins by asking for the newest resourceVersion. And if it is slow
    to open, `may_resume` is asked again afterward, and must raise to refuse.

    With `list_at`, which an earlier watch yielded at `version`, it begins with a list of that
    moment. If that list is interrupted, the watch resumes from `version` instead.
    """

    async def check_again(checked_at: float) -> None:
        if verify and may_resume and time.time() - checked_at > _MAX_LAG_SECONDS:
            await may_resume()

    failures = 0
    absent = in_contact = resuming = just_listed = after_outage = False
    caught_up_at = 0.0
    reached, moments = version, []
    if version and list_at:
        # etcd may have compacted a quiet kind's version. The newest one has the same objects.
        versions = sorted({int(version), max(int(version), list_at.newest)})
        version, moments = None, [_Target(str(each), list_at.at) for each in versions]
    # Later lists must not go back in time, and must show a restore of etcd.
    from_cache = source.may_list_from_cache
    # The first watch has caught up once it reaches the newest version. Later ones must run until
    # their timeout.
    starting = version is not None
    while True:
        started = time.time()
        try:
            served: WatchSource[T] | None = source
            if source.api_versions and not (version and in_contact):
                served = await in_served_version(cluster, source)
            elif version is None and await _has_no_crd(cluster, source.resource):
                served = None
            if served is None:
                version, moments = None, []
                report(source.title, None)
                if not absent:
                    yield ListBegan()
                    yield ListEnded(None, started)
                absent, after_outage = True, False
                yield CaughtUp(started)
                # From when it was asked, since the answer may be old after a pause.
                waited = max(time.time() - started, 0)
                await asyncio.sleep(min(seconds, _MAX_POLL_SECONDS) - waited)
                continue
            source, absent = served, False
            target, newest, checked_at = _Target("0", caught_up_at), "0", caught_up_at
            if version and not (in_contact and started - caught_up_at < _MAX_LAG_SECONDS):
                newest = await _newest_version(cluster, source, version)
                target = _Target(newest, started)
                if may_resume and not just_listed:
                    checked_at = time.time()
                    if not await may_resume():
                        version = None
                        continue
                if not in_contact:
                    resuming = True
                    yield Resumed(*target)
            elif version and verify:
                newest = await _newest_version(cluster, source, version)
            in_contact, caught_up_at, just_listed = True, 0.0, not version
            length = min(seconds, _FIRST_SECONDS) if starting else seconds
            on_open = partial(check_again, checked_at)
            moment = _Target(_ANY_VERSION, started) if from_cache else next(iter(moments), None)
            from_cache = False
            step = (
                _watch(cluster, source, version, length, target, resuming, on_open)
                if version
                else _listing(cluster, source, after_outage, moment)
            )
            async with aclosing(step):
                async for event in step:
                    if isinstance(event, ListEnded | Changes):
                        version, moments = event.version, []
                    if isinstance(event, CaughtUp) and length < seconds:
                        break  # A shortened watch without events proves nothing.
                    yield CaughtUp(event.at, int(newest)) if isinstance(event, CaughtUp) else event
                    if isinstance(event, CaughtUp | ListEnded):
                        caught_up_at = event.at if isinstance(event, CaughtUp) else event.began_at
                        resuming = after_outage = False
                    elif starting and version and int(version) >= int(target.version):
                        starting = False
                        yield CaughtUp(started)
            # A list that works must not cut short the wait between watches that are refused.
            failures, starting = failures if just_listed else 0, False
        except (*CLUSTER_ERRORS, msgspec.DecodeError) as error:
            in_contact = starting = just_listed = False
            if _history_is_lost(error):
                version, moments = None, moments[1:]
            else:
                if moments:
                    version, moments = reached, []
                after_outage = True
                logger.warning("following %s failed: %r", source.resource.plural, error)
            if failures:  # One failure is routine, as when an API server restarts.
                report(source.title, str(error))
            await asyncio.sleep(backoff_seconds(failures))
            failures += 1


def _history_is_lost(error: Exception) -> bool:
    return isinstance(error, ApiError) and (
        error.status in (HTTPStatus.GONE, HTTPStatus.NOT_FOUND)
        or "Too large resource version" in error.message
    )


async def _newest_version[T](cluster: Cluster, source: WatchSource[T], ours: str) -> str:
    # A list of one name is a single lookup. RBAC may allow only the name that we follow.
    by_name = source.field_selector.startswith("metadata.name=")
    page = await cluster.request(
        "GET",
        source.resource.path(source.namespace or ("default" if source.is_namespaced else "")),
        params={"limit": "1", "fieldSelector": source.field_selector if by_name else _ANY_NAME},
        headers={"Accept": _METADATA_ONLY.format("List")},
    )
    newest: str = page["metadata"]["resourceVersion"]
    # After an etcd restore our version may be in the future, and a watch would then send nothing.
    if int(newest) < int(ours):
        raise ApiError(HTTPStatus.GONE, "resource versions have gone backward")
    return newest


async def in_served_version[T](cluster: Cluster, source: WatchSource[T]) -> WatchSource[T] | None:
    for version in source.api_versions:
        resource = replace(source.resource, api_version=f"{source.resource.group}/{version}")
        try:
            await cluster.request("GET", resource.path(), params={"limit": "1"})
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
        else:
            return replace(source, resource=resource)
    return None


async def _has_no_crd(cluster: Cluster, resource: Resource) -> bool:
    """A 404 on the kind proves nothing while a server starts, so ask for the CRD itself."""
    if not resource.group.endswith(("volcano.sh", "queueledger.io")):
        return False
    try:
        await cluster.request("GET", resource.path(), params={"limit": "1"})
    except ApiError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            return await cluster.get(CRDS, resource.crd_name) is None
    return False


async def list_pages[T](
    cluster: Cluster, source: WatchSource[T], version: str = ""
) -> AsyncIterator[tuple[list[T], str]]:
    """The pages of one consistent list, each with the list's version: `version`, or the newest."""
    match = "" if version in ("", _ANY_VERSION) else "Exact"
    start = {"resourceVersion": version, "resourceVersionMatch": match}
    limit = PAGE_SIZE
    while True:
        async with await cluster.open(
            "GET",
            source.resource.path(source.namespace),
            params=source.params(limit=str(limit), **start),
            headers=source.headers("List"),
            seconds=90,
        ) as response:
            body, is_too_large = bytearray(), False
            while not is_too_large and (chunk := await response.content.readany()):
                body += chunk
                # A tenant's objects can be a thousand times the usual size.
                is_too_large = len(body) > MAX_PAGE_BYTES and limit > 1
        if is_too_large and start.get("resourceVersion") == _ANY_VERSION:
            start = {}  # The watch cache ignores `limit`.
            continue
        if is_too_large:
            limit = max(limit // 8, 1)
            continue
        if len(body) < MAX_PAGE_BYTES // 4:
            limit = min(2 * limit, PAGE_SIZE)
        page = msgspec.json.decode(body, type=_List)
        for number, part in enumerate([*batches(page.items or (), len, _PART_BYTES)] or [[]]):
            if number:
                await asyncio.sleep(0)
            yield [source.decode(item) for item in part], page.metadata.version
        if not page.metadata.token:
            return
        start = {"continue": page.metadata.token}


async def _listing[T](
    cluster: Cluster, source: WatchSource[T], after_outage: bool, moment: _Target | None
) -> AsyncGenerator[WatchEvent[T]]:
    exactly, began_at = moment or ("", time.time())
    version = None
    async for items, listed in list_pages(cluster, source, exactly):
        if version is None:
            yield ListBegan(after_outage, continues_watch=exactly not in ("", _ANY_VERSION))
        version = listed
        yield ListPage(items)
    yield ListEnded(version, began_at)


async def _watch[T](
    cluster: Cluster,
    source: WatchSource[T],
    version: str,
    seconds: int,
    target: _Target,
    resuming: bool,
    on_open: Callable[[], Awaitable[None]],
) -> AsyncGenerator[WatchEvent[T]]:
    """One watch request. It yields `CaughtUp` only if it has delivered the backlog up to `target`.

    The server ends a watch at its timeout even in the middle of a backlog. A kind's own versions
    may never reach `target`; a whole watch without events then shows that nothing is left.
    """
    is_behind_target = False
    due_at = time.time() + seconds
    params = source.params(
        watch="true",
        allowWatchBookmarks="true",
        resourceVersion=version,
        timeoutSeconds=str(seconds),
    )
    path = source.resource.path(source.namespace)
    drained_at = None
    tail = b""
    # The client's deadline ends a half-open connection, which the server's cannot.
    async with await cluster.open(
        "GET", path, params=params, headers=source.headers(), seconds=seconds + 10
    ) as response:
        report(source.title, None)
        await on_open()
        # If this process was paused, more changes may have queued up since `target` was read.
        reach = target.at if time.time() - target.at > 2 * _MAX_LAG_SECONDS else due_at
        if resuming and int(version) < int(target.version):
            # A stalled etcd sends neither the backlog nor a 410. So an empty watch counts only if
            # etcd answered a request early enough in it.
            await _newest_version(cluster, source, version)
            is_behind_target = due_at - time.time() < seconds / 4
        while True:
            if not (chunk := response.content.read_nowait()) and not response.content.at_eof():
                chunk = await response.content.readany()
                drained_at = time.time()
            if not chunk:
                break
            whole, _, tail = (tail + chunk).rpartition(b"\n")
            if len(tail) > MAX_LINE_BYTES:
                raise ApiError(HTTPStatus.GONE, "a watch line is over 16 MiB")
            events = read_lines(source, whole)
            if len(whole) > _LARGE_BYTES:
                # Let webhooks be answered between decoding a large object and handling it.
                await asyncio.sleep(_PAUSE_SECONDS)
            for event in events:
                if isinstance(event, ApiError):
                    raise event
                is_behind_target = int(event.version) < int(target.version) and bool(
                    event.items or is_behind_target
                )
                yield event
            await asyncio.sleep(0)
    # A server that shuts down or drops a slow reader also ends the stream cleanly, but early.
    if not (tail or is_behind_target) and drained_at is not None and time.time() >= due_at:
        yield CaughtUp(min(drained_at, reach))
    else:
        await asyncio.sleep(0.05)


def read_lines[T](source: WatchSource[T], lines: bytes) -> list[Changes[T] | ApiError]:
    """The changes in whole lines of a watch, then the error that ended it, if any."""
    decoded = _decode_lines(lines)
    result: list[Changes[T] | ApiError] = []
    if decoded and decoded[-1].type == "ERROR":
        status: Any = decode_object(decoded.pop().object)
        result.append(ApiError(status.get("code", 500), status.get("message", "")))
    if decoded:
        items = [
            (source.decode(line.object), line.type == "DELETED")
            for line in decoded
            if line.type != "BOOKMARK"
        ]
        result.insert(0, Changes(items, _decode_versioned(decoded[-1].object).metadata.version))
    return result
