"""The shipped Prometheus rules, and the chart's Secret of alert receivers."""

import shutil

import pytest
import yaml

from tests.support.commands import ROOT, run
from tests.support.release import CHART, helm


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not on PATH")
async def test_the_rules_are_valid_and_fire_when_they_should():
    assert "SUCCESS" in await run("promtool", "check", "rules", CHART / "monitoring/alerts.yaml")
    cases = ROOT / "tests/deploy/budget_rules.yaml"
    assert "SUCCESS" in await run("promtool", "test", "rules", cases)


async def test_only_the_reconciler_is_given_the_receivers():
    text = await helm("template", "queueledger", CHART, values={"alerts": {"secret": "addresses"}})
    [holder] = [each for each in yaml.safe_load_all(text) if "addresses" in str(each)]
    assert holder["metadata"]["name"] == "queueledger-reconciler"
    [container] = holder["spec"]["template"]["spec"]["containers"]
    folder = {each["name"]: each["mountPath"] for each in container["volumeMounts"]}["alerts"]
    setting = {"name": "QUEUELEDGER_ALERT_RECEIVERS_FILE", "value": f"{folder}/receivers.yaml"}
    assert setting in container["env"]
