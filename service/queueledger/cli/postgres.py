"""`queueledger postgres`."""

from queueledger.cli.settings_flags import SettingsFlags, settings_from
from queueledger.installation.chart_postgres import run_chart_postgres
from queueledger.runtime.process import run_until_signalled
from queueledger.telemetry.logs import configure_logging


def postgres(*, address: str, flags: SettingsFlags = None) -> None:
    """Run the Helm chart's own PostgreSQL. The chart runs this command for you.

    It serves the private database in --data-dir on --host and --port, over TLS, and writes its URL
    and certificate to the Secret queueledger-postgres in --namespace.

    Parameters
    ----------
    address
        The host:port at which the other pods reach this server.
    """
    settings = settings_from(flags)
    configure_logging(settings.log_level, settings.log_format == "json")
    run_until_signalled(run_chart_postgres(settings, address))
