"""The check for devices that are held by pods outside QUEUELEDGER_SCHEDULER_NAMES."""

from collections import Counter
from collections.abc import Collection, Iterable

import msgspec

from queueledger.collector.nodes import Node, Nodes
from queueledger.collector.pod_schema import Pod
from queueledger.collector.pods import pod_fact
from queueledger.collector.resource_claims import API_VERSIONS, Claim, claim_fact
from queueledger.doctor.findings import Check, CheckResult, Finding
from queueledger.domain.quantities import parse_resources, quantity_text
from queueledger.domain.units import by_interest
from queueledger.kube.client import Cluster
from queueledger.kube.list_watch import WatchSource, in_served_version, list_pages
from queueledger.kube.resources import NODES, PODS, RESOURCE_CLAIMS
from queueledger.settings import Settings

_HOLDING = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"
_SHOWN = 6

_Name = tuple[str, str]


async def scope(cluster: Cluster, settings: Settings) -> Check:
    if "*" in settings.scheduler_names:
        yield Finding(CheckResult.OK, "the pods of every scheduler are accounted for")
        return
    nodes = Nodes(cluster, settings.node_class_label)
    async for page, _ in list_pages(cluster, WatchSource(NODES, msgspec.json.Decoder(Node).decode)):
        for node in page:
            nodes.remember(node)
    held: Counter[str] = Counter()
    schedulers: Counter[str] = Counter()
    claims: dict[bool, set[_Name]] = {True: set(), False: set()}
    source = WatchSource(PODS, msgspec.json.Decoder(Pod).decode, field_selector=_HOLDING)
    async for pods, _ in list_pages(cluster, source):
        for pod in pods:
            fact = pod_fact(pod, nodes.get(pod.spec.node_name), "", settings, [])
            is_billed = settings.accounts_for(pod.spec.scheduler_name)
            named = set(fact.claims) - {fact.extended_claim}
            claims[is_billed].update((pod.metadata.namespace, name) for name in named)
            if not is_billed:
                schedulers[pod.spec.scheduler_name] += 1
                held.update(parse_resources(fact.requests | fact.shares, "requests"))
    held += await _claimed(cluster, claims[False] - claims[True])

    # Devices are the resources whose names have a domain, such as nvidia.com/gpu.
    devices = [name for name in by_interest(held) if "/" in name][:_SHOWN]
    amounts = ", ".join(f"{quantity_text(held[name])} {name}" for name in devices)
    only = f"only the pods of {_quoted(settings.scheduler_names)} are accounted for"
    if not devices:
        yield Finding(CheckResult.OK, f"{only}; the {schedulers.total():,} others hold no devices")
        return
    others = _quoted(name for name, _ in schedulers.most_common(_SHOWN))
    yield Finding(
        CheckResult.WARNING,
        f"{only}; pods of {others} hold {amounts} that nobody is billed for",
        "unset QUEUELEDGER_SCHEDULER_NAMES to account for every pod",
    )


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(f'"{name}"' for name in names)


async def _claimed(cluster: Cluster, names: Collection[_Name]) -> Counter[str]:
    held: Counter[str] = Counter()
    claims = WatchSource(
        RESOURCE_CLAIMS, msgspec.json.Decoder(Claim).decode, api_versions=API_VERSIONS
    )
    if names and (source := await in_served_version(cluster, claims)):
        async for page, _ in list_pages(cluster, source):
            for claim in page:
                if (claim.metadata.namespace, claim.metadata.name) in names:
                    held.update(parse_resources(claim_fact(claim, []).allocated, "allocated"))
    return held
