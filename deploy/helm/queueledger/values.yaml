# With these values: one pod, with a private PostgreSQL on a persistent volume.
# With `database`: one pod and no volume. With `kafka` too: one Deployment for each role.

image:
  repository: queueledger
  tag: ""  # Default: the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []

# This cluster's name in the ledger. It must not change once there are events.
clusterName: default
# The IANA zone in which months begin.
timezone: UTC
# The Volcano scheduler's ConfigMap, as namespace/name.
schedulerConfig: volcano-system/volcano-scheduler-configmap
# Whose NamespaceQueue CRD the cluster has: ours (mirror) or Volcano's (native). `auto` looks.
# Tools that render without the cluster, such as Argo CD, cannot look and must be told.
mode: auto
# Any other setting in docs/reference/configuration.md, by its lower-case name.
# For example: {refresh_seconds: 60}.
settings: {}

database:
  # A Secret that holds the postgresql:// URL under `key`.
  secret: ""
  key: url
  # A Secret whose files appear in /etc/queueledger/database, for the URL's sslrootcert and the like.
  tlsSecret: ""

kafka:
  bootstrap: ""
  # Default: SASL_SSL with a user name, SSL with caSecret or clientSecret, else PLAINTEXT.
  protocol: ""
  mechanism: SCRAM-SHA-512
  username: ""
  passwordSecret: ""
  passwordKey: password
  # A Secret with ca.crt. Default: the system's CAs.
  caSecret: ""
  # A Secret with tls.crt and tls.key, for mutual TLS.
  clientSecret: ""

# Run only the collector, for a cluster whose ledger is in another cluster. It needs no database.
collectorOnly: false

# Without Kafka, a single pod runs every role.
single:
  resources:
    requests: {cpu: 250m, memory: 1Gi}
    limits: {memory: 4Gi}
  # The private PostgreSQL's volume. Uninstalling keeps it.
  volume:
    size: 50Gi
    storageClass: ""
    existingClaim: ""

# With Kafka, each role has its own Deployment.
roles:
  collector:
    replicas: 2
    resources: {requests: {cpu: 100m, memory: 256Mi}, limits: {memory: 2Gi}}
  projector:
    replicas: 2
    resources: {requests: {cpu: 100m, memory: 256Mi}, limits: {memory: 2Gi}}
  reconciler:
    replicas: 2
    resources: {requests: {cpu: 100m, memory: 256Mi}, limits: {memory: 2Gi}}
  admission:
    replicas: 2
    resources: {requests: {cpu: 100m, memory: 256Mi}, limits: {memory: 2Gi}}
  api:
    replicas: 2
    resources: {requests: {cpu: 100m, memory: 256Mi}, limits: {memory: 2Gi}}

tls:
  # Have cert-manager issue the certificates. Otherwise Helm creates them once, and keeps them.
  certManager: false
  # Further DNS names for the API's certificate.
  apiHosts: []
  # A Secret with your own tls.crt and tls.key for the API.
  apiSecret: ""

service:
  type: ClusterIP
  annotations: {}

networkPolicy:
  enabled: true
  # Each is a list of NetworkPolicy peers. An empty list admits everybody.
  api: []
  admission: []  # The caller is the API server, which no selector can match.
  # Do not leave this list empty: the metrics port is unauthenticated and names every queue.
  metrics:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  # NetworkPolicy egress rules. With none, egress is not restricted.
  egress: []

monitoring:
  # An OTLP/HTTP receiver of traces and metrics, such as http://otel-collector.monitoring:4318.
  otlpEndpoint: ""
  # A PodMonitor and the alert rules, for the Prometheus operator.
  prometheusOperator: false
  # A ConfigMap that Grafana's dashboard sidecar picks up.
  dashboard: false
  # Labels for the PodMonitor, the alert rules and the dashboard's ConfigMap.
  labels: {}

podSecurityContext:
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
podAnnotations: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
# Container variables other than the service's settings, such as OTEL_EXPORTER_OTLP_HEADERS.
extraEnv: []
