"""The NamespaceQueue CRD, deleted by mistake."""

from queueledger.installation.crd_repair import repair_crds
from queueledger.kube.resources import CRDS, NAMESPACE_QUEUES, QUEUES
from tests.support.waiting import eventually


async def test_the_named_command_brings_the_kind_back_and_a_busy_mirror_stays(site, caplog):
    name, labels = NAMESPACE_QUEUES.crd_name, {"app.kubernetes.io/managed-by": "Helm"}
    tenant, parent = await site.tenant(), await site.parent()
    mirror = (await tenant.ready("main", parent))["mirror"]
    await tenant.submit("namespace/main")
    uid = (await site.admin.get(QUEUES, mirror))["metadata"]["uid"]
    await site.admin.patch(CRDS, name, {"metadata": {"labels": labels}})

    await site.admin.delete(CRDS, name)
    await eventually(lambda: "`queueledger install --crds-only`" in caplog.text)
    await repair_crds(site.admin)

    assert labels.items() <= (await site.admin.get(CRDS, name))["metadata"]["labels"].items()
    await tenant.ready("main", parent)
    assert (await site.admin.get(QUEUES, mirror))["metadata"]["uid"] == uid
