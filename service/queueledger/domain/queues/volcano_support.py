"""Whether the cluster's Volcano enforces a hierarchy."""

from typing import Any

import yaml

from queueledger.domain.queues.converters import Json


def unsupported(queue_crd: Json | None, config_map: Json | None, config_name: str) -> str:
    """Why mirrors would not work and how to fix that; empty if they would."""
    if queue_crd is None or not any(map(_is_recent, queue_crd["spec"]["versions"])):
        return "NamespaceQueues need Volcano 1.14 or later; upgrade Volcano and its CRDs"
    if config_map is None:
        return (
            f"the scheduler's ConfigMap {config_name} was not found; an administrator can name "
            "it in QUEUELEDGER_SCHEDULER_CONFIG"
        )
    if not any(map(enables_hierarchy, config_map.get("data", {}).values())):
        return (
            f"the scheduler does not enforce parents' limits; in ConfigMap {config_name} an "
            "administrator must replace the plugin proportion with "
            "{name: capacity, enableHierarchy: true}"
        )
    return ""


def _is_recent(version: Json) -> bool:
    spec = version["schema"]["openAPIV3Schema"].get("properties", {}).get("spec", {})
    return "dequeueStrategy" in spec.get("properties", {})


def enables_hierarchy(text: str) -> bool:
    try:
        config: Any = yaml.safe_load(text)
        return any(
            plugin["name"] == "capacity" and plugin.get("enableHierarchy") is True
            for tier in config["tiers"]
            for plugin in tier["plugins"]
        )
    except (yaml.YAMLError, TypeError, KeyError):
        return False
