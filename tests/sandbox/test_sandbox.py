import asyncio
import json
import os
import signal
import subprocess
import sys

import asyncpg
import pytest

from queueledger.embedded.errors import ServerError
from queueledger.embedded.process import is_listening
from queueledger.sandbox.sandbox import Sandbox

OWNER = """
import asyncio, json, pathlib, sys
from queueledger.sandbox.sandbox import Sandbox
async def main():
    async with Sandbox(pathlib.Path(sys.argv[1]), durable=False) as sandbox:
        ports = [sandbox.postgres.port, sandbox.api_server.port]
        print(json.dumps([sandbox.environment(), ports]), flush=True)
        await sandbox.wait()
asyncio.run(main())
"""


@pytest.fixture(autouse=True)
def without_volcano(monkeypatch):
    monkeypatch.delenv("VOLCANO_BIN_DIR", raising=False)


async def test_its_environment_works_until_sigterm(tmp_path):
    owner = await asyncio.create_subprocess_exec(
        sys.executable, "-c", OWNER, tmp_path, stdout=subprocess.PIPE
    )
    try:
        environment, ports = json.loads(await owner.stdout.readline())
        queues = subprocess.check_output(
            ["kubectl", "get", "queues", "-o", "jsonpath={..name} {..state}"],
            env={**os.environ, **environment, "HOME": str(tmp_path)},
        )
        assert queues == b"default root Open Open"
        connection = await asyncpg.connect(environment["QUEUELEDGER_DATABASE_URL"])
        await connection.close()
    finally:
        owner.send_signal(signal.SIGTERM)
    assert await owner.wait() == 0
    assert [await is_listening(port) for port in ports] == [False, False]


async def test_one_failed_server_stops_the_others(tmp_path):
    (tmp_path / "etcd").mkdir()
    (tmp_path / "etcd" / "data").write_text("not a folder")
    sandbox = Sandbox(tmp_path, durable=False)
    with pytest.raises(ServerError, match=r"(?s)etcd exited.*not a directory"):
        await sandbox.start()
    assert not any(server.running for server in sandbox.servers)
