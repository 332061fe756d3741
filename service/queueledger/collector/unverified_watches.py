"""Watches that ended on time without showing that they had delivered everything.

An overloaded API server can end a watch before it has sent the first waiting change, which looks
just like a quiet watch. A bookmark tells them apart, but only the watch cache sends bookmarks.
"""

import msgspec

from queueledger.domain.instants import Instant

_KEPT = 8
MAX_STALL_SECONDS = 600
"""Without this bound, lost history after a quiet day would put that whole day in a gap."""


class UnverifiedWatch(msgspec.Struct, frozen=True, array_like=True):
    reached: int
    """Our resourceVersion when the watch ended."""
    newest: int
    """The server's when it began. A change up to this one should have come in it."""
    through: Instant
    """How far the kind was complete before this watch."""


type UnverifiedWatches = tuple[UnverifiedWatch, ...]


def beyond(watches: UnverifiedWatches, version: int) -> UnverifiedWatches:
    """Those that may still turn out to have stalled, now that `version` has been delivered."""
    return tuple(each for each in watches if each.newest > version)


def with_watch(watches: UnverifiedWatches, watch: UnverifiedWatch) -> UnverifiedWatches:
    """A quiet kind adds one for each watch, so the oldest two are merged into one."""
    if len(watches) == _KEPT:
        through = max(watches[0].through, watch.through - MAX_STALL_SECONDS)
        watches = (UnverifiedWatch(watches[0].reached, watches[1].newest, through), *watches[2:])
    return (*watches, watch)
