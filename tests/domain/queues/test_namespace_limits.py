import json
from dataclasses import replace

import pytest

from queueledger.domain.errors import InputError
from queueledger.domain.quantities import NANO
from queueledger.domain.queues.namespace_limits import parse_caps
from tests.domain.queues.test_decision import ask, cluster_parent, outcome, reasons
from tests.support.objects import GPU
from tests.support.queues import gpus


def capped(caps, **more):
    pool = cluster_parent()
    return replace(pool, queue=replace(pool.queue, caps=parse_caps(json.dumps(caps)), **more))


def capabilities(decision):
    return {n: g.limits.capability.get(GPU, 0) // NANO for n, g in decision.grants.items()}


@pytest.mark.parametrize(
    ("caps", "spec", "complaint"),
    [
        ({"*": gpus(deserved=2)}, gpus(deserved=3), "caps this namespace at 2"),
        ({"*": gpus(deserved=2), "team": gpus(deserved=3)}, gpus(deserved=3), None),
        ({"*": gpus(deserved=2), "team": gpus(6)}, gpus(deserved=3), "caps this namespace at 2"),
        ({"other": gpus(deserved=2)}, gpus(deserved=3), None),
        ({"*": gpus(2)}, gpus(deserved=3), "caps this namespace at 2"),
        ({"*": gpus(guarantee=0)}, gpus(None, 3, 1), "caps this namespace at 0"),
        ({"*": {"guarantee": {GPU: 1}}}, gpus(None, 3, 1), None),
    ],
)
def test_a_share_above_the_cap_is_refused(caps, spec, complaint):
    ready = outcome(ask("top", **spec), pool=capped(caps)).verdicts["top"].ready
    assert ready.reason == ("ParentConstraintViolation" if complaint else "Ready")
    assert (complaint or "") in ready.message


def test_a_lowered_cap_binds_a_tree_down_to_its_share_even_while_an_edit_is_refused():
    top = ask("top", **gpus(16, 4))
    grants = outcome(top, ask("leaf", "top", **gpus(12, 1))).grants
    refused = ask("leaf", "top", **gpus(12, 5))
    lowered = outcome(top, refused, grants=grants, pool=capped({"*": gpus(2)}))
    assert capabilities(lowered) == {"top": 4, "leaf": 2}
    assert all(verdict.serving for verdict in lowered.verdicts.values())
    lifted = outcome(top, ask("leaf", "top", **gpus(12, 1)), grants=lowered.grants)
    assert lifted.grants == grants


def test_unreadable_caps_keep_what_is_granted_and_grant_nothing_more():
    grants = outcome(ask("top"), pool=capped({"*": gpus(2)})).grants
    broken = capped({}, invalid_caps='["rival"] is wrong')
    decision = outcome(ask("top"), ask("leaf", "top"), grants=grants, pool=broken)
    assert decision.grants == grants
    assert decision.verdicts["top"].serving
    assert reasons(decision)["leaf"] == "ParentNotReady"
    assert "rival" not in str(decision.verdicts)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("16", "must be JSON such as"),
        ("[" * 100_000, "must be JSON such as"),
        ('{"*": 16}', "must be JSON such as"),
        ('{"*": {"limit": {}}}', 'has "limit"'),
        ('{"*": {"deserved": 4}}', "must map resources"),
        ('{"*": {"deserved": {"cpu": -1}}}', "negative"),
        ('{"*": {"capability": {"cpu": 0}}}', "reads as no limit"),
        ('{"*": {"capability": {"nvidia.com/gpu": 0.5}}}', "whole number"),
    ],
    ids=lambda value: value[:24],
)
def test_a_malformed_annotation_is_explained(text, complaint):
    with pytest.raises(InputError, match=complaint):
        parse_caps(text)
