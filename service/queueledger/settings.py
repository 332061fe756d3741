"""The service's settings. Each is a flag of `run` and a `QUEUELEDGER_*` variable."""

import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import unquote

import platformdirs
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SecretStr,
    ValidationInfo,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from queueledger.domain.errors import QueueledgerError
from queueledger.domain.instants import zone_named
from queueledger.domain.urls import is_confidential

RESERVED_PREFIX = "system:"
"""Of the users and groups that belong to Kubernetes itself."""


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
# Client options of libpq, which asyncpg would wrongly send to the server as parameters.
_CLIENT_OPTION = re.compile(
    r"(connect_timeout|keepalives\w*|tcp_user_timeout)=.*"
    r"|(channel_binding|gssencmode)=(prefer|disable)"
)


def _database_url(url: SecretStr) -> SecretStr:
    """Validate the URL here, because a driver's error or a ValidationError can quote the
    password."""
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


def _recorded_label(label: str, info: ValidationInfo) -> str:
    # A flag is first validated alone, without the other settings.
    if label not in (info.data or {}).get("labels", [label]):
        raise ValueError(f"the label {label} is not recorded; add it to QUEUELEDGER_LABELS")
    return label


def _issuer_url(url: str) -> str:
    if not is_confidential(url) or re.search(r"[?#\s]|//[^/]*@|/\.well-known/", url):
        raise ValueError("give the issuer as its tokens do, such as https://login.example.com")
    return url


def _console_url(url: str) -> str:
    match = re.fullmatch(r"(\w+://[^/?#@\s]+)(/console)?/?", url)
    if not match or not is_confidential(url):
        raise ValueError("give an https:// URL without a path, such as https://ledger.example.com")
    return match[1]


def _prometheus_url(url: str) -> str:
    """A ValidationError could quote a password, as for the database's URL."""
    if not re.fullmatch(r"https?://(\[[0-9a-fA-F:]+\]|[\w.-]+)(:\d{1,5})?(/[^?#@\s]*)?", url):
        raise QueueledgerError(
            "the Prometheus URL must look like http://prometheus.monitoring:9090, with a path if "
            "it has one, and with no user or query"
        )
    return url


def _selector(selector: str) -> str:
    matcher = r'\s*[A-Za-z_]\w*\s*(=|!=|=~|!~)\s*"([^"\\\n]|\\.)*"\s*'
    if not re.fullmatch(rf"{matcher}(,{matcher})*", selector):
        raise ValueError('give label matchers without braces, such as job="dcgm-exporter"')
    return selector


def _name_prefix(prefix: str) -> str:
    if prefix.startswith(RESERVED_PREFIX):
        raise ValueError(f"Kubernetes reserves names that begin with {RESERVED_PREFIX}")
    return prefix


def _required_claims(pairs: list[str]) -> list[str]:
    if not all(re.fullmatch(r"[^=]+=.*", pair) for pair in pairs):
        raise ValueError("give each as claim=value")
    return pairs


