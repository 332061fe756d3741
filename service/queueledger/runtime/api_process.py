"""The API as a child process, when `run` has other roles too.

A large answer, an import or a close can take a core for seconds and hundreds of megabytes. In a
process of its own, that delays no Lease, watch or webhook, and a crash loses no event. The two
processes answer each other's probes over Unix sockets, so either port describes the whole service.
"""

import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import msgspec
from pydantic import SecretStr

from queueledger.embedded.process import Process
from queueledger.runtime.probes import Probes, ask
from queueledger.settings import Settings
from queueledger.supervision import Part, together
lazy from queueledger.runtime.stores import Stores

HANDOVER = "_QUEUELEDGER_API_PROCESS"
"""The variable that holds the `Handover`. Unlike an argument, other users cannot read it."""


class Handover(msgspec.Struct):
    settings: dict[str, object]
    listener: int
    """The file descriptor of the API's port."""
    parent_socket: str
    own_socket: str
    private_database_port: int | None


class ApiProcess:
    def __init__(
        self, settings: Settings, listener: socket.socket, probes: Probes, folder: Path
    ) -> None:
        self._settings = settings
        self._listener = listener
        self._probes = probes
        self._parent_socket, self._child_socket = folder / "main", folder / "api"
        probes.api_socket = self._child_socket

    @classmethod
    @contextmanager
    def prepared(
        cls, settings: Settings, listener: socket.socket, probes: Probes
    ) -> Iterator[Self]:
        with TemporaryDirectory(prefix="queueledger-") as folder:
            yield cls(settings, listener, probes, Path(folder))

    def part(self, stores: Stores) -> Part:
        return partial(self._run, stores.embedded.port if stores.embedded else None)

    async def _run(self, database_port: int | None, on_working: Callable[[], None]) -> None:
        with listen_at(self._parent_socket) as listener:
            await together(self._probes.serve(listener), self._run_child(database_port, on_working))

    async def _run_child(self, database_port: int | None, on_working: Callable[[], None]) -> None:
        # The parent keeps the port open, so connections wait while the child restarts.
        descriptor = self._listener.fileno()
        sockets = str(self._parent_socket), str(self._child_socket)
        handover = Handover(self._settings.model_dump(), descriptor, *sockets, database_port)
        child = Process(
            "the API's process",
            [sys.executable, "-P", "-m", f"{__package__}.api_role"],
            None,
            {**os.environ, HANDOVER: msgspec.json.encode(handover, enc_hook=_as_text).decode()},
            pass_fds=[descriptor],
        )

        async def answers() -> bool:
            return await ask(self._child_socket, "/healthz", {}) is not None

        try:
            await child.start(answers)
            on_working()
            raise ChildProcessError(f"it exited with status {await child.wait()}")
        finally:
            await child.stop()


def listen_at(path: Path) -> socket.socket:
    path.unlink(missing_ok=True)
    return socket.create_server(str(path), family=socket.AF_UNIX)


def _as_text(value: object) -> str:
    return value.get_secret_value() if isinstance(value, SecretStr) else str(value)
