"""A cluster for each module, since these tests leave prices and webhooks on it."""

import pytest

from queueledger.installation.crds import install_crds
from queueledger.kube.client import Cluster


@pytest.fixture(scope="module")
async def server(new_api_server):
    async with new_api_server() as started:
        yield started


@pytest.fixture(scope="module")
async def cluster(server):
    async with Cluster.connect(server.kubeconfig) as client:
        await install_crds(client)
        yield client
