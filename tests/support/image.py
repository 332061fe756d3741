"""Builds deploy/Dockerfile with buildah, which needs neither an engine nor a registry.

The base image is a stand-in: Debian from debootstrap, with conda-forge's Python. It and the
Dockerfile's first stage are kept in the cache folder.
"""

import hashlib
import io
import json
import os
import re
import shutil
import ssl
import subprocess
import sys
import tarfile
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from queueledger.embedded.locks import lock_file
from queueledger.embedded.programs import cache_dir, cached
from tests.support.commands import ROOT, run
from tests.support.container import Image

_PATH = "/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin"
_DEPENDENCIES = "queueledger-dependencies"
_PYTHON = "/opt/python"
"""Not /usr/local, where Debian's programs would load conda-forge's libraries."""
_FINISH_BASE = f"""
{_PYTHON}/bin/python -m ensurepip
ln -s {_PYTHON}/bin/python {_PYTHON}/bin/python3 /usr/local/bin
# The official image has no bytecode.
find {_PYTHON} -name '*.pyc' -delete
"""


@asynccontextmanager
async def current_image():
    """The image of this checkout. After a change of the source, only its last stage is built.

    buildah's own cache of layers is no use here: with vfs, even a hit copies every file.
    """
    inputs = ("deploy/Dockerfile", "pyproject.toml", "constraints.txt")
    digest = hashlib.sha256(b"".join((ROOT / name).read_bytes() for name in inputs)).hexdigest()
    dependencies = f"{_DEPENDENCIES}:{digest[:12]}"
    async with _building():
        if not await _full_names(dependencies):
            for outdated in await _full_names(f"{_DEPENDENCIES}:"):
                await _buildah("rmi", outdated)
            await _build(ROOT, dependencies, "--target=dependencies")
        [stage] = await _full_names(dependencies)
        flag = f"--build-context=dependencies=container-image://{stage}"
        await _build(ROOT, "queueledger:current", flag)
        with suppress(AssertionError):  # Another worker may be using the image that this replaces.
            await _buildah("rmi", "--prune")
    async with _mounted("queueledger:current") as image:
        yield image


@asynccontextmanager
async def image_of(commit):
    """The image of an earlier release, from its own source and Dockerfile. It is built once."""
    name = f"queueledger:{commit}"
    async with _building():
        if not await _full_names(name):
            with TemporaryDirectory() as folder:
                await _build(extract(commit, Path(folder)), name)
    async with _mounted(name) as image:
        yield image


def extract(commit, folder):
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder


@asynccontextmanager
async def _building():
    """One build at a time, since pruning would remove another's unfinished layers."""
    tools = ("buildah", "debootstrap", "bwrap")
    assert os.geteuid() == 0 and all(map(shutil.which, tools)), (
        "--image needs root, and Debian's packages buildah, debootstrap and bubblewrap"
    )
    cache_dir().mkdir(parents=True, exist_ok=True)
    lock = await lock_file(cache_dir() / "images.lock", wait_s=3600)
    assert lock, "another process has been building an image for an hour"
    with lock:
        yield


async def _buildah(*arguments):
    store = cache_dir() / "images"
    flags = "--storage-driver=vfs", f"--root={store / 'root'}", f"--runroot={store / 'run'}"
    env = {**os.environ, "BUILDAH_ISOLATION": "chroot"}
    return (await run("buildah", *flags, *arguments, env=env)).strip()


async def _full_names(prefix):
    """buildah puts a registry before each name, and not always the same one."""
    names = await _buildah("images", "--format={{.Name}}:{{.Tag}}")
    return [name for name in names.split() if f"/{prefix}" in name]


async def _build(source, name, *flags):
    dockerfile = source / "deploy" / "Dockerfile"
    base = re.search(r"^FROM (python:([\d.]+)-slim-(\w+))", dockerfile.read_text(), re.MULTILINE)
    if not await _full_names(base[1]):
        await _make_base(*base.groups())
    await _buildah(
        "bud",
        "--pull-never",
        "--force-rm",
        "--no-cache",
        *flags,
        "-f",
        dockerfile,
        "-t",
        name,
        source,
    )


async def _debian(suite):
    async def fill(draft, _final):
        # The packages that the official Python image adds to Debian's.
        packages = "--include=ca-certificates,netbase,tzdata"
        await run("unshare", "--mount", "debootstrap", "--variant=minbase", packages, suite, draft)
        for package in (draft / "var/cache/apt/archives").glob("*.deb"):
            package.unlink()
        # As in Debian's own image, installing a package starts no service.
        policy = draft / "usr/sbin/policy-rc.d"
        policy.write_text("#!/bin/sh\nexit 101\n")
        policy.chmod(0o755)

    return await cached(f"debian-{suite}", fill)


async def _make_base(name, python, suite):
    debian = await _debian(suite)
    async with _working_container("scratch") as (container, root):
        await run("cp", "-a", f"{debian}/.", root)
        conda = f"python={python}", f"{root}{_PYTHON}", _PYTHON, cache_dir() / "conda"
        await run(sys.executable, "-m", "queueledger.embedded.conda", *conda)
        # Let pip trust what this machine trusts, such as the CA of a company's proxy.
        shutil.copy(ssl.get_default_verify_paths().cafile, root / "etc/pip.crt")
        (root / "etc/pip.conf").write_text("[global]\ncert = /etc/pip.crt\n")
        await _buildah("config", f"--env=PATH={_PATH}", container)
        await _buildah("run", container, "sh", "-ec", _FINISH_BASE)
        await _buildah("commit", container, name)


@asynccontextmanager
async def _working_container(image):
    container = await _buildah("from", "--pull-never", image)
    try:
        yield container, Path(await _buildah("mount", container))
    finally:
        await _buildah("rm", container)


@asynccontextmanager
async def _mounted(name):
    async with _working_container(name) as (container, root):
        yield Image(root, json.loads(await _buildah("inspect", container))["OCIv1"]["config"])
