"""Runs a command in an image with bubblewrap, as a container runtime would.

It has the image's files, variables and user, its own process ids, no capabilities and a read-only
root. It shares the machine's network.
"""

import shutil
from pathlib import Path
from typing import NamedTuple


class Mount(NamedTuple):
    source: Path
    target: str
    read_only: bool = False


class Image:
    def __init__(self, root, config):
        self.root = root
        self.entrypoint = config["Entrypoint"]
        self.env = dict(each.split("=", 1) for each in config["Env"])
        self.uid, self.gid = map(int, config["User"].split(":"))
        self.env["HOME"] = next(
            fields[5]
            for line in (root / "etc/passwd").read_text().splitlines()
            if (fields := line.split(":"))[2] == str(self.uid)
        )

    def command(self, *arguments, mounts=()):
        """The machine's command for `arguments`. Its environment must include `self.env`."""
        # A signal to the process group is for the container's first process, and not for bwrap.
        command = ["env", "--ignore-signal=TERM", shutil.which("bwrap")]
        command += ["--ro-bind", self.root, "/", "--dev", "/dev", "--proc", "/proc", "--chdir", "/"]
        command += ["--unshare-pid", "--as-pid-1", "--unshare-ipc"]
        for source, target, read_only in mounts:
            inside = self.root / target.lstrip("/")
            assert inside.resolve().is_relative_to(self.root), f"{target} leaves the image"
            inside.mkdir(parents=True, exist_ok=True)
            command += ["--ro-bind" if read_only else "--bind", source, target]
        command += ["setpriv", f"--reuid={self.uid}", f"--regid={self.gid}"]
        command += ["--clear-groups", "--bounding-set=-all", "--inh-caps=-all"]
        return [*command, "env", "--default-signal", *arguments]
