"""The admission role."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial

from queueledger.admission.billing import review_billing
from queueledger.admission.namespace_queues import NamespaceQueues
from queueledger.admission.reviews import Handler
from queueledger.admission.server import serve
from queueledger.admission.workloads import Gate, Workloads
from queueledger.installation.certificates import certificate_folder
from queueledger.kube.client import Cluster
from queueledger.kube.queue_tree_cache import QueueTreeCache
from queueledger.settings import Settings


async def run_admission(
    cluster: Cluster,
    settings: Settings,
    on_working: Callable[[], None] = lambda: None,
    *,
    gates: Sequence[Gate] = (),
) -> None:
    """Run until cancelled. `gates` may refuse new workloads in NamespaceQueues."""
    watch = QueueTreeCache(cluster, settings)
    workloads = Workloads(cluster, watch, gates)
    routes: dict[str, Handler] = {
        "/resolve": workloads.resolve,
        "/default": workloads.default,
        "/mirrors": workloads.check_mirror,
        "/namespacequeues": NamespaceQueues(cluster, watch).check,
        "/billing": partial(review_billing, cluster),
    }
    folder = certificate_folder(settings)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(watch.run())
        tasks.create_task(workloads.namespaces.run())
        await watch.synced()
        await workloads.namespaces.synced.wait()
        if settings.admission_cert_dir is None and not folder.exists():
            # Accounting needs no webhooks, so a service that was never installed is still ready.
            on_working()
        await serve(routes, settings.host, settings.admission_port, folder, on_working)
