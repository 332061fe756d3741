"""The admission role."""

from collections.abc import Callable, Sequence
from functools import partial

from queueledger.admission.billing import review_billing
from queueledger.admission.changed_by import review_change
from queueledger.admission.cluster_queues import review_queue
from queueledger.admission.deleted_by import DeletionMarks
from queueledger.admission.namespace_queues import NamespaceQueues
from queueledger.admission.reviews import Handler
from queueledger.admission.server import serve
from queueledger.admission.submitted_by import keep_submitter, name_submitter
from queueledger.admission.workloads import Gate, Workloads
from queueledger.installation.certificates import certificate_folder
from queueledger.kube.cache import ClusterCache


async def run_admission(
    cache: ClusterCache,
    on_working: Callable[[], None] = lambda: None,
    *,
    gates: Sequence[Gate] = (),
) -> None:
    """Run until cancelled. `gates` may refuse new workloads in NamespaceQueues."""
    settings, workloads = cache.settings, Workloads(cache, gates)
    marks = DeletionMarks(cache.cluster)
    routes: dict[str, Handler] = {
        "/resolve": workloads.resolve,
        "/default": workloads.default,
        "/redirect": workloads.redirect,
        "/mirrors": workloads.check_mirror,
        "/namespacequeues": NamespaceQueues(cache).check,
        "/queues": partial(review_queue, cache.cluster),
        "/billing": partial(review_billing, cache),
        "/changed-by": review_change,
        "/deleted-by": marks.review,
        "/keep-submitter": keep_submitter,
        "/submitted-by": name_submitter,
    }
    folder = certificate_folder(settings)
    await cache.queue_tree.synced()
    await cache.namespaces.synced.wait()
    if settings.admission_cert_dir is None and not folder.exists():
        # Accounting needs no webhooks, so a service that was never installed is still ready.
        on_working()
    async with marks:
        await serve(routes, settings.host, settings.admission_port, folder, on_working)
