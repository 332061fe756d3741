"""The check that the scheduler does what the queues' weights, shares and guarantees say."""

from queueledger.doctor.findings import Check, CheckResult, Finding
from queueledger.doctor.snapshot import read_snapshot
from queueledger.domain.planning.diagnosis import diagnose
from queueledger.kube.client import Cluster
from queueledger.kube.resources import CONFIG_MAPS, CRDS, QUEUES
from queueledger.settings import Settings

_SHOWN = 20


async def queues(cluster: Cluster, settings: Settings) -> Check:
    namespace, name = settings.scheduler_config_key
    has_queues = await cluster.get(CRDS, QUEUES.crd_name)
    if not (has_queues and await cluster.get(CONFIG_MAPS, name, namespace)):
        yield Finding(CheckResult.SKIPPED, "Volcano's Queues or its configuration were not found")
        return
    snapshot = await read_snapshot(cluster, settings, pods=False)
    problems = sorted(diagnose(snapshot), key=lambda each: not each.is_fault)
    for each in problems[:_SHOWN]:
        result = CheckResult.FAILED if each.is_fault else CheckResult.WARNING
        yield Finding(result, each.cause, each.fix)
    if len(problems) > _SHOWN:
        yield Finding(CheckResult.WARNING, f"{len(problems) - _SHOWN} more are not shown")
    if not problems:
        reclaim = "; borrowed room is not reclaimed" * (not snapshot.state.config.reclaims)
        yield Finding(CheckResult.OK, f"no weight, share or guarantee is lost{reclaim}")
