"""Control events: the few events that affect more than one object.

With them, an object can be folded again from its own events, and a partition's watermarks and
gaps are known at any point, without reading the rest of the log.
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
    """A listing, a gap, a new epoch, or a heartbeat that did more than advance the watermark."""

    cluster: str
    mark: PartitionWatermark | None = None
    """The cluster's watermark after the event."""
    ended: list[str] = []
    """The UIDs that a listing left out."""
    gaps: list[Gap] = []


encode_control_event = msgspec.json.Encoder().encode
decode_control_event = msgspec.json.Decoder(ControlEvent).decode


class ControlEventIndex:
    """Applies events to a fold, and notes which of them are control events."""

    def __init__(self, fold: Fold) -> None:
        self.fold = fold
        self._epochs = {cluster: str(watermark.epoch) for cluster, watermark in fold.marks.items()}
        self.landmarks: dict[int, ControlEvent] = {}
        """The control events by sequence number."""

    def apply(self, sequence: int, event: Event) -> str | None:
        fold, cluster = self.fold, event.source
        if type(event) is ObjectEvent and event.epoch in (self._epochs.get(cluster), ""):
            return fold.apply(event)

        alive = self._alive() if type(event) is ListingEvent else set()
        gaps = len(fold.gaps)
        cause = fold.apply(event)
        ended = sorted(alive - self._alive()) if alive else []
        watermark = fold.marks.get(cluster)
        is_new_epoch = watermark is not None and self._epochs.get(cluster) != str(watermark.epoch)
        if watermark is not None:
            self._epochs[cluster], watermark = (
                str(watermark.epoch),
                msgspec.structs.replace(watermark),
            )
        if is_new_epoch or len(fold.gaps) > gaps or not _is_routine(event, watermark):
            noted = [gap for _, gap in fold.gaps[gaps:]]
            self.landmarks[sequence] = ControlEvent(
                cluster, watermark, [uid for _, uid in ended], noted
            )
        return cause

    def _alive(self) -> set[tuple[str, str]]:
        return {key for key, record in self.fold.records.items() if record.until == FOREVER}


def _is_routine(event: Event, watermark: PartitionWatermark | None) -> bool:
    if type(event) is HeartbeatEvent:
        heartbeat = event.data
        return (
            watermark is not None
            and (watermark.through, watermark.retired) == (heartbeat.through, heartbeat.retired)
            and watermark.first != heartbeat.through
        )
    return type(event) is not ListingEvent
