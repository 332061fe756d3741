{{- $policy := .Values.networkPolicy }}
{{- range $name, $workload := include "queueledger.workloads" . | fromYaml }}
{{- $selector := include "queueledger.selector" $name | fromYaml }}
{{- $served := without $workload.roles "collector" "projector" "reconciler" }}
{{- range $served }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "queueledger.metadata" (list $ (print "queueledger-" .)) | nindent 2 }}
  {{- if and (eq . "api") $.Values.service.annotations }}
  annotations: {{ toJson $.Values.service.annotations }}
  {{- end }}
spec:
  type: {{ eq . "api" | ternary $.Values.service.type "ClusterIP" }}
  selector: {{ toJson $selector }}
  ports:
    - {name: https, port: 443, targetPort: {{ . }}}
{{- end }}
{{- if $policy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "queueledger.metadata" (list $ $name) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{ toJson $selector }}
  policyTypes: [Ingress{{ if $policy.egress }}, Egress{{ end }}]
  ingress:
    {{- range append $served "metrics" }}
    - ports: [{port: {{ get (dict "api" 8470 "admission" 8443 "metrics" 9470) . }}}]
      {{- with get $policy . }}
      from: {{ toJson . }}
      {{- end }}
    {{- end }}
  {{- with $policy.egress }}
  egress: {{ toJson . }}
  {{- end }}
{{- end }}
{{- end }}
