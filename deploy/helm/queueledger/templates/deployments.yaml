{{- $embedded := not (or .Values.database.secret .Values.kafka.bootstrap) }}
{{- range $name, $workload := include "queueledger.workloads" . | fromYaml }}
{{- $roles := $workload.roles }}
{{- $given := include "queueledger.given" (list $ $roles) | fromYaml }}
{{- $selector := include "queueledger.selector" $name | fromYaml }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "queueledger.metadata" (list $ $name) | nindent 2 }}
spec:
  replicas: {{ $workload.replicas }}
  selector:
    matchLabels: {{ toJson $selector }}
  {{- if $embedded }}
  strategy: {type: Recreate}
  {{- else }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  {{- end }}
  template:
    metadata:
      labels: {{ include "queueledger.labels" $ | fromYaml | merge (deepCopy $selector) | toJson }}
      {{- with $.Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      # The Services' names would become QUEUELEDGER_* variables, which are read as settings.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
        fsGroupChangePolicy: OnRootMismatch
        {{- with $.Values.podSecurityContext }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- range $field := list "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $field }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      {{- with $.Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      topologySpreadConstraints:
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{ toJson $selector }}
        {{- end }}
      containers:
        - name: queueledger
          image: "{{ $.Values.image.repository }}:{{ $.Values.image.tag | default $.Chart.AppVersion }}"
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args:
            - run
            {{- range $roles }}
            - --role={{ . }}
            {{- end }}
          env:
            {{- range $setting, $value := $given.settings }}
            - {name: QUEUELEDGER_{{ upper $setting }}, value: {{ quote $value }}}
            {{- end }}
            {{- range $setting, $key := $given.secrets }}
            - name: QUEUELEDGER_{{ upper $setting }}
              valueFrom:
                secretKeyRef: {{ toJson $key }}
            {{- end }}
            {{- with $.Values.monitoring.otlpEndpoint }}
            - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ quote . }}}
            {{- end }}
            {{- with $.Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 9470}
            {{- if has "api" $roles }}
            - {name: api, containerPort: 8470}
            {{- end }}
            {{- if has "admission" $roles }}
            - {name: admission, containerPort: 8443}
            {{- end }}
          startupProbe:
            httpGet: {port: metrics, path: /healthz}
            periodSeconds: 2
            failureThreshold: 90
          # This probe checks only the process, never Kafka or PostgreSQL.
          livenessProbe:
            httpGet: {port: metrics, path: /healthz}
            timeoutSeconds: 10
            periodSeconds: 15
            failureThreshold: 8
          readinessProbe:
            httpGet: {port: metrics, path: {{ include "queueledger.readiness" $roles | quote }}}
            timeoutSeconds: 5
            periodSeconds: 5
            failureThreshold: 4
          {{- if or (has "admission" $roles) (has "api" $roles) }}
          lifecycle:
            # Keep serving until the pod is removed from the Service's endpoints.
            preStop:
              sleep: {seconds: 5}
          {{- end }}
          resources: {{ $workload.resources | default dict | toJson }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if $embedded }}
            - {name: data, mountPath: /var/lib/queueledger}
            - {name: shm, mountPath: /dev/shm}
            {{- end }}
            {{- range keys $given.mounts | sortAlpha }}
            - {name: {{ . }}, mountPath: /etc/queueledger/{{ . }}, readOnly: true}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- if $embedded }}
        - name: data
          persistentVolumeClaim:
            claimName: {{ $.Values.single.volume.existingClaim | default "queueledger-data" | quote }}
        # PostgreSQL's parallel queries need more than a container's 64 MiB.
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
        {{- end }}
        {{- range $volume, $secret := $given.mounts }}
        - {name: {{ $volume }}, secret: {{ toJson $secret }}}
        {{- end }}
{{- if gt (int $workload.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "queueledger.metadata" (list $ $name) | nindent 2 }}
spec:
  maxUnavailable: 1
  # An outage of a store must not block the draining of nodes.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ toJson $selector }}
{{- end }}
{{- end }}
{{- if and $embedded (not .Values.single.volume.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "queueledger.metadata" (list . "queueledger-data") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.single.volume.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .Values.single.volume.size }}}
{{- end }}
