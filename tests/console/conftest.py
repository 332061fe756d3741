"""One running demo and one browser, for all of the console's tests."""

import asyncio
import json
import os
import re
import shlex
import signal
import time
from functools import partial
from pathlib import Path
from subprocess import PIPE, STDOUT

import httpx
import pytest

from queueledger.demo.scenario import last_month
from queueledger.domain.instants import instant_text
from queueledger.kube.client import Cluster
from tests.console.browser import ABSENT, CHROMIUM, chromium, profile
from tests.support.service import PROGRAM
from tests.support.waiting import eventually


class Demo:
    def __init__(self, output):
        self.output = output
        self.env_file = Path(shlex.split(re.search(r"^  \. .*", output, re.M)[0])[1])
        exports = (shlex.split(line)[1] for line in self.env_file.read_text().splitlines())
        self.env = {**os.environ, **dict(each.split("=", 1) for each in exports)}
        self.url, self.token = self.env["QUEUELEDGER_SERVER"], self.env["QUEUELEDGER_TOKEN"]
        self.month = last_month(int(time.time()))
        self.http = httpx.AsyncClient(base_url=self.url, trust_env=False, timeout=120)

    async def cli(self, *arguments, **env):
        child = await asyncio.create_subprocess_exec(
            PROGRAM, *arguments, env={**self.env, **env}, stdout=PIPE, stderr=PIPE
        )
        out, err = await child.communicate()
        assert child.returncode == 0, err
        return out.decode()

    async def cli_json(self, *arguments):
        return json.loads(await self.cli(*arguments, "-o", "json"))

    async def api(self, path, method="GET", token=None, **params):
        headers = {"Authorization": f"Bearer {token or self.token}"}
        answer = await self.http.request(method, f"/api/v1/{path}", params=params, headers=headers)
        assert answer.is_success, answer.text
        return answer.json()

    async def link(self, token=None, **params):
        return self.url + (await self.api("console/links", "POST", token, **params))["path"]

    async def caught_up(self):
        now = instant_text(int(time.time()))

        async def complete():
            return (await self.api("status"))["complete_through"] > now

        await eventually(complete)


@pytest.fixture(scope="package")
async def demo(tmp_path_factory):
    """It must not heed settings meant for another cluster, and must leave nothing behind."""
    folder = tmp_path_factory.mktemp("demo")
    env = {name: value for name, value in os.environ.items() if name != "VOLCANO_BIN_DIR"}
    env |= {"TMPDIR": str(folder), "QUEUELEDGER_KAFKA_BOOTSTRAP": "not a broker"}
    env |= {"QUEUELEDGER_KUBECONFIG": str(folder / "absent")}
    child = await asyncio.create_subprocess_exec(
        PROGRAM, "demo", "--tenants=2", env=env, stdout=PIPE, stderr=STDOUT
    )
    try:
        try:
            output = await child.stdout.readuntil(b"Ctrl-C stops everything.")
        except asyncio.IncompleteReadError as error:
            pytest.fail(error.partial.decode())
        running = Demo(output.decode())
        async with running.http, Cluster.connect(Path(running.env["KUBECONFIG"])) as cluster:
            running.cluster = cluster
            path = "/api/v1/namespaces/vision/serviceaccounts/member/token"
            request = {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {}}
            running.tenant_token = (await cluster.request("POST", path, request))["status"]["token"]
            yield running
    finally:
        if child.returncode is None:
            child.send_signal(signal.SIGINT)
        rest, _ = await child.communicate()
    assert child.returncode == 0, rest
    assert not list(folder.glob("queueledger-demo-*"))


@pytest.fixture(scope="package")
async def browser():
    if not CHROMIUM:
        pytest.skip(ABSENT)
    async with chromium() as running:
        yield running


@pytest.fixture(scope="package")
def new_page(browser, demo):
    return partial(profile, browser, demo.url)


@pytest.fixture(scope="package")
async def page(new_page, demo):
    """The administrator's, signed in by the link that the demo printed."""
    async with new_page(re.search(r"http://\S+/console/\S+", demo.output)[0]) as signed_in:
        yield signed_in
