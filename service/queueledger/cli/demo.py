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
    """Run the whole system on a local cluster, with 35 generated days and jobs still arriving.

    With VOLCANO_BIN_DIR set, Volcano's own programs do the scheduling.

    Parameters
    ----------
    tenants
        How many tenants there are, up to 500.
    directory
        Keep the data here, and carry on from it next time. Default: a temporary folder.
    kafka
        Use Apache Kafka as the log.
    exit
        Stop once the usage table is printed, instead of at Ctrl-C.
    """
    configure_logging("WARNING")
    with ExitStack() as stack:
        if directory is None:
            directory = Path(stack.enter_context(TemporaryDirectory(prefix="queueledger-demo-")))
        run_until_signalled(run_demo(directory.expanduser(), tenants, kafka=kafka, stay=not exit))
