"""When a status write may wait for further changes, so that a burst shares a few writes."""

from math import exp

_BURST_RATE = 75
"""Changes a second in the whole cluster."""
# The short average notices a burst early. The long one keeps it from seeming to end whenever a
# busy API server delays the watch, which would give that server more writes still.
_AVERAGE_SECONDS = 0.15, 1
# In a burst a namespace's first few changes are still written at once. Then it gets a write every
# two seconds, and the last as soon as the changes pause.
_PROMPT_WRITES, _SPACING_SECONDS = 2, 2
_PAUSE_SECONDS = 0.05


class Pacing:
    def __init__(self) -> None:
        self._rates = dict.fromkeys(_AVERAGE_SECONDS, 0.0)
        """As of the last change, by the time over which each is averaged."""
        self._changed_at = 0.0
        self._spent_until: dict[str, float] = {}
        """For each namespace, when its allowance of prompt writes is full again."""

    def changed(self, now: float) -> None:
        for seconds, rate in self._rates.items():
            self._rates[seconds] = rate * exp((self._changed_at - now) / seconds) + 1 / seconds
        self._changed_at = now

    def delay(self, namespace: str, now: float) -> float:
        """The seconds after which to ask again, or 0 to write now."""
        if self._is_spent(namespace, now) and max(self._rates.values()) > _BURST_RATE:
            return max(self._changed_at + _PAUSE_SECONDS - now, 0)
        return 0

    def wrote(self, namespace: str, now: float) -> None:
        if not self._is_spent(namespace, now):
            until = self._spent_until.get(namespace, 0)
            self._spent_until[namespace] = max(until, now) + _SPACING_SECONDS

    def forget(self, namespace: str) -> None:
        self._spent_until.pop(namespace, None)

    def _is_spent(self, namespace: str, now: float) -> bool:
        return self._spent_until.get(namespace, 0) - now > (_PROMPT_WRITES - 1) * _SPACING_SECONDS
