"""`sandbox` and `demo`, run as a user would."""

import asyncio
import json
import os
import signal
import stat
import sys
from contextlib import asynccontextmanager
from subprocess import PIPE, STDOUT
from urllib.parse import urlsplit

import pytest
import yaml

from queueledger.embedded.process import free_port, is_listening
from tests.support.service import PROGRAM
from tests.support.waiting import eventually

SESSION = """
set -e
. ./env
queueledger run >run.log 2>&1 &
trap 'kill $!; wait $!' EXIT
kubectl create -f - >/dev/null <<END
apiVersion: v1
kind: List
items:
- {apiVersion: v1, kind: Namespace, metadata: {name: lab}}
- apiVersion: scheduling.volcano.sh/v1beta1
  kind: Queue
  metadata: {name: shared, annotations: {queueledger.io/allowed-namespaces: lab}}
  spec: {capability: {cpu: 4}}
END
kubectl -n lab create rolebinding ann --clusterrole=admin --user=ann >/dev/null
until kubectl --as=ann apply -f - >/dev/null 2>&1 <<END
apiVersion: scheduling.volcano.sh/v1beta1
kind: NamespaceQueue
metadata: {name: mine, namespace: lab}
spec: {parent: cluster/shared}
END
do sleep 0.5; done
kubectl -n lab wait --for=condition=Ready nq/mine --timeout=90s >/dev/null
kubectl --as=ann apply -f - >/dev/null <<END
apiVersion: scheduling.volcano.sh/v1beta1
kind: PodGroup
metadata: {name: job, namespace: lab}
spec: {queue: namespace/mine, minResources: {cpu: 5}}
END
until queueledger why job -o json 2>/dev/null; do sleep 0.5; done
kubectl queueledger --version >/dev/null
# Through the API server. The default address is a closed port, since tests may not use 8470.
env -u QUEUELEDGER_SERVER -u QUEUELEDGER_TOKEN "$PYTHON" -c "
from queueledger.cli import client, main
client.LOCAL_SERVER = 'http://127.0.0.1:$CLOSED_PORT'
main.main()" queues >/dev/null
"""


@pytest.fixture(autouse=True)
def user_with_other_settings(monkeypatch, tmp_path):
    """Neither command may heed settings that were meant for another cluster."""
    monkeypatch.delenv("VOLCANO_BIN_DIR", raising=False)
    monkeypatch.setenv("QUEUELEDGER_KAFKA_BOOTSTRAP", "not a broker")
    monkeypatch.setenv("QUEUELEDGER_KUBECONFIG", str(tmp_path / "absent"))
    monkeypatch.setenv("PYTHON", sys.executable)
    monkeypatch.setenv("CLOSED_PORT", str(free_port()))
    monkeypatch.setenv("KUBECACHEDIR", str(tmp_path / "kubectl"))


@asynccontextmanager
async def running(*command, **options):
    child = await asyncio.create_subprocess_exec(
        *command, stdout=PIPE, stderr=STDOUT, start_new_session=True, **options
    )
    try:
        yield child
    finally:
        if child.returncode is None:
            os.killpg(child.pid, signal.SIGKILL)
            await child.wait()


async def finished(*command, **options):
    async with running(*command, **options) as child, asyncio.timeout(300):
        output, _ = await child.communicate()
    return child.returncode, output.decode()


@pytest.mark.slow
async def test_the_sandboxs_env_file_is_all_that_a_shell_needs(tmp_path):
    box = tmp_path / "a box"
    async with running(PROGRAM, "sandbox", "--dir", box) as sandbox:
        await eventually(lambda: (box / "env").exists() or sandbox.returncode is not None)
        assert stat.S_IMODE((box / "env").stat().st_mode) == 0o600
        status, output = await finished("sh", "-c", SESSION, cwd=box)
        assert status == 0, output
        report = json.loads(output)
        assert report["podgroup"]["queue"] == "lab/mine"
        assert [(c["reason"], c["queue"]) for c in report["causes"]] == [("GangTooLarge", "shared")]

        config = yaml.safe_load((box / "kube-apiserver" / "kubeconfig").read_text())
        sandbox.send_signal(signal.SIGINT)
        assert await sandbox.wait() == 0
    assert not await is_listening(urlsplit(config["clusters"][0]["cluster"]["server"]).port)
    assert not (box / "env").exists()


async def test_the_demo_refuses_a_folder_that_holds_something_else(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    status, output = await finished(PROGRAM, "demo", "--dir", tmp_path)
    assert (status, "choose an empty folder" in output) == (1, True)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.slow
async def test_a_demo_that_stopped_while_creating_its_queues_resumes(tmp_path):
    command = (PROGRAM, "demo", "--dir", tmp_path / "demo", "--tenants", "1", "--exit")
    async with running(*command) as demo, asyncio.timeout(300):
        while b"Creating the queues" not in (line := await demo.stdout.readline()):
            assert line
        await asyncio.sleep(1)  # The queues exist by now, but take two seconds to become Ready.
        demo.send_signal(signal.SIGINT)
        assert b"Submitting" not in (await demo.communicate())[0]
    status, output = await finished(*command)
    assert (status, "vision" in output) == (0, True), output
