"""What a Node and a ResourceSlice offer, in the units that pods are charged in."""

import msgspec
import pytest

from queueledger.collector.nodes import Node, Nodes, capacity_of
from queueledger.collector.resource_slices import Slice, slice_fact
from tests.support.objects import DEVICE, GPU

METADATA = {"name": "a", "uid": "a", "resourceVersion": "1"}
METADATA["creationTimestamp"] = "2026-03-01T00:00:00Z"
CARDS = "a,10,16000,100,T4,0,true:b,10,16000,100,T4,0,true:"
VGPU = "volcano.sh/vgpu"


@pytest.mark.parametrize(
    ("metadata", "allocatable", "expected"),
    [
        ({}, {"cpu": "7900m", "pods": "110", "hugepages-2Mi": "0"}, {"cpu": "7.9"}),
        ({"labels": {f"{GPU}.replicas": "4"}}, {GPU: "8"}, {GPU: "2"}),
        ({"labels": {f"{GPU}.replicas": "4"}}, {GPU: "1", f"{GPU}.shared": "8"}, {GPU: "3"}),
        (
            {"annotations": {"hami.io/node-nvidia-register": CARDS}},
            {GPU: "20"},
            {GPU: "2", f"{GPU}mem": "32000", f"{GPU}cores": "200"},
        ),
        ({"annotations": {"hami.io/node-nvidia-register": CARDS}}, {GPU: "0"}, {}),
        (
            {"annotations": {"volcano.sh/node-vgpu-register": CARDS}},
            {f"{VGPU}-number": "20", f"{VGPU}-memory": "32000"},
            {f"{VGPU}-number": "20", f"{VGPU}-memory": "32000", f"{VGPU}-cores": "200"},
        ),
        (
            {},
            {"volcano.sh/gpu-memory": "32000", "volcano.sh/gpu-number": "2", GPU: "2"},
            {GPU: "2"},
        ),
    ],
)
def test_a_node_offers_what_its_pods_are_charged_in(metadata, allocatable, expected):
    status = {"capacity": allocatable, "allocatable": allocatable}
    node = msgspec.convert({"metadata": METADATA | metadata, "status": status}, Node)
    sharing = Nodes(None, "class").remember(node).sharing
    assert capacity_of(node, sharing, []).allocatable == expected


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"devices": [{}, {"basic": {}}, {"taints": [{"effect": "NoSchedule"}]}]}, {DEVICE: "2"}),
        ({"devices": None}, {}),
        (
            {
                "devices": [
                    {"allowMultipleAllocations": True, "capacity": {"memory": {"value": "1Ki"}}}
                ]
            },
            {f"memory.{DEVICE}": "1024"},
        ),
        (
            {"sharedCounters": [{"name": "card"}], "devices": [{"consumesCounters": [{}]}] * 7},
            {DEVICE: "1"},
        ),
    ],
)
def test_a_slice_offers_its_usable_devices(spec, expected):
    spec = {"driver": "gpu.nvidia.com", "pool": {"name": "a"}, "nodeName": "a", **spec}
    item = msgspec.convert({"metadata": METADATA, "spec": spec}, Slice)
    assert slice_fact(item, []).devices == expected
