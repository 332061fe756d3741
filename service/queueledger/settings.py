"""The service's settings. Each is a flag of `run` and a `QUEUELEDGER_*` variable."""

import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import unquote

import platformdirs
from pydantic import AfterValidator, BeforeValidator, Field, SecretStr
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from queueledger.domain.errors import QueueledgerError
from queueledger.domain.instants import zone_named


class Role(StrEnum):
    COLLECTOR = "collector"
    PROJECTOR = "projector"
    RECONCILER = "reconciler"
    ADMISSION = "admission"
    API = "api"


def _split(value: str | list[str]) -> list[str]:
    joined = value if isinstance(value, str) else ",".join(value)
    return [part.strip() for part in joined.split(",") if part.strip()]


CommaList = Annotated[list[str], NoDecode, BeforeValidator(_split)]

_HOST = r"(\[[^]]+\]|[^@/?#:,\s]*)(:\d*)?"
_DATABASE_URL = re.compile(
    rf"postgres(ql)?(\+\w+)?(?P<place>://([^@/?#\[\]]*@)?{_HOST}(,{_HOST})*(/[^@?#]*)?)"
    r"(\?(?P<options>[^#]*))?"
)
# libpq's own, which asyncpg would pass on to the server as its parameters.
_CLIENT_OPTION = re.compile(
    r"(connect_timeout|keepalives\w*|tcp_user_timeout)=.*"
    r"|(channel_binding|gssencmode)=(prefer|disable)"
)


