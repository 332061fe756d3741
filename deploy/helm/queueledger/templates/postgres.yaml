{{- if include "queueledger.ownsDatabase" . }}
{{- $name := "queueledger-postgres" }}
{{- $metadata := include "queueledger.metadata" (list . $name) }}
{{- $selector := include "queueledger.selector" "postgres" | fromYaml }}
{{- /* `single` is the name that 0.1 had for these values. `--reuse-values` supplies only that one. */}}
{{- $values := mergeOverwrite (deepCopy (.Values.postgres | default dict)) (.Values.single | default dict) }}
{{- $isReady := "pg_isready --host=127.0.0.1 --port=$QUEUELEDGER_PORT --username=queueledger --dbname=postgres" }}
{{- /* Status 1 means that the server is recovering from a crash, which a restart would begin again. */}}
{{- $isAlive := print $isReady " || [ $? = 1 ]" }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- $metadata | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ $name }}
  selector:
    matchLabels: {{ toJson $selector }}
  # It shares the service's image, and must not restart whenever that changes.
  updateStrategy: {type: OnDelete}
  template:
    {{- include "queueledger.pod" (list . "postgres") | nindent 4 }}
      containers:
        - name: postgres
          {{- include "queueledger.container" . | nindent 10 }}
          args: [postgres, "--address={{ $name }}.{{ .Release.Namespace }}.svc:5432"]
          env:
            - {name: QUEUELEDGER_DATA_DIR, value: /var/lib/queueledger}
            - {name: QUEUELEDGER_HOST, value: {{ get .Values.settings "host" | default "0.0.0.0" | quote }}}
            - {name: QUEUELEDGER_NAMESPACE, value: {{ quote .Release.Namespace }}}
            - {name: QUEUELEDGER_PORT, value: "5432"}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: postgres, containerPort: 5432}
          startupProbe:
            exec: {command: [sh, -c, {{ quote $isAlive }}]}
            timeoutSeconds: 5
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            exec: {command: [sh, -c, {{ quote $isAlive }}]}
            timeoutSeconds: 10
            periodSeconds: 15
            failureThreshold: 8
          readinessProbe:
            exec: {command: [sh, -c, {{ quote $isReady }}]}
            timeoutSeconds: 5
            periodSeconds: 5
            failureThreshold: 4
          resources: {{ $values.resources | default dict | toJson }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: data, mountPath: /var/lib/queueledger}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: tmp, emptyDir: {}}
        - name: data
          persistentVolumeClaim:
            claimName: {{ $values.volume.existingClaim | default "queueledger-data" | quote }}
        # PostgreSQL's parallel queries need more than a container's 64 MiB.
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
---
apiVersion: v1
kind: Service
metadata:
  {{- $metadata | nindent 2 }}
spec:
  selector: {{ toJson $selector }}
  ports:
    - {name: postgres, port: 5432, targetPort: postgres}
---
# The database's pod fills this in with `url` and `ca.crt`, from the password on its volume.
apiVersion: v1
kind: Secret
metadata:
  {{- $metadata | nindent 2 }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- $metadata | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- $metadata | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ $name }}], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: [{kind: ServiceAccount, namespace: {{ quote .Release.Namespace }}, name: {{ $name }}}]
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- $metadata | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{ toJson $selector }}
  policyTypes: [Ingress{{ if .Values.networkPolicy.egress }}, Egress{{ end }}]
  ingress:
    - ports: [{port: 5432}]
      from:
        {{- range $role, $_ := include "queueledger.roles" . | fromYaml }}
        {{- if include "queueledger.usesDatabase" (list $ $role) }}
        - podSelector:
            matchLabels: {{ include "queueledger.selector" $role | fromYaml | toJson }}
        {{- end }}
        {{- end }}
  {{- with .Values.networkPolicy.egress }}
  egress: {{ toJson . }}
  {{- end }}
{{- end }}
{{- if not $values.volume.existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "queueledger.metadata" (list . "queueledger-data") | nindent 2 }}
  annotations:
    {{- include "queueledger.keep" . | nindent 4 }}
spec:
  accessModes: [ReadWriteOnce]
  {{- with $values.volume.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote $values.volume.size }}}
{{- end }}
{{- end }}
