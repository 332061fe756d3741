"""Recent usage: the mean of what was held, with a weight that halves in each half-life.

The rollups know only each bucket's sums, so the weight is constant within a UTC day, or within an
hour if the half-life is short. A mean is then an exact sum over the rollups' steps.
"""

from itertools import pairwise
from typing import NamedTuple, Self

from queueledger.domain.accounting.rollups import Range, cover
from queueledger.domain.instants import DAY, HOUR, Instant

MIN_HALF_LIFE, MAX_HALF_LIFE = 6 * HOUR, 90 * DAY
HALF_LIVES = 5
"""How far back usage counts. All earlier time together would have 3% of the weight."""

_DAILY_FROM = 7 * DAY
"""From this half-life on, a day's weight is within 5% of that of any moment in it."""
_SCALE = 10**6


class Decay(NamedTuple):
    boundaries: list[Instant]
    factors: list[tuple[int, int]]
    """For each slot of `ranges`, what its steps and its step x time are multiplied by."""

    @classmethod
    def until(cls, end: Instant, half_life: int, since: Instant) -> Self:
        """Time before `since` has no weight, since nothing is known of it."""
        size = DAY if half_life >= _DAILY_FROM else HOUR
        start = max((end - HALF_LIVES * half_life) // size * size, min(since, end - 1))
        boundaries = [start, *range(start - start % size + size, end, size), end]
        # A step counts for the rest of its own period, and for the whole of each later one.
        factors, later = [], 0
        for first, last in reversed(list(pairwise(boundaries))):
            weight = round(_SCALE * 0.5 ** ((end - (first + last) / 2) / half_life))
            factors.append((later + weight * last, -weight))
            later += weight * (last - first)
        # The level at the start is that at the end, less every step since.
        factors = [(of_step - later, of_moment) for of_step, of_moment in reversed(factors)]
        return cls(boundaries, [(later, 0), *factors])

    def ranges(self) -> list[Range]:
        """Slot 0 is the level at the end, for which the yearly sums are nearly enough."""
        end = self.boundaries[-1]
        return [*cover([end], end), *(each for each in cover(self.boundaries, end) if each.slot)]

    def mean(self, weighted: int) -> int:
        """From the sum of the products with `factors`."""
        return weighted // self.factors[0][0]
