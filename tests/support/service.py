"""The product as users run it: `queueledger run` as a process, and its CLI and API."""

import asyncio
import json
import os
import sys
import time
import uuid
from pathlib import Path

import httpx

from queueledger.embedded.process import Process, free_port
from tests.support.waiting import eventually

PROGRAM = Path(sys.executable).with_name("queueledger")


class Service:
    """`async with Service(api_server, folder, database_url=..., kafka_bootstrap=...)`.

    Keywords are settings. Each service has Leases of its own unless `namespace` is given.
    """

    def __init__(self, api_server, folder, *, roles=(), **settings):
        self.api_server = api_server
        self.folder = Path(folder)
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.log = self.folder / f"service-{self.port}.log"
        self.roles = roles
        self.process = None
        settings = {
            "cluster_name": "test",
            "namespace": f"leases-{uuid.uuid4().hex[:8]}",
            "data_dir": self.folder / "data",
            "watch_seconds": 1,
            "refresh_seconds": 1,
            "port": self.port,
            "server": self.url,
            **settings,
        }
        self.env = {
            **{k: v for k, v in os.environ.items() if not k.startswith("QUEUELEDGER_")},
            **{k: v for k, v in os.environ.items() if k == "QUEUELEDGER_CACHE_DIR"},
            **{f"QUEUELEDGER_{k.upper()}": str(v) for k, v in settings.items() if v is not None},
            "KUBECONFIG": str(api_server.kubeconfig),
        }

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, kind, *_):
        await self.stop()
        if kind is not None:
            print(self.log.read_text()[-6000:])

    async def start(self, probe="/readyz"):
        """Without a probe, it does not wait."""
        command = [PROGRAM, "run", *(f"--role={role}" for role in self.roles)]
        self.process = Process("queueledger", command, self.log, self.env, stop_deadline_s=40)
        await self.process.start(lambda: self.answers(probe) if probe else asyncio.sleep(0, True))

    async def stop(self):
        await self.process.stop()

    async def kill(self):
        await self.process.kill()

    async def answers(self, path):
        try:
            return (await self.request("GET", path)).is_success
        except httpx.TransportError:
            return False

    async def request(self, method, path, *, token=None, **options):
        """As the administrator, unless a token is given; "" sends none."""
        token = self.api_server.token if token is None else token
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        async with httpx.AsyncClient(verify=False, trust_env=False, timeout=120) as http:
            return await http.request(method, self.url + path, headers=headers, **options)

    async def get(self, path, *, token=None, **params):
        """The JSON of a successful `GET /api/v1/<path>`. Write `from` as `from_`."""
        params = {name.rstrip("_"): value for name, value in params.items()}
        response = await self.request("GET", f"/api/v1/{path}", token=token, params=params)
        assert response.is_success, response.text
        return response.json()

    async def cli(self, *arguments, token=None, check=True):
        """Run a command; returns its status, output and error output."""
        env = {**self.env, "QUEUELEDGER_TOKEN": token or self.api_server.token}
        pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
        child = await asyncio.create_subprocess_exec(PROGRAM, *arguments, env=env, **pipes)
        out, err = (stream.decode() for stream in await child.communicate())
        assert child.returncode == 0 or not check, err
        return child.returncode, out, err

    async def cli_json(self, *arguments, token=None):
        return json.loads((await self.cli(*arguments, "-o", "json", token=token))[1])

    async def caught_up(self):
        """Wait until the ledger is complete through the time of this call."""
        now = int(time.time()) + 1

        async def complete():
            response = await self.request("GET", "/api/v1/status")
            return response.is_success and (response.json()["complete_through"] or "") >= wanted

        wanted = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(now))
        await eventually(complete)
