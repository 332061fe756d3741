"""The scheduler's configuration, as far as it decides how queues share the cluster."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import yaml

Json = Mapping[str, Any]

CONFIG_KEY = "volcano-scheduler.conf"
RECLAIM_LEVEL = "ancestorReclaimLevel"
RECLAIM_ACTIONS = ("reclaim", "gangreclaim")

# The plugins that take part in choosing the pods to reclaim. So does drf with its own hierarchy.
_VICTIM_PLUGINS = ("gang", "conformance", "pdb", "cdp", "capacity", "proportion")


@dataclass(frozen=True)
class SchedulerConfig:
    document: Json
    key: str = CONFIG_KEY
    """Where the ConfigMap has it."""
    has_reclaim_level: bool = True
    """False before Volcano 1.15, which ignores the argument."""

    @classmethod
    def of_text(cls, text: str, key: str = CONFIG_KEY) -> Self | None:
        """None unless the text has the shape of a configuration."""
        try:
            config = cls(yaml.safe_load(text), key)
            names = [plugin["name"] for tier in config.tiers for plugin in tier]
            is_valid = all(isinstance(name, str) for name in names) and config.reclaim_level >= 0
        except yaml.YAMLError, TypeError, KeyError, AttributeError:
            return None
        return config if is_valid else None

    @classmethod
    def of_config_map(cls, config_map: Json | None) -> Self | None:
        data = (config_map or {}).get("data") or {}
        keys = [CONFIG_KEY] if CONFIG_KEY in data else data
        return next(filter(None, (cls.of_text(data[key], key) for key in keys)), None)

    @cached_property
    def tiers(self) -> list[list[Json]]:
        return [list(tier["plugins"] or ()) for tier in self.document["tiers"]]

    @cached_property
    def actions(self) -> list[str]:
        return str(self.document.get("actions") or "").replace(",", " ").split()

    def plugin(self, name: str) -> Json:
        """Empty if it is not configured."""
        return next((each for tier in self.tiers for each in tier if each["name"] == name), {})

    def enables(self, name: str, switch: str) -> bool:
        plugin = self.plugin(name)
        return bool(plugin) and plugin.get(switch) is not False

    def argument(self, name: str, argument: str) -> Any:
        arguments = self.plugin(name).get("arguments")
        return arguments.get(argument) if isinstance(arguments, Mapping) else None

    @cached_property
    def hierarchical(self) -> bool:
        return self.plugin("capacity").get("enableHierarchy") is True

    @cached_property
    def reclaims(self) -> bool:
        return any(action in self.actions for action in RECLAIM_ACTIONS)

    @cached_property
    def reclaim_level(self) -> int:
        """How many of a pod's ancestor queues must be over their share too for it to be evicted."""
        level = self.argument("capacity", RECLAIM_LEVEL)
        is_read = self.hierarchical and self.has_reclaim_level and isinstance(level, int)
        return max(level, 0) if is_read else 0

    @cached_property
    def victim_tiers(self) -> list[list[str]]:
        """The plugins that choose victims. The first tier in which all agree on any decides."""
        tiers = [
            [
                each["name"]
                for each in tier
                if chooses_victims(each) and each.get("enableReclaimable") is not False
            ]
            for tier in self.tiers
        ]
        return [tier for tier in tiers if tier]

    @cached_property
    def overriding_plugins(self) -> list[str]:
        """Those that can have a pod reclaimed although the capacity plugin would spare it."""
        tiers = self.victim_tiers if self.reclaims else []
        return [name for tier in tiers if "capacity" not in tier for name in tier]

    @cached_property
    def starving_plugins(self) -> list[str]:
        """Those that say which pods may reclaim: gang a job's minimum, and priority all of them."""
        for tier in self.tiers:
            names = [each["name"] for each in tier if each.get("enableJobStarving") is not False]
            if deciding := [name for name in names if name in ("gang", "priority")]:
                return deciding
        return []

    @cached_property
    def enqueue_gates(self) -> list[str]:
        """The plugins that keep a job Pending in a full cluster. A Pending job reclaims nothing."""
        names = ("overcommit", "capacity", "proportion") if "enqueue" in self.actions else ()
        return [name for name in names if self.enables(name, "enableJobEnqueued")]


def chooses_victims(plugin: Json) -> bool:
    is_hdrf = plugin["name"] == "drf" and plugin.get("enableHierarchy") is True
    return is_hdrf or plugin["name"] in _VICTIM_PLUGINS


DEFAULT_CONFIG = SchedulerConfig(
    {
        "actions": "enqueue, allocate, backfill",
        "tiers": [
            {"plugins": [{"name": name} for name in tier.split()]}
            for tier in (
                "priority gang conformance",
                "overcommit drf predicates proportion nodeorder",
            )
        ],
    }
)
"""What the scheduler uses if it is given no configuration that it can read."""
