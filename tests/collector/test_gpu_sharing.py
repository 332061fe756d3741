"""The share of a card that each scheme grants, in the forms that its own source writes."""

import json
import time

import msgspec
import pytest

from queueledger.collector.nodes import Node, Nodes
from queueledger.collector.pod_schema import Pod
from queueledger.collector.pods import pod_fact
from queueledger.domain.instants import instant_text
from queueledger.settings import Settings

GPU = "nvidia.com/gpu"
MEM, CORES, PERCENT = f"{GPU}mem", f"{GPU}cores", f"{GPU}mem-percentage"
V_NUMBER, V_MEM, V_CORES, V_PERCENT = (
    f"volcano.sh/vgpu-{name}" for name in ("number", "memory", "cores", "memory-percentage")
)
METADATA = {"name": "n", "uid": "u", "resourceVersion": "1", "creationTimestamp": instant_text(1)}
SETTINGS = Settings()

VGPU = {"annotations": {"volcano.sh/node-vgpu-register": "a,10,16000,NVIDIA-T4,true,hami-core:"}}
VGPU_MIG = {"annotations": {"volcano.sh/node-vgpu-register": "a,7,80000,NVIDIA-A100,true,mig:"}}
HAMI_TEXT = {"annotations": {"hami.io/node-nvidia-register": "a,10,16000,100,NVIDIA-T4,0,true:"}}
_CARDS = [{"id": "a", "count": 10, "devmem": 16000, "devcore": 100, "health": True}]
HAMI = {"annotations": {"hami.io/node-nvidia-register": json.dumps(_CARDS)}}
SLICED = {"labels": {f"{GPU}.replicas": "4", f"{GPU}.product": "T4-SHARED"}}


def fact_of(node, *containers, init=(), annotations=None, status=None, scheduler="any"):
    nodes = Nodes(None, f"{GPU}.product")
    node = dict(node)
    body = {"status": {"capacity": node.pop("capacity", {})}, "metadata": METADATA | node}
    info = nodes.remember(msgspec.convert(body, Node))

    def listed(requests):
        return [
            {"name": str(n), "resources": {"requests": {k: str(v) for k, v in each.items()}}}
            for n, each in enumerate(requests)
        ]

    spec = {"containers": listed(containers), "initContainers": listed(init)}
    body = {
        "metadata": METADATA | {"annotations": annotations or {}},
        "spec": spec | {"nodeName": "n", "schedulerName": scheduler},
        "status": status or {},
    }
    return pod_fact(msgspec.convert(body, Pod), info, "", SETTINGS, [])


def charged(*arguments, **options):
    fact = fact_of(*arguments, **options)
    return {name: float(n) for name, n in (fact.requests | fact.shares).items() if n != "0"}


WHOLE_VGPU = {V_NUMBER: 1, V_MEM: 16000, V_CORES: 100}


@pytest.mark.parametrize(
    ("request_", "held"),
    [
        ({V_NUMBER: 1}, WHOLE_VGPU),
        ({V_NUMBER: 1, V_MEM: 0}, WHOLE_VGPU),
        ({V_NUMBER: 1, V_MEM: 1, V_PERCENT: 100}, WHOLE_VGPU),
        ({V_NUMBER: 1, V_MEM: 1, V_PERCENT: 0}, WHOLE_VGPU),
        ({V_NUMBER: 1, V_MEM: 1, V_PERCENT: 2**32 + 100}, WHOLE_VGPU),
        ({V_NUMBER: 1, V_MEM: 1000, V_PERCENT: 101}, {V_NUMBER: 1, V_MEM: 1000}),
        ({V_NUMBER: 1, V_MEM: 1, V_CORES: 100}, WHOLE_VGPU),
        ({V_NUMBER: 1, V_MEM: 16000}, WHOLE_VGPU),
        ({V_NUMBER: 2, V_PERCENT: 25, V_CORES: 10}, {V_NUMBER: 2, V_MEM: 8000, V_CORES: 20}),
        ({V_MEM: 1000}, {V_NUMBER: 1, V_MEM: 1000}),
    ],
)
def test_volcanos_defaults_apply_whatever_the_annotation_says(request_, held):
    forged = {"volcano.sh/vgpu-ids-new": "a,NVIDIA,1,0:"}
    assert charged(VGPU, request_) == charged(VGPU, request_, annotations=forged) == held


