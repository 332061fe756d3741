import uuid

import pytest

from queueledger.kube.resources import NAMESPACES


@pytest.fixture
async def namespace(cluster):
    name = f"sandbox-{uuid.uuid4().hex[:8]}"
    await cluster.create(NAMESPACES, {"metadata": {"name": name}})
    return name
