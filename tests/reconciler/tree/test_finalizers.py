import asyncio

from queueledger.domain.queues.model import FINALIZER
from queueledger.kube.resources import NAMESPACE_QUEUES
from tests.support.queues import refusal


async def test_late_removals_of_a_finalizer_spare_the_next_queue_of_that_name(site):
    """The API server checks such a write first and deletes later; a creation fits between."""
    team = await site.tenant()
    body = {"metadata": {"namespace": team.name, "name": "main", "finalizers": [FINALIZER]}}

    async def create_again():
        while await refusal(site.admin.create(NAMESPACE_QUEUES, body)):
            pass

    async with site.reconciler.stopped(), site.admission.stopped():
        await create_again()
        for _ in range(40):
            await team.delete("main")
            going = (await team.get("main"))["metadata"]
            removals = [
                refusal(site.writer.drop_finalizer(NAMESPACE_QUEUES, going, FINALIZER))
                for _ in range(12)
            ]
            await asyncio.gather(create_again(), *removals)
            assert await team.get("main") is not None
