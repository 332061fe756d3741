# What version 0.1 of the chart rendered for its one pod. The upgrade test starts from this.
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: queueledger-data
  namespace: "ledger"
  labels:
    app.kubernetes.io/name: queueledger
    app.kubernetes.io/instance: "queueledger"
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/managed-by: Helm
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: "50Gi"}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: queueledger
  namespace: "ledger"
  labels:
    app.kubernetes.io/name: queueledger
    app.kubernetes.io/instance: "queueledger"
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/managed-by: Helm
spec:
  replicas: 1
  selector:
    matchLabels: {"app.kubernetes.io/component":"all","app.kubernetes.io/name":"queueledger"}
  strategy: {type: Recreate}
  template:
    metadata:
      labels: {"app.kubernetes.io/component":"all","app.kubernetes.io/instance":"queueledger","app.kubernetes.io/managed-by":"Helm","app.kubernetes.io/name":"queueledger","app.kubernetes.io/version":"0.1.0"}
    spec:
      serviceAccountName: queueledger
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
        fsGroupChangePolicy: OnRootMismatch
        fsGroup: 10001
        runAsGroup: 10001
        runAsUser: 10001
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {"app.kubernetes.io/component":"all","app.kubernetes.io/name":"queueledger"}
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {"app.kubernetes.io/component":"all","app.kubernetes.io/name":"queueledger"}
      containers:
        - name: queueledger
          image: "queueledger:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - run
            - --role=admission
            - --role=api
            - --role=collector
            - --role=projector
            - --role=reconciler
          env:
            - {name: QUEUELEDGER_ADMISSION_CERT_DIR, value: "/etc/queueledger/admission"}
            - {name: QUEUELEDGER_ADMISSION_PORT, value: "8443"}
            - {name: QUEUELEDGER_CERT_DIR, value: "/etc/queueledger/api"}
            - {name: QUEUELEDGER_CLUSTER_NAME, value: "test"}
            - {name: QUEUELEDGER_DATA_DIR, value: "/var/lib/queueledger"}
            - {name: QUEUELEDGER_HOST, value: "0.0.0.0"}
            - {name: QUEUELEDGER_LOG_FORMAT, value: "json"}
            - {name: QUEUELEDGER_METRICS_PORT, value: "9470"}
            - {name: QUEUELEDGER_NAMESPACE, value: "ledger"}
            - {name: QUEUELEDGER_PORT, value: "8470"}
            - {name: QUEUELEDGER_REFRESH_SECONDS, value: "1"}
            - {name: QUEUELEDGER_SCHEDULER_CONFIG, value: "volcano-system/volcano-scheduler-configmap"}
            - {name: QUEUELEDGER_SEAL_SECONDS, value: "0"}
            - {name: QUEUELEDGER_TIMEZONE, value: "UTC"}
            - {name: QUEUELEDGER_WATCH_SECONDS, value: "1"}
          ports:
            - {name: metrics, containerPort: 9470}
            - {name: api, containerPort: 8470}
            - {name: admission, containerPort: 8443}
          startupProbe:
            httpGet: {port: metrics, path: /healthz}
            periodSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: {port: metrics, path: /healthz}
            timeoutSeconds: 10
            periodSeconds: 15
            failureThreshold: 8
          readinessProbe:
            httpGet: {port: metrics, path: "/readyz?part=admission"}
            timeoutSeconds: 5
            periodSeconds: 5
            failureThreshold: 4
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          resources: {"limits":{"memory":"4Gi"},"requests":{"cpu":"250m","memory":"1Gi"}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: data, mountPath: /var/lib/queueledger}
            - {name: shm, mountPath: /dev/shm}
            - {name: admission, mountPath: /etc/queueledger/admission, readOnly: true}
            - {name: api, mountPath: /etc/queueledger/api, readOnly: true}
      volumes:
        - {name: tmp, emptyDir: {}}
        - name: data
          persistentVolumeClaim:
            claimName: "queueledger-data"
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
        - {name: admission, secret: {"secretName":"queueledger-admission-tls"}}
        - {name: api, secret: {"secretName":"queueledger-api-tls"}}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: queueledger
  namespace: "ledger"
  labels:
    app.kubernetes.io/name: queueledger
    app.kubernetes.io/instance: "queueledger"
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/managed-by: Helm
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: queueledger:queueledger-queue-reader
  labels:
    app.kubernetes.io/name: queueledger
    app.kubernetes.io/instance: "queueledger"
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/managed-by: Helm
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: queueledger-queue-reader}
subjects: [{"kind":"ServiceAccount","name":"queueledger","namespace":"ledger"}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: queueledger:queueledger-api
  labels:
    app.kubernetes.io/name: queueledger
    app.kubernetes.io/instance: "queueledger"
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/managed-by: Helm
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: queueledger-api}
subjects: [{"kind":"ServiceAccount","name":"queueledger","namespace":"ledger"}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: queueledger:queueledger-collector
  labels:
    app.kubernetes.io/name: queueledger
    app.kubernetes.io/instance: "queueledger"
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/managed-by: Helm
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: queueledger-collector}
subjects: [{"kind":"ServiceAccount","name":"queueledger","namespace":"ledger"}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: queueledger:queueledger-queue-writer
  labels:
    app.kubernetes.io/name: queueledger
    app.kubernetes.io/instance: "queueledger"
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/managed-by: Helm
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: queueledger-queue-writer}
subjects: [{"kind":"ServiceAccount","name":"queueledger","namespace":"ledger"}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: queueledger:queueledger-numbers
  labels:
    app.kubernetes.io/name: queueledger
    app.kubernetes.io/instance: "queueledger"
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/managed-by: Helm
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: queueledger-numbers}
subjects: [{"kind":"ServiceAccount","name":"queueledger","namespace":"ledger"}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: queueledger
  namespace: "ledger"
  labels:
    app.kubernetes.io/name: queueledger
    app.kubernetes.io/instance: "queueledger"
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/managed-by: Helm
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: ["queueledger-collector","queueledger-witness","queueledger-reconciler"]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: queueledger
  namespace: "ledger"
  labels:
    app.kubernetes.io/name: queueledger
    app.kubernetes.io/instance: "queueledger"
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/managed-by: Helm
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: queueledger}
subjects: [{"kind":"ServiceAccount","name":"queueledger","namespace":"ledger"}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: queueledger
  namespace: "ledger"
  labels:
    app.kubernetes.io/name: queueledger
    app.kubernetes.io/instance: "queueledger"
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/managed-by: Helm
spec:
  podSelector:
    matchLabels: {"app.kubernetes.io/component":"all","app.kubernetes.io/name":"queueledger"}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8443}]
    - ports: [{port: 8470}]
    - ports: [{port: 9470}]
      from: [{"namespaceSelector":{"matchLabels":{"kubernetes.io/metadata.name":"monitoring"}}}]
---
apiVersion: v1
kind: Service
metadata:
  name: queueledger-admission
  namespace: "ledger"
  labels:
    app.kubernetes.io/name: queueledger
    app.kubernetes.io/instance: "queueledger"
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/managed-by: Helm
spec:
  type: ClusterIP
  selector: {"app.kubernetes.io/component":"all","app.kubernetes.io/name":"queueledger"}
  ports:
    - {name: https, port: 443, targetPort: admission}
---
apiVersion: v1
kind: Service
metadata:
  name: queueledger-api
  namespace: "ledger"
  labels:
    app.kubernetes.io/name: queueledger
    app.kubernetes.io/instance: "queueledger"
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/managed-by: Helm
spec:
  type: ClusterIP
  selector: {"app.kubernetes.io/component":"all","app.kubernetes.io/name":"queueledger"}
  ports:
    - {name: https, port: 443, targetPort: api}
