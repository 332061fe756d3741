"""Most of a small command's time goes into importing modules."""

import json
import subprocess
import sys

import pytest

PROGRAM = """
import sys
import queueledger.cli.usage
from queueledger.cli.client import Client

client = Client(server="https://ledger.example", token=sys.argv[1], kubeconfig=sys.argv[2])
with client.route.token() as token:
    print(token, *sys.modules)
"""


@pytest.mark.parametrize(
    ("given", "sent", "unused"),
    [
        ("given", "given", {"asyncio", "yaml", "kubernetes_asyncio"}),
        ("", "from-kubeconfig", {"aiohttp", "urllib3", "kubernetes_asyncio.client.models"}),
    ],
)
def test_finding_the_token_imports_no_library_that_it_does_not_use(tmp_path, given, sent, unused):
    config = {
        "current-context": "only",
        "clusters": [{"name": "only", "cluster": {"server": "https://cluster.example"}}],
        "users": [{"name": "only", "user": {"token": "from-kubeconfig"}}],
        "contexts": [{"name": "only", "context": {"cluster": "only", "user": "only"}}],
    }
    (tmp_path / "config").write_text(json.dumps(config))
    command = [sys.executable, "-c", PROGRAM, given, tmp_path / "config"]
    token, *modules = subprocess.check_output(command, text=True).split()
    assert (token, unused.intersection(modules)) == (sent, set())
