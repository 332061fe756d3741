"""Landmarks: the few events that bear on objects other than their own.

With them, an object can be folded again from its own events, and a partition's marks and gaps
are known at any point, without reading the rest of the log.
"""

import msgspec

from queueledger.domain.accounting.events import (
    Event,
    Gap,
    HeartbeatEvent,
    ListingEvent,
    ObjectEvent,
)
from queueledger.domain.accounting.facts import Data
from queueledger.domain.accounting.fold import Fold, PartitionWatermark
from queueledger.domain.instants import FOREVER


class ControlEvent(Data):
    """A listing, a gap, a new epoch, or a heartbeat that did not simply move the mark on."""

    cluster: str
    mark: PartitionWatermark | None = None
    """The cluster's, after the event."""
    ended: list[str] = []
    """The UIDs that a listing left out."""
    gaps: list[Gap] = []


encode_control_event = msgspec.json.Encoder().encode
decode_control_event = msgspec.json.Decoder(ControlEvent).decode


class ControlEventIndex:
    """Applies events to a fold, and notes which of them are landmarks."""

    def __init__(self, fold: Fold) -> None:
        self.fold = fold
        self._epochs = {cluster: str(mark.epoch) for cluster, mark in fold.marks.items()}
        self.landmarks: dict[int, ControlEvent] = {}
        """By sequence."""

    def apply(self, sequence: int, event: Event) -> str | None:
        fold, cluster = self.fold, event.source
        if type(event) is ObjectEvent and event.epoch in (self._epochs.get(cluster), ""):
            return fold.apply(event)

        alive = self._alive() if type(event) is ListingEvent else set()
        gaps = len(fold.gaps)
        cause = fold.apply(event)
        ended = sorted(alive - self._alive()) if alive else []
        mark = fold.marks.get(cluster)
        is_new_epoch = mark is not None and self._epochs.get(cluster) != str(mark.epoch)
        if mark is not None:
            self._epochs[cluster], mark = str(mark.epoch), msgspec.structs.replace(mark)
        if is_new_epoch or len(fold.gaps) > gaps or not _is_routine(event, mark):
            noted = [gap for _, gap in fold.gaps[gaps:]]
            self.landmarks[sequence] = ControlEvent(cluster, mark, [uid for _, uid in ended], noted)
        return cause

    def _alive(self) -> set[tuple[str, str]]:
        return {key for key, record in self.fold.records.items() if record.until == FOREVER}


def _is_routine(event: Event, mark: PartitionWatermark | None) -> bool:
    if type(event) is HeartbeatEvent:
        beat = event.data
        return (
            mark is not None
            and (mark.through, mark.retired) == (beat.through, beat.retired)
            and mark.first != beat.through
        )
    return type(event) is not ListingEvent
