{{- $bindings := .Files.Get "files/bindings.yaml" | fromYaml }}
{{- range $role, $_ := include "queueledger.roles" . | fromYaml }}
{{- $name := print "queueledger-" $role }}
{{- $subjects := list (dict "kind" "ServiceAccount" "namespace" $.Release.Namespace "name" $name) }}
{{- $leases := get (dict "collector" (list $name "queueledger-witness") "reconciler" (list $name)) $role }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "queueledger.metadata" (list $ $name) | nindent 2 }}
{{- range get $bindings $role }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}:{{ . }}
  labels:
    {{- include "queueledger.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ . }}}
subjects: {{ toJson $subjects }}
{{- end }}
{{- if or $leases (eq $role "api") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "queueledger.metadata" (list $ $name) | nindent 2 }}
rules:
  {{- if $leases }}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: {{ toJson $leases }}
    verbs: [get, update]
  {{- else }}
  # The API makes the key that signs closes. The chart does not render this Secret, so no upgrade,
  # sync or uninstall can replace it.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [queueledger-signing-key]
    verbs: [get, create, patch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "queueledger.metadata" (list $ $name) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: {{ toJson $subjects }}
{{- end }}
{{- end }}
