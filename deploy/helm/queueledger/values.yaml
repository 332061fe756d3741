# Each role has its own Deployment. Without `database`, the chart also runs PostgreSQL on a
# persistent volume. With `kafka`, the log is kept there too, and the projectors run.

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

alerts:
  # A Secret that lists, under `key`, who gets Budgets' alerts by chat, e-mail or webhook.
  secret: ""
  key: receivers.yaml

# A Prometheus that scrapes NVIDIA's DCGM exporter, to show how much of the allocated GPUs was used.
prometheus:
  # Setting it turns that on. For example: http://prometheus-operated.monitoring:9090.
  url: ""
  # A Secret that holds a bearer token under `tokenKey`. It needs an https:// URL.
  tokenSecret: ""
  tokenKey: token
  # A Secret with ca.crt. Default: the system's CAs.
  caSecret: ""
  # Label matchers that the exporter's series must meet, such as job="dcgm-exporter".
  selector: ""
  # Where one Prometheus serves several clusters, the label that has each one's `clusterName`.
  clusterLabel: ""

# Moving the pods, users and events of old months out of the database and Kafka, into archives.
retention:
  # Months after its close at which a month expires. With 0, nothing does.
  months: 0
  # A PersistentVolumeClaim for the archives. Every API pod mounts it, so it needs ReadWriteMany
  # unless they share a node.
  existingClaim: ""

# Run only the collector, for a cluster whose ledger is in another cluster. It needs no database.
collectorOnly: false

# The chart's own PostgreSQL, which runs unless `database.secret` is set. Its pod takes a new image
# or new values only when you delete it.
postgres:
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 4Gi}
  # Uninstalling keeps the volume.
  volume:
    size: 50Gi
    storageClass: ""
    existingClaim: ""

roles:
  collector:
    replicas: 2
    resources: {requests: {cpu: 100m, memory: 256Mi}, limits: {memory: 2Gi}}
  projector:  # Only with Kafka.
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

# Let every user of the cluster reach the API through the API server, with only a kubeconfig.
# RBAC still decides what each one sees.
logins: true

service:
  type: ClusterIP
  annotations: {}

# An Ingress for the console and the API, over HTTPS.
ingress:
  # Setting it makes the Ingress.
  host: ""
  className: ""
  # A Secret with tls.crt and tls.key for the host. Default: the controller's own certificate.
  tlsSecret: ""
  # The Service speaks HTTPS, which each controller is told in its own way.
  annotations:
    nginx.ingress.kubernetes.io/backend-protocol: HTTPS

# Single sign-on for the console. Give the claims and prefixes that kube-apiserver has in its
# --oidc-* flags, so that the same bindings serve both.
oidc:
  # Setting it turns single sign-on on.
  issuerUrl: ""
  clientId: ""
  # The name of a Secret that holds the client secret under `secretKey`. A public client has none.
  secret: ""
  secretKey: client-secret
  # A Secret with the provider's ca.crt. Default: the system's CAs.
  caSecret: ""
  # Where browsers reach the console. Default: https:// and `ingress.host`.
  consoleUrl: ""
  scopes: [email, profile]
  usernameClaim: sub
  # "-" for none. Default: the issuer and #, or none if the claim is `email`.
  usernamePrefix: ""
  groupsClaim: ""
  groupsPrefix: ""
  # The values that an ID token must have, such as {hd: example.com}.
  requiredClaims: {}
  sessionSeconds: 3600

networkPolicy:
  enabled: true
  # Each is a list of NetworkPolicy peers. An empty list admits everybody.
  api: []  # Logins come from the API server, so a list must have its addresses.
  admission: []  # The caller is the API server, which no selector can match.
  # This list cannot be empty. Scrapers also need the token: see `monitoring.tokenSecret`.
  metrics:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  # NetworkPolicy egress rules. With none, egress is not restricted. They must allow the API
  # server, and the provider of `oidc`. The chart adds rules for its own PostgreSQL, and for DNS in
  # kube-system.
  egress: []

monitoring:
  # An OTLP/HTTP receiver of traces and metrics, such as http://otel-collector.monitoring:4318.
  otlpEndpoint: ""
  # A PodMonitor and the alert rules, for the Prometheus operator.
  prometheusOperator: false
  # A Secret whose key `token` scrapers must send. Default: the chart's own, queueledger-metrics.
  tokenSecret: ""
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