def test_a_larger_grant_than_the_request_counts_and_a_mig_instance_has_a_least_size():
    told = {"volcano.sh/devices-to-allocate": "a,NVIDIA,8000,0:"}
    assert charged(VGPU, {V_NUMBER: 1, V_MEM: 1}, annotations=told)[V_MEM] == 8000
    assert charged(VGPU_MIG, {V_NUMBER: 1, V_MEM: 1})[V_MEM] == 10000


@pytest.mark.parametrize("text", ["a" * 250_000, "a,,1,1:" * 35_000], ids=["one word", "grants"])
def test_a_huge_annotation_does_not_stall_the_collector(text):
    began = time.process_time()
    held = charged(VGPU, *[{V_NUMBER: 1}] * 3000, annotations={"volcano.sh/vgpu-ids-new": text})
    assert held[V_MEM] == 3000 * 16000
    assert time.process_time() - began < 0.5


def test_a_vgpu_of_unknown_size_is_all_of_its_memory():
    assert charged({}, {V_NUMBER: 2}) == {V_NUMBER: 2, V_PERCENT: 200}


@pytest.mark.parametrize("node", [HAMI, HAMI_TEXT])
@pytest.mark.parametrize(
    ("request_", "share"),
    [
        ({GPU: 1}, 1),
        ({GPU: 1, CORES: 10}, 1),
        ({GPU: 1, MEM: 1, CORES: 100}, 1),
        ({GPU: 1, MEM: 4000, CORES: 50}, 0.5),
        ({GPU: 1, MEM: 4000, PERCENT: 100}, 0.25),
        ({GPU: 2, PERCENT: 10}, 0.2),
        ({MEM: 8000}, 0.5),
    ],
)
def test_hami_charges_the_larger_of_memory_and_cores(node, request_, share):
    assert charged(node, request_)[GPU] == share


def test_a_node_without_hami_gives_a_whole_card_whatever_the_pod_says():
    forged = {"hami.io/vgpu-devices-allocated": "a,NVIDIA,1,1:;"}
    assert charged({}, {GPU: 1, MEM: 1, CORES: 1}, annotations=forged)[GPU] == 1
    assert charged(HAMI, {"cpu": 1}, annotations=forged) == {"cpu": 1}


def test_hamis_scaled_memory_makes_no_whole_card_cheaper():
    assert charged(HAMI | {"labels": {f"{GPU}.memory": "8000"}}, {GPU: 1, MEM: 8000})[GPU] == 1


@pytest.mark.parametrize("prefix", ["", "a,NVIDIA,4000,0:;"], ids=["2.8", "2.9"])
def test_an_init_container_and_the_main_ones_do_not_hold_a_share_at_once(prefix):
    quarter = {GPU: 1, MEM: 4000}
    granted = {"hami.io/vgpu-devices-allocated": prefix + "a,NVIDIA,4000,0:;;a,NVIDIA,4000,0:;"}
    assert charged(HAMI, quarter, {}, quarter, init=[quarter], annotations=granted)[GPU] == 0.5


@pytest.mark.parametrize(
    ("annotations", "share"),
    [
        ({"gpu-fraction": "0.3"}, 0.3),
        ({"gpu-fraction": ".5", "gpu-fraction-num-devices": "3"}, 1.5),
        ({"gpu-memory": "2000"}, 0.05),
        ({"gpu-fraction": "NaN"}, 1),
        ({"gpu-fraction": "0x1p-1"}, 1),
    ],
)
def test_kai_is_asked_through_annotations(annotations, share):
    node = {"labels": {f"{GPU}.memory": "40960"}}
    assert charged(node, {}, annotations=annotations, scheduler="kai-scheduler") == {GPU: share}
    assert charged(node, {}, annotations=annotations) == {}
    assert charged(node, {GPU: 2}, annotations=annotations, scheduler="kai-scheduler") == {GPU: 2}


