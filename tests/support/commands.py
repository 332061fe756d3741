"""Running a program from a test."""

import asyncio
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


async def run(*command, env=None, stdin="", check=True):
    """The output of a command, or with its error output if it fails and may."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
    child = await asyncio.create_subprocess_exec(*command, env=env, **pipes)
    out, err = (stream.decode() for stream in await child.communicate(stdin.encode()))
    assert (child.returncode == 0) == check, out + err
    return out if check else out + err
