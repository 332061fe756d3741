# The default values of version 0.1, which `helm upgrade --reuse-values` carries over.
image:
  repository: queueledger
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []
clusterName: default
timezone: UTC
schedulerConfig: volcano-system/volcano-scheduler-configmap
mode: auto
settings: {}
database:
  secret: ""
  key: url
  tlsSecret: ""
kafka:
  bootstrap: ""
  protocol: ""
  mechanism: SCRAM-SHA-512
  username: ""
  passwordSecret: ""
  passwordKey: password
  caSecret: ""
  clientSecret: ""
collectorOnly: false
single:
  resources:
    requests: {cpu: 250m, memory: 1Gi}
    limits: {memory: 4Gi}
  volume:
    size: 50Gi
    storageClass: ""
    existingClaim: ""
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
  certManager: false
  apiHosts: []
  apiSecret: ""
service:
  type: ClusterIP
  annotations: {}
networkPolicy:
  enabled: true
  api: []
  admission: []
  metrics:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  egress: []
monitoring:
  otlpEndpoint: ""
  prometheusOperator: false
  dashboard: false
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
extraEnv: []