def _stripped(secret: SecretStr) -> SecretStr:
    """A Secret that was made from a file often ends in a newline."""
    return SecretStr(secret.get_secret_value().strip())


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
    """The kubeconfig file. Default: KUBECONFIG, ~/.kube/config, or the pod's service account."""
    context: str | None = None
    """The kubeconfig's context. Default: its current context."""
    namespace: str = "queueledger-system"
    """The namespace that holds the service's Leases."""
    timezone: Annotated[str, AfterValidator(lambda name: zone_named(name).key)] = "UTC"
    """The time zone of billing months and budget periods, such as Europe/Paris."""
    issuer: str = Field("", max_length=200, pattern=r"^[^\x00-\x1f]*$")
    """The name of whoever issues the statements, such as Example Corp Research Computing."""

    database_url: Annotated[SecretStr, AfterValidator(_database_url)] | None = None
    """A postgresql:// URL. Without one, a private PostgreSQL runs in the data folder."""
    data_dir: Path = platformdirs.user_data_path("queueledger")
    """Where the private PostgreSQL keeps its data."""
    signing_key_dir: Path | None = None
    """The folder of the key that signs closes. Default: DATA_DIR/signing or, with a database URL,
    the Secret queueledger-signing-key."""

    retention_months: int | None = Field(None, ge=1, le=1200)
    """Move a month's pods, users and events to an archive this many months after its close.
    Default: nothing expires."""
    archive_dir: Path | None = None
    """The folder for the archives of expired months. It must exist, and outlast the service."""

    kafka_bootstrap: str | None = None
    """Kafka brokers as host:port,... Without Kafka, the event log is kept only in the database."""
    kafka_topic: str = "queueledger.events"
    """The Kafka topic that holds the event log."""
    kafka_replication: int | None = Field(None, ge=1)
    """The replication factor of a new topic. Default: 3, or the number of brokers if lower."""
    kafka_protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] | None = None
    """Kafka's protocol. Default: SASL_SSL with a user, SSL with a certificate, else PLAINTEXT."""
    kafka_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = "SCRAM-SHA-512"
    """The SASL mechanism."""
    kafka_username: str | None = None
    """The SASL user name for Kafka."""
    kafka_password: SecretStr | None = None
    """The SASL password for Kafka."""
    kafka_ca_file: Path | None = None
    """The CA certificate of the Kafka brokers, in PEM. Default: the system's CAs."""
    kafka_cert_file: Path | None = None
    """A client certificate for mutual TLS with Kafka."""
    kafka_key_file: Path | None = None
    """The client certificate's private key, if it is in a separate file."""
    partitions: int = Field(4, ge=1, le=256)
    """The number of partitions of the event log. It must not change once there are events."""
    projector_workers: int = Field(4, ge=0, le=64)
    """The most extra processes with which a projector catches up on Kafka. It starts no more than
    there are partitions, or cores on the node, whatever its CPU limit. Each takes about 200 MB."""

    scheduler_names: CommaList = Field(["*"], min_length=1)
    """Account only for the pods of these schedulers; * accounts for every pod."""
    gpu_reservation_namespaces: CommaList = Field(["kai-resource-reservation", "runai-reservation"])
    """Namespaces whose pods only reserve GPUs for pods that share them. Those GPUs are free."""
    node_class_label: str = "nvidia.com/gpu.product"
    """The Node label whose value is the node class, which rates can depend on."""
    labels: CommaList = Field(["team", "project", "cost-center", "app.kubernetes.io/name"])
    """The labels of pods, PodGroups and namespaces to record, so that usage can be grouped by
    them."""
    cost_center_label: Annotated[str, AfterValidator(_recorded_label)] = Field(
        "cost-center", validate_default=False
    )
    """The Namespace label whose value is the cost centre on statements. It must be among
    `LABELS`."""

    watch_seconds: int = Field(5, ge=1, le=60)
    """The duration of each collector watch. A heartbeat is written after every second watch."""
    lease_seconds: int = Field(12, ge=2)
    """The time after which a standby takes over from a leader that has died."""
    compaction_seconds: int = Field(60, ge=1)
    """How often the API compresses the stored events and finished pods."""
    refresh_seconds: int = Field(300, ge=1)
    """How often the usage and cost in objects' status are updated."""
    share_half_life_hours: int = Field(7 * 24, ge=6, le=90 * 24)
    """The age at which usage counts half, in `shares` and its metrics."""
    alert_receivers_file: Path | None = None
    """A YAML file with the chat, e-mail and webhook addresses that get Budgets' alerts."""

    prometheus_url: Annotated[str, AfterValidator(_prometheus_url)] | None = None
    """A Prometheus that scrapes the DCGM exporter. Setting it records how much GPUs are used."""
    prometheus_token_file: Path | None = None
    """A file with the bearer token for Prometheus."""
    prometheus_ca_file: Path | None = None
    """The CA certificate of Prometheus, in PEM. Default: the system's CAs."""
    prometheus_selector: Annotated[str, AfterValidator(_selector)] | None = None
    """Label matchers that the exporter's series must meet, such as job="dcgm-exporter"."""
    prometheus_cluster_label: str | None = Field(None, pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")
    """Where one Prometheus serves several clusters, the label with their names in the ledger."""
    prometheus_history_days: int = Field(15, ge=1, le=400)
    """How far back to fill in GPU activity that the ledger lacks."""

    scheduler_config: str = Field(
        "volcano-system/volcano-scheduler-configmap", pattern=r"^[a-z0-9-]+/[a-z0-9.-]+$"
    )
    """The Volcano scheduler's ConfigMap, as namespace/name."""
    max_queue_depth: int = Field(5, ge=2)
    """The maximum depth of the queue tree. Keep it equal to Volcano's --max-queue-depth."""
    max_namespace_queues: int = Field(100, ge=1, le=1000)
    """The maximum number of NamespaceQueues in one namespace."""
    seal_seconds: float = Field(60, ge=0)
    """The wait before an opted-in Queue can have children. Use the API server's request timeout."""
    admission_port: int = Field(8443, ge=0, le=65535)
    """The port of the admission webhooks."""
    admission_cert_dir: Path | None = None
    """The folder with the webhooks' tls.crt and tls.key. Default: DATA_DIR/admission."""

    host: str = "127.0.0.1"
    """The address that every port listens on."""
    port: int = Field(8470, ge=0, le=65535)
    """The port for the API, the probes, and the metrics that name no tenant."""
    cert_dir: Path | None = None
    """A folder with tls.crt and tls.key. If it is set, the API is served over HTTPS."""
    metrics_port: int | None = Field(None, ge=0, le=65535)
    """An HTTP port for the probes and all metrics, including per-queue ones."""
    metrics_token_file: Path | None = None
    """A file with the bearer token that /metrics requires on the metrics port."""
    trace_ratio: float = Field(0.01, ge=0, le=1)
    """The fraction of batches and requests to trace, if an OTLP endpoint is set."""
    log_level: str = Field("INFO", pattern="(?i)^(DEBUG|INFO|WARNING|ERROR)$")
    """The log level: DEBUG, INFO, WARNING or ERROR."""
    log_format: Literal["text", "json"] = "text"
    """The log format. JSON lines include trace ids."""

    console_url: Annotated[str, AfterValidator(_console_url)] | None = None
    """Where browsers reach the console, such as https://ledger.example.com. Single sign-on needs
    it."""
    oidc_issuer_url: Annotated[str, AfterValidator(_issuer_url)] | None = None
    """The OpenID provider's issuer. Setting it turns on single sign-on for the console."""
    oidc_client_id: str | None = None
    """The console's client id at the provider."""
    oidc_client_secret: Annotated[SecretStr, AfterValidator(_stripped)] | None = None
    """The client's secret. A public client has none."""
    oidc_ca_file: Path | None = None
    """The CA certificate of the provider, in PEM. Default: the system's CAs."""
    oidc_scopes: CommaList = Field(["email", "profile"])
    """The scopes to ask for besides openid."""
    oidc_username_claim: str = "sub"
    """The claim that holds the user's name."""
    oidc_username_prefix: Annotated[str, AfterValidator(_name_prefix)] | None = None
    """Put before user names; - for none. Default: the issuer and #, or none for the claim email."""
    oidc_groups_claim: str | None = None
    """The claim that holds the user's groups. Without it, no groups are read."""
    oidc_groups_prefix: Annotated[str, AfterValidator(_name_prefix)] | None = None
    """Put before group names."""
    oidc_required_claims: Annotated[CommaList, AfterValidator(_required_claims)] = Field([])
    """The values that an ID token must have, as claim=value,..."""
    oidc_session_seconds: int = Field(3600, ge=1, le=12 * 3600)
    """How long single sign-on lasts, and so how long a user keeps groups that they have lost."""

    @model_validator(mode="after")
    def _single_sign_on_is_complete(self) -> Self:
        needed = ("oidc_issuer_url", "oidc_client_id", "console_url")
        missing = [f"QUEUELEDGER_{name.upper()}" for name in needed if not getattr(self, name)]
        if missing and (self.oidc_issuer_url or self.oidc_client_id):
            raise QueueledgerError(f"single sign-on also needs {' and '.join(missing)}")
        return self

    @model_validator(mode="after")
    def _prometheus_token_is_protected(self) -> Self:
        url = self.prometheus_url
        if url and self.prometheus_token_file and not is_confidential(url):
            raise QueueledgerError("a token is sent to Prometheus only at an https:// URL")
        return self

    @model_validator(mode="after")
    def _retention_has_an_archive(self) -> Self:
        if self.retention_months and not self.archive_dir:
            raise QueueledgerError(
                "QUEUELEDGER_RETENTION_MONTHS also needs QUEUELEDGER_ARCHIVE_DIR, "
                "since nothing expires before it has been archived"
            )
        return self

    def accounts_for(self, scheduler: str) -> bool:
        return "*" in self.scheduler_names or scheduler in self.scheduler_names

    def secrets(self) -> list[str]:
        """The passwords to redact from logs and messages."""
        url = self.database_url.get_secret_value() if self.database_url else ""
        password = re.match(r"\w+://[^:@/]*:([^@/]*)@", url)
        found = [password[1], unquote(password[1])] if password else []
        others = (self.kafka_password, self.oidc_client_secret)
        return found + [secret.get_secret_value() for secret in others if secret]

    @property
    def scheduler_config_key(self) -> tuple[str, str]:
        """The namespace and name of the scheduler's ConfigMap."""
        namespace, _, name = self.scheduler_config.partition("/")
        return namespace, name

    @property
    def behind_seconds(self) -> int:
        """The watermark age at which the ledger counts as behind: 30 s over a healthy maximum."""
        return 30 + 3 * self.watch_seconds
