"""The scheduler's configuration under which guarantees and shares hold."""

from copy import deepcopy
from typing import Any

import yaml

from queueledger.domain.queues.converters import Json
from queueledger.domain.scheduling.config import (
    RECLAIM_ACTIONS,
    RECLAIM_LEVEL,
    SchedulerConfig,
    chooses_victims,
)

# These only spare pods, so they may take part in reclaim, but only in the capacity plugin's tier.
_PROTECTING = ("conformance", "pdb", "cdp")


def with_hierarchy(config: SchedulerConfig) -> SchedulerConfig:
    """Everything that does not stand in the way is kept."""
    document = deepcopy(dict(config.document))
    tiers: list[list[dict[str, Any]]] = [tier["plugins"] or [] for tier in document["tiers"]]
    capacity: dict[str, Any] = deepcopy(dict(config.plugin("capacity"))) | {"name": "capacity"}
    for switch in ("enableReclaimable", "enableQueueOrder", "enabledAllocatable"):
        capacity.pop(switch, None)
    capacity |= {"enableHierarchy": True, "enableJobEnqueued": False}
    if config.has_reclaim_level and not config.argument("capacity", RECLAIM_LEVEL):
        capacity["arguments"] = {**(capacity.get("arguments") or {}), RECLAIM_LEVEL: 1}
    # The gang plugin lets a job reclaim only for its minimum, and does the same for preempt.
    preempts = any("preempt" in action for action in config.actions)
    frees_elastic_jobs = config.enables("priority", "enableJobStarving") and not preempts
    for tier in tiers:
        tier[:] = [each for each in tier if each["name"] not in ("capacity", "proportion")]
        for plugin in tier:
            if plugin["name"] == "drf":
                plugin.pop("enableHierarchy", None)
            elif plugin["name"] == "overcommit":
                plugin["enableJobEnqueued"] = False
            elif plugin["name"] == "gang" and frees_elastic_jobs:
                plugin["enableJobStarving"] = False
    # Joining the protecting plugins, and not moving them, leaves the preempt action as it is.
    homes = [tier for tier in tiers if any(each["name"] in _PROTECTING for each in tier)]
    if not tiers:
        tiers.append([])
    home = homes[0] if homes else tiers[-1]
    for tier in tiers:
        for plugin in list(filter(chooses_victims, tier)):
            if plugin["name"] not in _PROTECTING:
                plugin["enableReclaimable"] = False
            elif tier is not home:
                tier.remove(plugin)
                home.append(plugin)
    home.append(capacity)
    document["tiers"] = [{"plugins": tier} for tier in tiers if tier]
    return SchedulerConfig(document, config.key, config.has_reclaim_level)


def with_reclaim(config: SchedulerConfig, reclaims: bool) -> SchedulerConfig:
    if config.reclaims == reclaims:
        return config
    actions = [action for action in config.actions if action not in RECLAIM_ACTIONS]
    if reclaims:
        actions.insert(actions.index("allocate") + 1 if "allocate" in actions else 0, "reclaim")
    document = {**config.document, "actions": ", ".join(actions)}
    return SchedulerConfig(document, config.key, config.has_reclaim_level)


def config_map_with(config_map: Json, config: SchedulerConfig) -> Json:
    present = SchedulerConfig.of_config_map(config_map)
    if present and present.document == config.document:
        return config_map
    text = yaml.safe_dump(dict(config.document), sort_keys=False)
    return {**config_map, "data": {**(config_map.get("data") or {}), config.key: text}}
