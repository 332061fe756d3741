"""The image by itself. tests/acceptance/test_chart.py runs the chart's pods from it."""

import json
import os
import shutil
import time
import tomllib

import pytest

from queueledger.domain.instants import HOUR, instant_text
from queueledger.embedded.process import LOOPBACK, Process, free_port
from queueledger.sandbox.probes import answers
from tests.support.commands import ROOT, run
from tests.support.container import Mount
from tests.support.objects import GPU, create_namespace, run_pod, unique
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def mounts(image, tmp_path):
    """The only folders that the image may write to."""
    made = []
    for target in ("/tmp", "/var/lib/queueledger"):
        made.append(Mount(tmp_path / target.rpartition("/")[2], target))
        made[-1].source.mkdir()
        os.chown(made[-1].source, image.uid, image.gid)
    return made


@pytest.fixture
def inside(image, mounts):
    def execute(*command, env=None, check=True):
        return run(
            *image.command(*command, mounts=mounts), env=image.env | (env or {}), check=check
        )

    return execute


async def test_it_runs_as_its_user_without_privileges_on_a_read_only_root(inside):
    assert (await inside("id")).startswith("uid=10001(queueledger) gid=10001(queueledger)")
    status = " ".join((await inside("cat", "/proc/self/status")).split())
    assert "CapEff: 0000000000000000 CapBnd: 0000000000000000" in status
    assert "NoNewPrivs: 1" in status
    assert "Read-only file system" in await inside("touch", "/var/tmp/file", check=False)


async def test_it_has_this_version_and_its_bytecode(image, inside):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert (await inside(*image.entrypoint, "--version")).strip() == version
    for module in ("asyncio", "aiohttp", "queueledger"):
        await inside("python", "-c", f"import {module}; open({module}.__spec__.cached)")


async def test_it_leaves_out_the_sandbox_and_the_demo_and_says_so(image, inside):
    [packages] = image.root.glob("opt/queueledger/lib/*/site-packages")
    for name in ("queueledger/sandbox", "queueledger/demo", "rattler", "pip"):
        assert not (packages / name).exists()
    for command in (["demo"], ["demo", "--kafka"], ["sandbox", "--dir", "/tmp/sandbox"]):
        message = await inside(*image.entrypoint, *command, check=False)
        assert message.startswith("queueledger: the container image has neither the demo nor")


async def test_every_module_that_it_keeps_can_be_imported(image, inside):
    script = """
import pkgutil, queueledger, sys
sys.set_lazy_imports_filter(lambda *_: False)
for module in pkgutil.walk_packages(queueledger.__path__, "queueledger."):
    if ".migrations." not in module.name:
        __import__(module.name)
"""
    await inside("python", "-c", script)
    assert "usage" in await inside(*image.entrypoint, "completion", "bash")


@pytest.fixture
def settings(api_server, mounts):
    shutil.copyfile(api_server.kubeconfig, mounts[0].source / "kubeconfig")
    port = free_port()
    return {
        "KUBECONFIG": "/tmp/kubeconfig",
        "QUEUELEDGER_PORT": str(port),
        "QUEUELEDGER_SERVER": f"http://{LOOPBACK}:{port}",
        "QUEUELEDGER_NAMESPACE": unique("leases"),
        "QUEUELEDGER_WATCH_SECONDS": "1",
    }


async def test_it_names_a_postgresql_that_it_lacks(image, inside, mounts, settings):
    data = mounts[1].source / "postgres" / "data"
    data.mkdir(parents=True)
    (data / "PG_VERSION").write_text("16\n")
    os.chown(data.parent, image.uid, image.gid)
    message = await inside(*image.entrypoint, "migrate", env=settings, check=False)
    assert "postgresql 16 is needed, and the container image cannot download it" in message


async def test_with_only_a_kubeconfig_it_accounts_for_a_pod(
    image, inside, mounts, settings, cluster, tmp_path
):
    namespace, start = await create_namespace(cluster, unique("image")), int(time.time()) - 2 * HOUR
    await run_pod(cluster, namespace, "pod", {GPU: "2"}, start, start + HOUR)
    command = image.command(*image.entrypoint, "run", mounts=mounts)
    service = Process("the image", command, tmp_path / "log", image.env | settings)
    service.stop_deadline_s = 40

    async def usage():
        flags = "--namespace", namespace, "--from", instant_text(start), "-o", "json"
        report = json.loads(await inside(*image.entrypoint, "usage", *flags, env=settings))
        return [row["usage"] for row in report["rows"]]

    await service.start(lambda: answers(settings["QUEUELEDGER_SERVER"] + "/readyz"))
    try:
        await eventually(usage, [{GPU: "7200"}])
    finally:
        await service.stop()
    assert await service.wait() == 0
