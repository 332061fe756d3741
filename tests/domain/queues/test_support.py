import json

import pytest

from queueledger.domain.queues.volcano_support import unsupported
from queueledger.kube.resources import QUEUES
from queueledger.sandbox.crds import VOLCANO_CRDS
from queueledger.sandbox.initial_objects import SCHEDULER_CONFIG

QUEUE_CRD = next(crd for crd in VOLCANO_CRDS if crd["metadata"]["name"] == QUEUES.crd_name)
HIERARCHICAL = {"data": {"notes": "[", "volcano-scheduler.conf": SCHEDULER_CONFIG}}


@pytest.mark.parametrize(
    "text",
    [
        "tiers: [{plugins: [{name: capacity}]}]",
        "tiers: [{plugins: [{name: drf, enableHierarchy: true}, {name: proportion}]}]",
        "tiers: [{plugins: [capacity]}]",
        "{",
        "",
    ],
)
def test_only_the_capacity_plugins_hierarchy_will_do(text):
    assert "enableHierarchy: true" in unsupported(QUEUE_CRD, {"data": {"conf": text}}, "a/b")


def test_a_missing_config_map_names_the_setting():
    assert "QUEUELEDGER_SCHEDULER_CONFIG" in unsupported(QUEUE_CRD, None, "a/b")


@pytest.mark.parametrize(("version", "fine"), [("v1.12.4", False), ("v1.15.1", True)])
def test_volcanos_version_is_told_from_its_crd(shared_data, version, fine):
    crd = json.loads((shared_data / "crds" / version / "queues.json").read_text())
    assert (unsupported(crd, HIERARCHICAL, "a/b") == "") is fine
