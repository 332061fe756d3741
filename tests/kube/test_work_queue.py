"""A key is worked on by one worker at a time, and no change to it is lost."""

import asyncio

from queueledger.kube.work_queue import WorkQueue
from tests.support.waiting import eventually


async def test_a_key_that_is_being_worked_on_holds_up_only_itself():
    queue, release, begun = WorkQueue(), asyncio.Event(), []

    async def reconcile(key):
        begun.append(key)
        if key == "busy":
            await release.wait()
        return True

    running = asyncio.ensure_future(queue.run(reconcile, workers=4))
    queue.add("busy")
    await eventually(lambda: begun, ["busy"])
    queue.add("busy", "quiet", "busy")
    await eventually(lambda: begun, ["busy", "quiet"])
    release.set()
    await eventually(lambda: (begun, queue.active), (["busy", "quiet", "busy"], set()))
    running.cancel()


async def test_a_key_is_retried_until_it_succeeds():
    queue, results = WorkQueue(), [True, False, False]
    running = asyncio.ensure_future(queue.run(lambda _: asyncio.sleep(0, results.pop())))
    queue.add("key")
    await eventually(lambda: results, [])
    await asyncio.sleep(0.2)
    assert not running.done()
    running.cancel()


async def test_only_the_keys_that_failed_in_a_batch_are_retried():
    queue, batches = WorkQueue(), []

    async def reconcile(keys):
        batches.append(keys)
        return {"b"} if len(batches) == 1 else None

    queue.add("a", "b")
    running = asyncio.ensure_future(queue.run_batches(reconcile))
    await eventually(lambda: batches, [["a", "b"], ["b"]])
    running.cancel()


async def test_a_batch_has_every_key_that_waits():
    queue, batches = WorkQueue(), []
    queue.add("a", "b", "a")
    queue.add_after("c", 0.05)
    running = asyncio.ensure_future(
        queue.run_batches(lambda keys: asyncio.sleep(0, batches.append(keys)))
    )
    await eventually(lambda: batches, [["a", "b"], ["c"]])
    running.cancel()
