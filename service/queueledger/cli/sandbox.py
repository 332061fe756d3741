"""`queueledger sandbox`."""

import shlex
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from queueledger.cli.flags import Switch
from queueledger.demo.installation import env_file, installed
from queueledger.runtime.process import run_until_signalled
from queueledger.sandbox.sandbox import Sandbox
from queueledger.telemetry.logs import configure_logging


def sandbox(
    *,
    directory: Annotated[Path, Parameter(name="--dir")],
    kafka: Switch = False,
    stand_ins: Switch = False,
) -> None:
    """Run a local cluster and stores, with queueledger installed but not running, until Ctrl-C.

    With VOLCANO_BIN_DIR set, Volcano's own programs run too.

    Parameters
    ----------
    directory
        Where the servers keep their data. When they are ready, DIR/env is there to be sourced.
    kafka
        Run Apache Kafka too, and use it as the log.
    stand_ins
        Add Nodes, and stand-ins for the kubelet and scheduler that make pods seem to run.
    """
    configure_logging("WARNING")
    run_until_signalled(_serve(Sandbox(directory.expanduser(), kafka=kafka, stand_ins=stand_ins)))


async def _serve(box: Sandbox) -> None:
    print(f"Starting the sandbox in {box.directory} ...", flush=True)
    async with box, installed(box) as variables:
        with env_file(box.env_file, variables) as path:
            print(
                "Ready. Ctrl-C stops it. In another shell:\n\n"
                f"  . {shlex.quote(str(path))}\n"
                "  queueledger run &\n"
                "  kubectl get queues\n",
                flush=True,
            )
            raise await box.failure()
