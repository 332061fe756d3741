"""Capacity in cases that can be worked out by hand. Figures are in hours."""

import pytest

from queueledger.domain.accounting.events import Gap
from queueledger.domain.accounting.facts import (
    ImportFact,
    NodeClassFact,
    ResourceClaimFact,
    ResourceSliceFact,
)
from queueledger.domain.accounting.supply import MAX_SUPPLY_CHANGES
from queueledger.domain.instants import HOUR
from queueledger.domain.quantities import NANO
from queueledger.domain.resource_names import MAX_INVENTED, OTHER
from queueledger.store.capacity_queries import CapacityFigure, capacity_figures
from queueledger.store.completeness import gaps_within
from queueledger.store.usage_queries import UsageQuery
from tests.support.objects import DEVICE, GPU
from tests.support.story import Story, at, measure

CPUS = {"cpu": "8"}


@pytest.fixture
def story():
    story = Story()
    story.namespace(at(0), "vision")
    story.capacity_known(at(0))
    return story


async def hours(ledger, story, start=0, end=10):
    """By resource, the figures that are not zero."""
    await ledger.tell(story)
    async with ledger.database.snapshot() as connection:
        found = await capacity_figures(connection, [at(start), at(end)], at(end))
    assert await ledger.query("SELECT cause FROM quarantine") == []
    return {
        each.resource: {
            name: getattr(each, name) / NANO / HOUR
            for name in CapacityFigure._fields[4:]
            if getattr(each, name)
        }
        for each in found
    }


def devices(story, hour, count, name="slice", generation=1, **fields):
    fact = ResourceSliceFact("node-1", "gpu.nvidia.com/node-1", generation, {DEVICE: str(count)})
    story.see(at(hour), "", name, fact, **fields)


def claimed(story, allocated, drivers=None, **fields):
    fact = ResourceClaimFact({}, allocated, ["Pod-vision-train"], drivers or {})
    story.see(at(0), "vision", "gpus", fact)
    story.ran(at(0), at(5), "vision", "train", claims=["gpus"], **{"requests": {}, **fields})


async def test_a_pod_on_a_cordoned_node_is_allocated_and_leaves_other_nodes_idle(ledger, story):
    story.node(at(0), "node-1")
    story.node(at(0), "node-2")
    story.ran(at(0), at(10), "vision", "train", 6)
    story.node(at(5), "node-1", cordoned=True)
    expected = {"capacity": 160, "allocated": 60, "idle": 90, "unavailable": 10}
    assert await hours(ledger, story) == {GPU: expected}


async def test_a_failed_card_under_a_pod_is_overcommitted_although_others_are_idle(ledger, story):
    story.node(at(0), "node-1")
    story.node(at(0), "node-2")
    story.ran(at(0), at(10), "vision", "a", 4)
    story.ran(at(0), at(10), "speech", "b", 4)
    story.node(at(6), "node-1", 7)
    expected = {"capacity": 156, "allocated": 80, "idle": 80, "overcommitted": 4}
    assert await hours(ledger, story) == {GPU: expected}


async def test_nothing_counts_before_capacity_was_known_and_imports_never_do(ledger):
    story = Story()
    story.ran(at(0), at(10), "vision", "train", 2)
    story.see(at(9), "vision", "old", ImportFact("default", at(0), at(9), {GPU: "100"}))
    await ledger.tell(story)
    story.node(at(4), "node-1", created=at(-100), since=0, cordoned=True)
    story.capacity_known(at(4))
    expected = {"capacity": 48, "allocated": 12, "unavailable": 36}
    assert await hours(ledger, story) == {GPU: expected}
    assert await hours(ledger, story, 0, 4) == {}


async def test_a_pod_from_before_the_upgrade_counts_once_it_is_listed_again(ledger):
    story = Story()
    story.rules = 2
    story.pod(at(0), "vision", "train", 2, node_class="H100")
    story.rules, story.listing = 3, 2
    story.node(at(4), "node-1", 8, "H100", cordoned=True)
    story.capacity_known(at(4))
    await ledger.tell(story)
    story.pod(at(4.001), "vision", "train", 2, node_class="H100", since=at(4))
    expected = {"capacity": 48, "allocated": 12, "unavailable": 36}
    assert await hours(ledger, story) == {GPU: expected}


async def test_only_the_newest_generation_of_a_pool_counts(ledger, story):
    story.node(at(0), "node-1", allocatable=CPUS)
    devices(story, 0, 4)
    await ledger.tell(story)
    devices(story, 5, 2, "newer", generation=2)
    devices(story, 6, 4, removed=True)
    claimed(story, {DEVICE: "1"})
    assert (await hours(ledger, story))[DEVICE] == {"capacity": 30, "allocated": 5, "idle": 25}


async def test_a_claim_takes_its_drivers_devices_under_its_own_class(ledger, story):
    story.node(at(0), "node-1", allocatable=CPUS)
    devices(story, 0, 4)
    claimed(story, {"deviceclass/big": "3"}, {"big": "gpu.nvidia.com"})
    found = await hours(ledger, story)
    assert found[DEVICE] == {"capacity": 25, "idle": 25}
    assert found["deviceclass/big"] == {"capacity": 15, "allocated": 15}


async def test_a_request_that_a_claim_fills_takes_the_drivers_devices(ledger, story):
    story.node(at(0), "node-1", allocatable=CPUS)
    devices(story, 0, 4)
    claimed(story, {DEVICE: "3"}, requests={GPU: "3"}, extended_claim="gpus")
    found = await hours(ledger, story)
    assert found[DEVICE] == {"capacity": 25, "idle": 25}
    assert found[GPU] == {"capacity": 15, "allocated": 15}


