"""The collector's checkpoint, and whether a backlog may be written after someone else's."""

from dataclasses import dataclass, field
from typing import Self

import msgspec

from queueledger.collector.change_tracker import WatchPosition
from queueledger.collector.invented_names import NameState

_MAX_COPY_BYTES = 128 * 2**10


class Checkpoint(msgspec.Struct):
    epoch: int = 0
    watches: dict[str, WatchPosition] = {}
    identity: str = ""
    """The UID of the cluster's kube-system namespace."""
    witnessed: int = 0
    """The count in the restore detector's Lease."""
    names: NameState = msgspec.field(default_factory=NameState)

    @classmethod
    def read(cls, saved: bytes | None) -> Self:
        found = msgspec.json.decode(saved or b"{}", type=cls)
        # Version 0.1 saved the pods' position under "Pod" and the schedulers' names.
        found.watches = {name.split()[0]: each for name, each in found.watches.items()}
        return found

    def position(self, kind: str) -> WatchPosition:
        return self.watches.get(kind) or WatchPosition()

    def next_epoch(self, now: float) -> int:
        """The clock keeps epochs growing even when the checkpoint is lost."""
        return max(self.epoch + 1, int(now * 1000))


def copy_for_lease(checkpoint: bytes) -> bytes:
    """Annotations are limited to 256 KiB, so the names are left out if tenants have used many."""
    if len(checkpoint) <= _MAX_COPY_BYTES:
        return checkpoint
    return msgspec.json.encode(
        msgspec.structs.replace(Checkpoint.read(checkpoint), names=NameState())
    )


@dataclass
class BacklogStart:
    """Where a leader began to read, which it may have had to choose without the log."""

    checkpoint: Checkpoint
    """The positions that it began from, with its own epoch, identity and Lease version."""
    lists: dict[str, WatchPosition] = field(default_factory=dict)
    """For each kind that it has listed since, the position in or just after its first list."""

    def note_list(self, kind: str, position: WatchPosition) -> None:
        if kind not in self.lists or self.lists[kind].version is None:
            self.lists[kind] = msgspec.structs.replace(position)

    def follows(self, stored: Checkpoint) -> bool:
        """Whether its events leave no hole after the log's, and undo none of them.

        An overlap is harmless, since the fold ignores a version that it has had.
        """
        ours = self.checkpoint
        return (
            stored.epoch < ours.epoch
            and stored.identity in ("", ours.identity)
            and stored.witnessed <= ours.witnessed
            and all(
                _follows(stored.position(kind), start, self.lists.get(kind))
                for kind, start in ours.watches.items()
            )
        )


def _follows(stored: WatchPosition, start: WatchPosition, listed: WatchPosition | None) -> bool:
    if stored.through < start.through:
        return False
    if start.version and not (stored.listing == start.listing and _in_order(start, stored)):
        return False
    if listed is None:
        return bool(start.version) or not stored.listing
    # A list replaces what the log holds, so it must be the newer of the two.
    has_no_objects = stored.version is None and (stored.absent or not stored.listing)
    return stored.listing < listed.listing and (has_no_objects or _in_order(stored, listed))


def _in_order(first: WatchPosition, second: WatchPosition) -> bool:
    return bool(first.version and second.version and int(first.version) <= int(second.version))
