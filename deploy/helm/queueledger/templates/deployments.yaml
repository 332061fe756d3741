{{- range $role, $workload := include "queueledger.roles" . | fromYaml }}
{{- $name := print "queueledger-" $role }}
{{- $given := include "queueledger.given" (list $ $role) | fromYaml }}
{{- $selector := include "queueledger.selector" $role | fromYaml }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "queueledger.metadata" (list $ $name) | nindent 2 }}
spec:
  replicas: {{ $workload.replicas }}
  selector:
    matchLabels: {{ toJson $selector }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    {{- include "queueledger.pod" (list $ $role) | nindent 4 }}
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
          {{- include "queueledger.container" $ | nindent 10 }}
          args: [run, --role={{ $role }}]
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
            {{- if eq $role "api" }}
            - {name: api, containerPort: 8470}
            {{- end }}
            {{- if eq $role "admission" }}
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
            httpGet: {port: metrics, path: {{ include "queueledger.readiness" $role | quote }}}
            timeoutSeconds: 5
            periodSeconds: 5
            failureThreshold: 4
          {{- if has $role (list "admission" "api") }}
          lifecycle:
            # Keep serving until the pod is removed from the Service's endpoints.
            preStop:
              sleep: {seconds: 5}
          {{- end }}
          resources: {{ $workload.resources | default dict | toJson }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- with $given.settings.archive_dir }}
            - {name: archives, mountPath: {{ . }}}
            {{- end }}
            {{- range keys $given.mounts | sortAlpha }}
            - {name: {{ . }}, mountPath: /etc/queueledger/{{ . }}, readOnly: true}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- if $given.settings.archive_dir }}
        - {name: archives, persistentVolumeClaim: {claimName: {{ quote $.Values.retention.existingClaim }}}}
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
