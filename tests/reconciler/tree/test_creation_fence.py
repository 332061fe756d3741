import pytest

from queueledger.kube.informer import version_of
from queueledger.kube.resources import QUEUE_GRANTS, QUEUES
from queueledger.reconciler.tree.creation_fence import enforced_version
from tests.support.queues import refusal
from tests.support.waiting import eventually

# The API server looks for a parameter's kind only every 30 s.
pytestmark = pytest.mark.slow


async def test_the_api_server_refuses_the_late_creation_of_a_withdrawn_mirror(site):
    team, other, parent = await site.tenant(), await site.tenant(), await site.parent()
    mirror = await site.admin.get(QUEUES, (await team.ready("main", parent))["mirror"])
    metadata = {key: mirror["metadata"][key] for key in ("name", "labels", "annotations")}
    late = {"metadata": metadata, "spec": mirror["spec"]}
    version = version_of(await site.admin.get(QUEUE_GRANTS, team.name))
    await eventually(lambda: enforced_version(site.writer, team.name), version, seconds=120)

    # Another namespace's newer QueueGrant does not outdate it.
    await other.ready("main", parent)
    assert "already exists" in await refusal(site.writer.create(QUEUES, late))

    await team.delete("main")
    await team.vanishes("main")
    assert "this mirror is out of date" in await refusal(site.writer.create(QUEUES, late))
    await team.ready("main", parent)
