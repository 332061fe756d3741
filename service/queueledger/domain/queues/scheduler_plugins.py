"""The parts of the scheduler's configuration that decide which job starts next."""

import math
import re
from dataclasses import dataclass
from typing import Self

from queueledger.domain.scheduling.config import SchedulerConfig

CAPACITY, PROPORTION, OVERCOMMIT = "capacity", "proportion", "overcommit"
_JOB_ORDERS = ("priority", "gang", "drf", "sla")
_DEFAULT_FACTOR = 1.2

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_TERM = re.compile(rf"([0-9]{{1,19}}(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_SECONDS)})")
_DURATION = re.compile(rf"\+?(?:{_TERM.pattern})+")


@dataclass(frozen=True)
class SchedulerPlugins:
    """The defaults are assumed when the scheduler's ConfigMap is missing."""

    sharing: str = CAPACITY
    """The plugin that limits and orders queues. Empty if there is none."""
    hierarchical: bool = True
    job_order: tuple[str, ...] = ("priority", "gang")
    """The plugins that order the jobs of one queue. The first that sees a difference decides."""
    queues_admit: bool = True
    """Whether a PodGroup stays Pending until its queues have room for its minResources."""
    overcommit_factor: float | None = None
    sla_seconds: float | None = None

    @classmethod
    def of(cls, config: SchedulerConfig) -> Self:
        tiers = [[plugin["name"] for plugin in tier] for tier in config.tiers]
        sharing = next((name for name in (CAPACITY, PROPORTION) if config.plugin(name)), "")
        # The first tier that votes on admission decides alone.
        voters = next(filter(None, ({*tier} & {*config.enqueue_gates} for tier in tiers)), set())
        orders = (name for tier in tiers for name in tier if name in _JOB_ORDERS)
        factor = config.argument(OVERCOMMIT, "overcommit-factor")
        if not (isinstance(factor, int | float) and 1 <= factor < math.inf):
            factor = _DEFAULT_FACTOR
        return cls(
            sharing,
            config.hierarchical,
            tuple(name for name in orders if config.enables(name, "enableJobOrder")),
            sharing in voters,
            factor if OVERCOMMIT in voters else None,
            go_seconds(str(config.argument("sla", "sla-waiting-time"))),
        )


def go_seconds(text: str) -> float | None:
    """Like Volcano, accepts only a positive Go duration."""
    if not _DURATION.fullmatch(text):
        return None
    return sum(float(number) * _SECONDS[unit] for number, unit in _TERM.findall(text)) or None
