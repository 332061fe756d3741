import socket
import subprocess
import sys

from queueledger.embedded.process import LOOPBACK, free_port

ONLY_THIS_PORT = """
import sys
from queueledger.embedded import process
process._PORTS = [int(sys.argv[1])] * 200
process.free_port()
"""


def test_a_port_is_reserved_against_other_processes_and_free_for_its_server():
    port = free_port()
    other = subprocess.run(
        [sys.executable, "-c", ONLY_THIS_PORT, str(port)],
        capture_output=True,
        text=True,
        check=False,
    )
    assert "no free port" in other.stderr
    socket.create_server((LOOPBACK, port)).close()
