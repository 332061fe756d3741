"""Simplified Volcano CRDs: the fields that queueledger reads, validated as in v1.15."""

from queueledger.kube.client import Object
from queueledger.kube.resources import (
    COMMANDS,
    CRON_JOBS,
    JOB_FLOWS,
    JOB_TEMPLATES,
    JOBS,
    POD_GROUPS,
    QUEUES,
    Resource,
)

_OPEN: Object = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
_TEXT: Object = {"type": "string"}
_FLAG: Object = {"type": "boolean"}
_COUNT: Object = {"type": "integer", "format": "int32", "minimum": 0}
_DNS_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_QUEUE_NAME: Object = _TEXT | {"maxLength": 253, "pattern": rf"^{_DNS_LABEL}(\.{_DNS_LABEL})*$"}
_QUEUE_REFERENCE: Object = _QUEUE_NAME | {"default": "default"}
_NUMBER = r"([0-9]+(\.[0-9]*)?|\.[0-9]+)"
_QUANTITY: Object = {
    "x-kubernetes-int-or-string": True,
    "anyOf": [{"type": "integer"}, {"type": "string"}],
    "pattern": rf"^[+-]?{_NUMBER}([KMGTPE]i|[numkMGTPE]|[eE][+-]?{_NUMBER})?$",
}


def _record(**fields: Object) -> Object:
    return {"type": "object", "properties": fields}


def _list_of(item: Object) -> Object:
    return {"type": "array", "items": item}


def _map_of(value: Object) -> Object:
    return {"type": "object", "additionalProperties": value}


def _one_of(*values: str) -> Object:
    return _TEXT | {"enum": list(values)}


_RESOURCES = _map_of(_QUANTITY)

_QUEUE = _record(
    spec=_record(
        parent=_QUEUE_NAME,
        weight=_COUNT | {"default": 1, "minimum": 1, "maximum": 65535},
        priority=_COUNT,
        capability=_RESOURCES,
        deserved=_RESOURCES,
        guarantee=_record(resource=_RESOURCES),
        reclaimable=_FLAG,
        dequeueStrategy=_one_of("fifo", "traverse") | {"default": "traverse"},
        extendClusters=_list_of(_record(name=_TEXT, weight=_COUNT, capacity=_RESOURCES)),
        affinity=_OPEN,
        type=_TEXT,
    ),
    status=_record(
        state=_one_of("Open", "Closed", "Closing", "Unknown"),
        allocated=_RESOURCES,
        reservation=_record(nodes=_list_of(_TEXT), resource=_RESOURCES),
        **dict.fromkeys(("pending", "inqueue", "running", "completed", "unknown"), _COUNT),
    ),
)

_CONDITION = _record(
    lastTransitionTime=_TEXT | {"format": "date-time"},
    **dict.fromkeys(("type", "status", "reason", "message", "transitionID"), _TEXT),
)

_POD_GROUP = _record(
    spec=_record(
        queue=_QUEUE_REFERENCE,
        minMember=_COUNT,
        minTaskMember=_map_of({"type": "integer", "format": "int32"}),
        minResources=_RESOURCES,
        priorityClassName=_TEXT,
        networkTopology=_OPEN,
        subGroupPolicy=_list_of(_OPEN),
    ),
    status=_record(
        phase=_one_of("Pending", "Running", "Unknown", "Inqueue", "Completed"),
        conditions=_list_of(_CONDITION),
        **dict.fromkeys(("running", "succeeded", "failed"), _COUNT),
    ),
)

_JOB_SPEC = _OPEN | _record(
    queue=_QUEUE_REFERENCE,
    minAvailable=_COUNT,
    maxRetry=_COUNT | {"default": 3},
    tasks=_list_of(_OPEN) | {"minItems": 1},
)

_CRON_JOB_SPEC = {
    **_OPEN,
    **_record(
        schedule=_TEXT,
        concurrencyPolicy=_one_of("Allow", "Forbid", "Replace") | {"default": "Allow"},
        suspend=_FLAG | {"default": False},
        jobTemplate=_record(metadata=_OPEN, spec=_JOB_SPEC),
    ),
    "required": ["jobTemplate", "schedule"],
}

_JOB_FLOW_SPEC = _OPEN | _record(flows=_list_of(_OPEN | _record(patch=_record(jobSpec=_JOB_SPEC))))

_COMMAND = _record(
    action=_TEXT,
    reason=_TEXT,
    message=_TEXT,
    target=_OPEN | {"required": ["apiVersion", "kind", "name", "uid"]},
)


def definition(
    resource: Resource,
    schema: Object = _OPEN,
    *,
    scope: str = "Namespaced",
    status: bool = True,
    short_name: str | None = None,
    columns: dict[str, str] | None = None,
) -> Object:
    """A CustomResourceDefinition; by default one that accepts any fields."""
    group, version = resource.api_version.split("/")
    served = {
        "name": version,
        "served": True,
        "storage": True,
        "schema": {"openAPIV3Schema": schema},
        "subresources": {"status": {}} if status else {},
        "additionalPrinterColumns": [
            {"name": name, "type": "string", "jsonPath": path}
            for name, path in (columns or {}).items()
        ],
    }
    names = {"kind": resource.kind, "plural": resource.plural}
    short_names = {"shortNames": [short_name] if short_name else []}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": resource.crd_name},
        "spec": {
            "group": group,
            "scope": scope,
            "names": names | short_names,
            "versions": [served],
        },
    }


VOLCANO_CRDS: tuple[Object, ...] = (
    definition(
        QUEUES,
        _QUEUE,
        scope="Cluster",
        short_name="q",
        columns={"Parent": ".spec.parent", "State": ".status.state"},
    ),
    definition(
        POD_GROUPS,
        _POD_GROUP,
        status=False,
        short_name="pg",
        columns={"Status": ".status.phase", "Queue": ".spec.queue"},
    ),
    definition(
        JOBS,
        _record(spec=_JOB_SPEC, status=_OPEN),
        short_name="vcjob",
        columns={"Status": ".status.state.phase", "Queue": ".spec.queue"},
    ),
    definition(
        CRON_JOBS,
        _record(spec=_CRON_JOB_SPEC, status=_OPEN),
        short_name="cronvcjob",
    ),
    definition(JOB_TEMPLATES, _record(spec=_JOB_SPEC, status=_OPEN), short_name="jt"),
    definition(JOB_FLOWS, _record(spec=_JOB_FLOW_SPEC, status=_OPEN), short_name="jf"),
    definition(COMMANDS, _COMMAND, status=False),
)
