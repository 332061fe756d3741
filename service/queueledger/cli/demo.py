"""`queueledger demo`."""

from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from cyclopts import Parameter, validators

from queueledger.cli.flags import Switch
from queueledger.demo.runner import run_demo
from queueledger.demo.scenario import MAX_TENANTS
from queueledger.runtime.process import run_until_signalled
from queueledger.telemetry.logs import configure_logging


def demo(
    *,
    tenants: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=MAX_TENANTS))] = 5,
    directory: Annotated[Path | None, Parameter(name="--dir")] = None,
    kafka: Switch = False,
    exit: Switch = False,
) -> None:
    """Run queueledger on a local cluster, with 35 days of generated jobs and new ones arriving.

    If VOLCANO_BIN_DIR is set, the real Volcano schedules the jobs instead of a stand-in.

    Parameters
    ----------
    tenants
        The number of tenants to generate, up to 500.
    directory
        Keep the data in this folder, and resume from it next time. Default: a temporary folder.
    kafka
        Store the event log in Apache Kafka.
    exit
        Exit after printing the usage table, instead of running until Ctrl-C.
    """
    configure_logging("WARNING")
    with ExitStack() as stack:
        if directory is None:
            directory = Path(stack.enter_context(TemporaryDirectory(prefix="queueledger-demo-")))
        run_until_signalled(run_demo(directory.expanduser(), tenants, kafka=kafka, stay=not exit))
