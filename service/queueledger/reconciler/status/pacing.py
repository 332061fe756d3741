"""When a status write may wait for further changes, so that a burst shares a few writes."""

from math import exp

_BURST_RATE, _RATE_SECONDS = 75, 0.15
"""Changes a second in the whole cluster, and the time over which that rate is averaged."""
# Above that rate a namespace's first few changes are still written at once. Then it gets a write
# every two seconds. The average takes long to fall after a burst, so a pause in the changes lets
# the next write go early: if the burst goes on after all, that has cost no write.
_PROMPT_WRITES, _SPACING_SECONDS = 2, 2
RECHECK_SECONDS = _PAUSE_SECONDS = 0.025


class Pacing:
    def __init__(self) -> None:
        self._rate = self._changed_at = 0.0
        self._spent_until: dict[str, float] = {}
        """For each namespace, when its allowance of prompt writes is full again."""

    def changed(self, now: float) -> None:
        self._rate, self._changed_at = self._rate_at(now) + 1 / _RATE_SECONDS, now

    def must_wait(self, namespace: str, now: float) -> bool:
        return self._is_spent(namespace, now) and self._rate_at(now) > _BURST_RATE

    def wrote(self, namespace: str, now: float) -> None:
        if not self._is_spent(namespace, now):
            until = self._spent_until.get(namespace, 0)
            self._spent_until[namespace] = max(until, now) + _SPACING_SECONDS

    def forget(self, namespace: str) -> None:
        self._spent_until.pop(namespace, None)

    def _rate_at(self, now: float) -> float:
        return self._rate * exp((self._changed_at - now) / _RATE_SECONDS)

    def _is_spent(self, namespace: str, now: float) -> bool:
        is_pause = now - self._changed_at >= _PAUSE_SECONDS
        allowance = _PROMPT_WRITES + is_pause
        return self._spent_until.get(namespace, 0) - now > (allowance - 1) * _SPACING_SECONDS
