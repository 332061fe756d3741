"""The parts of the scheduler's configuration that decide which job starts next."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import yaml

CAPACITY, PROPORTION, OVERCOMMIT = "capacity", "proportion", "overcommit"
_JOB_ORDERS = ("priority", "gang", "drf", "sla")
_DEFAULT_FACTOR = 1.2

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_TERM = re.compile(rf"([0-9]{{1,19}}(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_SECONDS)})")
_DURATION = re.compile(rf"\+?(?:{_TERM.pattern})+")


@dataclass(frozen=True)
class SchedulerPlugins:
    """The defaults are assumed when the configuration cannot be read."""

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
    def of(cls, files: Iterable[str]) -> Self:
        """From the files of the scheduler's ConfigMap."""
        found = []
        for text in files:
            try:
                found.append(cls._parse(yaml.safe_load(text)))
            except (yaml.YAMLError, TypeError, KeyError, AttributeError, ValueError):
                continue
        # Without a valid file, the scheduler runs its built-in configuration.
        built_in = cls(PROPORTION, hierarchical=False, job_order=("priority", "gang", "drf"))
        return max(found, key=lambda each: each.hierarchical, default=built_in)

    @classmethod
    def _parse(cls, config: Any) -> Self:
        tiers = [{each["name"]: each for each in tier["plugins"]} for tier in config["tiers"]]
        plugins = {name: plugin for tier in tiers for name, plugin in tier.items()}
        sharing = next((name for name in (CAPACITY, PROPORTION) if name in plugins), "")

        def enabled(name: str, option: str) -> bool:
            return plugins[name].get(option) is not False

        def argument(name: str, key: str) -> Any:
            return (plugins.get(name, {}).get("arguments") or {}).get(key)

        # The first tier that votes on admission decides alone.
        votes = (
            {n for n in tier if n in (sharing, OVERCOMMIT) and enabled(n, "enableJobEnqueued")}
            for tier in tiers
        )
        voters = next(filter(None, votes), set()) if "enqueue" in config["actions"] else set()
        factor = argument(OVERCOMMIT, "overcommit-factor")
        if not (isinstance(factor, int | float) and 1 <= factor < math.inf):
            factor = _DEFAULT_FACTOR
        return cls(
            sharing,
            plugins.get(CAPACITY, {}).get("enableHierarchy") is True,
            tuple(n for n in plugins if n in _JOB_ORDERS and enabled(n, "enableJobOrder")),
            sharing in voters,
            factor if OVERCOMMIT in voters else None,
            go_seconds(str(argument("sla", "sla-waiting-time"))),
        )


def go_seconds(text: str) -> float | None:
    """Like Volcano, accepts only a positive Go duration."""
    if not _DURATION.fullmatch(text):
        return None
    return sum(float(number) * _SECONDS[unit] for number, unit in _TERM.findall(text)) or None
