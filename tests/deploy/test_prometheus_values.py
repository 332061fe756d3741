"""The chart's values for reading GPU activity."""

import json

from queueledger.settings import Settings
from tests.deploy.test_templates import render


async def test_only_the_api_gets_the_settings_and_no_secret_holds_it_up():
    assert "QUEUELEDGER_PROMETHEUS" not in str(await render({}))
    given = {"url": "https://thanos.example.com", "selector": 'job="dcgm"', "clusterLabel": "site"}
    objects = await render({"prometheus": given | {"tokenSecret": "reader", "caSecret": "trust"}})
    [key] = [key for key, each in objects.items() if "QUEUELEDGER_PROMETHEUS" in json.dumps(each)]
    assert key == ("Deployment", "queueledger-api")
    pod = objects[key]["spec"]["template"]["spec"]
    [container] = pod["containers"]
    env = {e["name"].removeprefix("QUEUELEDGER_").lower(): e.get("value") for e in container["env"]}
    settings = Settings(**{name: value for name, value in env.items() if "prometheus" in name})
    found = settings.prometheus_url, settings.prometheus_selector, settings.prometheus_cluster_label
    assert found == tuple(given.values())
    secrets = {volume["name"]: volume.get("secret") for volume in pod["volumes"]}
    mounted = {each["mountPath"]: secrets[each["name"]] for each in container["volumeMounts"]}
    files = {"reader": settings.prometheus_token_file, "trust": settings.prometheus_ca_file}
    for name, path in files.items():
        secret = mounted[str(path.parent)]
        assert (secret["secretName"], secret["optional"]) == (name, True)
        assert secret["items"][0]["path"] == path.name
