{{- /* Everything under files/, which `queueledger install` applies too. */}}
{{- $mirror := eq (include "queueledger.mode" .) "mirror" }}
{{- $config := splitList "/" .Values.schedulerConfig | last | quote }}
{{- /* Only a cluster's own cards price its usage, and no month closes while any is unpriced. */}}
{{- $forCollector := list "queueledger-collector" "ratecards.queueledger.io" "queueledger-authors" "queueledger-namespace-changed-by" }}
{{- $mutatingPolicies := "" }}
{{- range list "admissionregistration.k8s.io/v1beta1" "admissionregistration.k8s.io/v1" }}
{{- if $.Capabilities.APIVersions.Has (print . "/MutatingAdmissionPolicy") }}{{ $mutatingPolicies = . }}{{ end }}
{{- end }}
{{- range $path, $_ := .Files.Glob "files/*/*.yaml" }}
{{- $folder := dir $path | base }}
{{- $forMirrors := or (has $folder (list "policies" "webhooks")) (eq $path "files/crds/namespacequeues.yaml") }}
{{- if and (ne $folder "seal") (or $.Values.logins (ne $folder "logins")) (or $mirror (not $forMirrors)) (or $mutatingPolicies (ne $folder "tenant-label")) }}
{{- range regexSplit "(?m)^---$" ($.Files.Get $path | replace "volcano-scheduler-configmap" $config) -1 }}
{{- $object := fromYaml . }}
{{- if $object.Error }}{{ fail (printf "%s: %s" $path $object.Error) }}{{ end }}
{{- if or (not $.Values.collectorOnly) (has $object.metadata.name $forCollector) }}
{{- if hasPrefix "MutatingAdmissionPolicy" $object.kind }}{{ $_ := set $object "apiVersion" $mutatingPolicies }}{{ end }}
{{- $added := dict "labels" (include "queueledger.labels" $ | fromYaml) }}
{{- /* Tenants' queues and their mirrors outlive the release, and so must what guards them. So must the roles by which tenants delete their Jobs. */}}
{{- $outlives := or (has $folder (list "crds" "policies")) (eq $path "files/roles/tenants.yaml") }}
{{- if and $outlives (ne $object.metadata.name "queueledger-required") }}
  {{- $_ := set $added "annotations" (include "queueledger.keep" $ | fromYaml) }}
{{- end }}
{{- if $object.metadata.namespace }}{{ $_ := set $object.metadata "namespace" $.Release.Namespace }}{{ end }}
{{- with dig "annotations" "queueledger.io/service" "" $object.metadata }}
  {{- $_ := set $object.metadata.annotations "queueledger.io/service" (printf "%s/%s" $.Release.Namespace (base .)) }}
{{- end }}
{{- range $object.webhooks }}
  {{- $_ := set .clientConfig.service "namespace" $.Release.Namespace }}
  {{- if $.Values.tls.certManager }}
    {{- $_ := set $added "annotations" (dict "cert-manager.io/inject-ca-from" (print $.Release.Namespace "/queueledger-admission")) }}
  {{- else }}
    {{- $_ := set .clientConfig "caBundle" (get (include "queueledger.certificate" (list $ "admission") | fromYaml) "ca.crt") }}
  {{- end }}
{{- end }}
{{- if $object.webhooks }}
  {{- /* Otherwise AKS takes over each namespaceSelector, and Helm's next server-side apply conflicts. */}}
  {{- $_ := merge $added (dict "annotations" (dict "admissions.enforcer/disabled" "true")) }}
{{- end }}
{{- $_ := merge $object.metadata $added }}
---
{{ toYaml $object }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