async def test_a_request_for_a_class_by_its_name_takes_the_drivers_devices(ledger, story):
    story.node(at(0), "node-1", allocatable=CPUS)
    devices(story, 0, 4)
    big = {"deviceclass/big": "3"}
    claimed(story, big, {"big": "gpu.nvidia.com"}, requests=big, extended_claim="gpus")
    found = await hours(ledger, story)
    assert found[DEVICE] == {"capacity": 25, "idle": 25}
    assert found["deviceclass/big"] == {"capacity": 15, "allocated": 15}


async def test_a_request_that_is_only_named_like_a_device_takes_no_card(ledger, story):
    """A kubelet ignores an extended resource that its Node lacks, so such a pod runs."""
    story.node(at(0), "node-1")
    story.ran(at(0), at(10), "vision", "train", requests={DEVICE: "5"})
    assert await hours(ledger, story) == {
        GPU: {"capacity": 80, "idle": 80},
        OTHER: {"allocated": 50, "overcommitted": 50},
    }


async def test_invented_resources_are_summed_so_that_they_reach_no_limit(ledger, story):
    story.node(at(0), "node-1", allocatable={"x.io/fpga": "1"})
    for tenant in range(5):
        invented = {f"x.io/made-up-{tenant}-{number}": "1" for number in range(MAX_INVENTED)}
        story.ran(at(0), at(744), f"tenant-{tenant}", "odd", requests=invented)
    await ledger.tell(story)
    async with ledger.database.snapshot() as connection:
        found = await capacity_figures(connection, list(map(at, range(745))), at(744))
    assert {(each.resource, each.allocated // NANO // HOUR) for each in found} == {
        ("x.io/fpga", 0),
        (OTHER, 5 * MAX_INVENTED),
    }


async def test_a_pod_that_is_larger_than_its_node_hides_no_other_nodes_idle_time(ledger, story):
    story.node(at(0), "node-1")
    story.node(at(0), "node-2")
    story.ran(at(1), at(2), "vision", "train", 1000)
    expected = {"capacity": 160, "allocated": 1000, "idle": 152, "overcommitted": 992}
    assert await hours(ledger, story) == {GPU: expected}


async def test_a_node_that_failed_and_recovered_in_a_gap_is_not_idle_meanwhile(ledger, story):
    story.node(at(0), "node-1", ready_changed_at=at(0))
    story.ran(at(0), at(10), "vision", "train", 2)
    await ledger.tell(story)
    story.listing = 2
    story.node(at(8), "node-1", ready_changed_at=at(7), since=at(2))
    expected = {"capacity": 80, "allocated": 20, "idle": 30, "unavailable": 30}
    assert await hours(ledger, story) == {GPU: expected}


async def test_a_card_in_both_the_node_and_a_slice_counts_once(ledger, story):
    story.node(at(0), "node-1", 4)
    devices(story, 0, 4)
    claimed(story, {DEVICE: "3"})
    assert await hours(ledger, story) == {
        GPU: {"capacity": 25, "idle": 25},
        DEVICE: {"capacity": 15, "allocated": 15},
    }


async def test_a_device_that_belongs_to_no_node_is_capacity_while_it_is_held(ledger, story):
    story.node(at(0), "node-1", allocatable=CPUS)
    claimed(story, {DEVICE: "2"})
    assert (await hours(ledger, story))[DEVICE] == {"capacity": 10, "allocated": 10}


async def test_shares_that_exceed_a_card_hide_no_idle_card(ledger, story):
    story.node(at(0), "node-1", 1, shared=[GPU])
    story.node(at(0), "node-2", 1, shared=[GPU])
    for name in "ab":
        story.ran(at(0), at(10), "vision", name, shares={GPU: "0.75"})
    expected = {"capacity": 20, "allocated": 15, "idle": 10, "overcommitted": 5}
    assert await hours(ledger, story) == {GPU: expected}


async def test_a_flapping_node_stays_exact_with_its_past_in_archives(ledger, story):
    story.node(at(0), "node-1", 8, "H100")
    story.ran(at(0), at(1000), "vision", "train", 2)
    for hour in range(1, 3 * MAX_SUPPLY_CHANGES):
        story.node(at(hour), "node-1", 8, "H100", not_ready=bool(hour % 2))
        if not hour % 50:
            await ledger.tell(story)
    expected = {"capacity": 1440, "allocated": 360, "idle": 540, "unavailable": 540}
    assert await hours(ledger, story, 0, 180) == {GPU: expected}
    assert await ledger.gpu_hours("node_class") == {"H100": 2000}
    assert await ledger.query("SELECT count(*) FROM records WHERE kind = 'Node'") == [(4,)]


async def test_usage_sees_neither_capacity_nor_the_gaps_of_nodes(ledger, story):
    story.node(at(0), "node-1", cordoned=True)
    story.ran(at(0), at(1), "vision", "train")
    story.put(Gap(NodeClassFact.kind, at(2), at(3), replayed=True), at(3))
    await ledger.tell(story)
    async with ledger.database.snapshot() as connection:
        for by in ("tenant", "pod"):
            usage = await measure(connection, UsageQuery([at(0), at(10)], [by]), at(10))
            assert list(usage.values()) == [{GPU: [NANO * HOUR]}]
        assert await gaps_within(connection, at(0), at(10)) == []
        assert len(await gaps_within(connection, at(0), at(10), with_capacity=True)) == 1
