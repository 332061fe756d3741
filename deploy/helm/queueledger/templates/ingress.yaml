{{- $ingress := .Values.ingress | default dict }}
{{- if and $ingress.host (include "queueledger.roles" . | fromYaml).api }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "queueledger.metadata" (list . "queueledger") | nindent 2 }}
  {{- with $ingress.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  tls:
    - hosts: [{{ quote $ingress.host }}]
      {{- with $ingress.tlsSecret }}
      secretName: {{ quote . }}
      {{- end }}
  rules:
    - host: {{ quote $ingress.host }}
      http:
        paths:
          {{- /* The probes and metrics share the port, and stay inside the cluster. */}}
          {{- range $path, $type := dict "/" "Exact" "/api" "Prefix" "/console" "Prefix" }}
          - path: {{ $path }}
            pathType: {{ $type }}
            backend:
              service: {name: queueledger-api, port: {name: https}}
          {{- end }}
{{- end }}
