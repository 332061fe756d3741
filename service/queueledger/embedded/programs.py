"""Find a program on PATH, or else install it once into the cache folder."""

import asyncio
import math
import os
import pwd
import re
import shutil
import subprocess
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import platformdirs

from queueledger.embedded.errors import ServerError
from queueledger.embedded.locks import lock_file
from queueledger.embedded.process import Process, as_user

_INSTALL_WAIT_S = 3600
_DOWNLOADER = "queueledger.embedded.conda"


@dataclass(frozen=True)
class Program:
    """A program, its acceptable versions, and the conda-forge package that provides it."""

    name: str
    package: str
    version: str
    at_least: tuple[int, ...]
    below: tuple[float, ...] = (math.inf,)
    version_args: tuple[str, ...] = ("--version",)
    beside: tuple[str, ...] = ()
    """Programs that must be in the same folder. They distinguish a real install from a wrapper."""


def cache_dir() -> Path:
    """The folder that programs are installed in."""
    if chosen := os.environ.get("QUEUELEDGER_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    # Root runs PostgreSQL as another user, who cannot enter root's home.
    if os.geteuid() == 0:
        return platformdirs.site_cache_path("queueledger")
    return platformdirs.user_cache_path("queueledger")


async def find(
    program: Program,
    user: pwd.struct_passwd | None = None,
    before_download: Callable[[Program], None] | None = None,
) -> Path:
    """The path of a copy of `program` that `user` can run. Default: the current user.

    `before_download` may raise to prevent a download.
    """
    for folder in os.get_exec_path():
        if found := shutil.which(program.name, path=folder):
            path = Path(found).resolve() if program.beside else Path(found).absolute()
            if await asyncio.to_thread(_is_usable, program, path, user):
                return path
    if not find_spec(_DOWNLOADER):
        raise ServerError(
            f"{program.package} {program.version} is needed, and the container image cannot "
            "download it: use a queueledger that was installed with pip"
        )

    async def install(draft: Path, final: Path) -> None:
        spec = f"{program.package}={program.version}"
        arguments = [spec, draft, final, cache_dir() / "conda"]
        command = [sys.executable, "-P", "-m", _DOWNLOADER, *map(str, arguments)]
        await Process(f"The download of {spec} from conda-forge", command, None, umask=0o022).run()

    name = f"{program.package}-{program.version}"
    if before_download and not (cache_dir() / name).is_dir():
        before_download(program)
    path = await cached(name, install) / "bin" / program.name
    if user and not await asyncio.to_thread(_is_usable, program, path, user):
        raise ServerError(
            f"the user {user.pw_name} cannot run {path}: "
            "set QUEUELEDGER_CACHE_DIR to a folder that this user can read"
        )
    return path


async def cached(name: str, fill: Callable[[Path, Path], Awaitable[None]]) -> Path:
    """Return the cache folder `name`, creating it atomically if it is missing.

    The first caller on the machine runs `fill(draft, final)`; the others wait for it.
    """
    final = cache_dir() / name
    if final.is_dir():
        return final
    try:
        _make_readable_folder(final.parent)
        lock = await lock_file(final.with_name(f"{name}.lock"), wait_s=_INSTALL_WAIT_S)
    except OSError as error:
        raise ServerError(
            f"cannot install {name} into {final.parent} ({error.strerror}): "
            "set QUEUELEDGER_CACHE_DIR to a folder that you can write"
        ) from error
    if lock is None:
        raise ServerError(f"another process has been installing {final} for an hour")
    with lock:
        if not final.is_dir():
            print(f"Installing {name} into {final.parent} (once)", file=sys.stderr, flush=True)
            draft = final.with_name(f"{name}.draft")
            shutil.rmtree(draft, ignore_errors=True)
            _make_readable_folder(draft)
            await fill(draft, final)
            draft.rename(final)
            print(f"Installed {name}", file=sys.stderr, flush=True)
    return final


def _make_readable_folder(folder: Path) -> None:
    """Make `folder` readable whatever the umask. Folders that exist keep their permissions."""
    if not folder.is_dir():
        _make_readable_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        folder.chmod(0o755)


def _is_usable(program: Program, path: Path, user: pwd.struct_passwd | None) -> bool:
    if not all(path.with_name(name).is_file() for name in program.beside):
        return False
    try:
        answer = subprocess.run(
            [path, *program.version_args],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
            timeout=60,
            **as_user(user),
        )
    except OSError, subprocess.SubprocessError:
        return False
    match = re.search(rb"(\d+)\.(\d+)", answer.stdout)
    return bool(match and program.at_least <= tuple(map(int, match.groups())) < program.below)