MIG = "nvidia.com/mig-1g.5gb"
GKE = {"gke-gpu-sharing-strategy": "mps", "gke-max-shared-clients-per-gpu": "8"}
RENAMED = {"labels": {f"{GPU}.replicas": "4"}, "capacity": {f"{GPU}.shared": "8", GPU: "2"}}
KOORDINATOR = {
    f"koordinator.sh/gpu-{name}": amount
    for name, amount in {"core": "200", "memory-ratio": "200", "memory": "32Gi"}.items()
}
ALIBABA = {"aliyun.com/gpu-mem": "32", "aliyun.com/gpu-count": "2"}
TENCENT = {"tencent.com/vcuda-core": "200", "tencent.com/vcuda-memory": "128"}
GPUSHARE = {"volcano.sh/gpu-memory": "32000", "volcano.sh/gpu-number": "2"}


@pytest.mark.parametrize(
    ("node", "request_", "held"),
    [
        (SLICED, {GPU: 1}, {GPU: 0.25}),
        (SLICED, {GPU: 4}, {GPU: 1}),
        ({"labels": {f"{GPU}.replicas": "0"}}, {GPU: 1}, {GPU: 1}),
        (RENAMED, {f"{GPU}.shared": 1, GPU: 1}, {GPU: 1.25}),
        ({"labels": {f"{MIG}.replicas": "2"}}, {MIG: 1}, {MIG: 0.5}),
        ({"labels": {f"cloud.google.com/{k}": v for k, v in GKE.items()}}, {GPU: 1}, {GPU: 0.125}),
        ({"capacity": KOORDINATOR}, {"koordinator.sh/gpu": 50}, {GPU: 0.5}),
        (
            {"capacity": KOORDINATOR},
            {"koordinator.sh/gpu-memory": "4Gi", "koordinator.sh/gpu.shared": 1},
            {GPU: 0.25},
        ),
        ({"capacity": ALIBABA}, {"aliyun.com/gpu-mem": 4}, {GPU: 0.25}),
        ({"capacity": TENCENT}, dict(zip(TENCENT, (100, 1), strict=True)), {GPU: 1}),
        ({"capacity": TENCENT}, dict(zip(TENCENT, (10, 32), strict=True)), {GPU: 0.5}),
        ({"capacity": GPUSHARE}, {"volcano.sh/gpu-memory": 4000}, {GPU: 0.25}),
        ({"capacity": GPUSHARE}, {"volcano.sh/gpu-number": 2}, {GPU: 2}),
        ({}, {"aliyun.com/gpu-mem": 4}, {"aliyun.com/gpu-mem": 4}),
    ],
)
def test_other_schemes_are_charged_as_a_part_of_the_card(node, request_, held):
    assert charged(node, request_) == held


@pytest.mark.parametrize(
    ("capacity", "resource"),
    [
        (ALIBABA | {"aliyun.com/gpu-mem": "0"}, "aliyun.com/gpu-mem"),
        (GPUSHARE | {"volcano.sh/gpu-memory": "0"}, "volcano.sh/gpu-memory"),
        ({"volcano.sh/gpu-number": "2"}, "volcano.sh/gpu-memory"),
    ],
)
def test_memory_is_charged_as_requested_while_the_node_reports_none(capacity, resource):
    assert charged({"capacity": capacity}, {resource: 4}) == {resource: 4}


def test_a_time_sliced_card_has_the_class_of_the_card():
    assert fact_of(SLICED, {GPU: 1}).node_class == "T4"


def test_a_class_asked_for_as_an_extended_resource_is_charged_as_that_class():
    status = {"extendedResourceClaimStatus": {"resourceClaimName": "generated"}}
    request = {"deviceclass.resource.kubernetes.io/tpu": 2}
    assert charged({}, request, status=status) == {"deviceclass/tpu": 2}
    assert fact_of({}, request, status=status).extended_claim == "generated"