def _database_url(url: SecretStr) -> SecretStr:
    """A driver's complaint about a URL can quote the password, as would a ValidationError."""
    if not (match := _DATABASE_URL.fullmatch(url.get_secret_value().strip())):
        raise QueueledgerError(
            "the database URL must look like postgresql://user:password@host:5432/name, with any "
            "of @ / ? # [ ] in the password percent-encoded"
        )
    given = filter(None, (match["options"] or "").split("&"))
    options = [option for option in given if not _CLIENT_OPTION.fullmatch(option)]
    if "channel_binding=require" in options:
        raise QueueledgerError("channel_binding=require is not supported; use sslmode=verify-full")
    return SecretStr(f"postgresql{match['place']}?{'&'.join(options)}".removesuffix("?"))


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="QUEUELEDGER_",
        env_ignore_empty=True,
        use_attribute_docstrings=True,
        hide_input_in_errors=True,
    )

    cluster_name: str = Field("default", pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$")
    """This cluster's name in the ledger. It must not change once there are events."""
    kubeconfig: Path | None = None
    """Default: KUBECONFIG, the pod's service account, or ~/.kube/config."""
    namespace: str = "queueledger-system"
    """The namespace that holds the service's Leases."""
    timezone: Annotated[str, AfterValidator(lambda name: zone_named(name).key)] = "UTC"
    """The IANA zone in which months begin."""

    database_url: Annotated[SecretStr, AfterValidator(_database_url)] | None = None
    """A postgresql:// URL. Without one, a private PostgreSQL runs in the data folder."""
    data_dir: Path = platformdirs.user_data_path("queueledger")
    """Where the private PostgreSQL keeps its data."""

    kafka_bootstrap: str | None = None
    """Kafka brokers as host:port,... Without them, the database's event table is the log."""
    kafka_topic: str = "queueledger.events"
    """The topic that holds the log."""
    kafka_replication: int | None = Field(None, ge=1)
    """Replicas of a new topic. Default: 3, or every broker if there are fewer."""
    kafka_protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] | None = None
    """Default: SASL_SSL with a user name, SSL with a certificate file, else PLAINTEXT."""
    kafka_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = "SCRAM-SHA-512"
    """The SASL mechanism."""
    kafka_username: str | None = None
    """The SASL user."""
    kafka_password: SecretStr | None = None
    """That user's password."""
    kafka_ca_file: Path | None = None
    """The authority of the brokers' certificates, in PEM. Default: the system's."""
    kafka_cert_file: Path | None = None
    """A client certificate, for mutual TLS."""
    kafka_key_file: Path | None = None
    """Its key, unless it is in the same file."""
    partitions: int = Field(4, ge=1, le=256)
    """Partitions of the log. It must not change once there are events."""

    scheduler_names: CommaList = Field(["*"], min_length=1)
    """Account only for the pods of these schedulers; * accounts for every pod."""
    gpu_reservation_namespaces: CommaList = Field(["kai-resource-reservation", "runai-reservation"])
    """Namespaces whose pods only reserve GPUs for pods that share them. Those GPUs are free."""
    node_class_label: str = "nvidia.com/gpu.product"
    """The node label that gives a pod its node class."""
    labels: CommaList = Field(["team", "project", "cost-center", "app.kubernetes.io/name"])
    """Labels of pods, PodGroups and namespaces to record, for grouping usage."""

    watch_seconds: int = Field(5, ge=1, le=60)
    """Length of the collector's watches. A heartbeat follows every second one."""
    lease_seconds: int = Field(12, ge=2)
    """How long after a leader dies another takes over."""
    refresh_seconds: int = Field(300, ge=1)
    """How often the usage shown in the cluster moves on."""

    scheduler_config: str = Field(
        "volcano-system/volcano-scheduler-configmap", pattern=r"^[a-z0-9-]+/[a-z0-9.-]+$"
    )
    """The Volcano scheduler's ConfigMap, as namespace/name."""
    max_queue_depth: int = Field(5, ge=2)
    """Levels of queues below the root. Keep it equal to Volcano's --max-queue-depth."""
    max_namespace_queues: int = Field(100, ge=1, le=1000)
    """The most NamespaceQueues that one namespace may have."""
    seal_seconds: float = Field(60, ge=0)
    """The wait before an opted-in Queue gets a child: the API server's request timeout."""
    admission_port: int = Field(8443, ge=0, le=65535)
    """The port of the admission webhooks."""
    admission_cert_dir: Path | None = None
    """The folder of the webhooks' tls.crt and tls.key. Default: admission in the data folder."""

    host: str = "127.0.0.1"
    """The address that every port listens on."""
    port: int = Field(8470, ge=0, le=65535)
    """The port of the API, the probes and the metrics that tell nothing of tenants."""
    cert_dir: Path | None = None
    """A folder with tls.crt and tls.key. With one, that port serves HTTPS."""
    metrics_port: int | None = Field(None, ge=0, le=65535)
    """A plain HTTP port for the probes and all metrics, per-queue ones too. It asks no token."""
    trace_ratio: float = Field(0.01, ge=0, le=1)
    """The share of batches and requests that are traced, once there is an OTLP endpoint."""
    log_level: str = Field("INFO", pattern="(?i)^(DEBUG|INFO|WARNING|ERROR)$")
    """DEBUG, INFO, WARNING or ERROR."""
    log_format: Literal["text", "json"] = "text"
    """JSON lines carry trace ids."""

    def accounts_for(self, scheduler: str) -> bool:
        return "*" in self.scheduler_names or scheduler in self.scheduler_names

    def secrets(self) -> list[str]:
        """What must never be shown."""
        url = self.database_url.get_secret_value() if self.database_url else ""
        password = re.match(r"\w+://[^:@/]*:([^@/]*)@", url)
        found = [password[1], unquote(password[1])] if password else []
        return found + ([self.kafka_password.get_secret_value()] if self.kafka_password else [])

    @property
    def scheduler_config_key(self) -> tuple[str, str]:
        """Its namespace and name."""
        namespace, _, name = self.scheduler_config.partition("/")
        return namespace, name

    @property
    def behind_seconds(self) -> int:
        """The ledger is behind when its watermark is older: 30 s more than a healthy one can be."""
        return 30 + 3 * self.watch_seconds
