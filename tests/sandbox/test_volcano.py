import pytest

from queueledger.embedded.errors import ServerError
from queueledger.kube.client import ApiError
from queueledger.kube.resources import JOBS, PODS, QUEUES
from queueledger.sandbox.sandbox import Sandbox
from queueledger.sandbox.volcano import volcano_bin_dir
from tests.sandbox.support import GPU, pod, reaches, until


def job(queue):
    template = {"spec": pod("", "", nodeSelector={f"{GPU}.product": "NVIDIA-H100"})["spec"]}
    spec = {"queue": queue, "tasks": [{"name": "worker", "replicas": 2, "template": template}]}
    return {"metadata": {"name": "train", "namespace": "default"}, "spec": spec}


@pytest.mark.skipif(not volcano_bin_dir(), reason="VOLCANO_BIN_DIR names no Volcano binaries")
async def test_volcano_admits_a_job_and_binds_its_pods(tmp_path):
    async with Sandbox(tmp_path, stand_ins=True, durable=False) as sandbox:
        cluster = sandbox.cluster
        with pytest.raises(ApiError, match=r"validatejob\.volcano\.sh"):
            await cluster.create(JOBS, job("absent"))
        await cluster.create(JOBS, job("default"))

        async def running():
            pods = await cluster.list(PODS, "default", fieldSelector="status.phase=Running")
            return len(pods) == 2 and pods

        assert {pod["spec"]["nodeName"][:4] for pod in await until(running)} == {"h100"}
        await cluster.create(QUEUES, {"metadata": {"name": "new"}, "spec": {}})
        await reaches(cluster, QUEUES, "new", state="Open")


def test_a_folder_without_the_binaries_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("VOLCANO_BIN_DIR", str(tmp_path))
    with pytest.raises(ServerError, match="has no vc-webhook-manager"):
        Sandbox(tmp_path)
