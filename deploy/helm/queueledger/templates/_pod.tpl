{{/* What every pod's template has. Takes the root and the role, or `postgres`. */}}
{{- define "queueledger.pod" -}}
{{- $root := first . }}
{{- $values := $root.Values }}
{{- $affinity := deepCopy ($values.affinity | default dict) }}
{{- /* The collector holds the changes while the database is down, so one drain should not stop both. */}}
{{- $apart := get (dict "collector" "postgres" "postgres" "collector") (last .) }}
{{- if and $apart (include "queueledger.ownsDatabase" $root) }}
  {{- $field := "preferredDuringSchedulingIgnoredDuringExecution" }}
  {{- $selector := dict "matchLabels" (include "queueledger.selector" $apart | fromYaml) }}
  {{- $term := dict "weight" 100 "podAffinityTerm" (dict "topologyKey" "kubernetes.io/hostname" "labelSelector" $selector) }}
  {{- $terms := append (dig "podAntiAffinity" $field list $affinity) $term }}
  {{- $_ := mergeOverwrite $affinity (dict "podAntiAffinity" (dict $field $terms)) }}
{{- end -}}
metadata:
  labels: {{ include "queueledger.labels" $root | fromYaml | merge (include "queueledger.selector" (last .) | fromYaml) | toJson }}
  {{- with $values.podAnnotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  serviceAccountName: queueledger-{{ last . }}
  # The Services' names would become QUEUELEDGER_* variables, which are read as settings.
  enableServiceLinks: false
  terminationGracePeriodSeconds: 60
  securityContext:
    runAsNonRoot: true
    seccompProfile: {type: RuntimeDefault}
    fsGroupChangePolicy: OnRootMismatch
    {{- with $values.podSecurityContext }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  {{- range $field := list "priorityClassName" "nodeSelector" "tolerations" }}
  {{- with get $values $field }}
  {{ $field }}: {{ toJson . }}
  {{- end }}
  {{- end }}
  {{- with $affinity }}
  affinity: {{ toJson . }}
  {{- end }}
  {{- with $values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
{{- end }}

{{/* What every container has. */}}
{{- define "queueledger.container" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
