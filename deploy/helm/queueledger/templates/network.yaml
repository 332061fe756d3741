{{- $policy := .Values.networkPolicy }}
{{- range $role, $_ := include "queueledger.roles" . | fromYaml }}
{{- $name := print "queueledger-" $role }}
{{- $selector := include "queueledger.selector" $role | fromYaml }}
{{- $served := without (list $role) "collector" "projector" "reconciler" }}
{{- range $served }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "queueledger.metadata" (list $ $name) | nindent 2 }}
  {{- if and (eq . "api") $.Values.service.annotations }}
  annotations: {{ toJson $.Values.service.annotations }}
  {{- end }}
spec:
  {{- if eq . "api" }}
  type: {{ $.Values.service.type }}
  {{- end }}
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
  egress:
    {{- toYaml . | nindent 4 }}
    {{- if and (include "queueledger.ownsDatabase" $) (include "queueledger.usesDatabase" (list $ $role)) }}
    - ports: [{port: 5432}]
      to:
        - podSelector:
            matchLabels: {{ include "queueledger.selector" "postgres" | fromYaml | toJson }}
    # To look up the database's Service.
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
      to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kube-system}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
