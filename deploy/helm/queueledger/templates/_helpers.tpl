{{/* Names are fixed: the CRDs and webhooks are cluster-wide, so a cluster has one release. */}}

{{- define "queueledger.labels" -}}
app.kubernetes.io/name: queueledger
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The metadata of a namespaced object. Takes the root and the name. */}}
{{- define "queueledger.metadata" -}}
{{- $root := first . -}}
name: {{ last . }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "queueledger.labels" $root | nindent 2 }}
{{- end }}

{{/*
By the name of each role that runs: its replicas and resources. Each role has its own Deployment, so
that one's memory limit cannot kill another. Without Kafka, whoever appends to the log projects.
*/}}
{{- define "queueledger.roles" -}}
{{- $roles := dict }}
{{- range $role, $values := .Values.roles }}
  {{- $isNeeded := $.Values.collectorOnly | ternary (eq $role "collector") (or (ne $role "projector") $.Values.kafka.bootstrap) }}
  {{- if and $values.replicas $isNeeded }}{{ $_ := set $roles $role $values }}{{ end }}
{{- end }}
{{- toYaml $roles }}
{{- end }}

{{/* The annotations of what must outlive the release. Argo CD would prune it despite Helm's. */}}
{{- define "queueledger.keep" -}}
helm.sh/resource-policy: keep
argocd.argoproj.io/sync-options: Prune=false,Delete=false
{{- end }}

{{/* The Secret whose key `token` opens the metrics port. */}}
{{- define "queueledger.metricsSecret" -}}
{{ .Values.monitoring.tokenSecret | default "queueledger-metrics" }}
{{- end }}

{{/* Not empty if the chart runs PostgreSQL itself. */}}
{{- define "queueledger.ownsDatabase" -}}
{{- if not (or .Values.database.secret .Values.collectorOnly) }}true{{ end }}
{{- end }}

{{/* Not empty if a role connects to PostgreSQL. Takes the root and the role. */}}
{{- define "queueledger.usesDatabase" -}}
{{- $spared := (first .).Values.kafka.bootstrap | empty | ternary (list "admission") (list "admission" "collector") }}
{{- if not (has (last .) $spared) }}true{{ end }}
{{- end }}

{{/* Selects the pods of a role, or of `postgres`. */}}
{{- define "queueledger.selector" -}}
app.kubernetes.io/name: queueledger
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* mirror or native. Told from the CRD's schema, as the service tells it. */}}
{{- define "queueledger.mode" -}}
{{- $name := "namespacequeues.scheduling.volcano.sh" }}
{{- $crd := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" $name }}
{{- $volcanos := not (empty $crd) }}
{{- range (dig "spec" "versions" list $crd) }}
  {{- if dig "schema" "openAPIV3Schema" "properties" "status" "properties" "mirror" false . }}
    {{- $volcanos = false }}
  {{- end }}
{{- end }}
{{- if and $volcanos (eq .Values.mode "mirror") }}
  {{- fail "this cluster has Volcano's own NamespaceQueue CRD, which mode=mirror would overwrite" }}
{{- end }}
{{- if and $volcanos .Release.IsUpgrade (ne (dig "metadata" "annotations" "helm.sh/resource-policy" "" $crd) "keep") }}
  {{- if lookup "admissionregistration.k8s.io/v1" "MutatingWebhookConfiguration" "" "workloads.queueledger.io" }}
    {{- fail (printf "Volcano has taken its CRD over, and Helm would now delete it; first run `kubectl annotate crd %s helm.sh/resource-policy=keep`" $name) }}
  {{- end }}
{{- end }}
{{- or $volcanos (eq .Values.mode "native") | ternary "native" "mirror" }}
{{- end }}

{{/*
A serving certificate's Secret data: the one in the cluster while it has the right names, else a new
one. Takes the root and admission or api. It is remembered, so that every template gets the same.
*/}}
{{- define "queueledger.certificate" -}}
{{- $root := first . }}
{{- $name := printf "queueledger-%s-tls" (last .) }}
{{- if not (hasKey $root $name) }}
  {{- $hosts := include "queueledger.hosts" . | fromYamlArray }}
  {{- $stored := lookup "v1" "Secret" $root.Release.Namespace $name }}
  {{- $data := get $stored "data" }}
  {{- if ne (dig "metadata" "annotations" "queueledger.io/hosts" "" $stored) (join "," $hosts) }}
    {{- $authority := genCA (printf "queueledger-%s-ca" (last .)) 3650 }}
    {{- $addresses := eq (last .) "api" | ternary (list "127.0.0.1") list }}
    {{- $made := genSignedCert (print "queueledger-" (last .)) $addresses $hosts 3650 $authority }}
    {{- $data = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $made.Cert) "tls.key" (b64enc $made.Key) }}
  {{- end }}
  {{- $_ := set $root $name $data }}
{{- end }}
{{- get $root $name | toYaml }}
{{- end }}

{{/* The DNS names of that certificate. localhost is for `kubectl port-forward`. */}}
{{- define "queueledger.hosts" -}}
{{- $root := first . }}
{{- $service := printf "queueledger-%s.%s.svc" (last .) $root.Release.Namespace }}
{{- if eq (last .) "api" }}
  {{- concat (list $service (print $service ".cluster.local") "localhost") $root.Values.tls.apiHosts | toYaml }}
{{- else }}
  {{- list $service | toYaml }}
{{- end }}
{{- end }}
