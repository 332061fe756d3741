"""The service as a child process, exactly as a user would run it."""

import asyncio
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import httpx

from queueledger.console.sessions import MAX_SECONDS
from queueledger.domain.errors import QueueledgerError
from queueledger.embedded.process import Process, Server


class DemoService(Server):
    def __init__(self, directory: Path, variables: Mapping[str, str]) -> None:
        self.log = directory / "queueledger.log"
        self.url = variables["QUEUELEDGER_SERVER"]
        self._token = variables["QUEUELEDGER_TOKEN"]
        self._program = directory / "bin" / "queueledger"
        # The user's own settings may describe a real cluster.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("QUEUELEDGER_")}
        self._env = {**inherited, **variables}

    async def ask(self, path: str, method: str = "GET") -> Any:
        """Call the API as the administrator. Returns the JSON response, or None on any failure."""
        headers = {"Authorization": f"Bearer {self._token}"}
        # Plain HTTP on loopback: no certificates to load, and no proxy to pass.
        async with httpx.AsyncClient(verify=False, trust_env=False, headers=headers) as http:
            try:
                answer = await http.request(method, self.url + path, timeout=120)
            except httpx.TransportError:
                return None
        return answer.json() if answer.is_success else None

    async def console_link(self) -> str:
        link = await self.ask(f"/api/v1/console/links?seconds={MAX_SECONDS}", "POST")
        if link is None:
            raise QueueledgerError(f"could not create a console sign-in link; see {self.log}")
        return f"{self.url}{link['path']}"

    async def command(self, *arguments: str) -> None:
        """Run a client command, which prints to this process's standard output."""
        sys.stdout.flush()
        child = await asyncio.create_subprocess_exec(self._program, *arguments, env=self._env)
        if await child.wait():
            raise QueueledgerError(f"`queueledger {' '.join(arguments)}` failed")

    async def _start(self) -> None:
        await self._launch(Process("queueledger run", [self._program, "run"], self.log, self._env))

    async def _ready(self) -> bool:
        return await self.ask("/readyz") is not None
