"""Namespaces take their turns apart."""

import asyncio

from queueledger.kube.work_queue import Marked


async def test_a_namespace_in_a_pass_holds_up_only_its_own_next_pass():
    marked = Marked()
    marked.add("busy")
    assert await marked.take() == {"busy"}
    marked.add("busy", "quiet", "busy")
    assert await marked.take() == {"quiet"}
    taking = asyncio.ensure_future(marked.take())
    await asyncio.sleep(0)
    assert not taking.done()
    marked.done("busy")
    assert await taking == {"busy"}


async def test_a_pass_that_began_before_the_mark_does_not_count_for_it():
    marked = Marked()
    marked.add("ns")
    await marked.take()
    passing = asyncio.ensure_future(marked.passed("ns"))
    await asyncio.sleep(0)
    marked.done("ns")
    assert await marked.take() == {"ns"}
    await asyncio.sleep(0)
    assert not passing.done()
    marked.done("ns")
    await passing
