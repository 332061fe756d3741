{{- $servers := list }}
{{- if not .Values.collectorOnly }}
  {{- $servers = empty .Values.tls.apiSecret | ternary (list "admission" "api") (list "admission") }}
{{- end }}
{{- range $servers }}
{{- $hosts := include "queueledger.hosts" (list $ .) | fromYamlArray }}
---
{{- if $.Values.tls.certManager }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "queueledger.metadata" (list $ (print "queueledger-" .)) | nindent 2 }}
spec:
  secretName: queueledger-{{ . }}-tls
  dnsNames: {{ toJson $hosts }}
  {{- if eq . "api" }}
  ipAddresses: [127.0.0.1]
  {{- end }}
  issuerRef: {name: queueledger}
{{- else }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "queueledger.metadata" (list $ (printf "queueledger-%s-tls" .)) | nindent 2 }}
  annotations:
    queueledger.io/hosts: {{ join "," $hosts | quote }}
type: kubernetes.io/tls
data:
  {{- include "queueledger.certificate" (list $ .) | nindent 2 }}
{{- end }}
{{- end }}
{{- if and $servers .Values.tls.certManager }}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "queueledger.metadata" (list . "queueledger-self-signed") | nindent 2 }}
spec:
  selfSigned: {}
---
# A long-lived CA, so that renewing a serving certificate leaves the webhooks' caBundle alone.
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "queueledger.metadata" (list . "queueledger-ca") | nindent 2 }}
spec:
  isCA: true
  commonName: queueledger-ca
  secretName: queueledger-ca
  duration: 87600h
  privateKey: {rotationPolicy: Never}
  issuerRef: {name: queueledger-self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "queueledger.metadata" (list . "queueledger") | nindent 2 }}
spec:
  ca: {secretName: queueledger-ca}
{{- end }}
