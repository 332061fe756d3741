{{- $labels := include "queueledger.labels" . | fromYaml | merge (deepCopy .Values.monitoring.labels) }}
{{- $metadata := dict "name" "queueledger" "namespace" .Release.Namespace "labels" $labels }}
{{- $secret := include "queueledger.metricsSecret" . }}
{{- if not .Values.monitoring.tokenSecret }}
---
# It has no roles. Kubernetes generates its token, so every rendering of the chart is the same.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "queueledger.metadata" (list . $secret) | nindent 2 }}
    app.kubernetes.io/component: metrics
automountServiceAccountToken: false
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "queueledger.metadata" (list . $secret) | nindent 2 }}
  annotations:
    kubernetes.io/service-account.name: {{ $secret }}
type: kubernetes.io/service-account-token
{{- end }}
{{- if .Values.monitoring.prometheusOperator }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{ toJson $metadata }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: queueledger}
  podMetricsEndpoints:
    - port: metrics
      authorization:
        credentials: {name: {{ quote $secret }}, key: token}
{{- if not .Values.collectorOnly }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{ toJson $metadata }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{ merge (dict "name" "queueledger-dashboard" "labels" (dict "grafana_dashboard" "1")) $metadata | toJson }}
data:
  queueledger.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
