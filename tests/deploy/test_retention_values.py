"""The chart's values for retention."""

import json

from tests.deploy.test_templates import CHART, helm, render


async def test_only_the_api_gets_the_months_and_the_volume():
    objects = await render({"retention": {"months": 13, "existingClaim": "archives"}})
    [key] = [key for key, each in objects.items() if "QUEUELEDGER_ARCHIVE" in json.dumps(each)]
    assert key == ("Deployment", "queueledger-api")
    pod = objects[key]["spec"]["template"]["spec"]
    [container] = pod["containers"]
    env = {each["name"]: each.get("value") for each in container["env"]}
    assert env["QUEUELEDGER_RETENTION_MONTHS"] == "13"
    mount = {"name": "archives", "mountPath": env["QUEUELEDGER_ARCHIVE_DIR"]}
    assert mount in container["volumeMounts"]
    assert {"name": "archives", "persistentVolumeClaim": {"claimName": "archives"}} in pod[
        "volumes"
    ]


async def test_months_without_a_volume_are_refused():
    refusal = await helm("template", CHART, values={"retention": {"months": 13}}, check=False)
    assert "retention.months needs retention.existingClaim" in refusal
