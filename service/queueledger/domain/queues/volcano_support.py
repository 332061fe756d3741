"""Whether the cluster's Volcano enforces a hierarchy."""

from queueledger.domain.queues.converters import Json
from queueledger.domain.scheduling.config import SchedulerConfig


def unsupported(queue_crd: Json | None, config_map: Json | None, config_name: str) -> str:
    """Why mirrors would not work and how to fix that; empty if they would."""
    if problem := too_old(queue_crd):
        return problem
    if config_map is None:
        return (
            f"the scheduler's ConfigMap {config_name} was not found; an administrator can name "
            "it in QUEUELEDGER_SCHEDULER_CONFIG"
        )
    config = SchedulerConfig.of_config_map(config_map)
    if not (config and config.hierarchical):
        return (
            f"the scheduler does not enforce parents' limits, because ConfigMap {config_name} "
            "lacks {name: capacity, enableHierarchy: true}; an administrator must run "
            "`queueledger plan` and apply its steps, since that edit alone discards Queues' weights"
        )
    return ""


def too_old(queue_crd: Json | None) -> str:
    if queue_crd is None or not any(map(_is_recent, queue_crd["spec"]["versions"])):
        return "NamespaceQueues need Volcano 1.14 or later; upgrade Volcano and its CRDs"
    return ""


def _is_recent(version: Json) -> bool:
    spec = version["schema"]["openAPIV3Schema"].get("properties", {}).get("spec", {})
    return "dequeueStrategy" in spec.get("properties", {})
