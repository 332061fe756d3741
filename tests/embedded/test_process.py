import asyncio
import signal
import sys

import pytest

from queueledger.embedded.errors import ServerError
from queueledger.embedded.process import Process, free_port, is_listening


async def never():
    return False


async def test_a_failed_start_quotes_only_this_runs_log(tmp_path):
    log = tmp_path / "log"
    log.write_text("an earlier run\n")
    process = Process("widget", ["sh", "-c", "echo bad flag; exit 3"], log)
    with pytest.raises(ServerError, match=r"(?s)widget exited with status 3.*bad flag") as raised:
        await process.start(never)
    assert "earlier" not in str(raised.value)


async def test_a_program_that_never_gets_ready_is_ended(tmp_path):
    process = Process("widget", ["sleep", "600"], tmp_path / "log")
    with pytest.raises(ServerError, match="not ready after"):
        await process.start(never, timeout_s=0.1)
    assert not process.running


async def test_a_missing_program_is_named(tmp_path):
    with pytest.raises(ServerError, match=r"cannot run widget.*absent"):
        await Process("widget", [tmp_path / "absent"], tmp_path / "log").run()


async def test_stop_kills_at_the_deadline(tmp_path):
    log = tmp_path / "log"
    command = ["sh", "-c", "trap '' TERM; echo up; sleep 600"]
    process = Process("stubborn", command, log, stop_deadline_s=0.2)

    async def up():
        return "up" in log.read_text()

    await process.start(up)
    await process.stop()
    assert await process.wait() == -signal.SIGKILL


PARENT = """
import asyncio, pathlib, sys
from queueledger.embedded.process import Process, is_listening
port = int(sys.argv[1])
listen = f"import socket, time; s = socket.create_server(('127.0.0.1', {port})); time.sleep(600)"
async def main():
    child = Process("child", [sys.executable, "-c", listen], None)
    await child.start(lambda: is_listening(port))
    print("up", flush=True)
    await child.wait()
asyncio.run(main())
"""


async def test_a_child_dies_with_a_parent_that_is_killed():
    port = free_port()
    parent = await asyncio.create_subprocess_exec(
        sys.executable, "-c", PARENT, str(port), stdout=asyncio.subprocess.PIPE
    )
    assert await parent.stdout.readline() == b"up\n"
    parent.kill()
    await parent.wait()
    async with asyncio.timeout(30):
        while await is_listening(port):
            await asyncio.sleep(0.05)
