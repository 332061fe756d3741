import msgspec

from queueledger.collector.authors import Authors
from queueledger.collector.metadata import Metadata
from queueledger.domain.accounting.events import Authorship
from queueledger.domain.authors import CHANGED_BY
from queueledger.installation.tenant_label_policies import tenant_label_policies
from queueledger.kube.resources import NAMESPACES
from tests.support.objects import unique


async def test_an_annotation_that_no_policy_guards_is_not_read(cluster):
    assert await tenant_label_policies(cluster) == []
    body = {"metadata": {"name": unique("ns"), "annotations": {CHANGED_BY: "somebody@0"}}}
    metadata = msgspec.convert((await cluster.create(NAMESPACES, body))["metadata"], Metadata)
    authors = Authors(cluster)
    await authors.look_up(NAMESPACES, [metadata])
    assert authors.of(NAMESPACES, metadata, removed=False, listed=False) == Authorship()
