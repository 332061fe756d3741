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
    """Run a local cluster and database until Ctrl-C. queueledger is installed, but not started.

    If VOLCANO_BIN_DIR is set, the sandbox also runs the real Volcano.

    Parameters
    ----------
    directory
        The folder for the servers' data. When the servers are ready, source the file DIR/env.
    kafka
        Also run Apache Kafka, and store the event log in it.
    stand_ins
        Add Nodes and a simulated kubelet and scheduler, so that pods appear to run.
    """
    configure_logging("WARNING")
    run_until_signalled(_serve(Sandbox(directory.expanduser(), kafka=kafka, stand_ins=stand_ins)))


async def _serve(box: Sandbox) -> None:
    print(f"Starting the sandbox in {box.directory} ...", flush=True)
    async with box, installed(box) as variables:
        with env_file(box.env_file, variables) as path:
            print(
                "The sandbox is ready. Press Ctrl-C to stop it. In another shell:\n\n"
                f"  . {shlex.quote(str(path))}\n"
                "  queueledger run &\n"
                "  kubectl get queues\n",
                flush=True,
            )
            raise await box.failure()
