"""The fields of a Pod that we read. Only these are decoded, so env and args never reach memory."""

from datetime import datetime

from queueledger.collector.metadata import Metadata, Wire
from queueledger.domain.accounting.facts import Texts


class Requirements(Wire):
    requests: Texts = {}


class Container(Wire):
    name: str
    resources: Requirements | None = None
    restart_policy: str = ""


class ClaimReference(Wire):
    resource_claim_name: str = ""


class RequestMapping(Wire):
    resource_name: str = ""


class ExtendedClaim(ClaimReference):
    request_mappings: tuple[RequestMapping, ...] = ()


class PodSpec(Wire):
    containers: tuple[Container, ...]
    init_containers: tuple[Container, ...] = ()
    node_name: str = ""
    scheduler_name: str = ""
    overhead: Texts = {}
    resource_claims: tuple[ClaimReference, ...] = ()
    resources: Requirements | None = None


class Terminated(Wire):
    exit_code: int = 0
    started_at: datetime | None = None
    finished_at: datetime | None = None


class Running(Wire):
    pass


class ContainerState(Wire):
    running: Running | None = None
    terminated: Terminated | None = None


class ContainerStatus(Wire):
    name: str
    state: ContainerState
    resources: Requirements | None = None
    allocated_resources: Texts = {}


class PodCondition(Wire):
    type: str
    status: str
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None


class PodStatus(Wire):
    phase: str = "Pending"
    reason: str = ""
    conditions: tuple[PodCondition, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    resources: Requirements | None = None
    allocated_resources: Texts = {}
    resource_claim_statuses: tuple[ClaimReference, ...] = ()
    extended_resource_claim_status: ExtendedClaim | None = None


class Pod(Wire):
    metadata: Metadata
    spec: PodSpec
    status: PodStatus
