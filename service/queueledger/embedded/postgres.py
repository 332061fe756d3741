"""A private PostgreSQL server in a folder."""

import os
import pwd
import secrets
import shutil
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from queueledger.embedded.errors import ServerError
from queueledger.embedded.locks import claim_folder
from queueledger.embedded.process import LOOPBACK, Process, Server, free_port, write_private
from queueledger.embedded.programs import Program, find
from queueledger.store.database import WrongPasswordError, accepts_connections

POSTGRES = Program("postgres", "postgresql", "18.6", at_least=(15,), beside=("initdb",))

ROLE = "queueledger"
_RECOVERY_TIMEOUT_S = 1800
_SETTINGS = {
    "listen_addresses": LOOPBACK,
    "unix_socket_directories": "",
    "max_connections": "200",
    "shared_buffers": "256MB",
    "work_mem": "32MB",
    "maintenance_work_mem": "128MB",
    "max_wal_size": "2GB",
    "random_page_cost": "1.1",
    "jit": "off",
    "timezone": "UTC",
    "log_checkpoints": "off",
}
_NOT_DURABLE = {"fsync": "off", "full_page_writes": "off"}


class Postgres(Server):
    """PostgreSQL on a loopback port, behind a generated password, with its data in `directory`.

    `durable=False` is faster, but loses data in a power cut. `settings` are server parameters.
    """

    lock_wait_s: float = 3
    """How long to wait for another process to release the folder."""
    before_download: Callable[[Program], None] | None = None
    """Called if the machine has no PostgreSQL, before one is downloaded."""

    def __init__(
        self, directory: Path, *, durable: bool = True, settings: Mapping[str, str] | None = None
    ) -> None:
        self.directory = directory.absolute()
        self.port = free_port()
        self.log: Path | None = self.directory / "postgres.log"
        self._durable = durable
        self._settings = _SETTINGS | ({} if durable else _NOT_DURABLE) | dict(settings or {})
        self._data = self.directory / "data"
        self._password_file = self.directory / "password"

    @property
    def url(self) -> str:
        """The URL of the server's own database. It holds the password."""
        return self.url_of("postgres")

    @property
    def password(self) -> str:
        return self._password_file.read_text().strip()

    def url_of(self, database: str) -> str:
        name = quote(database, safe="")
        return f"postgresql://{ROLE}:{self.password}@{LOOPBACK}:{self.port}/{name}"

    async def _start(self) -> None:
        # Every server process inherits the lock, so it is held until the last one exits.
        with await claim_folder(self.directory, self.lock_wait_s) as lock:
            program = self._program()  # Do this first: it rejects a non-PostgreSQL folder.
            user = self._user()
            postgres = await find(program, user, self.before_download)
            if not self._data.exists():
                await self._initialise(postgres.with_name("initdb"), user)
            if not self._password_file.exists():
                raise ServerError(f"{self._password_file} is missing: restore it from a backup")
            self._undo_remount()
            self._configure(user)
            settings = self._settings | {"port": str(self.port)}
            with _way_into(self._data, user) as (data, descriptor):
                process = Process(
                    "PostgreSQL",
                    [postgres, "-D", data, *(f"--{key}={v}" for key, v in settings.items())],
                    self.log,
                    env=_environment(),
                    user=user,
                    pass_fds=(lock.fileno(), descriptor),
                    stop_signal=signal.SIGINT,
                    # Request an immediate shutdown. Unlike SIGKILL, it also stops the backends.
                    kill_signal=signal.SIGQUIT,
                    stop_deadline_s=30,
                )
                await self._launch(process, _RECOVERY_TIMEOUT_S)

    def _undo_remount(self) -> None:
        """Undo what a pod's restart does to the data, either of which PostgreSQL would refuse.

        A volume's fsGroup makes it group-writable. And a new container reuses process ids, so the
        last server's can seem alive, though holding the folder's lock proves that it is not.
        """
        self._data.chmod(0o700)
        (self._data / "postmaster.pid").unlink(missing_ok=True)

    def _configure(self, user: pwd.struct_passwd | None) -> None:
        """A subclass can write files for `user` here, with the folder locked and initialised."""

    async def _ready(self) -> bool:
        try:
            return await accepts_connections(self.url)
        except WrongPasswordError as error:
            raise ServerError(
                f'the database "{self._data}" rejects the password in "{self._password_file}"; '
                "restore both from the same backup"
            ) from error

    def _program(self) -> Program:
        """The PostgreSQL to run: the major version that created the data, or any for a new
        folder."""
        if not self._data.exists():
            return POSTGRES
        try:
            major = int((self._data / "PG_VERSION").read_text())
        except (OSError, ValueError) as error:
            raise ServerError(f"cannot open {self._data} as PostgreSQL data: {error}") from error
        version = POSTGRES.version if POSTGRES.version.startswith(f"{major}.") else str(major)
        return replace(POSTGRES, version=version, at_least=(major,), below=(major + 1,))

    def _user(self) -> pwd.struct_passwd | None:
        """The user to run PostgreSQL as, because it refuses to run as root."""
        if os.geteuid() != 0:
            return None
        users = {user.pw_name: user for user in pwd.getpwall()}
        user = users.get("postgres") or users.get("nobody")
        if user is None:
            raise ServerError("PostgreSQL cannot run as root, and there is no user 'nobody'")
        if self._data.exists():
            owner = self._data.stat().st_uid
            for known in users.values():
                if known.pw_uid == owner != 0:
                    return known
            give(self._data, user)  # A restored folder may have another owner.
        return user

    async def _initialise(self, initdb: Path, user: pwd.struct_passwd | None) -> None:
        """Create the data folder atomically."""
        draft = self.directory / "data.draft"
        shutil.rmtree(draft, ignore_errors=True)
        (draft / "data").mkdir(mode=0o700, parents=True)
        password = secrets.token_urlsafe(24)
        write_private(self._password_file, password)
        write_private(draft / "password", password)
        if user:
            give(draft, user)
        with _way_into(draft, user) as (folder, descriptor):
            command: list[str | Path] = [
                initdb,
                f"--pgdata={folder}/data",
                f"--pwfile={folder}/password",
                f"--username={ROLE}",
                "--auth=scram-sha-256",
                "--encoding=UTF8",
                "--locale=C",
                "--data-checksums",
                *([] if self._durable else ["--no-sync"]),
            ]
            await Process("initdb", command, self.log, _environment(), user, [descriptor]).run()
        (draft / "data").rename(self._data)
        shutil.rmtree(draft)


def _environment() -> dict[str, str]:
    """A minimal environment. Ours may hold secrets, or PG* variables for another server."""
    return {"PATH": os.defpath, "LC_ALL": "C"}


def give(top: Path, user: pwd.struct_passwd) -> None:
    """Make `user` the owner of a file, or of a folder and its contents."""
    for path in (*top.rglob("*"), top):
        os.chown(path, user.pw_uid, user.pw_gid, follow_symlinks=False)


@contextmanager
def _way_into(folder: Path, user: pwd.struct_passwd | None) -> Iterator[tuple[str, int]]:
    """A path by which a child can reach `folder`, and the descriptor that it must inherit.

    `user` may have no access to the parent folders. A path through an open descriptor does not
    traverse them, so their permissions need not change.
    """
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        through_descriptor = user is not None and sys.platform == "linux"
        yield f"/proc/self/fd/{descriptor}" if through_descriptor else str(folder), descriptor
    finally:
        os.close(descriptor)
