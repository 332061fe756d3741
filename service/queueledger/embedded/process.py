"""Child processes that never outlive this one."""

import asyncio
import os
import pwd
import random
import signal
import socket
import subprocess
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from queueledger.embedded.errors import ServerError

LOOPBACK = "127.0.0.1"

# These ports are below the kernel's ephemeral range, so that no outgoing connection can take a
# server's port while the server restarts.
_PORTS = range(20000, 32768)
_ports_given: set[int] = set()
_reservations: list[int] = []
_MAX_RESERVATIONS = 128

# Only this process holds the write end of the guard's pipe, so `read` returns when it dies.
_GUARD = 'read -r _; kill -s "$1" -- "-$2"'
_TAIL_BYTES = 3000


def free_port() -> int:
    """A loopback port that nothing listens on and that no other call has just returned.

    Its server may not start for seconds. Meanwhile a UDP socket of the same number reserves it
    against other processes, and is no obstacle to the server, which uses TCP.
    """
    for port in random.SystemRandom().sample(_PORTS, 200):
        if port in _ports_given:
            continue
        with socket.socket() as probe, socket.socket(type=socket.SOCK_DGRAM) as reservation:
            try:
                reservation.bind((LOOPBACK, port))
                probe.bind((LOOPBACK, port))
            except OSError:
                continue
            _ports_given.add(port)
            _reservations.append(reservation.detach())
        if len(_reservations) > _MAX_RESERVATIONS:
            socket.close(_reservations.pop(0))
        return port
    raise ServerError(f"no free port on {LOOPBACK} from {_PORTS[0]} to {_PORTS[-1]}")


async def is_listening(port: int) -> bool:
    """Whether a loopback port accepts connections."""
    try:
        _, writer = await asyncio.open_connection(LOOPBACK, port)
    except OSError:
        return False
    writer.close()
    return True


def write_private(path: Path, content: str | bytes) -> None:
    """Atomically replace `path` with a file that only its owner can read."""
    draft = path.with_name(f"{path.name}.new")
    with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def as_user(user: pwd.struct_passwd | None) -> dict[str, Any]:
    """The `subprocess` keywords that run a child as `user`, or as ourselves for None."""
    if user is None:
        return {}
    return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": [], "cwd": "/"}


@dataclass
class Process:
    """One run of a program. `log` gets its output; with None that goes to our standard error."""

    name: str
    command: Sequence[str | Path]
    log: Path | None
    env: Mapping[str, str] | None = None
    user: pwd.struct_passwd | None = None
    pass_fds: Sequence[int] = ()
    umask: int = 0o077
    stop_signal: signal.Signals = signal.SIGTERM
    kill_signal: signal.Signals = signal.SIGKILL
    stop_deadline_s: float = 10
    pid: int = field(init=False, default=0)
    _exit: Future[int] = field(init=False, default_factory=Future)
    _log_start: int = field(init=False, default=0)

    @property
    def running(self) -> bool:
        return self.pid != 0 and not self._exit.done()

    async def start(self, ready: Callable[[], Awaitable[bool]], timeout_s: float = 180) -> None:
        """Start the program and wait until `ready` returns true. On failure, kill it."""
        self._launch()
        deadline = time.monotonic() + timeout_s
        try:
            while not await ready():
                if not self.running:
                    raise self.failure(f"exited with status {self._exit.result()} while starting")
                if time.monotonic() > deadline:
                    raise self.failure(f"was not ready after {timeout_s:g} s")
                await asyncio.sleep(0.1)
        except BaseException:
            await self.kill()
            raise

    async def run(self) -> None:
        """Run the program to completion, and raise if it fails."""
        self._launch()
        try:
            status = await self.wait()
        finally:
            await self.kill()
        if status != 0:
            raise self.failure(f"exited with status {status}")

    async def wait(self) -> int:
        """Wait for the program to exit, and return its status."""
        return await asyncio.shield(asyncio.wrap_future(self._exit))

    async def stop(self) -> None:
        """Ask the program to stop, and kill it at the deadline."""
        await self._end(self.stop_signal, self.kill_signal, signal.SIGKILL)

    async def kill(self) -> None:
        """Kill the program, as in a crash."""
        await self._end(self.kill_signal, signal.SIGKILL)

    def failure(self, what: str) -> ServerError:
        """An error that quotes the end of this run's log."""
        if self.log is None:
            return ServerError(f"{self.name} {what}; its output is above")
        with self.log.open("rb") as log:
            log.seek(max(self._log_start, self.log.stat().st_size - _TAIL_BYTES))
            tail = log.read().decode(errors="replace").strip()
        return ServerError(f"{self.name} {what}. The end of {self.log}:\n{tail}")

    async def _end(self, *signals: signal.Signals) -> None:
        for number in signals:
            if not self.running:
                return
            with suppress(ProcessLookupError):
                os.killpg(self.pid, number)
            await asyncio.wait([asyncio.wrap_future(self._exit)], timeout=self.stop_deadline_s)

    def _launch(self) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        output = os.open(self.log, flags, 0o600) if self.log else os.dup(2)
        self._log_start = os.fstat(output).st_size
        try:
            # A separate session shields the child from Ctrl-C, so that we can stop servers in
            # order.
            child = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=self.env,
                pass_fds=self.pass_fds,
                umask=self.umask,
                start_new_session=True,
                **as_user(self.user),
            )
        except OSError as error:
            raise ServerError(f"cannot run {self.name}: {error}") from error
        finally:
            os.close(output)
        self.pid = child.pid
        guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "guard", self.kill_signal.name[3:], str(child.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        threading.Thread(target=self._reap, args=(child, guard), daemon=True).start()

    def _reap(self, child: subprocess.Popen[bytes], guard: subprocess.Popen[bytes]) -> None:
        status = child.wait()
        guard.kill()  # The kernel may now reuse the child's PID for another process.
        guard.communicate()
        self._exit.set_result(status)


class Service(ABC):
    """A base class for objects that `async with` starts and stops."""

    @abstractmethod
    async def start(self) -> None: ...

    @abstractmethod
    async def stop(self) -> None: ...

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()


class Server(Service):
    """A server that can be stopped or killed, and started again on the same port and data."""

    process: Process | None = None

    @abstractmethod
    async def _start(self) -> None:
        """Prepare the server's files, then call `_launch`."""

    @abstractmethod
    async def _ready(self) -> bool: ...

    @property
    def running(self) -> bool:
        return self.process is not None and self.process.running

    async def start(self) -> None:
        """Return once the server answers. Does nothing if it is running."""
        if not self.running:
            await self._start()

    async def stop(self) -> None:
        if self.process:
            await self.process.stop()

    async def kill(self) -> None:
        if self.process:
            await self.process.kill()

    async def exited(self) -> ServerError:
        """Wait for the server to exit, and return an error that describes the exit."""
        if self.process is None:
            return ServerError(f"{type(self).__name__} was never started")
        return self.process.failure(f"exited with status {await self.process.wait()}")

    async def _launch(self, process: Process, timeout_s: float = 180) -> None:
        self.process = process
        await process.start(self._ready, timeout_s)
